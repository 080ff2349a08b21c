//! Memsets.

use margay_abi::{DevicePtr, Result, Status, Stream};
use margay_cudart_abi::{Extent, PitchedPtr};

use crate::copy::Order;
use crate::cu;

fn fill_rows(
    start: DevicePtr,
    pitch: usize,
    value: i32,
    width: usize,
    height: usize,
    order: Order,
) -> Result {
    let [byte, ..] = value.to_le_bytes();
    match (height, order) {
        _ if width == 0 || height == 0 => Ok(()),
        (1, Order::Plain(on)) => cu::cuMemsetD8_v2(start, byte, width, on),
        (1, Order::Async(on)) => cu::cuMemsetD8Async(start, byte, width, on),
        (_, Order::Plain(on)) => cu::cuMemsetD2D8_v2(start, pitch, byte, width, height, on),
        (_, Order::Async(on)) => cu::cuMemsetD2D8Async(start, pitch, byte, width, height, on),
    }
}

fn fill_box(target: PitchedPtr, value: i32, extent: Extent, order: Order) -> Result {
    let Extent {
        width,
        height,
        depth,
    } = extent;
    let times = |a: usize, b: usize| a.checked_mul(b).ok_or(Status::INVALID_VALUE);
    if width == 0 || height == 0 || depth <= 1 || height == target.height {
        return fill_rows(
            target.address,
            target.pitch,
            value,
            width,
            times(height, depth)?,
            order,
        );
    }
    if height > target.height {
        return Err(Status::INVALID_VALUE);
    }
    // The last slice goes first, so that a box which is too deep fails before it changes anything.
    let slice_len = times(target.pitch, target.height)?;
    (0..depth).rev().try_for_each(|z| {
        let start = target.address.wrapping_add(times(z, slice_len)? as u64);
        fill_rows(start, target.pitch, value, width, height, order)
    })
}

pub fn cudaMemset(start: DevicePtr, value: i32, len: usize, default_stream: Stream) -> Result {
    fill_rows(start, len, value, len, 1, Order::Plain(default_stream))
}

pub fn cudaMemsetAsync(start: DevicePtr, value: i32, len: usize, stream: Stream) -> Result {
    fill_rows(start, len, value, len, 1, Order::Async(stream))
}

pub fn cudaMemset2D(
    start: DevicePtr,
    pitch: usize,
    value: i32,
    width: usize,
    height: usize,
    default_stream: Stream,
) -> Result {
    fill_rows(
        start,
        pitch,
        value,
        width,
        height,
        Order::Plain(default_stream),
    )
}

pub fn cudaMemset2DAsync(
    start: DevicePtr,
    pitch: usize,
    value: i32,
    width: usize,
    height: usize,
    stream: Stream,
) -> Result {
    fill_rows(start, pitch, value, width, height, Order::Async(stream))
}

pub fn cudaMemset3D(
    target: PitchedPtr,
    value: i32,
    extent: Extent,
    default_stream: Stream,
) -> Result {
    fill_box(target, value, extent, Order::Plain(default_stream))
}

pub fn cudaMemset3DAsync(target: PitchedPtr, value: i32, extent: Extent, stream: Stream) -> Result {
    fill_box(target, value, extent, Order::Async(stream))
}
