//! The driver API's functions, under their C names and with the call table's safe types.

#![allow(
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the signatures are C's"
)]

mod arrays;
mod contexts;
mod copies;
mod devices;
mod events;
mod fills;
mod functions;
mod launches;
mod libraries;
mod managed;
mod memory;
mod modules;
mod pointers;
mod streams;

pub use arrays::*;
pub use contexts::*;
pub use copies::*;
pub use devices::*;
pub use events::*;
pub use fills::*;
pub use functions::*;
pub use launches::*;
pub use libraries::*;
pub use managed::*;
pub use memory::*;
pub use modules::*;
pub use pointers::*;
pub use streams::*;
