//! The block types that code several weights at once, spread out to a code for each.
//!
//! Their own fractions of the scale go into it. That is exact unless the result is below 2⁻¹⁴, where f16 has fewer bits.

use std::array::from_fn;

use half::f16;

use super::{Group, codebooks};

/// The scale, and for each group four entries and a word of their signs and its sub-scale.
pub(super) fn iq2_xxs(block: &[u8; 66], groups: &mut [Group; 8]) {
    for (group, bytes) in groups.iter_mut().zip(block[2..].as_chunks::<8>().0) {
        let word = u32::from_le_bytes(from_fn(|i| bytes[4 + i]));
        let run = |r: usize| pairs(codebooks::IQ2_XXS[usize::from(bytes[r])], even_signs(word >> (7 * r)));
        *group = of_runs(run, share(block, 8.0), [odd((word >> 28) as u8), 0]);
    }
}

/// The scale, a short for each run with its entry and its signs, and a nibble for each sub-scale.
pub(super) fn iq2_xs(block: &[u8; 74], groups: &mut [Group; 8]) {
    for (g, group) in groups.iter_mut().enumerate() {
        let run = |r: usize| {
            let short = short(block, 1 + 4 * g + r);
            pairs(codebooks::IQ2_XS[usize::from(short & 511)], even_signs((short >> 9).into()))
        };
        *group = of_runs(run, share(block, 8.0), [odd(block[66 + g]), odd(block[66 + g] >> 4)]);
    }
}

/// The scale, 32 bytes of entries, 32 of signs, 8 with two more bits of each entry, and 8 of sub-scales.
pub(super) fn iq2_s(block: &[u8; 82], groups: &mut [Group; 8]) {
    for (g, group) in groups.iter_mut().enumerate() {
        let entry =
            |r: usize| usize::from(block[2 + 4 * g + r]) | usize::from(block[66 + g] >> (2 * r) & 3) << 8;
        let run = |r: usize| pairs(codebooks::IQ2_S[entry(r)], block[34 + 4 * g + r]);
        *group = of_runs(run, share(block, 8.0), [odd(block[74 + g]), odd(block[74 + g] >> 4)]);
    }
}

/// The scale, 64 bytes of entries, and for each group a word as in IQ2_XXS.
pub(super) fn iq3_xxs(block: &[u8; 98], groups: &mut [Group; 8]) {
    for (g, group) in groups.iter_mut().enumerate() {
        let word = u32::from_le_bytes(from_fn(|i| block[66 + 4 * g + i]));
        let entry = |at: usize| codebooks::IQ3_XXS[usize::from(block[2 + 8 * g + at])];
        let run = |r: usize| nibbles([entry(2 * r), entry(2 * r + 1)], even_signs(word >> (7 * r)));
        *group = of_runs(run, share(block, 4.0), [odd((word >> 28) as u8), 0]);
    }
}

/// The scale, 64 bytes of entries, 8 with one more bit of each, 32 of signs, and 4 of sub-scales.
pub(super) fn iq3_s(block: &[u8; 110], groups: &mut [Group; 8]) {
    for (g, group) in groups.iter_mut().enumerate() {
        let entry = |at: usize| {
            codebooks::IQ3_S[usize::from(block[2 + 8 * g + at]) | usize::from(block[66 + g] >> at & 1) << 8]
        };
        let run = |r: usize| nibbles([entry(2 * r), entry(2 * r + 1)], block[74 + 4 * g + r]);
        *group = of_runs(run, share(block, 1.0), [odd(block[106 + g / 2] >> (g % 2 * 4)), 0]);
    }
}

/// The scale, 32 bytes of entries, and for each group a short: three more bits of each entry, three of the sub-scale,
/// and the sign of a shift.
pub(super) fn iq1_s(block: &[u8; 50], groups: &mut [Group; 8]) {
    for (g, group) in groups.iter_mut().enumerate() {
        let high = short(block, 17 + g);
        let run = |r: usize| shifted(block[2 + 4 * g + r], (high >> (3 * r)) as u8, high >> 15 == 1);
        *group = of_runs(run, share(block, 8.0), [odd((high >> 12 & 7) as u8), 0]);
    }
}

/// 32 bytes of entries, a nibble for each with three more bits and its shift's sign, and four shorts. Each of those has
/// four sub-scales of three bits, and a nibble of the scale.
pub(super) fn iq1_m(block: &[u8; 56], groups: &mut [Group; 8]) {
    let scale = (0..4).fold(0, |bits, i| bits | short(block, 24 + i) >> 12 << (4 * i));
    for (g, group) in groups.iter_mut().enumerate() {
        let run = |r: usize| {
            let high = block[32 + 2 * g + r / 2] >> (r % 2 * 4);
            shifted(block[4 * g + r], high, high & 8 != 0)
        };
        let sub = from_fn(|half| odd((short(block, 24 + g / 2) >> (g % 2 * 6 + 3 * half) & 7) as u8));
        *group = of_runs(run, share(&scale.to_le_bytes(), 8.0), sub);
    }
}

/// Bytes that are each a fraction with five digits in base three, in runs of 32 and 16; four with four; and the scale.
pub(super) fn tq1_0(block: &[u8; 54], groups: &mut [Group; 8]) {
    let digit = |at: usize| {
        let (first_byte, bytes, at) = match at {
            ..160 => (0, 32, at),
            160..240 => (32, 16, at - 160),
            _ => (48, 4, at - 240),
        };
        ((u16::from(block[first_byte + at % bytes].wrapping_mul(3u8.pow((at / bytes) as u32))) * 3) >> 8)
            as u8
    };
    for (g, group) in groups.iter_mut().enumerate() {
        *group = of_runs(|r| from_fn(|i| digit(32 * g + 8 * r + i)), share(&block[52..], 1.0), [1, 1]);
    }
}

fn of_runs(run: impl Fn(usize) -> [u8; 8], scale: f16, sub: [u8; 2]) -> Group {
    Group { codes: bytemuck::cast([0, 1, 2, 3].map(run)), scale, min: f16::ZERO, sub }
}

/// A code is a level, and above that its sign.
fn pairs(entry: u16, signs: u8) -> [u8; 8] {
    from_fn(|i| (entry >> (2 * i) & 3) as u8 | (signs >> i & 1) << 2)
}

fn nibbles(entries: [u16; 2], signs: u8) -> [u8; 8] {
    from_fn(|i| (entries[i / 4] >> (i % 4 * 4) & 7) as u8 | (signs >> i & 1) << 3)
}

fn shifted(low: u8, high: u8, is_lowered: bool) -> [u8; 8] {
    pairs(codebooks::IQ1[usize::from(low) | usize::from(high & 7) << 8], if is_lowered { u8::MAX } else { 0 })
}

/// Seven are stored, and the eighth makes their number even.
fn even_signs(bits: u32) -> u8 {
    let seven = bits as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

fn odd(nibble: u8) -> u8 {
    2 * (nibble & 15) + 1
}

fn short(bytes: &[u8], index: usize) -> u16 {
    u16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]])
}

/// The f16 with which `bytes` begin, over `parts`.
fn share(bytes: &[u8], parts: f32) -> f16 {
    f16::from_f32(f16::from_bits(short(bytes, 0)).to_f32() / parts)
}
