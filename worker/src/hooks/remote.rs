//! The calls of a client that is on another host, or that has GPUs on others too.

use margay_abi::*;
use margay_wire::messages::{Bytes, LinearCopy};

use super::copies::refuse_capture;
use crate::frame::Frame;
use crate::remote::{Carrier, Way};

fn carrier(frame: &Frame<'_>) -> Result<&'static Carrier> {
    frame.client.carrier.get().ok_or(Status::INVALID_VALUE)
}

/// Whether an address is of the client's memory, and its bytes are only on the client's host.
pub(super) fn is_absent(frame: &Frame<'_>, address: u64) -> bool {
    let client = frame.client;
    client.carrier.get().is_some()
        && client.memory.is_host(address)
        && !client.replicas.holds(address)
}

pub fn margayCarry(frame: &mut Frame<'_>, copy: &LinearCopy, stream: Stream) -> Result {
    refuse_capture(frame, stream, (copy.blocking != 0).into())?;
    let (driver, memory) = (frame.driver(), &frame.client.memory);
    let (way, host, device) = match [copy.destination, copy.source].map(|at| memory.is_host(at)) {
        [false, true] => (Way::FromClient, copy.source, copy.destination),
        [true, false] => (Way::ToClient, copy.destination, copy.source),
        _ => return Err(Status::INVALID_VALUE),
    };
    memory.pointer(host, copy.len)?;
    frame.client.account.count_copy(driver, copy.len);
    carrier(frame)?.carry(
        frame,
        stream,
        (way, host, copy.len),
        |offset, buffer, len| {
            let device = device.wrapping_add(offset as u64);
            // SAFETY: the buffer holds `len` bytes, and the driver checks the other side.
            unsafe {
                match way {
                    Way::FromClient => driver.cuMemcpyHtoDAsync_v2(device, buffer, len, stream),
                    Way::ToClient => driver.cuMemcpyDtoHAsync_v2(buffer, device, len, stream),
                }
            }
        },
    )?;
    match copy.blocking {
        0 => Ok(()),
        // SAFETY: the handle is the driver's.
        _ => unsafe { driver.cuStreamSynchronize(stream) },
    }
}

/// Runs `submit`, which copies a box and has finished with its host side on return. A host side
/// that is absent is fetched before that, or delivered after it.
pub(super) fn with_box_present(
    frame: &Frame<'_>,
    copy: &Memcpy3D,
    (stream, blocking): (Stream, u32),
    submit: impl FnOnce() -> Result,
) -> Result {
    let exchange = |way, side: &CopySide| {
        if side.memory != MemoryType::HOST || !is_absent(frame, side.host.address()) {
            return Ok(());
        }
        refuse_capture(frame, stream, blocking)?;
        let len = copy.reach(side).ok_or(Status::INVALID_VALUE)?;
        let here = frame.client.memory.pointer(side.host.address(), len)?;
        let driver = frame.driver();
        let journey = (way, here.address(), len);
        // SAFETY: the buffer and the shared memory both hold the chunk. The stream is idle while
        // they are touched, and with it the network's use of the buffer.
        let step = |offset, buffer: HostPtr, len| unsafe {
            let (here, buffer) = (here.cast::<u8>().add(offset), buffer.cast::<u8>());
            driver.cuStreamSynchronize(stream).map(|()| match way {
                Way::FromClient => here.copy_from_nonoverlapping(buffer, len),
                Way::ToClient => here.copy_to_nonoverlapping(buffer, len),
            })
        };
        carrier(frame)?.carry(frame, stream, journey, step)?;
        // SAFETY: the handle is the driver's.
        unsafe { driver.cuStreamSynchronize(stream) }
    };
    exchange(Way::FromClient, &copy.source)?;
    submit()?;
    exchange(Way::ToClient, &copy.destination)
}

pub fn margaySettle(frame: &mut Frame<'_>, address: u64, len: usize) -> Result {
    let range = address..address.saturating_add(len as u64);
    carrier(frame)?.settle(frame.driver(), &range)
}

pub fn margayReplicate(frame: &mut Frame<'_>, address: u64, len: usize) -> Result {
    // A local client's own pages are here, and must not be cleared.
    carrier(frame)?;
    (frame.client.replicas).create(&frame.client.memory, address, len)
}

pub fn margayPush(frame: &mut Frame<'_>, runs: &[u8], _: usize) -> Result {
    frame.client.replicas.apply(runs)
}

pub fn margayPull(
    frame: &mut Frame<'_>,
    ranges: &[u64],
    _: usize,
    runs: &mut Bytes,
    compared: &mut u64,
) -> Result {
    *compared = (frame.client.replicas).collect(ranges.as_chunks().0, &mut runs.0)?;
    Ok(())
}

pub fn margayHold(frame: &mut Frame<'_>, stream: Stream, counter: usize, value: u32) -> Result {
    frame.client.holds.hold(frame, stream, counter, value)
}

/// If what the stream waited for has failed, nothing that follows may seem to succeed.
pub fn margayRelease(frame: &mut Frame<'_>, counter: usize, value: u32, status: u32) -> Result {
    if let Err(status) = Status(status).ok() {
        frame.client.failures.record(frame.context, status);
    }
    frame.client.holds.release(frame, counter, value)
}
