//! The context that a thread's calls run in.
//!
//! It is the driver's current one, whoever made it current. A thread that has none gets its
//! device's primary context, which the runtime retains once for the process.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use margay_abi::{Context, Device, Result, Status};

use crate::{cu, lock};

struct Primaries {
    retained: BTreeMap<Device, Context>,
    /// Every primary context seen. One that has been reset may still be current on some thread.
    devices: BTreeMap<Context, Device>,
}

static PRIMARIES: Mutex<Primaries> = Mutex::new(Primaries {
    retained: BTreeMap::new(),
    devices: BTreeMap::new(),
});

/// How many times a device has been reset.
static RESETS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// [`RESETS`] when this thread last made sure of its context.
    static RESETS_SEEN: Cell<u64> = const { Cell::new(0) };
    /// The device that this thread last used by name.
    static CHOSEN: Cell<Option<Device>> = const { Cell::new(None) };
    /// The devices to try while none is chosen. Empty means all.
    static CANDIDATES: RefCell<Vec<Device>> = const { RefCell::new(Vec::new()) };
}

/// The driver's current context, which may be null.
#[inline]
pub fn current() -> Result<Context> {
    cu::get(cu::cuCtxGetCurrent)
}

/// Runs a call with a live context current.
pub fn within(call: &dyn Fn() -> Result) -> Result {
    let context = current()?;
    let resets = RESETS.load(Ordering::Acquire);
    if context.is_null() {
        select_default()?;
    } else if RESETS_SEEN.get() != resets {
        device_of_primary(context).map_or(Ok(()), select)?;
    }
    RESETS_SEEN.set(resets);
    match call() {
        Err(Status::CONTEXT_IS_DESTROYED) if revive()? => call(),
        result => result,
    }
}

/// Starts the current context afresh, if it is a primary one that the driver API has reset.
#[cold]
fn revive() -> Result<bool> {
    let Some(device) = device_of_primary(current()?) else {
        return Ok(false);
    };
    if is_active(device)? {
        return Ok(false);
    }
    release(device)?;
    select(device).map(|()| true)
}

fn is_active(device: Device) -> Result<bool> {
    let active = cu::get(|active| cu::cuDevicePrimaryCtxGetState(device, (&mut 0).into(), active))?;
    Ok(active != 0)
}

/// The device whose primary context this is, if the runtime has used it as such.
pub fn device_of_primary(context: Context) -> Option<Device> {
    lock(&PRIMARIES).devices.get(&context).copied()
}

/// A device's primary context, started if need be.
pub fn primary(device: Device) -> Result<Context> {
    let mut primaries = lock(&PRIMARIES);
    if let Some(&context) = primaries.retained.get(&device) {
        return Ok(context);
    }
    let context = cu::get(|context| cu::cuDevicePrimaryCtxRetain(context, device))?;
    primaries.retained.insert(device, context);
    primaries.devices.insert(context, device);
    Ok(context)
}

/// Makes a device the thread's own, and its primary context current.
pub fn select(device: Device) -> Result {
    cu::cuCtxSetCurrent(primary(device)?)?;
    CHOSEN.set(Some(device));
    Ok(())
}

/// The devices that a thread without a context would try, in order.
fn candidates() -> Result<Vec<Device>> {
    if let Some(device) = CHOSEN.get() {
        return Ok(vec![device]);
    }
    // The list is gone while the thread's destructors run.
    let listed = CANDIDATES.try_with(|list| list.borrow().clone());
    match listed {
        Ok(listed) if !listed.is_empty() => Ok(listed),
        _ => Ok((0..cu::get(cu::cuDeviceGetCount)?).collect()),
    }
}

/// Sets the devices that the thread tries if it chooses none.
pub fn set_candidates(devices: &[Device]) -> Result {
    let set = CANDIDATES.try_with(|list| devices.clone_into(&mut list.borrow_mut()));
    set.map_err(|_| Status::DEINITIALIZED)
}

#[cold]
fn select_default() -> Result {
    let mut result = Err(Status::NO_DEVICE);
    for device in candidates()? {
        result = select(device);
        if result != Err(Status::DEVICE_UNAVAILABLE) {
            break;
        }
    }
    result
}

/// The thread's device. This starts no context.
pub fn device() -> Result<Device> {
    let context = current()?;
    if context.is_null() {
        return candidates()?.first().copied().ok_or(Status::NO_DEVICE);
    }
    cu::get(cu::cuCtxGetDevice).or_else(|error| device_of_primary(context).ok_or(error))
}

/// Gives up the runtime's hold on a primary context, so that its next use starts it again.
fn release(device: Device) -> Result {
    let mut primaries = lock(&PRIMARIES);
    RESETS.fetch_add(1, Ordering::Release);
    match primaries.retained.remove(&device) {
        Some(_) => cu::cuDevicePrimaryCtxRelease_v2(device),
        None => Ok(()),
    }
}

/// Resets the thread's device. A context that the program created is its own to destroy.
pub fn reset() -> Result {
    let (context, device) = (current()?, device()?);
    if !context.is_null() && device_of_primary(context).is_none() {
        // The program may have made the primary context current by itself.
        if !is_active(device)? || primary(device)? != context {
            return Ok(());
        }
    }
    if !context.is_null() {
        CHOSEN.set(Some(device));
    }
    release(device)?;
    cu::cuDevicePrimaryCtxReset_v2(device)
}

/// A value that differs from context to context, and is worth a call to the driver only once.
pub struct PerContext<T>(Mutex<Vec<(u64, u64, T)>>);

impl<T: Copy> PerContext<T> {
    /// Bounds the memory of a program that keeps creating and destroying contexts.
    const MAX_CONTEXTS: usize = 64;

    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// The current context's value.
    pub fn get(&self, find: impl FnOnce() -> Result<T>) -> Result<T> {
        // A context's handle may be used again, but not its id.
        let id = cu::get(|id| cu::cuCtxGetId(Context::NULL, id))?;
        let resets = RESETS.load(Ordering::Acquire);
        let mut known = lock(&self.0);
        if let Some(&(_, _, value)) = known
            .iter()
            .find(|known| (known.0, known.1) == (id, resets))
        {
            return Ok(value);
        }
        let value = find()?;
        known.insert(0, (id, resets, value));
        known.truncate(Self::MAX_CONTEXTS);
        Ok(value)
    }
}
