//! What a thread's calls have cost, in things that can be counted where time means nothing.

use std::ffi::CStr;

/// The export of the guest's `libcuda` that returns the calling thread's [`Costs`].
pub const SYMBOL: &CStr = c"margayThreadCosts_v1";

/// Counts since the thread began.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Costs {
    /// The times that it waited for the host.
    pub waits: u64,
    /// The times that it woke the worker.
    pub doorbells: u64,
    /// The bytes of the staging buffers that its pageable memory went through.
    pub staged: u64,
}

impl Costs {
    /// Those of a new thread.
    pub const NONE: Self = Self {
        waits: 0,
        doorbells: 0,
        staged: 0,
    };
}
