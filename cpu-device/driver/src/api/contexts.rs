//! Contexts, their settings, and each thread's stack of them.

use margay_abi::flags::context::{KNOWN, MAP_HOST, SCHED_MASK};
use margay_abi::*;
use margay_ptx_machine::limits::{MAX_LOCAL_BYTES, multiprocessors};

use crate::check::{ensure, given, known_flags, valid};
use crate::graph::capture;
use crate::registry::new_handle;
use crate::stream::{GREATEST_PRIORITY, LEAST_PRIORITY};
use crate::{caller, context, device, output, thread};

/// The version of the API that made contexts what they are.
const CONTEXT_API_VERSION: u32 = 3020;

fn check_flags(flags: u32) -> Result {
    known_flags(flags, KNOWN)?;
    valid((flags & SCHED_MASK).count_ones() <= 1)
}

pub fn cuDevicePrimaryCtxRetain(retained: Out<Context>, ordinal: Device) -> Result {
    let device = device::get(ordinal)?;
    retained.require()?;
    let mut primary = device.primary.lock();
    if primary.active().is_none() {
        context::Context::create(primary.handle, device, primary.flags)?;
    }
    primary.references += 1;
    retained.set(primary.handle)
}

pub fn cuDevicePrimaryCtxRelease_v2(ordinal: Device) -> Result {
    let mut primary = device::get(ordinal)?.primary.lock();
    primary.references = primary
        .references
        .checked_sub(1)
        .ok_or(Status::INVALID_CONTEXT)?;
    if primary.references == 0 {
        primary.reset();
    }
    Ok(())
}

pub fn cuDevicePrimaryCtxReset_v2(ordinal: Device) -> Result {
    device::get(ordinal)?.primary.lock().reset();
    Ok(())
}

pub fn cuDevicePrimaryCtxSetFlags_v2(ordinal: Device, flags: u32) -> Result {
    let mut primary = device::get(ordinal)?.primary.lock();
    check_flags(flags)?;
    primary.flags = flags & !MAP_HOST;
    if let Some(context) = primary.active() {
        context.settings.lock().flags = primary.flags;
    }
    Ok(())
}

pub fn cuDevicePrimaryCtxGetState(ordinal: Device, flags: Out<u32>, active: Out<i32>) -> Result {
    let primary = device::get(ordinal)?.primary.lock();
    let context = primary.active();
    active.set(context.is_some().into())?;
    flags.set(context.map_or(primary.flags, |context| context.settings.lock().flags))
}

pub fn cuCtxCreate_v3(
    created: Out<Context>,
    affinities: Option<&[ExecAffinity]>,
    _count: i32,
    flags: u32,
    ordinal: Device,
) -> Result {
    let device = device::get(ordinal)?;
    created.require()?;
    check_flags(flags)?;
    ensure(
        given(affinities)?.is_empty(),
        Status::UNSUPPORTED_EXEC_AFFINITY,
    )?;
    let handle = new_handle();
    context::Context::create(handle, device, flags)?;
    thread::update(|state| state.contexts.push(handle));
    created.set(handle)
}

pub fn cuCtxCreate_v4(
    created: Out<Context>,
    params: Option<&ContextParams>,
    flags: u32,
    ordinal: Device,
) -> Result {
    let params = params.copied().unwrap_or_default();
    if !params.graphics_sharing.is_null() {
        return Err(output::unsupported(
            "sharing a context with graphics",
            "the device has none",
        ));
    }
    let affinities = caller::slice(
        params.affinities,
        crate::check::convert(params.affinity_count)?,
    )?;
    cuCtxCreate_v3(
        created,
        Some(affinities),
        params.affinity_count,
        flags,
        ordinal,
    )
}

pub fn cuCtxDestroy_v2(target: Context) -> Result {
    valid(!target.is_null())?;
    let context = context::get(target)?;
    ensure(!context.is_primary(), Status::INVALID_CONTEXT)?;
    context.destroy();
    thread::update(|state| state.contexts.pop_if(|current| *current == target));
    Ok(())
}

pub fn cuCtxAttach(attached: Out<Context>, flags: u32) -> Result {
    let context = context::get_or_current(Context::NULL)?;
    valid(flags == 0)?;
    attached.set(context.handle)?;
    *context.attachments.lock() += 1;
    Ok(())
}

pub fn cuCtxDetach(target: Context) -> Result {
    ensure(target == context::current_handle(), Status::INVALID_CONTEXT)?;
    if let count @ 1.. = &mut *context::get(target)?.attachments.lock() {
        *count -= 1;
        return Ok(());
    }
    cuCtxDestroy_v2(target)
}

pub fn cuCtxPushCurrent_v2(target: Context) -> Result {
    valid(!target.is_null())?;
    context::check_handle(target)?;
    thread::update(|state| state.contexts.push(target));
    Ok(())
}

pub fn cuCtxPopCurrent_v2(popped: Out<Context>) -> Result {
    let top = thread::update(|state| state.contexts.pop());
    popped.offer(top.unwrap_or_default());
    ensure(top.is_some(), Status::INVALID_CONTEXT)
}

