//! The host memory that C callers name.
//!
//! This library has no Rust interface. Every [`HostPtr`] in it was passed by a C caller, whom the
//! manuals oblige to make it valid for the use that they document. That is the safety argument of
//! each function here.

use margay_abi::{HostPtr, Pod};

use crate::error::{Result, require};

pub fn write<T: Pod>(pointer: HostPtr, value: T) -> Result {
    // SAFETY: see the module's comment.
    Ok(unsafe { pointer.write(value) }?)
}

/// An array, for the length of the call.
pub fn slice<'call, T: Pod>(pointer: HostPtr, len: usize) -> Result<&'call [T]> {
    // SAFETY: see the module's comment.
    Ok(unsafe { pointer.slice(len) }?)
}

/// Room for results, for the length of the call. No other reference to it may be in use.
pub fn bytes_mut<'call>(pointer: HostPtr, len: usize) -> Result<&'call mut [u8]> {
    require(!pointer.is_null() && isize::try_from(len).is_ok())?;
    // SAFETY: see the module's comment.
    Ok(unsafe { std::slice::from_raw_parts_mut(pointer.cast(), len) })
}
