//! What a backend finds.

use std::ffi::c_char;

use crate::{Card, Problem};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Amd,
    Intel,
    Nvidia,
}

impl Vendor {
    pub fn from_pci(id: u32) -> Option<Self> {
        match id {
            0x1002 => Some(Self::Amd),
            0x8086 => Some(Self::Intel),
            0x10de => Some(Self::Nvidia),
            _ => None,
        }
    }
}

/// At least one card, or the reason for none.
pub type Listing = Result<Vec<Card>, Problem>;

/// The text in a buffer that a driver has filled.
pub fn text(buffer: &[c_char]) -> String {
    let bytes: Vec<u8> =
        buffer.iter().map(|byte| byte.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).trim().into()
}
