//! The calls that take or give back device memory, within the tenant's quota.
//!
//! Where the device cannot be told, the call is one that the driver refuses, and it gives the error.

use std::sync::Arc;

use margay_abi::*;

use crate::account::{Charge, Gpu};
use crate::frame::{Frame, raw, raw_mut};
use crate::quota::{Item, Owner, Store, arrays, clear, clear_graph, graphs};
use crate::visit::{Relaxed, runs_work};

fn charge(frame: &Frame<'_>, gpu: Option<Gpu>, bytes: u64) -> Result<Option<Charge>> {
    gpu.map(|gpu| frame.client.holdings.charge(frame.driver(), gpu, bytes))
        .transpose()
}

fn charge_here(frame: &Frame<'_>, bytes: u64) -> Result<Option<Charge>> {
    let gpu = frame.client.account.current_gpu(frame.driver());
    charge(frame, gpu.filter(|_| !frame.context.is_null()), bytes)
}

/// Books a new item of the current context's. If it must be cleared and cannot be, it is freed.
fn hand_over(
    frame: &Frame<'_>,
    item: Item,
    charge: Option<Charge>,
    clear: impl FnOnce() -> Result,
) -> Result {
    if frame.client.account.clears_memory {
        clear().inspect_err(|_| _ = free(frame, item))?;
    }
    if let Some(charge) = charge {
        frame
            .client
            .holdings
            .keep(item, charge, Owner::Context(frame.context));
    }
    Ok(())
}

fn free(frame: &Frame<'_>, item: Item) -> Result {
    let driver = frame.driver();
    // SAFETY: the handles are the driver's, and it checks addresses.
    frame.client.holdings.free(driver, item, || unsafe {
        match item {
            Item::Memory(address) => driver.cuMemFree_v2(address),
            Item::Array(array) => driver.cuArrayDestroy(array),
            Item::Mipmap(mipmap) => driver.cuMipmappedArrayDestroy(mipmap),
            Item::Pinned(_) | Item::Managed(_) => Ok(()),
        }
    })
}

pub fn cuMemGetInfo_v2(
    frame: &mut Frame<'_>,
    free: Option<&mut usize>,
    total: Option<&mut usize>,
) -> Result {
    let (driver, mut room, mut all) = (frame.driver(), 0, 0);
    // SAFETY: the pointers are to locals.
    unsafe { driver.cuMemGetInfo_v2(&mut room, &mut all) }?;
    if let Some(gpu) = frame.client.account.current_gpu(driver) {
        frame.client.holdings.settle(driver);
        let narrow = |bytes| usize::try_from(bytes).unwrap_or(usize::MAX);
        all = all.min(narrow(gpu.limit()));
        room = room.min(narrow(gpu.limit().saturating_sub(gpu.used())));
    }
    for (place, value) in [(free, room), (total, all)] {
        place.into_iter().for_each(|place| *place = value);
    }
    Ok(())
}

pub fn cuMemAlloc_v2(
    frame: &mut Frame<'_>,
    mut address: Option<&mut DevicePtr>,
    len: usize,
) -> Result {
    let (driver, charge) = (frame.driver(), charge_here(frame, len as u64)?);
    // SAFETY: the pointer is null or to a local.
    unsafe { driver.cuMemAlloc_v2(raw_mut(address.as_deref_mut()), len) }?;
    let address = *address.ok_or(Status::INVALID_VALUE)?;
    hand_over(frame, Item::Memory(address), charge, || {
        clear::linear(driver, address, len)
    })
}

pub fn cuMemAllocPitch_v2(
    frame: &mut Frame<'_>,
    mut address: Option<&mut DevicePtr>,
    mut pitch: Option<&mut usize>,
    width: usize,
    height: usize,
    element_size: u32,
) -> Result {
    let (driver, unpadded) = (
        frame.driver(),
        charge_here(frame, width.saturating_mul(height) as u64)?,
    );
    let places = (
        raw_mut(address.as_deref_mut()),
        raw_mut(pitch.as_deref_mut()),
    );
    // SAFETY: the pointers are null or to locals.
    unsafe { driver.cuMemAllocPitch_v2(places.0, places.1, width, height, element_size) }?;
    let (&mut address, &mut pitch) = address.zip(pitch).ok_or(Status::INVALID_VALUE)?;
    let (item, len) = (Item::Memory(address), pitch * height);
    // Only now is the padding known.
    drop(unpadded);
    let charge = charge_here(frame, len as u64).inspect_err(|_| _ = free(frame, item))?;
    hand_over(frame, item, charge, || clear::linear(driver, address, len))
}

