//! The CUDA runtime API, on top of the public driver API.
//!
//! It runs on any `libcuda.so.1`: Margay's, the CPU device's, or NVIDIA's. One archive holds the
//! exports of both major versions, and `cargo xtask dist` links each version's libraries from it.
//!
//! The runtime adds little to the driver: a context that appears when a thread first needs one
//! ([`context`]), kernels and variables named by their host addresses ([`registry`]), a last error
//! ([`errors`]), and structures of its own ([`margay_cudart_abi`]). Its handles, and its error codes wherever
//! the driver has one, are the driver's.

mod api;
mod context;
mod copy;
mod cu;
mod errors;
mod exports;
mod log;
mod properties;
mod registry;
mod relink;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex. None can be poisoned, since a panic ends the process.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
