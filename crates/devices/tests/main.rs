//! The public API, against drivers that are really loaded.

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod drivers;
mod request;