pub fn cuMemFree_v2(frame: &mut Frame<'_>, address: DevicePtr) -> Result {
    free(frame, Item::Memory(address))
}

/// Managed memory stays in the host's RAM, and counts as device memory all the same.
pub fn margayCountManaged(frame: &mut Frame<'_>, address: u64, len: usize) -> Result {
    let owner = frame
        .client
        .memory
        .registrant(address)
        .ok_or(Status::INVALID_VALUE)?;
    if let Some(charge) = charge_here(frame, len as u64)? {
        frame
            .client
            .holdings
            .keep(Item::Managed(address), charge, Owner::Context(owner));
    }
    Ok(())
}

fn create_array(
    frame: &Frame<'_>,
    mut array: Option<&mut Array>,
    shape: Option<Array3DDescriptor>,
    create: impl FnOnce(*mut Array) -> Result,
) -> Result {
    let charge = charge_here(frame, shape.map_or(0, |shape| arrays::bytes(&shape, 1)))?;
    create(raw_mut(array.as_deref_mut()))?;
    let array = *array.ok_or(Status::INVALID_VALUE)?;
    hand_over(frame, Item::Array(array), charge, || {
        clear::array(frame.driver(), array)
    })
}

pub fn cuArrayCreate_v2(
    frame: &mut Frame<'_>,
    array: Option<&mut Array>,
    shape: Option<&ArrayDescriptor>,
) -> Result {
    let solid = shape.map(|shape| Array3DDescriptor {
        width: shape.width,
        height: shape.height,
        format: shape.format,
        channels: shape.channels,
        ..Array3DDescriptor::default()
    });
    // SAFETY: the pointers are null or to locals.
    create_array(frame, array, solid, |array| unsafe {
        frame.driver().cuArrayCreate_v2(array, raw(shape))
    })
}

pub fn cuArray3DCreate_v2(
    frame: &mut Frame<'_>,
    array: Option<&mut Array>,
    shape: Option<&Array3DDescriptor>,
) -> Result {
    // SAFETY: the pointers are null or to locals.
    create_array(frame, array, shape.copied(), |array| unsafe {
        frame.driver().cuArray3DCreate_v2(array, raw(shape))
    })
}

pub fn cuArrayDestroy(frame: &mut Frame<'_>, array: Array) -> Result {
    free(frame, Item::Array(array))
}

pub fn cuMipmappedArrayCreate(
    frame: &mut Frame<'_>,
    mut mipmap: Option<&mut MipmappedArray>,
    shape: Option<&Array3DDescriptor>,
    levels: u32,
) -> Result {
    let driver = frame.driver();
    let charge = charge_here(frame, shape.map_or(0, |shape| arrays::bytes(shape, levels)))?;
    // SAFETY: the pointers are null or to locals.
    unsafe { driver.cuMipmappedArrayCreate(raw_mut(mipmap.as_deref_mut()), raw(shape), levels) }?;
    let mipmap = *mipmap.ok_or(Status::INVALID_VALUE)?;
    hand_over(frame, Item::Mipmap(mipmap), charge, || {
        clear::mipmap(driver, mipmap, levels)
    })
}

pub fn cuMipmappedArrayDestroy(frame: &mut Frame<'_>, mipmap: MipmappedArray) -> Result {
    free(frame, Item::Mipmap(mipmap))
}

