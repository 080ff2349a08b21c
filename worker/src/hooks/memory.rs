//! Pinning, questions about addresses, pools, and shareable descriptors.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use margay_abi::flags::host_register;
use margay_abi::*;
use margay_wire::changes::write_changes;
use margay_wire::window::holds;

use super::contexts::switch_to;
use crate::frame::{Frame, raw, raw_mut};
use crate::marshal::require_device_memory;
use crate::output;
use crate::quota::{Item, Owner};
use crate::visit::Relaxed;

const FILE_DESCRIPTOR: ShareableType = ShareableType::POSIX_FILE_DESCRIPTOR;

pub fn margayPin(frame: &mut Frame<'_>, address: u64, len: usize) -> Result {
    let (driver, memory) = (frame.driver(), &frame.client.memory);
    // A remote client's memory was charged when it was mapped.
    let is_remote = frame.client.carrier.get().is_some();
    let charge = (frame.client.account).pin(if is_remote { 0 } else { len as u64 })?;
    // Its replicas are registered when they are first named, which may be in a capture.
    let _relaxed = is_remote.then(|| Relaxed::new(driver));
    let start = memory.begin_registration(address, len, frame.context)?;
    // SAFETY: the range is the client's shared memory, and cannot be unmapped while it is registered.
    let registered = unsafe {
        driver.cuMemHostRegister_v2(
            start,
            len,
            host_register::PORTABLE | host_register::DEVICEMAP,
        )
    };
    registered.inspect_err(|_| memory.end_registration(address))?;
    frame
        .client
        .holdings
        .keep(Item::Pinned(address), charge, Owner::Context(frame.context));
    let mut seen_by_kernels = 0;
    // SAFETY: the pointer is to a local.
    let outcome = unsafe { driver.cuMemHostGetDevicePointer_v2(&mut seen_by_kernels, start, 0) };
    if outcome.is_err() || seen_by_kernels != address {
        margayUnpin(frame, address)?;
        outcome?;
        output::tell(
            "this GPU gives pinned memory another address in kernels, and Margay needs the same one",
        );
        return Err(Status::NOT_SUPPORTED);
    }
    Ok(())
}

pub fn margayUnpin(frame: &mut Frame<'_>, address: u64) -> Result {
    let registrant = frame
        .client
        .memory
        .registrant(address)
        .ok_or(Status::HOST_MEMORY_NOT_REGISTERED)?;
    if registrant != frame.context {
        switch_to(frame, frame.objects().handle(registrant)?)?;
    }
    // SAFETY: this is the start of a registered range.
    unsafe { frame.driver().cuMemHostUnregister(HostPtr::at(address)) }?;
    frame.client.holdings.unpin(address);
    frame.client.memory.end_registration(address);
    Ok(())
}

/// Each value starts as all ones, so that the client can tell how many bytes the driver wrote.
pub fn margayDescribePointer(
    frame: &mut Frame<'_>,
    address: DevicePtr,
    attributes: &[PointerAttribute],
    values: &mut [u64],
    count: u32,
    strict: u32,
) -> Result {
    let fits_a_word = |attribute: &PointerAttribute| {
        attribute.name().is_some() && *attribute != PointerAttribute::P2P_TOKENS
    };
    if !attributes.iter().all(fits_a_word) {
        return Err(Status::INVALID_VALUE);
    }
    values.fill(u64::MAX);
    let places: Vec<_> = values
        .iter_mut()
        .map(|value| HostPtr::new(std::ptr::from_mut(value)))
        .collect();
    // SAFETY: there is a place for each attribute, as long as its value.
    unsafe {
        match (attributes, strict) {
            (&[attribute], 1) => frame
                .driver()
                .cuPointerGetAttribute(places[0], attribute, address),
            _ => frame.driver().cuPointerGetAttributes(
                count,
                attributes.as_ptr(),
                places.as_ptr(),
                address,
            ),
        }
    }?;
    for (&attribute, value) in attributes.iter().zip(values) {
        match attribute {
            PointerAttribute::CONTEXT => {
                *value = frame.objects().id(Context(*value)).unwrap_or_default().0
            }
            PointerAttribute::MEMPOOL_HANDLE if *value != u64::MAX => {
                *value = frame.objects().reveal(MemPool(*value), [0, 0]).0
            }
            _ => {}
        }
    }
    Ok(())
}

pub fn cuPointerSetAttribute(
    frame: &mut Frame<'_>,
    value: Option<&u32>,
    attribute: PointerAttribute,
    address: DevicePtr,
) -> Result {
    if attribute != PointerAttribute::SYNC_MEMOPS {
        return Err(Status::INVALID_VALUE);
    }
    // SAFETY: that attribute's value is no longer than this one.
    unsafe {
        frame
            .driver()
            .cuPointerSetAttribute(raw(value), attribute, address)
    }
}

/// A pointer to a module's managed variable, which lives in this process.
fn managed(frame: &Frame<'_>, address: DevicePtr, len: usize) -> Result<*mut u8> {
    let ask = |attribute| {
        let mut value = 0_u64;
        // SAFETY: each attribute asked for fits the local.
        unsafe {
            frame
                .driver()
                .cuPointerGetAttribute(HostPtr::new(&raw mut value), attribute, address)
        }
        .map(|()| value)
    };
    let start = ask(PointerAttribute::RANGE_START_ADDR)?;
    let allocation = start..start.saturating_add(ask(PointerAttribute::RANGE_SIZE)?);
    let is_managed = ask(PointerAttribute::IS_MANAGED)? != 0 && holds(&allocation, address, len);
    is_managed
        .then(|| HostPtr::at(address).cast())
        .ok_or(Status::INVALID_VALUE)
}

