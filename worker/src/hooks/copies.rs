//! Copies and memsets, by the driver's typed calls only. Given to an untyped one, an address that
//! the driver does not know would be taken for this process's own memory.

use margay_abi::*;
use margay_wire::messages::LinearCopy;
use parking_lot::Mutex;

use super::remote::{is_absent, margayCarry, with_box_present};
use crate::frame::Frame;
use crate::visit::Relaxed;

/// Calls the form of a function that the client's program called: blocking on either default
/// stream, or asynchronous on any stream.
macro_rules! in_form {
    ($frame:ident, $stream:ident, $blocking:expr, [$legacy:ident, $per_thread:ident, $queued:ident]($($argument:expr),*)) => {
        match ($blocking != 0, $stream) {
            (true, Stream::PER_THREAD) => $frame.driver().$per_thread($($argument),*),
            (true, _) => $frame.driver().$legacy($($argument),*),
            (false, _) => $frame.driver().$queued($($argument,)* $stream),
        }
    };
}

/// # Safety
/// `source` must be readable for `len` bytes until the copy has read them.
unsafe fn upload(
    frame: &Frame<'_>,
    destination: DevicePtr,
    source: HostPtr,
    len: usize,
    stream: Stream,
    blocking: u64,
) -> Result {
    // SAFETY: the caller vouches for the host side, and the driver checks the other.
    unsafe {
        in_form!(
            frame,
            stream,
            blocking,
            [cuMemcpyHtoD_v2, cuMemcpyHtoD_v2_ptds, cuMemcpyHtoDAsync_v2](destination, source, len)
        )
    }
}

/// # Safety
/// `destination` must be writable for `len` bytes until the copy has written them.
unsafe fn download(
    frame: &Frame<'_>,
    destination: HostPtr,
    source: DevicePtr,
    len: usize,
    stream: Stream,
    blocking: u64,
) -> Result {
    // SAFETY: the caller vouches for the host side, and the driver checks the other.
    unsafe {
        in_form!(
            frame,
            stream,
            blocking,
            [cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds, cuMemcpyDtoHAsync_v2](destination, source, len)
        )
    }
}

pub fn margayCopy(frame: &mut Frame<'_>, copy: &LinearCopy, stream: Stream) -> Result {
    if is_absent(frame, copy.destination) || is_absent(frame, copy.source) {
        margayCarry(frame, copy, stream)?;
    } else if copy.blocking == LinearCopy::AWAITED {
        copy_here(
            frame,
            &LinearCopy {
                blocking: 0,
                ..*copy
            },
            stream,
        )?;
    } else {
        return copy_here(frame, copy, stream);
    }
    // One side is a staging buffer, which the client takes to be free again on return.
    // SAFETY: the handle is the driver's.
    unsafe { frame.driver().cuStreamSynchronize(stream) }
}

/// A copy whose sides this host has both.
fn copy_here(frame: &Frame<'_>, copy: &LinearCopy, stream: Stream) -> Result {
    let &LinearCopy {
        destination,
        source,
        len,
        peers: [to, from],
        blocking,
    } = copy;
    frame.client.account.count_copy(frame.driver(), len);
    let memory = &frame.client.memory;
    let host = |address| {
        memory
            .is_host(address)
            .then(|| memory.pointer(address, len))
            .transpose()
    };
    // SAFETY: each host side is the client's shared memory, which stays accessible.
    unsafe {
        match (host(destination)?, host(source)?) {
            (None, Some(source)) => upload(frame, destination, source, len, stream, blocking),
            (Some(destination), None) => {
                download(frame, destination, source, len, stream, blocking)
            }
            _ if !to.is_null() => in_form!(
                frame,
                stream,
                blocking,
                [cuMemcpyPeer, cuMemcpyPeer_ptds, cuMemcpyPeerAsync](
                    destination,
                    to,
                    source,
                    from,
                    len
                )
            ),
            // Pinned memory has the same address on the device.
            _ => in_form!(
                frame,
                stream,
                blocking,
                [cuMemcpyDtoD_v2, cuMemcpyDtoD_v2_ptds, cuMemcpyDtoDAsync_v2](
                    destination,
                    source,
                    len
                )
            ),
        }
    }
}

/// Registers a thread's staging buffers, unless they are. They are Margay's own and no part of the
/// tenant's quota, so their size and number are bounded here.
pub fn margayPinStaging(frame: &mut Frame<'_>, address: u64, len: usize) -> Result {
    const MOST_BYTES: usize = 2 << 20;
    const MOST_REGISTRATIONS: usize = 64;
    static REGISTERED: Mutex<Vec<u64>> = Mutex::new(Vec::new());

    let (driver, memory) = (frame.driver(), &frame.client.memory);
    if memory.registrant(address).is_some() {
        return Ok(());
    }
    let mut registered = REGISTERED.lock();
    registered.retain(|&start| memory.registrant(start).is_some());
    if len > MOST_BYTES || registered.len() >= MOST_REGISTRATIONS {
        return Err(Status::OUT_OF_MEMORY);
    }
    let _relaxed = Relaxed::new(driver);
    let start = memory.begin_registration(address, len, frame.context)?;
    // SAFETY: the range is the client's shared memory, and cannot be unmapped while it is registered.
    unsafe { driver.cuMemHostRegister_v2(start, len, flags::host_register::PORTABLE) }
        .inspect_err(|_| memory.end_registration(address))?;
    registered.push(address);
    Ok(())
}

