//! A simulated card, and what follows from its target.

pub const MAX_THREADS: u32 = 1024;
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 1 << 16, 1 << 16];
pub const MAX_SHARED_BYTES: usize = 64 << 10;
pub const ALIGNMENT: usize = 256;

pub struct Card {
    pub target: String,
    pub memory: usize,
    pub major: u32,
    pub minor: u32,
}

impl Card {
    /// Takes any target of the right shape, so that a program can be shown one that it does not know.
    pub fn new(target: &str, memory: usize) -> Option<Self> {
        // The last two digits are the minor version and the stepping, in hexadecimal.
        let digits = target.strip_prefix("gfx")?;
        let (major, rest) = digits.split_at_checked(digits.len().checked_sub(2)?)?;
        let (major, minor) = (major.parse().ok()?, u32::from_str_radix(rest, 16).ok()? >> 4);
        (major < 100).then(|| Self { target: target.into(), memory, major, minor })
    }

    pub fn wave_size(&self) -> u32 {
        if self.major >= 10 { 32 } else { 64 }
    }

    pub fn is_integrated(&self) -> bool {
        matches!(&*self.target, "gfx90c" | "gfx1035" | "gfx1036" | "gfx1103" | "gfx1150" | "gfx1151")
    }

    /// On RDNA, HIP counts workgroup processors, which are pairs of compute units.
    pub fn processors(&self) -> u32 {
        match &*self.target {
            "gfx1030" => 40,
            "gfx1100" => 48,
            "gfx1101" => 30,
            "gfx1103" => 6,
            "gfx1201" => 32,
            "gfx90a" => 104,
            "gfx942" => 304,
            _ => 16,
        }
    }
}
