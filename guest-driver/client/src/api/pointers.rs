//! Questions about addresses. The driver knows the worker's view, which is corrected here.

use margay_abi::PointerAttribute as A;
use margay_abi::*;

use margay_wire::sites::Site;

use super::host_memory::{expose, find_region};
use super::{given, require};
use crate::memory::{Region, RegionKind};
use crate::report::refuse;
use crate::session::{Session, session};
use crate::{forward, thread};

/// How many bytes an attribute's value has. The documentation leaves the width of a truth value
/// open, so it is as many as the driver overwrote of all ones.
fn width(attribute: A, value: u64) -> usize {
    match attribute {
        A::MEMORY_TYPE | A::DEVICE_ORDINAL | A::ACCESS_FLAGS => 4,
        A::SYNC_MEMOPS
        | A::IS_MANAGED
        | A::IS_LEGACY_CUDA_IPC_CAPABLE
        | A::MAPPED
        | A::IS_GPU_DIRECT_RDMA_CAPABLE
        | A::IS_HW_DECOMPRESS_CAPABLE => 8 - value.leading_ones() as usize / 8,
        _ if value == u64::MAX => 0,
        _ => 8,
    }
}

/// What a driver would say of pinned memory, for a region that no driver has been given.
fn describe_absent(session: &Session, region: &Region, attribute: A) -> Result<u64> {
    let narrow = |value: u32| u64::from(value) | u64::MAX << 32;
    Ok(match attribute {
        A::CONTEXT => region.context.0,
        A::BUFFER_ID => region.id,
        A::MEMORY_TYPE => MemoryType::HOST.0.into(),
        A::DEVICE_ORDINAL => session
            .registry
            .read()
            .context(region.context)?
            .device
            .cast_unsigned()
            .into(),
        A::ACCESS_FLAGS => Access::READWRITE.0.into(),
        A::MAPPED => narrow(1),
        A::SYNC_MEMOPS
        | A::IS_MANAGED
        | A::IS_LEGACY_CUDA_IPC_CAPABLE
        | A::IS_GPU_DIRECT_RDMA_CAPABLE
        | A::IS_HW_DECOMPRESS_CAPABLE => narrow(0),
        _ => require(attribute.name().is_some()).map(|()| 0)?,
    })
}

/// The program's view of an attribute of its host memory, given the worker's.
fn correct(
    region: &Region,
    own: u64,
    asked: u64,
    (attribute, strict): (A, bool),
    value: u64,
) -> Result<u64> {
    let is_managed = region.kind == RegionKind::Managed;
    Ok(match attribute {
        A::HOST_POINTER => own,
        // Runtimes ask this with everything else, to learn a pointer's kind. A remote kernel that
        // is given the address is still noticed, and one that finds it in memory faults.
        A::DEVICE_POINTER if !strict && region.kind == RegionKind::Pinned => own,
        A::DEVICE_POINTER => expose(region, own)?,
        A::BUFFER_ID if !session()?.channels.is_plain() => region.id,
        A::RANGE_START_ADDR if asked == own => region.range.start,
        A::RANGE_START_ADDR => region.shared,
        A::RANGE_SIZE => region.len() as u64,
        A::MEMORY_TYPE if is_managed => MemoryType::DEVICE.0.into(),
        A::IS_MANAGED if is_managed => value | 1,
        _ => value,
    })
}

/// # Safety
/// Each place must be writable for its attribute's value.
unsafe fn answer(address: DevicePtr, attributes: &[A], places: &[HostPtr], strict: bool) -> Result {
    let session = session()?;
    if attributes.contains(&A::P2P_TOKENS) {
        return Err(refuse(
            "CU_POINTER_ATTRIBUTE_P2P_TOKENS",
            "they are for the host's kernel drivers",
        ));
    }
    require(places.iter().all(|place| !place.is_null()))?;
    let region = find_region(address)?;
    let shared = match &region {
        Some((region, own)) => region.to_shared(*own),
        None if session.space.is_device(address) => address,
        // The worker might have something of its own there, and has nothing in the first page.
        None => address.min(1),
    };
    let mut values = vec![0; attributes.len()];
    let count = given(attributes.len().try_into().ok())?;
    let site = match &region {
        Some((region, _)) => Site::of(region.context.0),
        None => session
            .site_of_address(address)
            .unwrap_or_else(thread::site),
    };
    let absent = region
        .as_ref()
        .filter(|(region, _)| !region.is_pinned_at(site));
    if absent.is_none() {
        thread::at_site(site, || {
            forward::margayDescribePointer(shared, attributes, &mut values, count, strict.into())
        })?;
    }
    for ((&attribute, place), mut value) in attributes.iter().zip(places).zip(values) {
        if let Some((region, _)) = absent {
            value = describe_absent(session, region, attribute)?;
        } else if attribute == A::DEVICE_ORDINAL {
            let [own, _]: [Device; 2] = bytemuck::cast(value);
            value = session.channels.ordinal(site, own).cast_unsigned().into();
        }
        let value = region.as_ref().map_or(Ok(value), |(region, own)| {
            correct(region, *own, address, (attribute, strict), value)
        })?;
        // SAFETY: passed on to the caller.
        unsafe {
            place
                .cast::<u8>()
                .copy_from(value.to_le_bytes().as_ptr(), width(attribute, value))
        };
    }
    Ok(())
}

pub unsafe fn cuPointerGetAttribute(data: HostPtr, attribute: A, address: DevicePtr) -> Result {
    // SAFETY: passed on to the caller.
    unsafe { answer(address, &[attribute], &[data], true) }
}

pub unsafe fn cuPointerGetAttributes(
    _count: u32,
    attributes: Option<&[A]>,
    data: Option<&[HostPtr]>,
    address: DevicePtr,
) -> Result {
    // SAFETY: passed on to the caller.
    unsafe { answer(address, given(attributes)?, given(data)?, false) }
}

pub fn cuPointerSetAttribute(value: Option<&u32>, attribute: A, address: DevicePtr) -> Result {
    let shared = find_region(address)?.map_or(address, |(region, own)| region.to_shared(own));
    crate::copy::note_sync_memops(value != Some(&0));
    forward::cuPointerSetAttribute(value, attribute, shared)
}
