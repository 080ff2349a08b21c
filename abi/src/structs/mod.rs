//! The driver API's structures.

mod execution;
mod graph;
mod memory;
mod texture;

pub use execution::*;
pub use graph::*;
pub use memory::*;
pub use texture::*;

pub(crate) const DECLARED: [&[crate::declare::Layout]; 4] = [
    execution::LAYOUTS,
    graph::LAYOUTS,
    memory::LAYOUTS,
    texture::LAYOUTS,
];
