//! Sharing memory and events between processes.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytemuck::cast;
use margay_abi::*;
use parking_lot::Mutex;

use crate::check::{convert, ensure, given, known_flags, valid};
use crate::memory::pool::{self, POOLS, Pool};
use crate::memory::segment::{Contents, Segment, Ticket};
use crate::memory::shared::{SharedFile, Token};
use crate::memory::space::{self, Block, Kind};
use crate::memory::virtual_memory::{ALLOCATIONS, Physical};
use crate::{caller, context, event};

/// Where each context, by id, has opened each allocation, and how often.
static OPENED: Mutex<BTreeMap<(u64, Token), (DevicePtr, u64)>> = Mutex::new(BTreeMap::new());

pub fn cuIpcGetMemHandle(handle: Out<IpcMemHandle>, address: DevicePtr) -> Result {
    context::current()?;
    handle.require()?;
    let block = given(space::find(address))?;
    let Kind::Allocated(segment) = &block.kind else {
        return Err(Status::INVALID_VALUE);
    };
    let mut segment = segment.lock();
    let segment = match &mut *segment {
        Some(segment) => segment,
        unshared => unshared.insert(move_to_segment(&block)?),
    };
    handle.set(cast(segment.ticket(block.len)))
}

/// Allocations start out private, which is faster and costs no segment.
fn move_to_segment(block: &Arc<Block>) -> Result<Segment> {
    let segment = Segment::new(Contents::Allocation, block.reach, block.device)?;
    // A write during the move would be lost.
    context::drain_all();
    given(block.mapping.as_ref())?.move_to(segment.memory())?;
    Ok(segment)
}

pub fn cuIpcOpenMemHandle_v2(address: Out<DevicePtr>, handle: IpcMemHandle, flags: u32) -> Result {
    let context = context::current()?;
    known_flags(flags, flags::ipc::KNOWN)?;
    address.require()?;
    let ticket: Ticket = cast(handle);
    let mut opened = OPENED.lock();
    if let Some((start, count)) = opened.get_mut(&(context.id, ticket.token)) {
        *count += 1;
        return address.set(*start);
    }
    let (segment, len) = (
        Segment::redeem(&ticket, Contents::Allocation)?,
        convert(ticket.len)?,
    );
    let device = segment.device().unwrap_or(context.device);
    let block = Block::of(
        segment.into_memory(),
        len,
        Kind::Imported(ticket.token),
        device,
    );
    let start = space::insert(block.owned_by(&context)).start;
    opened.insert((context.id, ticket.token), (start, 1));
    address.set(start)
}

pub fn cuIpcCloseMemHandle(address: DevicePtr) -> Result {
    context::current()?;
    let block = given(space::starting_at(address))?;
    let (&Kind::Imported(token), Some(owner)) = (&block.kind, block.context) else {
        return Err(Status::INVALID_VALUE);
    };
    let mut opened = OPENED.lock();
    let (_, count) = given(opened.get_mut(&(owner.id, token)))?;
    *count -= 1;
    if *count > 0 {
        return Ok(());
    }
    opened.remove(&(owner.id, token));
    drop(opened);
    context::get(owner.handle)?.drain();
    space::remove(&block)
}

pub fn cuIpcGetEventHandle(handle: Out<IpcEventHandle>, event: Event) -> Result {
    handle.set(cast(event::get(event)?.ticket()?))
}

pub fn cuIpcOpenEventHandle(opened: Out<Event>, handle: IpcEventHandle) -> Result {
    opened
        .require()?
        .set(event::Event::open(context::current()?, &cast(handle))?);
    Ok(())
}

fn export(place: HostPtr, file: Option<&SharedFile>, kind: ShareableType, flags: u64) -> Result {
    valid(!place.is_null() && kind == ShareableType::POSIX_FILE_DESCRIPTOR && flags == 0)?;
    caller::write(place, given(file)?.export()?)
}

/// A descriptor to import, which is passed in place of a pointer.
fn descriptor(shareable: HostPtr, kind: ShareableType) -> Result<usize> {
    valid(kind.name().is_some() && kind != ShareableType::NONE)?;
    ensure(
        kind == ShareableType::POSIX_FILE_DESCRIPTOR,
        Status::NOT_SUPPORTED,
    )?;
    Ok(shareable.0)
}

pub fn cuMemExportToShareableHandle(
    place: HostPtr,
    allocation: Allocation,
    kind: ShareableType,
    flags: u64,
) -> Result {
    export(
        place,
        ALLOCATIONS.get(allocation)?.file.as_ref(),
        kind,
        flags,
    )
}

pub fn cuMemImportFromShareableHandle(
    imported: Out<Allocation>,
    shareable: HostPtr,
    kind: ShareableType,
) -> Result {
    imported
        .require()?
        .set(Physical::import(descriptor(shareable, kind)?)?);
    Ok(())
}

pub fn cuMemPoolExportToShareableHandle(
    place: HostPtr,
    pool: MemPool,
    kind: ShareableType,
    flags: u64,
) -> Result {
    export(place, POOLS.get(pool)?.file.as_ref(), kind, flags)
}

pub fn cuMemPoolImportFromShareableHandle(
    imported: Out<MemPool>,
    shareable: HostPtr,
    kind: ShareableType,
    flags: u64,
) -> Result {
    valid(flags == 0)?;
    imported
        .require()?
        .set(Pool::import(descriptor(shareable, kind)?)?.handle);
    Ok(())
}

pub fn cuMemPoolExportPointer(handle: Out<PoolPointerHandle>, address: DevicePtr) -> Result {
    handle.set(cast(pool::export_pointer(&*given(space::starting_at(
        address,
    ))?)?))
}

pub fn cuMemPoolImportPointer(
    address: Out<DevicePtr>,
    pool: MemPool,
    handle: Option<&PoolPointerHandle>,
) -> Result {
    address
        .require()?
        .set(POOLS.get(pool)?.import_pointer(&cast(*given(handle)?))?);
    Ok(())
}
