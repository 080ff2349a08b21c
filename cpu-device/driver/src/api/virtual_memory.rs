//! The virtual memory API.

use margay_abi::*;

use crate::check::{ensure, given, valid};
use crate::memory::virtual_memory::{self, ALLOCATIONS, GRANULARITY, Physical};
use crate::memory::{device_for, space};

/// The address is only a hint, and is not taken.
pub fn cuMemAddressReserve(
    address: Out<DevicePtr>,
    len: usize,
    alignment: usize,
    hint: DevicePtr,
    flags: u64,
) -> Result {
    valid(flags == 0 && hint.is_multiple_of(crate::memory::mapping::page_size() as u64))?;
    address
        .require()?
        .set(virtual_memory::reserve(len, alignment)?);
    Ok(())
}

pub fn cuMemAddressFree(address: DevicePtr, len: usize) -> Result {
    virtual_memory::unreserve(address, len)
}

pub fn cuMemCreate(
    created: Out<Allocation>,
    len: usize,
    properties: Option<&AllocationProperties>,
    flags: u64,
) -> Result {
    valid(flags == 0)?;
    created
        .require()?
        .set(Physical::create(len, given(properties)?)?);
    Ok(())
}

pub fn cuMemRelease(allocation: Allocation) -> Result {
    ALLOCATIONS.get(allocation)?.release()
}

pub fn cuMemMap(
    address: DevicePtr,
    len: usize,
    offset: usize,
    allocation: Allocation,
    flags: u64,
) -> Result {
    valid(flags == 0)?;
    ensure(offset == 0, Status::NOT_SUPPORTED)?;
    virtual_memory::map(address, len, ALLOCATIONS.get(allocation)?)
}

pub fn cuMemUnmap(address: DevicePtr, len: usize) -> Result {
    virtual_memory::unmap(address, len)
}

pub fn cuMemSetAccess(
    address: DevicePtr,
    len: usize,
    changes: Option<&[AccessDesc]>,
    count: usize,
) -> Result {
    valid(count > 0)?;
    let mappings = virtual_memory::mappings(address, len)?;
    mappings
        .iter()
        .try_for_each(|block| given(block.view())?.access.apply(given(changes)?))
}

pub fn cuMemGetAccess(flags: Out<u64>, location: Option<&Location>, address: DevicePtr) -> Result {
    let block = given(space::find(address))?;
    flags.set(given(block.view())?.access.at(*given(location)?)?.0.into())
}

pub fn cuMemGetAllocationGranularity(
    granularity: Out<usize>,
    properties: Option<&AllocationProperties>,
    option: u32,
) -> Result {
    let properties = given(properties)?;
    device_for(properties.kind, properties.location, properties.shareable)?;
    valid(option <= flags::granularity::RECOMMENDED)?;
    granularity.set(GRANULARITY)
}

pub fn cuMemGetAllocationPropertiesFromHandle(
    properties: Out<AllocationProperties>,
    allocation: Allocation,
) -> Result {
    properties.set(ALLOCATIONS.get(allocation)?.properties)
}

pub fn cuMemRetainAllocationHandle(allocation: Out<Allocation>, address: DevicePtr) -> Result {
    let block = given(space::find(address))?;
    allocation
        .require()?
        .set(given(block.view())?.physical.retain());
    Ok(())
}
