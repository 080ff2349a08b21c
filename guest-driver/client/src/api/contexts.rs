//! Contexts. Each thread's stack is kept here, and every command names its top.

use margay_abi::*;

use crate::call::forget_repeats;
use crate::memory::{self, Settled};
use crate::registry::ContextInfo;
use crate::report::refuse;
use crate::session::{Session, session};
use crate::{forward, thread};

/// Forgets all that the driver destroyed with a context.
fn forget_contents(session: &'static Session, context: Context) {
    session.registry.write().attachments.remove(&context);
    session.update_hazards(|registry| registry.forget_contents(context));
    memory::forget_owned_by(session, context.0);
    session.paths.doubt();
}

/// Changes what is known of a device's primary context, and cleans up if that leaves it inactive.
fn update_primary(
    session: &'static Session,
    device: Device,
    change: impl FnOnce(&mut ContextInfo),
) {
    let mut registry = session.registry.write();
    let primary = registry
        .contexts
        .iter_mut()
        .find(|(_, info)| info.device == device && info.retained.is_some());
    let Some((&context, info)) = primary else {
        return;
    };
    change(info);
    if !info.is_active {
        drop(registry);
        forget_contents(session, context);
    }
}

/// Keeps the count here in step with the driver's, when threads retain and release at once.
static PRIMARY_TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

pub fn cuDevicePrimaryCtxRetain(primary: Out<'_, Context>, device: Device) -> Result {
    let session = session()?;
    let _turn = PRIMARY_TURN.lock();
    forward::cuDevicePrimaryCtxRetain(primary, device)?;
    let mut registry = session.registry.write();
    let before = registry
        .contexts
        .get(&primary.get()?)
        .and_then(|info| info.retained)
        .unwrap_or(0);
    let known = registry.contexts.insert(
        primary.get()?,
        ContextInfo {
            device,
            retained: Some(before + 1),
            is_active: true,
        },
    );
    drop(registry);
    if !known.is_some_and(|info| info.is_active) {
        forget_repeats();
    }
    memory::spread_regions(session)
}

pub fn cuDevicePrimaryCtxRelease_v2(device: Device) -> Result {
    let session = session()?;
    let _turn = PRIMARY_TURN.lock();
    forward::cuDevicePrimaryCtxRelease_v2(device)?;
    update_primary(session, device, |info| {
        info.retained = info.retained.map(|count| count.saturating_sub(1));
        info.is_active &= info.retained != Some(0);
    });
    Ok(())
}

pub fn cuDevicePrimaryCtxReset_v2(device: Device) -> Result {
    let session = session()?;
    let _turn = PRIMARY_TURN.lock();
    changing_state(forward::cuDevicePrimaryCtxReset_v2(device))?;
    update_primary(session, device, |info| info.is_active = false);
    Ok(())
}

/// Passes on the outcome of a call that may have changed a primary context's state. That is
/// otherwise answered from memory, since PyTorch asks for it several times for each launch.
fn changing_state(outcome: Result) -> Result {
    forget_repeats();
    outcome
}

fn note_flags(flags: u32) {
    crate::copy::note_sync_memops(flags & flags::context::SYNC_MEMOPS != 0);
}

pub fn cuDevicePrimaryCtxSetFlags_v2(device: Device, flags: u32) -> Result {
    note_flags(flags);
    changing_state(forward::cuDevicePrimaryCtxSetFlags_v2(device, flags))
}

pub fn cuCtxSetFlags(flags: u32) -> Result {
    note_flags(flags);
    changing_state(forward::cuCtxSetFlags(flags))
}

pub fn cuCtxCreate_v3(
    created: Out<'_, Context>,
    affinities: Option<&[ExecAffinity]>,
    count: i32,
    flags: u32,
    device: Device,
) -> Result {
    note_flags(flags);
    forward::cuCtxCreate_v3(created, affinities, count, flags, device)?;
    session()?.registry.write().contexts.insert(
        created.get()?,
        ContextInfo {
            device,
            retained: None,
            is_active: true,
        },
    );
    thread::push_context(created.get()?);
    memory::spread_regions(session()?)
}

