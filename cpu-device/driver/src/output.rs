//! What kernels print, and the driver's own diagnostics.
//!
//! Both go through C's streams, so that they keep their place among the program's own output
//! and follow a program that redirects those streams.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use margay_abi::Status;
use parking_lot::Mutex;

/// Text beyond this is written at once, where a GPU would drop it.
const MAX_HELD_BYTES: usize = 8 << 20;

static HELD: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static ANY_HELD: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
    static mut stderr: *mut libc::FILE;
}

/// Holds a kernel's text until the program next synchronizes, as a GPU does.
pub fn print(text: &[u8]) {
    let mut held = HELD.lock();
    held.extend_from_slice(text);
    ANY_HELD.store(true, Ordering::Release);
    if held.len() > MAX_HELD_BYTES {
        drop(held);
        flush();
    }
}

/// Writes what kernels have printed to standard output.
pub fn flush() {
    if ANY_HELD.load(Ordering::Acquire) {
        let mut held = HELD.lock();
        // SAFETY: C keeps `stdout` pointing at an open stream.
        unsafe { write(stdout, &std::mem::take(&mut *held)) };
        ANY_HELD.store(false, Ordering::Release);
    }
}

/// Writes text to standard error.
pub fn print_error(text: &[u8]) {
    // SAFETY: C keeps `stderr` pointing at an open stream.
    unsafe { write(stderr, text) };
}

/// Writes one line of diagnosis.
pub fn report(message: impl Display) {
    print_error(format!("margay: CPU device: {message}\n").as_bytes());
}

/// Says, once, that something is not supported, and gives the code for that.
pub fn unsupported(what: &str, reason: &str) -> Status {
    static REPORTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if REPORTED.lock().insert(what.to_owned()) {
        report(format_args!("{what} is not supported, because {reason}"));
    }
    Status::NOT_SUPPORTED
}

/// # Safety
/// `stream` must be open.
unsafe fn write(stream: *mut libc::FILE, text: &[u8]) {
    // SAFETY: the caller vouches for the stream, and `text` is readable for its length.
    unsafe {
        libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream);
        libc::fflush(stream);
    }
}
