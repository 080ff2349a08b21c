//! Stream-ordered allocation, and pools.

use std::sync::Arc;

use margay_abi::*;

use crate::check::{convert, ensure, given, valid};
use crate::graph::{Operation, capture};
use crate::memory::device_for;
use crate::memory::graph_memory::GraphAllocation;
use crate::memory::pool::{self, Origin, POOLS, Pool};
use crate::memory::space::{self, Kind};
use crate::{caller, device, stream};

fn allocate(
    address: Out<DevicePtr>,
    len: usize,
    pool: &Arc<Pool>,
    stream: &stream::Stream,
) -> Result {
    address.set(0)?;
    if len == 0 {
        return Ok(());
    }
    let captured = capture::intercept(stream, |graph| {
        let location = Location {
            kind: LocationType::DEVICE,
            id: pool.device.ordinal,
        };
        let properties = PoolProperties {
            kind: AllocationType::PINNED,
            location,
            ..Default::default()
        };
        let allocation = GraphAllocation::new(graph.id, len, properties, &pool.access.describe())?;
        address.set(allocation.address())?;
        Ok(Operation::Allocate(allocation))
    })?;
    if captured {
        Ok(())
    } else {
        address.set(pool.allocate(len, stream)?)
    }
}

pub fn cuMemAllocAsync(address: Out<DevicePtr>, len: usize, stream: Stream) -> Result {
    let stream = stream::get(stream)?;
    allocate(
        address,
        len,
        &Pool::current_of(stream.context.device),
        &stream,
    )
}

pub fn cuMemAllocFromPoolAsync(
    address: Out<DevicePtr>,
    len: usize,
    pool: MemPool,
    stream: Stream,
) -> Result {
    allocate(address, len, &POOLS.get(pool)?, &*stream::get(stream)?)
}

pub fn cuMemFreeAsync(address: DevicePtr, stream: Stream) -> Result {
    let stream = stream::get(stream)?;
    if address == 0
        || capture::intercept(&stream, |_| {
            Ok(Operation::Free(GraphAllocation::at(address)?))
        })?
    {
        return Ok(());
    }
    let block = given(space::starting_at(address))?;
    match &block.kind {
        Kind::Pooled(member) => member.pool.free(&block, stream.mark(|| ())),
        Kind::Graph(_) => {
            let allocation = GraphAllocation::at(address)?;
            allocation
                .clone()
                .free(stream.mark(move || drop(allocation)))
        }
        Kind::Allocated(_) => {
            valid(
                !block
                    .retired
                    .swap(true, std::sync::atomic::Ordering::AcqRel),
            )?;
            let listed = space::Listed(block.clone());
            stream.mark(move || drop(listed));
            Ok(())
        }
        _ => Err(Status::INVALID_VALUE),
    }
}

pub fn cuMemPoolCreate(created: Out<MemPool>, properties: Option<&PoolProperties>) -> Result {
    created
        .require()?
        .set(Pool::create(given(properties)?)?.handle);
    Ok(())
}

pub fn cuMemPoolDestroy(pool: MemPool) -> Result {
    POOLS.get(pool)?.destroy()
}

pub fn cuMemPoolTrimTo(pool: MemPool, keep: usize) -> Result {
    POOLS.get(pool)?.trim_to(keep);
    Ok(())
}

pub fn cuMemPoolSetAttribute(pool: MemPool, attribute: PoolAttribute, value: HostPtr) -> Result {
    valid(attribute.name().is_some())?;
    let value = if pool::is_policy(attribute) {
        caller::read::<u32>(value)?.into()
    } else {
        caller::read(value)?
    };
    POOLS.get(pool)?.set(attribute, value)
}

pub fn cuMemPoolGetAttribute(pool: MemPool, attribute: PoolAttribute, place: HostPtr) -> Result {
    let value = POOLS.get(pool)?.get(attribute)?;
    if pool::is_policy(attribute) {
        caller::write::<u32>(place, convert(value)?)
    } else {
        caller::write(place, value)
    }
}

pub fn cuMemPoolSetAccess(pool: MemPool, changes: Option<&[AccessDesc]>, _count: usize) -> Result {
    let (pool, changes) = (POOLS.get(pool)?, given(changes)?);
    let locks_owner_out = |change: &AccessDesc| {
        change.location.id == pool.device.ordinal && change.access != Access::READWRITE
    };
    ensure(!changes.iter().any(locks_owner_out), Status::INVALID_DEVICE)?;
    pool.access.apply(changes)
}

pub fn cuMemPoolGetAccess(
    access: Out<Access>,
    pool: MemPool,
    location: Option<&Location>,
) -> Result {
    access.set(POOLS.get(pool)?.access.at(*given(location)?)?)
}

pub fn cuDeviceSetMemPool(ordinal: Device, pool: MemPool) -> Result {
    let (device, pool) = (device::get(ordinal)?, POOLS.get(pool)?);
    valid(pool.device.ordinal == ordinal && pool.origin != Origin::Imported)?;
    *device.current_pool.lock() = pool.handle;
    Ok(())
}

pub fn cuDeviceGetMemPool(pool: Out<MemPool>, ordinal: Device) -> Result {
    pool.set(Pool::current_of(device::get(ordinal)?).handle)
}

pub fn cuDeviceGetDefaultMemPool(pool: Out<MemPool>, ordinal: Device) -> Result {
    pool.set(Pool::default_of(device::get(ordinal)?).handle)
}

fn ordinal_at(location: Option<&Location>, kind: AllocationType) -> Result<Device> {
    Ok(device_for(kind, *given(location)?, ShareableType::NONE)?.ordinal)
}

pub fn cuMemGetDefaultMemPool(
    pool: Out<MemPool>,
    location: Option<&Location>,
    kind: AllocationType,
) -> Result {
    cuDeviceGetDefaultMemPool(pool, ordinal_at(location, kind)?)
}

pub fn cuMemGetMemPool(
    pool: Out<MemPool>,
    location: Option<&Location>,
    kind: AllocationType,
) -> Result {
    cuDeviceGetMemPool(pool, ordinal_at(location, kind)?)
}

pub fn cuMemSetMemPool(location: Option<&Location>, kind: AllocationType, pool: MemPool) -> Result {
    cuDeviceSetMemPool(ordinal_at(location, kind)?, pool)
}