pub fn margayUpload(
    frame: &mut Frame<'_>,
    destination: DevicePtr,
    bytes: &[u8],
    len: usize,
    stream: Stream,
    blocking: u32,
) -> Result {
    refuse_capture(frame, stream, blocking)?;
    frame.client.account.count_copy(frame.driver(), len);
    // SAFETY: outside a capture, the driver has consumed pageable memory when it returns.
    unsafe {
        upload(
            frame,
            destination,
            HostPtr::new(bytes.as_ptr()),
            len,
            stream,
            blocking.into(),
        )
    }
}

pub fn margayDownload(
    frame: &mut Frame<'_>,
    bytes: &mut [u8],
    len: usize,
    source: DevicePtr,
    stream: Stream,
    blocking: u32,
) -> Result {
    refuse_capture(frame, stream, blocking)?;
    frame.client.account.count_copy(frame.driver(), len);
    // SAFETY: outside a capture, the driver has filled pageable memory when it returns.
    unsafe {
        download(
            frame,
            HostPtr::new(bytes.as_mut_ptr()),
            source,
            len,
            stream,
            blocking.into(),
        )
    }
}

/// A captured copy would keep the address of this call's buffer. A blocking one cannot be captured.
pub(super) fn refuse_capture(frame: &Frame<'_>, stream: Stream, blocking: u32) -> Result {
    let mut status = CaptureStatus::NONE;
    if blocking == 0 {
        // SAFETY: the handle is the driver's, and the pointer is to a local.
        unsafe { frame.driver().cuStreamIsCapturing(stream, &mut status) }?;
    }
    if status == CaptureStatus::NONE {
        Ok(())
    } else {
        Err(Status::STREAM_CAPTURE_UNSUPPORTED)
    }
}

pub fn margayCopyBox(
    frame: &mut Frame<'_>,
    copy: &Memcpy3D,
    stream: Stream,
    blocking: u32,
) -> Result {
    let len = copy
        .width
        .saturating_mul(copy.height)
        .saturating_mul(copy.depth);
    frame.client.account.count_copy(frame.driver(), len);
    // SAFETY: decoding checked that each host side is the client's shared memory.
    with_box_present(frame, copy, (stream, blocking), || unsafe {
        match copy.source.context.is_null() && copy.destination.context.is_null() {
            true => in_form!(
                frame,
                stream,
                blocking,
                [cuMemcpy3D_v2, cuMemcpy3D_v2_ptds, cuMemcpy3DAsync_v2](copy)
            ),
            false => in_form!(
                frame,
                stream,
                blocking,
                [cuMemcpy3DPeer, cuMemcpy3DPeer_ptds, cuMemcpy3DPeerAsync](copy)
            ),
        }
    })
}

pub fn margayFill(
    frame: &mut Frame<'_>,
    fill: &MemsetNodeParams,
    stream: Stream,
    blocking: u32,
) -> Result {
    let &MemsetNodeParams {
        destination: at,
        pitch,
        value,
        element_size,
        width,
        height,
    } = fill;
    let [low, high, ..] = value.to_le_bytes();
    let half = u16::from_le_bytes([low, high]);
    // SAFETY: the driver checks that the range is memory that a device can reach.
    unsafe {
        match (element_size, (pitch, height) == (0, 1)) {
            (1, true) => in_form!(
                frame,
                stream,
                blocking,
                [cuMemsetD8_v2, cuMemsetD8_v2_ptds, cuMemsetD8Async](at, low, width)
            ),
            (2, true) => in_form!(
                frame,
                stream,
                blocking,
                [cuMemsetD16_v2, cuMemsetD16_v2_ptds, cuMemsetD16Async](at, half, width)
            ),
            (4, true) => in_form!(
                frame,
                stream,
                blocking,
                [cuMemsetD32_v2, cuMemsetD32_v2_ptds, cuMemsetD32Async](at, value, width)
            ),
            (1, false) => in_form!(
                frame,
                stream,
                blocking,
                [cuMemsetD2D8_v2, cuMemsetD2D8_v2_ptds, cuMemsetD2D8Async](
                    at, pitch, low, width, height
                )
            ),
            (2, false) => in_form!(
                frame,
                stream,
                blocking,
                [cuMemsetD2D16_v2, cuMemsetD2D16_v2_ptds, cuMemsetD2D16Async](
                    at, pitch, half, width, height
                )
            ),
            (4, false) => in_form!(
                frame,
                stream,
                blocking,
                [cuMemsetD2D32_v2, cuMemsetD2D32_v2_ptds, cuMemsetD2D32Async](
                    at, pitch, value, width, height
                )
            ),
            _ => Err(Status::INVALID_VALUE),
        }
    }
}
