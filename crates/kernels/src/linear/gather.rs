//! Products whose rows of input each have their own matrix: one of many that share a buffer.

use cubecl::prelude::*;

/// For an expert that is not on the card. Its picks are passed over.
pub const NO_SLOT: u32 = u32::MAX;

/// In a list of groups, each tile's expert, the index of its first pick, and its number of picks.
pub const TILE_WORDS: usize = 3;

/// A pick is one token's use of one expert. It has a row of the output.
#[derive(CubeLaunch, CubeType)]
pub struct Gather {
    /// For the matrix-vector product, each pick's expert. For the tiled one, the tiles, and then the picks in
    /// the order of their experts.
    list: Box<[u32]>,
    /// Each expert's place in the buffer.
    slots: Box<[u32]>,
    /// Neighbouring picks that read the same row of the input.
    share: u32,
}

/// A cube's tokens or picks, and their matrix.
#[derive(CubeType)]
pub struct Job {
    pub slot: u32,
    pub start: usize,
    pub count: usize,
}

#[cube]
impl Job {
    pub fn of_vector(gather: &ComptimeOption<Gather>, tokens: u32) -> Job {
        #[comptime]
        match gather {
            ComptimeOption::Some(gather) => {
                let start = CUBE_POS_Y as usize;
                Job { slot: gather.slots[gather.list[start] as usize], start, count: 1usize.runtime() }
            }
            ComptimeOption::None => {
                Job { slot: 0u32.runtime(), start: 0usize.runtime(), count: tokens as usize }
            }
        }
    }

    pub fn of_tile(gather: &ComptimeOption<Gather>, tokens: u32, #[comptime] tile: usize) -> Job {
        #[comptime]
        match gather {
            ComptimeOption::Some(gather) => {
                let at = TILE_WORDS * CUBE_POS_X as usize;
                let (slot, count) = (gather.slots[gather.list[at] as usize], gather.list[at + 2] as usize);
                Job { slot: select(count == 0, NO_SLOT, slot), start: gather.list[at + 1] as usize, count }
            }
            ComptimeOption::None => {
                let start = CUBE_POS_X as usize * tile;
                Job { slot: 0u32.runtime(), start, count: tokens as usize - start }
            }
        }
    }

    /// The row of the output for a tile's token number `index`.
    pub fn output_row(&self, gather: &ComptimeOption<Gather>, index: usize) -> usize {
        #[comptime]
        match gather {
            ComptimeOption::Some(gather) => gather.list[self.start + index.min(self.count - 1)] as usize,
            ComptimeOption::None => self.start + index,
        }
    }
}

#[cube]
pub fn input_row(gather: &ComptimeOption<Gather>, output_row: usize) -> usize {
    #[comptime]
    match gather {
        ComptimeOption::Some(gather) => output_row / gather.share as usize,
        ComptimeOption::None => output_row,
    }
}
