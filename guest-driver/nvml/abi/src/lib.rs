//! The C ABI of NVML, and [`Nvml`], the one way to call one: NVIDIA's, the CPU device's or the
//! guest's.

pub mod answers;
mod library;
mod meter;
pub mod status;
mod types;

pub use library::{Nvml, SONAME};
pub use meter::{Counts, Meter};
pub use types::*;
