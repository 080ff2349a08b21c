//! The driver's life in its process: initialization, `fork` and `exit`.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use margay_abi::{Result, Status};

use crate::{callbacks, device, output};

/// What every call returns before it does anything; success while the driver is usable.
static STATE: AtomicU32 = AtomicU32::new(Status::NOT_INITIALIZED.0);

fn state() -> Result {
    Status(STATE.load(Ordering::Acquire)).ok()
}

fn set_state(status: Status) {
    STATE.store(status.0, Ordering::Release);
}

/// Finds the devices, the first time. A child forked after that cannot use the driver.
pub fn initialize() -> Result {
    static FIRST: Once = Once::new();
    static OUTCOME: AtomicU32 = AtomicU32::new(0);
    FIRST.call_once(|| match device::discover() {
        Ok(()) => {
            // SAFETY: the handlers stay valid, because the library is never unloaded.
            unsafe {
                libc::pthread_atfork(None, None, Some(forked));
                libc::atexit(exiting);
            }
            set_state(Status::SUCCESS);
        }
        Err(status) => OUTCOME.store(status.0, Ordering::Relaxed),
    });
    Status(OUTCOME.load(Ordering::Relaxed)).ok()?;
    admit_call()
}

/// Whether this thread may call the driver now.
#[inline]
pub fn admit_call() -> Result {
    state()?;
    if callbacks::is_this_thread() {
        return Err(Status::NOT_PERMITTED);
    }
    Ok(())
}

/// Whether the driver's threads and locks are still in working order.
pub fn is_running() -> bool {
    state().is_ok()
}

extern "C" fn forked() {
    set_state(Status::NOT_INITIALIZED);
}

/// Later exit handlers get an error at once, so none can wait for a kernel that never ends.
extern "C" fn exiting() {
    if is_running() {
        set_state(Status::DEINITIALIZED);
        output::flush();
    }
}
