//! Puts the bits of groups where `unpack.rs` finds them.

use super::Group;

pub(super) fn q4_0(group: &Group) -> [u8; 18] {
    joined(&[&group.scale.to_le_bytes(), &nibbles(group)])
}

pub(super) fn q5_0(group: &Group) -> [u8; 22] {
    joined(&[&group.scale.to_le_bytes(), &fifth_bits(group), &nibbles(group)])
}

pub(super) fn q5_1(group: &Group) -> [u8; 24] {
    joined(&[&group.scale.to_le_bytes(), &group.min.to_le_bytes(), &fifth_bits(group), &nibbles(group)])
}

pub(super) fn q4_k(groups: &[Group; 8]) -> [u8; 144] {
    joined(&[&k_head(groups), &k_nibbles(groups)])
}

pub(super) fn q5_k(groups: &[Group; 8]) -> [u8; 176] {
    let high: [u8; 32] = gather(groups, |g, i, code| (i, (code >> 4) << g));
    joined(&[&k_head(groups), &high, &k_nibbles(groups)])
}

pub(super) fn q6_k(groups: &[Group; 8]) -> [u8; 210] {
    let low: [u8; 128] =
        gather(groups, |g, i, code| (64 * (g / 4) + 32 * (g % 2) + i, (code & 15) << (g % 4 / 2 * 4)));
    let high: [u8; 64] = gather(groups, |g, i, code| (32 * (g / 4) + i, (code >> 4) << (g % 4 * 2)));
    joined(&[&low, &high, groups.map(|group| group.sub).as_flattened(), &groups[0].scale.to_le_bytes()])
}

/// The scale, the minimum and the six-bit sub-scales.
fn k_head(groups: &[Group; 8]) -> [u8; 16] {
    let mut subs = [0; 12];
    for g in 0..4 {
        let (own, guest) = (groups[g].sub, groups[g + 4].sub);
        subs[g] = own[0] | (guest[0] >> 4) << 6;
        subs[g + 4] = own[1] | (guest[1] >> 4) << 6;
        subs[g + 8] = (guest[0] & 15) | guest[1] << 4;
    }
    joined(&[&groups[0].scale.to_le_bytes(), &groups[0].min.to_le_bytes(), &subs])
}

fn k_nibbles(groups: &[Group; 8]) -> [u8; 128] {
    gather(groups, |g, i, code| (32 * (g / 2) + i, (code & 15) << (g % 2 * 4)))
}

fn nibbles(group: &Group) -> [u8; 16] {
    std::array::from_fn(|i| (group.codes[i] & 15) | group.codes[i + 16] << 4)
}

fn fifth_bits(group: &Group) -> [u8; 4] {
    group.codes.iter().rev().fold(0u32, |bits, code| bits << 1 | u32::from(code >> 4)).to_le_bytes()
}

/// `place` turns code `i` of group `g` into the index of a byte, and the bits to set in it.
#[inline(always)]
fn gather<const N: usize>(groups: &[Group; 8], place: impl Fn(usize, usize, u8) -> (usize, u8)) -> [u8; N] {
    let mut bytes = [0; N];
    for (g, group) in groups.iter().enumerate() {
        for (i, &code) in group.codes.iter().enumerate() {
            let (at, bits) = place(g, i, code);
            bytes[at] |= bits;
        }
    }
    bytes
}

#[inline(always)]
fn joined<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let (mut block, mut at) = ([0; N], 0);
    for part in parts {
        block[at..at + part.len()].copy_from_slice(part);
        at += part.len();
    }
    block
}