pub fn margayReadManaged(
    frame: &mut Frame<'_>,
    bytes: &mut [u8],
    len: usize,
    source: DevicePtr,
) -> Result {
    // SAFETY: the host may read managed memory, and the range was checked.
    unsafe { managed(frame, source, len)?.copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
    Ok(())
}

/// Writes only the bytes that differ from `before`: a kernel may be writing the others.
pub fn margayWriteManaged(
    frame: &mut Frame<'_>,
    destination: DevicePtr,
    bytes: &[u8],
    before: &[u8],
    len: usize,
) -> Result {
    let start = managed(frame, destination, len)?;
    // SAFETY: the host may write managed memory, and the range was checked.
    unsafe { write_changes(bytes, before, HostPtr::new(start)) };
    Ok(())
}

/// Has the driver make a descriptor, and keeps it for the control socket to hand over.
fn export(frame: &Frame<'_>, make: impl FnOnce(HostPtr) -> Result) -> Result<u64> {
    let mut fd: RawFd = -1;
    make(HostPtr::new(&raw mut fd))?;
    // SAFETY: the driver has just opened it for its caller.
    frame
        .client
        .tickets
        .leave(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn import(frame: &Frame<'_>, ticket: u64, open: impl FnOnce(HostPtr) -> Result) -> Result {
    let fd = frame.client.tickets.take(ticket)?;
    open(HostPtr(fd.as_raw_fd().cast_unsigned() as usize))
}

pub fn margayExportAllocation(
    frame: &mut Frame<'_>,
    ticket: &mut u64,
    allocation: Allocation,
    flags: u64,
) -> Result {
    // SAFETY: the handle is the driver's, and `place` takes a descriptor.
    *ticket = export(frame, |place| unsafe {
        frame
            .driver()
            .cuMemExportToShareableHandle(place, allocation, FILE_DESCRIPTOR, flags)
    })?;
    super::allocations::note_export(frame, allocation);
    Ok(())
}

pub fn margayImportAllocation(
    frame: &mut Frame<'_>,
    allocation: &mut Allocation,
    ticket: u64,
) -> Result {
    // SAFETY: the pointer is to a local, and the descriptor is open.
    import(frame, ticket, |fd| unsafe {
        frame
            .driver()
            .cuMemImportFromShareableHandle(allocation, fd, FILE_DESCRIPTOR)
    })
}

pub fn margayExportPool(
    frame: &mut Frame<'_>,
    ticket: &mut u64,
    pool: MemPool,
    flags: u64,
) -> Result {
    // SAFETY: the handle is the driver's, and `place` takes a descriptor.
    *ticket = export(frame, |place| unsafe {
        frame
            .driver()
            .cuMemPoolExportToShareableHandle(place, pool, FILE_DESCRIPTOR, flags)
    })?;
    Ok(())
}

pub fn margayImportPool(
    frame: &mut Frame<'_>,
    pool: &mut MemPool,
    ticket: u64,
    flags: u64,
) -> Result {
    // SAFETY: the pointer is to a local, and the descriptor is open.
    import(frame, ticket, |fd| unsafe {
        frame
            .driver()
            .cuMemPoolImportFromShareableHandle(pool, fd, FILE_DESCRIPTOR, flags)
    })
}

pub fn margayGetPoolAttribute(
    frame: &mut Frame<'_>,
    pool: MemPool,
    attribute: PoolAttribute,
    value: &mut u64,
) -> Result {
    attribute.name().ok_or(Status::INVALID_VALUE)?;
    // SAFETY: the handle is the driver's, and every known attribute fits a word.
    unsafe {
        frame.driver().cuMemPoolGetAttribute(
            pool,
            attribute,
            HostPtr::new(std::ptr::from_mut(value)),
        )
    }
}

pub fn margaySetPoolAttribute(
    frame: &mut Frame<'_>,
    pool: MemPool,
    attribute: PoolAttribute,
    value: u64,
) -> Result {
    attribute.name().ok_or(Status::INVALID_VALUE)?;
    // SAFETY: the handle is the driver's, and every known attribute fits a word.
    unsafe {
        frame
            .driver()
            .cuMemPoolSetAttribute(pool, attribute, HostPtr::new(&value))
    }
}

pub fn cuMemGetDefaultMemPool(
    frame: &mut Frame<'_>,
    pool: Option<&mut MemPool>,
    location: Option<&Location>,
    kind: AllocationType,
) -> Result {
    require_device_memory(location.ok_or(Status::INVALID_VALUE)?, kind)?;
    // SAFETY: the pointers are null or to locals.
    unsafe {
        frame
            .driver()
            .cuMemGetDefaultMemPool(raw_mut(pool), raw(location), kind)
    }
}

pub fn cuMemGetMemPool(
    frame: &mut Frame<'_>,
    pool: Option<&mut MemPool>,
    location: Option<&Location>,
    kind: AllocationType,
) -> Result {
    require_device_memory(location.ok_or(Status::INVALID_VALUE)?, kind)?;
    // SAFETY: the pointers are null or to locals.
    unsafe {
        frame
            .driver()
            .cuMemGetMemPool(raw_mut(pool), raw(location), kind)
    }
}
