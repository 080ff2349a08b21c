//! Clears new device memory, which the driver's manual does not promise to do.
//!
//! It is cleared when it is handed out, because a worker that is killed could not clear it at the end.

use margay_abi::*;

use super::arrays;
use crate::client::Client;
use crate::visit::{Relaxed, Visit};

/// The most zeros that one copy to an array carries.
const SLAB_BYTES: usize = 16 << 20;

/// Runs work in a stream that waits for nothing of the client's, and waits for it.
fn apart(driver: &Driver, queue: impl FnOnce(Stream) -> Result) -> Result {
    let (_relaxed, mut stream) = (Relaxed::new(driver), Stream::NULL);
    // SAFETY: the pointer is to a local, and the stream is this function's own.
    unsafe {
        driver.cuStreamCreate(&mut stream, flags::stream::NON_BLOCKING)?;
        let outcome = queue(stream).and(driver.cuStreamSynchronize(stream));
        outcome.and(driver.cuStreamDestroy_v2(stream))
    }
}

/// Clears a new allocation of the current context.
pub fn linear(driver: &Driver, address: DevicePtr, len: usize) -> Result {
    // SAFETY: the range is device memory.
    apart(driver, |stream| unsafe {
        driver.cuMemsetD8Async(address, 0, len, stream)
    })
}

/// Clears a new array of the current context.
pub fn array(driver: &Driver, array: Array) -> Result {
    let mut shape = Array3DDescriptor::default();
    // SAFETY: the handle is the driver's, and the pointer is to a local.
    unsafe { driver.cuArray3DGetDescriptor_v2(&mut shape, array) }?;
    let Some(element) = arrays::element_bytes(&shape).filter(|_| arrays::is_backed(&shape)) else {
        return Ok(());
    };
    let (width, height, depth) = (
        shape.width * element,
        shape.height.max(1),
        shape.depth.max(1),
    );
    let rows = (SLAB_BYTES / width.max(1)).clamp(1, height);
    let zeros = vec![0_u8; width * rows];
    let slabs = (0..depth).flat_map(|z| (0..height).step_by(rows).map(move |y| (y, z)));
    apart(driver, |stream| {
        for (y, z) in slabs {
            let copy = Memcpy3D {
                source: CopySide {
                    memory: MemoryType::HOST,
                    host: HostPtr::new(zeros.as_ptr()),
                    pitch: width,
                    height: rows,
                    ..CopySide::default()
                },
                destination: CopySide {
                    memory: MemoryType::ARRAY,
                    array,
                    y,
                    z,
                    ..CopySide::default()
                },
                width,
                height: rows.min(height - y),
                depth: 1,
            };
            // SAFETY: the zeros are as many as the copy reads, and outlast the stream.
            unsafe { driver.cuMemcpy3DAsync_v2(&copy, stream) }?;
        }
        Ok(())
    })
}

/// Clears each level of a new mipmapped array.
pub fn mipmap(driver: &Driver, mipmap: MipmappedArray, levels: u32) -> Result {
    for index in 0..levels.max(1) {
        let mut level = Array::NULL;
        // SAFETY: the handle is the driver's, and the pointer is to a local.
        match unsafe { driver.cuMipmappedArrayGetLevel(&mut level, mipmap, index) } {
            // The driver makes no more levels than the size allows.
            Err(Status::INVALID_VALUE) if index > 0 => break,
            outcome => outcome.and_then(|()| array(driver, level))?,
        }
    }
    Ok(())
}

/// Clears new physical memory through a mapping of its own.
pub fn physical(client: &Client, allocation: Allocation, len: usize, location: Location) -> Result {
    let (driver, mut address) = (&client.driver, 0);
    let access = AccessDesc {
        location,
        access: Access::READWRITE,
    };
    // SAFETY: the handle is the driver's, the pointers are to locals, and the range is this function's own.
    on_device(client, location.id, || unsafe {
        driver.cuMemAddressReserve(&mut address, len, 0, 0, 0)?;
        let outcome = driver
            .cuMemMap(address, len, 0, allocation, 0)
            .and_then(|()| {
                let opened = driver.cuMemSetAccess(address, len, &access, 1);
                let outcome = opened.and_then(|()| linear(driver, address, len));
                outcome.and(driver.cuMemUnmap(address, len))
            });
        outcome.and(driver.cuMemAddressFree(address, len))
    })
}

/// Does work in a context of a device, which the virtual memory API does not need its caller to have.
pub(super) fn on_device(client: &Client, device: Device, work: impl FnOnce() -> Result) -> Result {
    let (driver, mut current, mut primary) = (&client.driver, 0, Context::NULL);
    let _relaxed = Relaxed::new(driver);
    // SAFETY: the pointers are to locals, and the release undoes the retain.
    unsafe {
        if driver.cuCtxGetDevice(&mut current).is_ok() && current == device {
            return work();
        }
        let _primaries = client.primaries.lock();
        driver.cuDevicePrimaryCtxRetain(&mut primary, device)?;
        let outcome = Visit::to(driver, primary).and_then(|_visit| work());
        outcome.and(driver.cuDevicePrimaryCtxRelease_v2(device))
    }
}
