//! The two ways in which a vocabulary of strings spells raw bytes.

/// Byte-level BPE lets visible Latin-1 stand for itself, and numbers the other bytes from U+0100.
pub fn to_letter(byte: u8) -> char {
    let offset = match byte {
        0x00..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 0x21,
        0xad => 0x43,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(offset)).expect("U+0100 to U+0143 are characters")
}

fn from_letter(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

/// The bytes of a byte-level BPE token. One outside the alphabet stands for itself.
pub fn from_letters(token: &str) -> Vec<u8> {
    token.chars().map(from_letter).collect::<Option<_>>().unwrap_or_else(|| token.into())
}

/// SentencePiece has a token such as `<0x0A>` for each byte.
pub fn to_hex_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}

pub fn from_hex_token(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

#[cfg(test)]
mod tests {
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;

    #[test]
    fn every_byte_has_a_letter_of_the_gpt2_alphabet() {
        let alphabet = ByteLevel::alphabet();
        for byte in 0..=u8::MAX {
            assert!(alphabet.contains(&to_letter(byte)));
            assert_eq!(from_letter(to_letter(byte)), Some(byte));
        }
    }
}
