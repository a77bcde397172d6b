//! Every `#[cube]` function, and its launch. One source serves CUDA, HIP and Vulkan.
//!
//! Kernels run without bounds checks, so each launch checks the size of the buffers that it is given.
//! Activations cross this crate's boundary as contiguous f32 rows.

// Inside `#[cube]` functions only the operators and loops that the macro knows are available.
#![allow(clippy::manual_div_ceil, clippy::manual_is_multiple_of, clippy::needless_range_loop)]
#![allow(clippy::too_many_arguments, clippy::collapsible_if, clippy::manual_memcpy, clippy::int_plus_one)]

mod ahead;
mod attention;
mod bandwidth;
mod chunk;
mod columns;
mod edit;
mod entries;
mod experts;
mod fragment;
mod gate;
mod gpu;
mod linear;
mod mailbox;
mod norm;
mod opening;
mod overlap;
mod recording;
mod sample;
mod shapes;
mod shortlist;
mod slots;
mod stage;
mod stream;
mod strip;
mod target;
mod team;
mod tile;
mod tuning;
mod vendor;

pub use ahead::{compile_ahead, is_collecting};
pub use attention::{
    ABSENT, AXES, AttentionParams, Batch, Cache, HeadNorms, Heads, PAGE, SPAN_WORDS, StepShape,
};
pub use bandwidth::copy_bandwidth;
pub use columns::pick_columns;
pub use edit::edit;
pub use entries::Entries;
pub use experts::{Demand, Desk, Errand, ExpertPool, HeadMatrices, Lru, NO_SLOT, Placed, Routes, fetch};
pub use gate::sigmoid_gate;
pub use gpu::{Gpu, Limits};
pub use linear::{Addends, Input, Matrix, Transform};
pub use mailbox::Mailbox;
pub use norm::{NormedRun, norm_runs};
pub use opening::{open_amd, open_without_tf32};
pub use recording::Recording;
pub use sample::{NON_FINITE, feed, sample};
pub use shapes::{HotKernel, Shape};
pub use shortlist::shortlists;
pub use slots::Slots;

/// Changes with any kernel.
pub const VERSION: &str = env!("KERNELS_DIGEST");
