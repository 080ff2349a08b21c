//! The CPU device: a driver with the C ABI of the CUDA driver API, which runs PTX on the CPU.
//!
//! It stands in for NVIDIA's driver in tests, so it is meant to be as strict and as awkward as
//! that one. `exports` is generated from the call table, and calls the functions in `api`, which
//! check their arguments and act on the objects that the other modules define.

mod api;
mod callbacks;
mod caller;
mod check;
mod code;
mod context;
mod device;
mod event;
mod exports;
mod graph;
mod memory;
mod nvml;
mod output;
mod process;
mod queue;
mod reference;
mod registry;
mod stream;
mod texture;
mod thread;
mod work;
