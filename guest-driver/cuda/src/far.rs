//! What `margay_far.h` and the `margay-far` crate call.

use std::ffi::{c_char, c_void};
use std::ptr;

use margay_abi::{HostPtr, Status, in_str};
use margay_client::{enter, far};

/// # Safety
/// `pointer` must be null or writable, and `node` null or a string.
#[unsafe(no_mangle)]
unsafe extern "C" fn margayFarAlloc_v1(
    pointer: *mut *mut c_void,
    len: usize,
    node: *const c_char,
) -> Status {
    // SAFETY: passed on to the caller.
    let (pointer, node) = unsafe { (pointer.as_mut(), in_str(node).unwrap_or_default()) };
    let allocate = || {
        let pointer = pointer.ok_or(Status::INVALID_VALUE)?;
        *pointer = ptr::null_mut();
        *pointer = HostPtr::at(far::allocate(len, &node.to_string_lossy())?).cast();
        Ok(())
    };
    enter("margayFarAlloc", allocate, || format!("{len}, {node:?}"))
}

#[unsafe(no_mangle)]
extern "C" fn margayFarFree_v1(pointer: *mut c_void) -> Status {
    let address = HostPtr::new(pointer).address();
    enter(
        "margayFarFree",
        || far::free(address),
        || format!("{pointer:?}"),
    )
}

/// # Safety
/// `name` must be null or writable for `len` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn margayFarGetNode_v1(
    name: *mut c_char,
    len: usize,
    pointer: *const c_void,
) -> Status {
    let describe = || {
        let node = far::node_of(HostPtr::new(pointer).address())? + "\0";
        if name.is_null() || len < node.len() {
            return Err(Status::INVALID_VALUE);
        }
        // SAFETY: passed on to the caller.
        unsafe { name.copy_from_nonoverlapping(node.as_ptr().cast(), node.len()) };
        Ok(())
    };
    enter("margayFarGetNode", describe, || {
        format!("{len}, {pointer:?}")
    })
}
