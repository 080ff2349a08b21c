//! Device memory, and pinned and registered host memory.

use std::sync::Arc;

use margay_abi::flags::{host_alloc, host_register};
use margay_abi::*;

use crate::check::{given, known_flags, valid};
use crate::device::TEXTURE_ALIGNMENT;
use crate::graph::capture;
use crate::memory::graph_memory::GraphAllocation;
use crate::memory::mapping::{self, Mapping};
use crate::memory::pool;
use crate::memory::space::{self, Block, Kind, Residence};
use crate::{context, output};

pub fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Result {
    let device = context::current()?.device;
    free.offer(device.free_bytes());
    total.offer(device.total_bytes);
    Ok(())
}

/// Allocates memory that ends with the current context.
pub(super) fn allocate(len: usize, kind: Kind) -> Result<DevicePtr> {
    let context = context::current()?;
    capture::forbid_unsafe_call()?;
    valid(len > 0)?;
    let budget = matches!(kind, Kind::Allocated(_)).then_some(context.device);
    if budget.is_some_and(|device| device.free_bytes() < len) {
        pool::release_unused();
    }
    let block = Block::of(Mapping::zeroed(len, budget)?, len, kind, context.device);
    Ok(space::insert(block.owned_by(&context)).start)
}

/// Waits for the work that may use a block, as a GPU's driver does, and forgets the block.
fn release(address: DevicePtr, is_right_kind: impl Fn(&Kind) -> bool) -> Result {
    let current = context::current()?;
    capture::forbid_unsafe_call()?;
    let block = given(space::starting_at(address).filter(|block| is_right_kind(&block.kind)))?;
    match block
        .context
        .filter(|_| block.residence() == Residence::Device)
    {
        Some(owner) => context::get(owner.handle)?.drain(),
        None => context::drain_all(),
    }
    current.health()?;
    match &block.kind {
        Kind::Pooled(member) => member
            .pool
            .free(&block, None)
            .and_then(|()| current.synchronized()),
        Kind::Graph(_) => GraphAllocation::at(address)?.free(None),
        _ => space::remove(&block),
    }
}

pub fn cuMemAlloc_v2(address: Out<DevicePtr>, len: usize) -> Result {
    address
        .require()?
        .set(allocate(len, Kind::Allocated(Default::default()))?);
    Ok(())
}

pub fn cuMemAllocPitch_v2(
    address: Out<DevicePtr>,
    pitch: Out<usize>,
    width: usize,
    height: usize,
    element_size: u32,
) -> Result {
    valid(matches!(element_size, 4 | 8 | 16))?;
    let row = width
        .checked_next_multiple_of(TEXTURE_ALIGNMENT as usize)
        .ok_or(Status::OUT_OF_MEMORY)?;
    pitch.require()?;
    cuMemAlloc_v2(
        address,
        row.checked_mul(height).ok_or(Status::OUT_OF_MEMORY)?,
    )?;
    pitch.set(row)
}

pub fn cuMemFree_v2(address: DevicePtr) -> Result {
    if address == 0 {
        return context::current().map(drop);
    }
    release(address, |kind| {
        matches!(
            kind,
            Kind::Allocated(_) | Kind::Managed(_) | Kind::Pooled(_) | Kind::Graph(_)
        )
    })
}

pub fn cuMemGetAddressRange_v2(
    base: Out<DevicePtr>,
    len: Out<usize>,
    address: DevicePtr,
) -> Result {
    context::current()?;
    let block = space::find(address).ok_or(Status::NOT_FOUND)?;
    base.offer(block.start);
    len.offer(block.len);
    Ok(())
}

pub fn cuMemHostAlloc(pointer: Out<HostPtr>, len: usize, flags: u32) -> Result {
    context::current()?;
    known_flags(flags, host_alloc::KNOWN)?;
    pointer.set(HostPtr::NULL)?;
    if len == 0 {
        return Ok(());
    }
    // With unified addressing all pinned memory is mapped.
    pointer.set(HostPtr::at(allocate(
        len,
        Kind::Pinned(flags | host_alloc::DEVICEMAP),
    )?))
}

pub fn cuMemFreeHost(pointer: HostPtr) -> Result {
    if pointer.is_null() {
        return Ok(());
    }
    release(pointer.address(), |kind| matches!(kind, Kind::Pinned(_)))
}

pub fn cuMemHostRegister_v2(pointer: HostPtr, len: usize, flags: u32) -> Result {
    let context = context::current()?;
    capture::forbid_unsafe_call()?;
    known_flags(flags, host_register::KNOWN)?;
    valid(!pointer.is_null() && len > 0)?;
    if flags & host_register::IOMEMORY != 0 {
        return Err(output::unsupported(
            "registering I/O memory",
            "the device is on no bus",
        ));
    }
    mapping::populate(pointer, len, flags & host_register::READ_ONLY == 0)?;
    let block = Block::new(
        pointer.address(),
        len,
        Kind::Registered(flags),
        context.device,
    );
    space::register(block.owned_by(&context))
}

pub fn cuMemHostUnregister(pointer: HostPtr) -> Result {
    context::current()?;
    valid(!pointer.is_null())?;
    space::find(pointer.address()).ok_or(Status::HOST_MEMORY_NOT_REGISTERED)?;
    release(pointer.address(), |kind| {
        matches!(kind, Kind::Registered(_))
    })
}

fn host_block(pointer: HostPtr) -> Result<Arc<Block>> {
    context::current()?;
    given(space::find(pointer.address()).filter(|block| block.residence() != Residence::Device))
}

pub fn cuMemHostGetDevicePointer_v2(
    address: Out<DevicePtr>,
    pointer: HostPtr,
    flags: u32,
) -> Result {
    host_block(pointer)?;
    valid(flags == 0)?;
    address.set(pointer.address())
}

pub fn cuMemHostGetFlags(flags: Out<u32>, pointer: HostPtr) -> Result {
    flags.set(match host_block(pointer)?.kind {
        Kind::Pinned(flags) => flags,
        Kind::Registered(flags) => flags & host_alloc::PORTABLE | host_alloc::DEVICEMAP,
        _ => return Err(Status::INVALID_VALUE),
    })
}