pub fn cuMemCreate(
    frame: &mut Frame<'_>,
    mut allocation: Option<&mut Allocation>,
    len: usize,
    properties: Option<&AllocationProperties>,
    flags: u64,
) -> Result {
    let (client, driver) = (frame.client, frame.driver());
    let location = properties
        .map(|properties| properties.location)
        .unwrap_or_default();
    let charge = charge(frame, gpu_at(frame, location), len as u64)?;
    // SAFETY: the pointers are null or to locals.
    unsafe {
        driver.cuMemCreate(
            raw_mut(allocation.as_deref_mut()),
            len,
            raw(properties),
            flags,
        )
    }?;
    let allocation = *allocation.ok_or(Status::INVALID_VALUE)?;
    if client.account.clears_memory {
        // SAFETY: the handle is the driver's, and nobody else has it.
        let release = |_: &_| _ = unsafe { driver.cuMemRelease(allocation) };
        clear::physical(client, allocation, len, location).inspect_err(release)?;
    }
    client
        .holdings
        .books()
        .physical
        .insert(allocation, charge.map(Arc::new).into_iter().collect());
    Ok(())
}

fn gpu_at(frame: &Frame<'_>, location: Location) -> Option<Gpu> {
    frame
        .client
        .account
        .gpu(location.id)
        .filter(|_| location.kind == LocationType::DEVICE)
}

pub fn cuMemRetainAllocationHandle(
    frame: &mut Frame<'_>,
    mut allocation: Option<&mut Allocation>,
    address: DevicePtr,
) -> Result {
    // SAFETY: the pointer is null or to a local, and the address is only looked up.
    unsafe {
        frame
            .driver()
            .cuMemRetainAllocationHandle(raw_mut(allocation.as_deref_mut()), address)
    }?;
    let books = &mut *frame.client.holdings.books();
    let mapping = books.mappings.range(..=address).next_back();
    let mapping = mapping.filter(|(start, charge)| address - **start < charge.bytes());
    if let Some((allocation, (_, charge))) = allocation.zip(mapping) {
        books
            .physical
            .entry(*allocation)
            .or_default()
            .push(Arc::clone(charge));
    }
    Ok(())
}

pub fn cuMemRelease(frame: &mut Frame<'_>, allocation: Allocation) -> Result {
    let mut books = frame.client.holdings.books();
    // SAFETY: the handle is the driver's, or null.
    unsafe { frame.driver().cuMemRelease(allocation) }?;
    if let Some(references) = books.physical.get_mut(&allocation) {
        references.pop();
        if references.is_empty() {
            books.physical.remove(&allocation);
        }
    }
    Ok(())
}

pub fn cuMemMap(
    frame: &mut Frame<'_>,
    address: DevicePtr,
    len: usize,
    offset: usize,
    allocation: Allocation,
    flags: u64,
) -> Result {
    let books = &mut *frame.client.holdings.books();
    // SAFETY: the handle is the driver's, and it checks that the range is one of its reservations.
    unsafe {
        frame
            .driver()
            .cuMemMap(address, len, offset, allocation, flags)
    }?;
    if let Some(charge) = books
        .physical
        .get(&allocation)
        .and_then(|references| references.first())
    {
        books.mappings.insert(address, Arc::clone(charge));
    }
    Ok(())
}

pub fn cuMemUnmap(frame: &mut Frame<'_>, address: DevicePtr, len: usize) -> Result {
    let (holdings, range) = (
        &frame.client.holdings,
        address..address.saturating_add(len as u64),
    );
    let unmapped: Vec<_> = holdings
        .books()
        .mappings
        .extract_if(range, |_, _| true)
        .collect();
    // SAFETY: the driver checks that the range is its own mappings.
    let outcome = unsafe { frame.driver().cuMemUnmap(address, len) };
    outcome.inspect_err(|_| holdings.books().mappings.extend(unmapped))
}

/// Keeps physical memory charged for good, since nothing tells when its other holders let go.
pub(super) fn note_export(frame: &Frame<'_>, allocation: Allocation) {
    let books = &mut *frame.client.holdings.books();
    if let Some(charge) = books
        .physical
        .get(&allocation)
        .and_then(|references| references.first())
    {
        books
            .exported
            .insert(Arc::as_ptr(charge).addr(), Arc::clone(charge));
    }
}

