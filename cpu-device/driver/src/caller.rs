//! The memory and functions that C callers name by untyped pointers.
//!
//! This library has no Rust interface. Every [`HostPtr`] in it was passed by a C caller, whom
//! CUDA's manual obliges to make it valid for the use that the called function documents. That
//! is the safety argument of each function here, so they must be put to no other use.

use std::ffi::c_void;
use std::mem::transmute;

use margay_abi::{HostPtr, Pod, Result, Status, Stream, image, out_slice};

/// Reads a value. Null is `INVALID_VALUE`.
pub fn read<T: Pod>(pointer: HostPtr) -> Result<T> {
    // SAFETY: see the module's comment.
    unsafe { pointer.read() }
}

/// Writes a value. Null is `INVALID_VALUE`.
pub fn write<T: Pod>(pointer: HostPtr, value: T) -> Result {
    // SAFETY: see the module's comment.
    unsafe { pointer.write(value) }
}

/// An array, for the length of the call. Null is `INVALID_VALUE` unless it is empty.
pub fn slice<'call, T: Pod>(pointer: HostPtr, len: usize) -> Result<&'call [T]> {
    // SAFETY: see the module's comment.
    unsafe { pointer.slice(len) }
}

/// An array for results, for the length of the call. Null is `INVALID_VALUE`.
pub fn results<'call, T: Pod>(pointer: HostPtr, len: usize) -> Result<&'call [std::cell::Cell<T>]> {
    // SAFETY: see the module's comment.
    unsafe { out_slice(pointer.cast(), len) }?.ok_or(Status::INVALID_VALUE)
}

/// A module's image, for the length of the call.
pub fn image<'call>(pointer: HostPtr) -> Result<&'call [u8]> {
    // SAFETY: see the module's comment.
    unsafe { image::at(pointer) }
}

/// A `CUhostFn`.
pub type HostFunction = extern "C" fn(user_data: HostPtr);
/// A `CUstreamCallback`.
pub type StreamCallback = extern "C" fn(stream: Stream, status: Status, user_data: HostPtr);
/// A `CUoccupancyB2DSize`.
pub type SharedBytesForBlock = extern "C" fn(block_size: i32) -> usize;

/// A host function. Null is `INVALID_VALUE`.
pub fn host_function(pointer: HostPtr) -> Result<HostFunction> {
    // SAFETY: see the module's comment.
    unsafe { transmute::<*mut c_void, Option<HostFunction>>(pointer.cast()) }
        .ok_or(Status::INVALID_VALUE)
}

/// A stream callback. Null is `INVALID_VALUE`.
pub fn stream_callback(pointer: HostPtr) -> Result<StreamCallback> {
    // SAFETY: see the module's comment.
    unsafe { transmute::<*mut c_void, Option<StreamCallback>>(pointer.cast()) }
        .ok_or(Status::INVALID_VALUE)
}

/// An occupancy query's function, unless null.
pub fn shared_bytes_for_block(pointer: HostPtr) -> Option<SharedBytesForBlock> {
    // SAFETY: see the module's comment.
    unsafe { transmute::<*mut c_void, Option<SharedBytesForBlock>>(pointer.cast()) }
}
