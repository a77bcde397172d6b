//! Benchmark results as tables, JSON and plots, beside llama.cpp's.

mod error;
mod owner;
pub mod peer;
mod plot;
mod row;
mod saved;
mod table;
mod text;

pub use error::{Error, Result};
pub use owner::{Part, Report};
pub use plot::svg;
pub use row::{Row, Test};
pub use saved::{json, merge, read};
pub use table::markdown;
