//! The threads that run the program's host functions, in the order in which each driver calls them.

use std::mem::transmute;
use std::sync::OnceLock;

use margay_abi::{HostPtr, Result, Status, Stream};
use margay_wire::messages::Callback;
use margay_wire::sites::Site;

use crate::memory::Settled;
use crate::session::session;
use crate::{forward, thread};

static STARTED: OnceLock<Result> = OnceLock::new();

/// Whether the program has ever queued a host function, or put one in a graph.
pub fn have_started() -> bool {
    STARTED.get().is_some()
}

/// Starts a thread for each site, the first time. A program without callbacks never has one.
pub fn start() -> Result {
    let spawn = |site| {
        let builder = std::thread::Builder::new()
            .name("margay-callback".to_owned())
            .stack_size(8 << 20);
        let thread = builder.spawn(move || serve(site));
        thread.map(drop).map_err(|_| Status::OPERATING_SYSTEM)
    };
    *STARTED.get_or_init(|| session()?.channels.sites().try_for_each(spawn))
}

/// Returns only when the worker is gone.
fn serve(site: Site) -> Result {
    let session = session()?;
    let mut callback = Callback::default();
    loop {
        // Asking for the next one tells the worker that the last has returned.
        thread::at_site(site, || forward::margayNextCallback(&mut callback))?;
        // After a fault the mirrors cannot be read, and a stream callback must still run.
        let _ = session.mirrors.after_wait(session, Settled::NOTHING);
        // SAFETY: the worker returns what the program passed as a function of this kind.
        thread::run_callback(|| unsafe { invoke(&callback) });
        let _ = session.mirrors.after_callback(session);
    }
}

/// # Safety
/// `callback.function` must be a C function of the kind that `takes_status` says.
unsafe fn invoke(callback: &Callback) {
    let function = callback.function.cast::<()>();
    // SAFETY: passed on to the caller.
    unsafe {
        match callback.takes_status {
            0 => transmute::<*mut (), extern "C" fn(HostPtr)>(function)(callback.user_data),
            _ => transmute::<*mut (), extern "C" fn(Stream, Status, HostPtr)>(function)(
                callback.stream,
                callback.status,
                callback.user_data,
            ),
        }
    }
}
