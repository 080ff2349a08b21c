//! The client as NVML uses it. That library has a copy of this crate to itself.

use std::sync::atomic::{AtomicBool, Ordering};

use margay_abi::Result;
use margay_wire::messages::DeviceInfo;

use crate::session::{initialize, session};

static IS_MONITOR: AtomicBool = AtomicBool::new(false);

/// Opens a channel to all the tenant's devices, unless this process has one. A forked child opens
/// its own.
pub fn open() -> Result {
    IS_MONITOR.store(true, Ordering::Relaxed);
    initialize()
}

/// The devices, by ordinal.
pub fn devices() -> Result<&'static [DeviceInfo]> {
    Ok(&session()?.machine()?.devices)
}

pub(crate) fn is_this_copy() -> bool {
    IS_MONITOR.load(Ordering::Relaxed)
}
