//! Device memory: plain, pooled, virtual, and shared with other processes.

use std::os::fd::{BorrowedFd, IntoRawFd, RawFd};

use margay_abi::*;
use margay_wire::sites::Site;

use super::contexts::synchronize;
use super::{given, require};
use crate::memory::{RegionKind, Settled};
use crate::report::{refuse, say_once};
use crate::session::session;
use crate::{forward, thread};

/// Notes new device memory that ends with `context`, or with none if that is null.
fn note(address: DevicePtr, len: usize, context: Context) -> Result {
    let session = session()?;
    session.space.claim_for_device(address, len)?;
    session
        .registry
        .write()
        .device_ranges
        .insert(address, len, [context.0, 0]);
    Ok(())
}

/// Notes memory that another process allocated, whose length only the driver knows.
fn note_imported(address: DevicePtr, context: Context) -> Result {
    let (mut base, mut len) = (0, 0);
    forward::cuMemGetAddressRange_v2((&mut base).into(), (&mut len).into(), address)?;
    note(base, len, context)
}

/// Runs a call that frees memory. The memory is forgotten first, because another thread may be
/// given the same address before the call has returned.
fn free(address: DevicePtr, call: impl FnOnce() -> Result) -> Result {
    session()?.registry.write().device_ranges.remove(address);
    call()
}

pub fn cuMemAlloc_v2(address: Out<'_, DevicePtr>, len: usize) -> Result {
    forward::cuMemAlloc_v2(address, len)?;
    note(address.get()?, len, thread::context())
}

pub fn cuMemAllocPitch_v2(
    address: Out<'_, DevicePtr>,
    pitch: Out<'_, usize>,
    width: usize,
    height: usize,
    element_size: u32,
) -> Result {
    forward::cuMemAllocPitch_v2(address, pitch, width, height, element_size)?;
    note(
        address.get()?,
        pitch.get()?.saturating_mul(height),
        thread::context(),
    )
}

pub fn cuMemFree_v2(address: DevicePtr) -> Result {
    let session = session()?;
    let managed = session
        .registry
        .read()
        .host_regions
        .starting_at(address, RegionKind::Managed);
    match managed {
        Some(region) => region.release(session),
        None if address != 0 && !session.space.is_device(address) => Err(Status::INVALID_VALUE),
        None => free(address, || {
            synchronize(|| forward::cuMemFree_v2(address).and(Ok(Settled::NOTHING)))
        }),
    }
}

pub fn cuMemGetAddressRange_v2(
    base: Out<'_, DevicePtr>,
    len: Out<'_, usize>,
    address: DevicePtr,
) -> Result {
    let registry = session()?.registry.read();
    let Some((region, own)) = registry.host_regions.find(address) else {
        drop(registry);
        return forward::cuMemGetAddressRange_v2(base, len, address);
    };
    base.offer(if own == address {
        region.range.start
    } else {
        region.shared
    });
    len.offer(region.len());
    Ok(())
}

pub fn cuIpcOpenMemHandle_v2(
    address: Out<'_, DevicePtr>,
    handle: IpcMemHandle,
    flags: u32,
) -> Result {
    forward::cuIpcOpenMemHandle_v2(address, handle, flags)?;
    note_imported(address.get()?, thread::context())
}

pub fn cuIpcCloseMemHandle(address: DevicePtr) -> Result {
    free(address, || forward::cuIpcCloseMemHandle(address))
}

pub fn cuMemAddressReserve(
    address: Out<'_, DevicePtr>,
    len: usize,
    alignment: usize,
    hint: DevicePtr,
    flags: u64,
) -> Result {
    let session = session()?;
    // Elsewhere the program may have the address in use. A hint may be ignored.
    let hint = if session.space.is_device(hint) {
        hint
    } else {
        hint % margay_wire::window::PAGE_SIZE as u64
    };
    forward::cuMemAddressReserve(address, len, alignment, hint, flags)?;
    session.space.claim_for_device(address.get()?, len)
}

pub fn cuMemUnmap(address: DevicePtr, len: usize) -> Result {
    session()?
        .registry
        .write()
        .device_ranges
        .remove_range(address, len);
    forward::cuMemUnmap(address, len)
}

pub fn cuMemSetAccess(
    address: DevicePtr,
    len: usize,
    access: Option<&[AccessDesc]>,
    count: usize,
) -> Result {
    let session = session()?;
    session
        .registry
        .write()
        .device_ranges
        .remove_range(address, len);
    forward::cuMemSetAccess(address, len, access, count)?;
    let Some((context, id)) = session.registry.read().active_context() else {
        return Ok(());
    };
    let own = AccessDesc {
        location: Location {
            kind: LocationType::DEVICE,
            id,
        },
        access: Access::READWRITE,
    };
    if given(access)?.contains(&own) {
        note(address, len, context)
    } else {
        Ok(())
    }
}

/// Notes a stream-ordered allocation. A captured one exists only while its graph says so.
fn note_ordered(address: DevicePtr, len: usize) -> Result {
    let session = session()?;
    if session.registry.read().captures.is_empty() {
        return note(address, len, thread::context());
    }
    session.registry.write().has_graph_memory = true;
    session.space.claim_for_device(address, len)
}

pub fn cuMemAllocAsync(address: Out<'_, DevicePtr>, len: usize, stream: Stream) -> Result {
    forward::cuMemAllocAsync(address, len, stream)?;
    note_ordered(address.get()?, len)
}

