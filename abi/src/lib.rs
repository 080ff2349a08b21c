//! The C ABI of the CUDA driver API, as plain data.
//!
//! Values here come from programs, guests and drivers of any version. So enumerations are open
//! sets of integers, pointers are integers, and padding is spelled out: every bit pattern of
//! every type is valid, and each can be copied as bytes.

#[macro_use]
pub mod declare;

pub mod advice;
mod driver;
mod enums;
pub mod error_log;
pub mod flags;
mod handles;
pub mod image;
mod pointers;
mod status;
mod structs;
pub mod visible_devices;

pub use bytemuck::{Pod, Zeroable};
pub use driver::{Driver, OpenError};
pub use enums::*;
pub use handles::*;
pub use pointers::*;
pub use status::Result;
pub use structs::*;

/// The newest version of the driver API that Margay's libraries implement: 13.0.
pub const API_VERSION: i32 = 13_000;

/// A device's ordinal.
pub type Device = i32;

/// An address in the unified address space, as kernels see it.
pub type DevicePtr = u64;
