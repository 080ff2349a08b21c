//! The C ABI of the CUDA runtime API, as plain data.
//!
//! Only what differs from the driver API is here. Handles, most enumerations and many structures
//! are the same in both, and come from `margay_abi`.

mod channels;
pub mod codes;
mod convert;
pub mod properties;
mod types;

use margay_abi::declare::{Constants, Layout};

pub use types::*;

/// Every enumeration in this crate, for comparing with NVIDIA's headers.
pub fn constants() -> impl Iterator<Item = &'static Constants> {
    types::CONSTANTS.iter().chain(codes::CONSTANTS)
}

/// Every structure in this crate, for comparing with NVIDIA's headers.
pub fn layouts() -> &'static [Layout] {
    types::LAYOUTS
}
