//! Stands in for `cubecl-hip-sys`, which cannot be told where ROCm is, misses libraries that have only a
//! versioned name, and runs `hipconfig` for every kernel.
//!
//! This crate declares what `cubecl-hip` and `portfire-devices` use of HIP 6 and 7, under the names that
//! CubeCL expects, and calls the libraries given to [`set_libraries`]. The search for them is in
//! `portfire-devices`, because a change here rebuilds Burn.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

mod functions;
mod libraries;
mod types;

pub use functions::*;
pub use libraries::{get_hip_include_path, is_available, set_libraries};
pub use types::*;