pub fn cuMemPoolCreate(
    frame: &mut Frame<'_>,
    mut pool: Option<&mut MemPool>,
    properties: Option<&PoolProperties>,
) -> Result {
    // SAFETY: the pointers are null or to locals.
    unsafe {
        frame
            .driver()
            .cuMemPoolCreate(raw_mut(pool.as_deref_mut()), raw(properties))
    }?;
    if let Some((pool, gpu)) =
        pool.zip(properties.and_then(|properties| gpu_at(frame, properties.location)))
    {
        frame.client.holdings.watch(Store::Pool(*pool), gpu);
    }
    Ok(())
}

pub fn cuMemPoolDestroy(frame: &mut Frame<'_>, pool: MemPool) -> Result {
    // SAFETY: the handle is the driver's, or null.
    frame
        .client
        .holdings
        .end_pool(pool, || unsafe { frame.driver().cuMemPoolDestroy(pool) })
}

/// The device of a pool that this client created, or that is a device's own.
fn gpu_of_pool(frame: &Frame<'_>, pool: MemPool) -> Option<Gpu> {
    let (holdings, store) = (&frame.client.holdings, Store::Pool(pool));
    let known = holdings.books().caches.get(&store).map(|cache| cache.gpu);
    known.or_else(|| {
        let _relaxed = Relaxed::new(frame.driver());
        let gpu = frame.client.account.gpus().iter().copied().find(|gpu| {
            let mut own = MemPool::NULL;
            // SAFETY: the pointer is to a local.
            let outcome = unsafe {
                frame
                    .driver()
                    .cuDeviceGetDefaultMemPool(&mut own, gpu.ordinal)
            };
            outcome.is_ok() && own == pool
        });
        gpu.inspect(|&gpu| holdings.watch(store, gpu))
    })
}

fn allocate_from(
    frame: &Frame<'_>,
    mut address: Option<&mut DevicePtr>,
    (len, pool, stream): (usize, MemPool, Stream),
    allocate: impl FnOnce(*mut DevicePtr) -> Result,
) -> Result {
    let (driver, holdings, store) = (frame.driver(), &frame.client.holdings, Store::Pool(pool));
    // A captured allocation is charged with its graph.
    let gpu = (len > 0 && runs_work(driver, stream)).then(|| gpu_of_pool(frame, pool));
    let Some(gpu) = gpu.flatten() else {
        return allocate(raw_mut(address));
    };
    let charge = gpu.try_charge(len as u64).ok_or(()).or_else(|()| {
        // The frees before it in the stream may be what it is meant to reuse.
        if holdings
            .books()
            .caches
            .get(&store)
            .is_some_and(|cache| cache.has_spare())
        {
            let _relaxed = Relaxed::new(driver);
            // SAFETY: the handle is the driver's.
            unsafe { driver.cuStreamSynchronize(stream) }?;
        }
        holdings.charge(driver, gpu, len as u64)
    })?;
    allocate(raw_mut(address.as_deref_mut()))?;
    let address = *address.ok_or(Status::INVALID_VALUE)?;
    holdings.keep(Item::Memory(address), charge, Owner::Pool(pool));
    let _relaxed = Relaxed::new(driver);
    if let Some(cache) = holdings.books().caches.get_mut(&store) {
        cache.settle(driver, store);
    }
    if !frame.client.account.clears_memory {
        return Ok(());
    }
    // SAFETY: the range is device memory, and the handle is the driver's.
    let cleared = unsafe { driver.cuMemsetD8Async(address, 0, len, stream) };
    cleared.inspect_err(|_| _ = free_in(frame, address, stream))
}

pub fn cuMemAllocAsync(
    frame: &mut Frame<'_>,
    address: Option<&mut DevicePtr>,
    len: usize,
    stream: Stream,
) -> Result {
    let (driver, mut pool) = (frame.driver(), MemPool::NULL);
    if let Some(gpu) = frame.client.account.gpu_of(driver, stream) {
        let _relaxed = Relaxed::new(driver);
        // SAFETY: the pointer is to a local. A device that has no pool refuses the allocation too.
        let _ = unsafe { driver.cuDeviceGetMemPool(&mut pool, gpu.ordinal) };
    }
    // SAFETY: the pointer is null or to a local, and the handle is the driver's.
    allocate_from(frame, address, (len, pool, stream), |address| unsafe {
        driver.cuMemAllocAsync(address, len, stream)
    })
}

