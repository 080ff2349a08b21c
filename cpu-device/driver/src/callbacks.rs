//! The one thread that runs the program's host functions.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::mpsc::{self, Sender};

use crate::queue::{Job, spawn_thread};

thread_local! {
    static IS_CALLBACK_THREAD: Cell<bool> = const { Cell::new(false) };
}

static JOBS: LazyLock<Sender<Job>> = LazyLock::new(|| {
    let (sender, jobs) = mpsc::channel::<Job>();
    spawn_thread("cpu-callbacks", move || {
        IS_CALLBACK_THREAD.set(true);
        jobs.into_iter().for_each(|job| job());
    });
    sender
});

/// Whether the caller is inside a host function, from which CUDA may not be called.
#[inline]
pub fn is_this_thread() -> bool {
    IS_CALLBACK_THREAD.get()
}

/// Runs `function` on the callback thread, later.
pub fn post(function: impl FnOnce() + Send + 'static) {
    // The receiving thread never ends.
    let _ = JOBS.send(Box::new(function));
}

/// Runs `function` on the callback thread, and waits for it.
pub fn run(function: impl FnOnce() + Send + 'static) {
    let (running, finished) = mpsc::channel::<()>();
    post(move || {
        crate::output::flush();
        function();
        drop(running);
    });
    let _ = finished.recv();
}
