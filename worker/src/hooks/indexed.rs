//! Old calls that take a signed place in one of the driver's arrays. NVIDIA's driver writes at a
//! negative offset of a kernel's arguments, so none of them is left to it to check.

use margay_abi::*;
use margay_wire::messages::MAX_KERNEL_ARGS_LEN;

use crate::frame::{Frame, raw_list, raw_mut};

const TEXTURE_DIMENSIONS: usize = 3;

/// Fails unless `len` things from `start` are among the first `count`.
fn check(start: i32, len: usize, count: usize) -> Result {
    let fits = usize::try_from(start).is_ok_and(|start| start + len <= count);
    fits.then_some(()).ok_or(Status::INVALID_VALUE)
}

pub fn cuParamSeti(frame: &mut Frame<'_>, function: Function, offset: i32, value: u32) -> Result {
    check(offset, size_of_val(&value), MAX_KERNEL_ARGS_LEN)?;
    // SAFETY: the handle is the driver's.
    unsafe { frame.driver().cuParamSeti(function, offset, value) }
}

pub fn cuParamSetf(frame: &mut Frame<'_>, function: Function, offset: i32, value: f32) -> Result {
    check(offset, size_of_val(&value), MAX_KERNEL_ARGS_LEN)?;
    // SAFETY: the handle is the driver's.
    unsafe { frame.driver().cuParamSetf(function, offset, value) }
}

pub fn cuParamSetv(
    frame: &mut Frame<'_>,
    function: Function,
    offset: i32,
    bytes: Option<&[u8]>,
    len: u32,
) -> Result {
    check(offset, len as usize, MAX_KERNEL_ARGS_LEN)?;
    // SAFETY: the handle is the driver's, and the bytes are null or as many as `len`.
    unsafe {
        frame
            .driver()
            .cuParamSetv(function, offset, raw_list(bytes), len)
    }
}

pub fn cuTexRefSetAddressMode(
    frame: &mut Frame<'_>,
    reference: TextureRef,
    dimension: i32,
    mode: AddressMode,
) -> Result {
    check(dimension, 1, TEXTURE_DIMENSIONS)?;
    // SAFETY: the handle is the driver's.
    unsafe {
        frame
            .driver()
            .cuTexRefSetAddressMode(reference, dimension, mode)
    }
}

pub fn cuTexRefGetAddressMode(
    frame: &mut Frame<'_>,
    mode: Option<&mut AddressMode>,
    reference: TextureRef,
    dimension: i32,
) -> Result {
    check(dimension, 1, TEXTURE_DIMENSIONS)?;
    // SAFETY: the handle is the driver's, and the pointer is null or to a local.
    unsafe {
        frame
            .driver()
            .cuTexRefGetAddressMode(raw_mut(mode), reference, dimension)
    }
}