pub unsafe fn cuCtxCreate_v4(
    created: Out<'_, Context>,
    params: Option<&ContextParams>,
    flags: u32,
    device: Device,
) -> Result {
    let params = params.copied().unwrap_or_default();
    if !params.graphics_sharing.is_null() {
        return Err(refuse(
            "a context shared with graphics",
            "graphics interoperability is out of scope",
        ));
    }
    // SAFETY: passed on to the caller.
    let affinities = unsafe { in_slice(params.affinities.cast(), params.affinity_count) }?;
    cuCtxCreate_v3(created, affinities, params.affinity_count, flags, device)
}

pub fn cuCtxDestroy_v2(target: Context) -> Result {
    let session = session()?;
    forward::cuCtxDestroy_v2(target)?;
    session.registry.write().contexts.remove(&target);
    forget_contents(session, target);
    if thread::context() == target {
        thread::pop_context();
    }
    Ok(())
}

pub fn cuCtxAttach(attached: Out<'_, Context>, flags: u32) -> Result {
    let mut registry = session()?.registry.write();
    let is_active = registry.context(Context::NULL)?.is_active;
    is_active
        .then_some(())
        .ok_or(Status::CONTEXT_IS_DESTROYED)?;
    super::require(flags == 0)?;
    attached.set(thread::context())?;
    *registry.attachments.entry(thread::context()).or_default() += 1;
    Ok(())
}

pub fn cuCtxDetach(target: Context) -> Result {
    let mut registry = session()?.registry.write();
    if target.is_null() || target != thread::context() {
        return Err(Status::INVALID_CONTEXT);
    }
    if let Some(count @ 1..) = registry.attachments.get_mut(&target) {
        *count -= 1;
        return Ok(());
    }
    drop(registry);
    cuCtxDestroy_v2(target)
}

fn require_existing(target: Context) -> Result {
    session()?
        .registry
        .read()
        .contexts
        .contains_key(&target)
        .then_some(())
        .ok_or(Status::INVALID_CONTEXT)
}

pub fn cuCtxPushCurrent_v2(target: Context) -> Result {
    require_existing(target).map(|()| thread::push_context(target))
}

pub fn cuCtxPopCurrent_v2(popped: Out<'_, Context>) -> Result {
    session()?;
    let context = thread::pop_context();
    popped.offer(context);
    if context.is_null() {
        Err(Status::INVALID_CONTEXT)
    } else {
        Ok(())
    }
}

pub fn cuCtxSetCurrent(target: Context) -> Result {
    session()?;
    if target.is_null() {
        thread::pop_context();
        return Ok(());
    }
    require_existing(target).map(|()| thread::replace_context(target))
}

pub fn cuCtxGetCurrent(current: Out<'_, Context>) -> Result {
    session()?;
    current.set(thread::context())
}

pub fn cuCtxGetDevice_v2(device: Out<'_, Device>, target: Context) -> Result {
    device.set(session()?.registry.read().context(target)?.device)
}

pub fn cuCtxSynchronize_v2(target: Context) -> Result {
    let context = if target.is_null() {
        thread::context()
    } else {
        target
    };
    let settled = session()?.mirrors.settling_context(context);
    synchronize(|| forward::cuCtxSynchronize_v2(target).and(Ok(settled)))
}

/// Runs a call whose success shows that some work is over, with mirrors brought up to date around it.
pub(super) fn synchronize(call: impl FnOnce() -> Result<Settled>) -> Result {
    let session = session()?;
    // A kernel may be waiting for something that the program has written since its launch.
    session.mirrors.before_submit(session)?;
    match call() {
        Ok(settled) => session.mirrors.after_wait(session, settled),
        // A program that polls may also be watching a flag that a kernel sets.
        Err(Status::NOT_READY) => session
            .mirrors
            .after_wait(session, Settled::NOTHING)
            .and(Err(Status::NOT_READY)),
        Err(failure) => Err(failure),
    }
}
