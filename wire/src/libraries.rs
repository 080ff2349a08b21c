//! How the maths libraries' calls reach a worker: the export of `libcuda` through which they are
//! submitted, and what the channel's one call for them carries.

use std::ffi::{CStr, c_void};

use bytemuck::{Pod, Zeroable};
use margay_abi::{Context, Status, Stream};

/// The export, a function that returns a pointer to an [`Interface`].
pub const INTERFACE_SYMBOL: &CStr = c"margayLibraryInterface_v1";

/// Takes a reply's bytes, for the caller that passed the first argument.
pub type Receive = unsafe extern "C" fn(*mut c_void, *const u8, usize);

/// What `libcuda` does for the other libraries. All of it needs `cuInit`.
#[repr(C)]
pub struct Interface {
    /// The calling thread's context if it can take work, and otherwise null.
    pub context: extern "C" fn() -> Context,
    /// Whose memory an address is.
    pub locate: extern "C" fn(u64) -> Memory,
    /// Sends a call. Unless it was deferred, its reply is then passed to the function.
    pub submit: unsafe extern "C" fn(&Submission, Receive, *mut c_void) -> Status,
}

/// Whose memory an address is.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Only the program can reach it.
    Private,
    /// It is pinned or managed.
    Shared,
    /// It is the device's.
    Device,
}

/// Memory that a call gives to the device.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeviceRange {
    /// Its first byte.
    pub address: u64,
    /// How many bytes it has at least.
    pub len: usize,
}

/// One call of a library.
#[repr(C)]
#[derive(Debug)]
pub struct Submission {
    /// A [`RequestHeader`] and the arguments.
    pub request: *const u8,
    /// The request's length.
    pub request_len: usize,
    /// Each device pointer among the arguments.
    pub ranges: *const DeviceRange,
    /// How many there are.
    pub range_count: usize,
    /// The context in which it runs, or null. If that has been destroyed, the current one.
    pub context: Context,
    /// Its stream, if `uses_stream`.
    pub stream: Stream,
    /// Numbers for the library's objects that it uses, or zeros. Calls that share one keep their order.
    pub objects: [u32; 2],
    /// Whether it names a stream, or queues work on its handle's.
    pub uses_stream: bool,
    /// Whether it may queue work.
    pub is_work: bool,
    /// Whether the library may wait for work to finish, as it does for a result in host memory.
    pub may_finish: bool,
    /// Whether it has succeeded before. It is then deferred if its stream and memory are sound.
    pub is_repeat: bool,
}

/// The start of a request. A 64-bit word for each argument follows, then a list of bytes for each
/// pointer that may be to host memory.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RequestHeader {
    /// The key of the function's name.
    pub function: u32,
    /// The library's number.
    pub library: u8,
    /// The program's major version of CUDA, or zero if it shows none.
    pub major: u8,
    /// How many arguments there are.
    pub argument_count: u16,
}

/// The start of a reply. Each output in host memory follows as a list of bytes, or for a refusal
/// the reason does.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ReplyHeader {
    /// What the function returned.
    pub value: u64,
    /// Zero if the library was called, and otherwise one more than the number of the trouble.
    pub refusal: u64,
}
