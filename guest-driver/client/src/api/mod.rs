//! The functions that need more than their generated stubs, under CUDA's names.
//!
//! # Safety
//! Those marked `unsafe` take addresses in the program's memory, which must be what CUDA documents
//! for the function.

#![allow(
    non_snake_case,
    missing_docs,
    clippy::too_many_arguments,
    reason = "the functions are CUDA's"
)]
#![allow(
    clippy::missing_safety_doc,
    reason = "the module's comment covers them all"
)]

mod capture;
mod contexts;
mod copies;
mod devices;
mod graphs;
mod host_memory;
mod images;
mod jit;
mod launches;
mod libraries;
mod managed;
mod memory;
mod modules;
mod peers;
mod pointers;
mod streams;

pub use capture::*;
pub use contexts::*;
pub use copies::*;
pub use devices::*;
pub use graphs::*;
pub use host_memory::*;
pub use jit::*;
pub use launches::*;
pub use libraries::*;
pub use managed::*;
pub use margay_abi::error_log::api::*;
pub use memory::*;
pub use modules::*;
pub use peers::*;
pub use pointers::*;
pub use streams::*;

use margay_abi::{Result, Status};

/// `INVALID_VALUE` unless the condition holds.
fn require(condition: bool) -> Result {
    if condition {
        Ok(())
    } else {
        Err(Status::INVALID_VALUE)
    }
}

/// What a pointer that may not be null points at.
fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or(Status::INVALID_VALUE)
}