pub fn cuMemAllocFromPoolAsync(
    address: Out<'_, DevicePtr>,
    len: usize,
    pool: MemPool,
    stream: Stream,
) -> Result {
    forward::cuMemAllocFromPoolAsync(address, len, pool, stream)?;
    note_ordered(address.get()?, len)
}

pub fn cuMemFreeAsync(address: DevicePtr, stream: Stream) -> Result {
    free(address, || forward::cuMemFreeAsync(address, stream))
}

pub fn cuMemPoolImportPointer(
    address: Out<'_, DevicePtr>,
    pool: MemPool,
    handle: Option<&PoolPointerHandle>,
) -> Result {
    forward::cuMemPoolImportPointer(address, pool, handle)?;
    // No device may have access yet, so copies are left to ask.
    let mut len = [0];
    forward::margayDescribePointer(
        address.get()?,
        &[PointerAttribute::RANGE_SIZE],
        &mut len,
        1,
        1,
    )?;
    session()?
        .space
        .claim_for_device(address.get()?, HostPtr::at(len[0]).0)
}

/// The first three settings of a pool are `int`s, and the rest are 64 bits wide.
fn is_narrow(attribute: PoolAttribute) -> bool {
    attribute.0 < PoolAttribute::RELEASE_THRESHOLD.0
}

pub unsafe fn cuMemPoolSetAttribute(
    pool: MemPool,
    attribute: PoolAttribute,
    value: HostPtr,
) -> Result {
    require(attribute.name().is_some())?;
    // SAFETY: passed on to the caller.
    let value = unsafe {
        if is_narrow(attribute) {
            value.read::<u32>()?.into()
        } else {
            value.read()?
        }
    };
    forward::margaySetPoolAttribute(pool, attribute, value)
}

pub unsafe fn cuMemPoolGetAttribute(
    pool: MemPool,
    attribute: PoolAttribute,
    value: HostPtr,
) -> Result {
    let mut word = 0;
    forward::margayGetPoolAttribute(pool, attribute, &mut word)?;
    // SAFETY: passed on to the caller.
    unsafe {
        if is_narrow(attribute) {
            value.write(bytemuck::cast::<u64, [u32; 2]>(word)[0])
        } else {
            value.write(word)
        }
    }
}

fn require_descriptor(kind: ShareableType) -> Result {
    match kind {
        ShareableType::POSIX_FILE_DESCRIPTOR => Ok(()),
        ShareableType::FABRIC => Err(refuse(
            "sharing memory by a fabric handle",
            "use a file descriptor",
        )),
        _ => Err(Status::INVALID_VALUE),
    }
}

/// # Safety
/// `shareable` must be null or writable for an `int`.
unsafe fn export(
    shareable: HostPtr,
    kind: ShareableType,
    site: Site,
    call: impl FnOnce(&mut u64) -> Result,
) -> Result {
    require_descriptor(kind).and(require(!shareable.is_null()))?;
    let mut ticket = 0;
    call(&mut ticket)?;
    let fd = session()?
        .link()
        .export(site.mark(ticket))
        .map_err(|error| {
            say_once(format!(
                "cannot make a descriptor for shared memory: {error}"
            ));
            Status::OPERATING_SYSTEM
        })?;
    // SAFETY: passed on to the caller.
    unsafe { shareable.write(fd.into_raw_fd()) }
}

/// Makes a call with the ticket for a descriptor that the program passed in place of a pointer.
fn import(shareable: HostPtr, kind: ShareableType, call: impl FnOnce(u64) -> Result) -> Result {
    require_descriptor(kind)?;
    let fd = given(RawFd::try_from(shareable.0).ok())?;
    // SAFETY: it is not -1, and is only passed to the kernel, which refuses one that is not open.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    let ticket = given(session()?.link().import(fd).ok())?;
    // A hub marks the ticket with the site that took the descriptor.
    thread::at_site(Site::of(ticket), || call(Site::FIRST.mark(ticket)))
}

pub unsafe fn cuMemExportToShareableHandle(
    shareable: HostPtr,
    allocation: Allocation,
    kind: ShareableType,
    flags: u64,
) -> Result {
    // SAFETY: passed on to the caller.
    unsafe {
        export(shareable, kind, Site::of(allocation.0), |ticket| {
            forward::margayExportAllocation(ticket, allocation, flags)
        })
    }
}

pub fn cuMemImportFromShareableHandle(
    allocation: Out<'_, Allocation>,
    shareable: HostPtr,
    kind: ShareableType,
) -> Result {
    let mut imported = allocation.require().map(|_| Allocation::NULL)?;
    import(shareable, kind, |ticket| {
        forward::margayImportAllocation(&mut imported, ticket)
    })?;
    allocation.set(imported)
}

pub unsafe fn cuMemPoolExportToShareableHandle(
    shareable: HostPtr,
    pool: MemPool,
    kind: ShareableType,
    flags: u64,
) -> Result {
    // SAFETY: passed on to the caller.
    unsafe {
        export(shareable, kind, Site::of(pool.0), |ticket| {
            forward::margayExportPool(ticket, pool, flags)
        })
    }
}

pub fn cuMemPoolImportFromShareableHandle(
    pool: Out<'_, MemPool>,
    shareable: HostPtr,
    kind: ShareableType,
    flags: u64,
) -> Result {
    let mut imported = pool.require().map(|_| MemPool::NULL)?;
    import(shareable, kind, |ticket| {
        forward::margayImportPool(&mut imported, ticket, flags)
    })?;
    pool.set(imported)
}
