//! The driver API's functions, under their C names and with the call table's safe types.

#![allow(
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the signatures are C's"
)]

mod arrays;
mod captures;
mod contexts;
mod copies;
mod devices;
mod events;
mod executables;
mod fills;
mod functions;
mod graphs;
mod launches;
mod libraries;
mod managed;
mod memory;
mod modules;
mod nodes;
mod pointers;
mod pools;
mod references;
mod sharing;
mod staged_launches;
mod streams;
mod virtual_memory;

pub use arrays::*;
pub use captures::*;
pub use contexts::*;
pub use copies::*;
pub use devices::*;
pub use events::*;
pub use executables::*;
pub use fills::*;
pub use functions::*;
pub use graphs::*;
pub use launches::*;
pub use libraries::*;
pub use managed::*;
pub use margay_abi::error_log::api::*;
pub use memory::*;
pub use modules::*;
pub use nodes::*;
pub use pointers::*;
pub use pools::*;
pub use references::*;
pub use sharing::*;
pub use staged_launches::*;
pub use streams::*;
pub use virtual_memory::*;
