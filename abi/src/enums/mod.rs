//! The driver API's enumerations, each an open set of integers.

mod device;
mod execution;
mod memory;
mod status;

pub use device::*;
pub use execution::*;
pub use memory::*;
pub use status::*;

pub(crate) const DECLARED: [&[crate::declare::Constants]; 4] = [
    device::CONSTANTS,
    execution::CONSTANTS,
    memory::CONSTANTS,
    status::CONSTANTS,
];