pub fn cuMemAllocFromPoolAsync(
    frame: &mut Frame<'_>,
    address: Option<&mut DevicePtr>,
    len: usize,
    pool: MemPool,
    stream: Stream,
) -> Result {
    // SAFETY: the pointer is null or to a local, and the handles are the driver's.
    allocate_from(frame, address, (len, pool, stream), |address| unsafe {
        frame
            .driver()
            .cuMemAllocFromPoolAsync(address, len, pool, stream)
    })
}

fn free_in(frame: &Frame<'_>, address: DevicePtr, stream: Stream) -> Result {
    let driver = frame.driver();
    // SAFETY: the handle is the driver's, and it checks the address.
    let free = || unsafe { driver.cuMemFreeAsync(address, stream) };
    match runs_work(driver, stream) {
        true => frame
            .client
            .holdings
            .free(driver, Item::Memory(address), free),
        false => free(),
    }
}

pub fn cuMemFreeAsync(frame: &mut Frame<'_>, address: DevicePtr, stream: Stream) -> Result {
    free_in(frame, address, stream)
}

/// A graph's allocation nodes, once they clear their memory if they must.
fn prepare(frame: &Frame<'_>, graph: Graph) -> Result<Vec<graphs::Allocator>> {
    let (driver, _relaxed) = (frame.driver(), Relaxed::new(frame.driver()));
    let allocators = graphs::allocators(driver, graph).unwrap_or_default();
    if frame.client.account.clears_memory {
        (allocators.iter()).try_for_each(|one| clear_graph::allocator(frame.client, one))?;
    }
    Ok(allocators)
}

/// A graph is charged from here on, because its launches are deferred and so cannot be refused.
pub fn cuGraphInstantiateWithParams(
    frame: &mut Frame<'_>,
    mut exec: Option<&mut GraphExec>,
    graph: Graph,
    mut params: Option<&mut InstantiateParams>,
) -> Result {
    let (driver, holdings) = (frame.driver(), &frame.client.holdings);
    let charges = prepare(frame, graph).and_then(|allocators| {
        holdings.settle(driver);
        let needs = graphs::needs(&allocators)
            .filter_map(|(device, bytes)| Some((frame.client.account.gpu(device)?, bytes)));
        needs
            .map(|(gpu, bytes)| Ok((gpu, holdings.charge(driver, gpu, bytes)?)))
            .collect::<Result<Vec<_>>>()
    });
    let charges = charges.inspect_err(|_| {
        params
            .iter_mut()
            .for_each(|params| params.result = InstantiateResult::ERROR)
    })?;
    // SAFETY: the pointers are null or to locals, and the handles are the driver's.
    unsafe {
        driver.cuGraphInstantiateWithParams(raw_mut(exec.as_deref_mut()), graph, raw_mut(params))
    }?;
    if let Some(exec) = exec.filter(|_| !charges.is_empty()) {
        holdings.keep_graph(*exec, charges);
    }
    Ok(())
}

pub fn cuGraphExecUpdate_v2(
    frame: &mut Frame<'_>,
    exec: GraphExec,
    graph: Graph,
    info: Option<&mut UpdateResultInfo>,
) -> Result {
    if frame.client.account.clears_memory {
        // The new graph must have the shape that the old one was given.
        prepare(frame, graph)?;
    }
    // SAFETY: the pointer is null or to a local, and the handles are the driver's.
    unsafe {
        frame
            .driver()
            .cuGraphExecUpdate_v2(exec, graph, raw_mut(info))
    }
}

pub fn cuGraphExecDestroy(frame: &mut Frame<'_>, exec: GraphExec) -> Result {
    let driver = frame.driver();
    // SAFETY: the handle is the driver's, or null.
    frame
        .client
        .holdings
        .end_graph(driver, exec, || unsafe { driver.cuGraphExecDestroy(exec) })
}
