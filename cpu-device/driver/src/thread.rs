//! What the driver keeps for each calling thread.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use margay_abi as abi;

use crate::graph::capture;
use crate::process;
use crate::stream::STREAMS;

/// One thread's state.
pub struct ThreadState {
    /// The stack of current contexts.
    pub contexts: Vec<abi::Context>,
    /// The thread's default streams, by the id of their context.
    pub default_streams: Vec<(u64, abi::Stream)>,
    /// Which captures restrict the thread's calls.
    pub capture_mode: abi::CaptureMode,
}

impl ThreadState {
    const NEW: Self = Self {
        contexts: Vec::new(),
        default_streams: Vec::new(),
        capture_mode: abi::CaptureMode::GLOBAL,
    };
}

/// Clears the state when its thread ends. The main thread's stays, for its exit handlers.
struct Cleanup;

impl Drop for Cleanup {
    fn drop(&mut self) {
        if process::is_running() && rustix::thread::gettid() != rustix::process::getpid() {
            let state = STATE.with(|state| state.replace(ThreadState::NEW));
            for (_, stream) in state.default_streams {
                // It is gone already if its context is.
                let _ = STREAMS
                    .remove(stream)
                    .inspect(|stream| capture::release_stream(stream));
            }
        }
    }
}

thread_local! {
    static STATE: ManuallyDrop<RefCell<ThreadState>> =
        const { ManuallyDrop::new(RefCell::new(ThreadState::NEW)) };
    static CLEANUP: Cleanup = const { Cleanup };
}

/// Reads the calling thread's state.
pub fn inspect<T>(reader: impl FnOnce(&ThreadState) -> T) -> T {
    STATE.with(|state| reader(&state.borrow()))
}

/// Changes the calling thread's state.
pub fn update<T>(writer: impl FnOnce(&mut ThreadState) -> T) -> T {
    let _ = CLEANUP.try_with(|_| ());
    STATE.with(|state| writer(&mut state.borrow_mut()))
}
