//! Lists the machine's devices and chooses one, without opening any in CubeCL, which panics on a missing
//! library or an unknown card.
//!
//! [`choose`] gives a device that CubeCL can open; [`Survey`] is the report of `portfire doctor`.

mod amd;
mod card;
mod choice;
mod error;
#[cfg(test)]
mod fakes;
mod host;
mod nvidia;
mod places;
mod probe;
mod request;
mod survey;
mod vulkan;

pub use card::{Card, Kind};
pub use choice::choose;
pub use error::{Error, Problem};
pub use request::{Backend, Request};
pub use survey::Survey;