pub fn cuCtxSetCurrent(target: Context) -> Result {
    let replacement = (!target.is_null()).then_some(target);
    replacement.map(context::check_handle).transpose()?;
    thread::update(|state| {
        state.contexts.pop();
        state.contexts.extend(replacement);
    });
    Ok(())
}

pub fn cuCtxGetCurrent(current: Out<Context>) -> Result {
    current.set(context::current_handle())
}

pub fn cuCtxGetDevice_v2(ordinal: Out<Device>, target: Context) -> Result {
    ordinal.set(context::get_or_current(target)?.device.ordinal)
}

pub fn cuCtxSynchronize_v2(target: Context) -> Result {
    let context = context::get_or_current(target)?;
    capture::forbid_in_context(&context)?;
    context.drain();
    context.synchronized()
}

pub fn cuCtxGetFlags(flags: Out<u32>) -> Result {
    flags.set(context::current()?.settings.lock().flags)
}

pub fn cuCtxSetFlags(flags: u32) -> Result {
    let context = context::current()?;
    check_flags(flags)?;
    context.settings.lock().flags = flags;
    Ok(())
}

pub fn cuCtxGetId(target: Context, id: Out<u64>) -> Result {
    id.set(context::get_or_current(target)?.id)
}

pub fn cuCtxGetApiVersion(target: Context, version: Out<u32>) -> Result {
    context::get_or_current(target)?;
    version.set(CONTEXT_API_VERSION)
}

fn limit_of(context: &context::Context, limit: Limit) -> Result<usize> {
    valid(limit.name().is_some())?;
    context.limit(limit).ok_or(Status::UNSUPPORTED_LIMIT)
}

pub fn cuCtxSetLimit(limit: Limit, value: usize) -> Result {
    let context = context::current()?;
    limit_of(&context, limit)?;
    let value = match limit {
        Limit::STACK_SIZE => {
            given((value <= MAX_LOCAL_BYTES as usize).then(|| value.next_multiple_of(16)))?
        }
        Limit::MAX_L2_FETCH_GRANULARITY => given((value <= 128).then_some(value))?,
        Limit::PERSISTING_L2_CACHE_SIZE => value.min(device::MAX_PERSISTING_L2_BYTES as usize),
        _ => value,
    };
    // Kernels that were launched under the old limit run under it.
    if matches!(limit, Limit::STACK_SIZE | Limit::MALLOC_HEAP_SIZE) {
        context.drain();
    }
    if limit == Limit::MALLOC_HEAP_SIZE {
        valid(context.heap.lock().is_none())?;
        ensure(value <= context.device.free_bytes(), Status::OUT_OF_MEMORY)?;
    }
    context.settings.lock().limits[limit.0 as usize] = value;
    Ok(())
}

pub fn cuCtxGetLimit(value: Out<usize>, limit: Limit) -> Result {
    value.set(limit_of(&*context::current()?, limit)?)
}

pub fn cuCtxGetCacheConfig(config: Out<CacheConfig>) -> Result {
    config.set(context::current()?.settings.lock().cache)
}

pub fn cuCtxSetCacheConfig(config: CacheConfig) -> Result {
    let context = context::current()?;
    valid(config.name().is_some())?;
    context.settings.lock().cache = config;
    Ok(())
}

pub fn cuCtxGetSharedMemConfig(config: Out<SharedConfig>) -> Result {
    context::current()?;
    config.set(SharedConfig::FOUR_BYTE_BANK_SIZE)
}

/// The size of banks is fixed, and for such a device the call is defined to do nothing.
pub fn cuCtxSetSharedMemConfig(config: SharedConfig) -> Result {
    context::current()?;
    valid(config.name().is_some())
}

pub fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Result {
    context::current()?;
    least.offer(LEAST_PRIORITY);
    greatest.offer(GREATEST_PRIORITY);
    Ok(())
}

/// No line of the cache ever persists.
pub fn cuCtxResetPersistingL2Cache() -> Result {
    context::current().map(drop)
}

pub fn cuCtxGetExecAffinity(affinity: Out<ExecAffinity>, kind: ExecAffinityType) -> Result {
    context::current()?;
    ensure(
        kind == ExecAffinityType::SM_COUNT,
        Status::UNSUPPORTED_EXEC_AFFINITY,
    )?;
    affinity.set(ExecAffinity {
        kind,
        sm_count: multiprocessors(),
    })
}

pub fn cuCtxEnablePeerAccess(peer: Context, flags: u32) -> Result {
    let (context, peer) = (context::current()?, context::get(peer)?);
    valid(flags == 0)?;
    ensure(
        context.device.ordinal != peer.device.ordinal,
        Status::PEER_ACCESS_UNSUPPORTED,
    )?;
    ensure(
        context.peers.lock().insert(peer.id),
        Status::PEER_ACCESS_ALREADY_ENABLED,
    )
}

pub fn cuCtxDisablePeerAccess(peer: Context) -> Result {
    let (context, peer) = (context::current()?, context::get(peer)?);
    context.drain();
    ensure(
        context.peers.lock().remove(&peer.id),
        Status::PEER_ACCESS_NOT_ENABLED,
    )
}

/// With no profiler attached, the call is defined to do nothing.
pub fn cuProfilerStart() -> Result {
    context::current().map(drop)
}

pub use cuProfilerStart as cuProfilerStop;
