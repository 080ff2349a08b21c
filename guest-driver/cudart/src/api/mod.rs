//! The functions that the table declares as `composed` or `local`, with safe types.
//!
//! A last parameter `default_stream` says whether the caller's stream 0 is the legacy stream or
//! the thread's own.

#![allow(
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the signatures are CUDA's"
)]

mod copies;
mod devices;
mod graphs;
mod kernels;
mod memory;
mod memsets;
mod textures;

pub use copies::*;
pub use devices::*;
pub use graphs::*;
pub use kernels::*;
pub use memory::*;
pub use memsets::*;
pub use textures::*;
