//! The calls that need more than one call to the driver with the same arguments.
//!
//! Their arguments have been through `marshal`, so handles are the driver's.

#![allow(non_snake_case, reason = "the names are the call table's")]

mod allocations;
mod channel;
mod contexts;
mod copies;
mod far;
mod gated;
mod graphs;
mod indexed;
mod jit;
mod launches;
mod memory;
mod nvml;
mod remote;

pub use allocations::*;
pub use channel::*;
pub use contexts::*;
pub use copies::*;
pub use far::*;
pub use gated::*;
pub use graphs::*;
pub use indexed::*;
pub use jit::*;
pub use launches::*;
pub use memory::*;
pub use nvml::*;
pub use remote::*;

pub use crate::libraries::margayLibraryCall;
