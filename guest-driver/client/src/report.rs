//! What the library says: problems always, and each call when `MARGAY_LOG=trace` asks.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::fmt::Display;
use std::io::Write;
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::time::Instant;
use std::{env, io, ptr};

use margay_abi::{Result, Status, error_log, in_str};
use margay_wire::messages::Output;
use parking_lot::Mutex;

use crate::thread;

static TRACING: LazyLock<bool> =
    LazyLock::new(|| env::var_os("MARGAY_LOG").is_some_and(|level| level == "trace"));

const RELINK: &str = "this program has NVIDIA's CUDA runtime built in, which works only on NVIDIA's own driver. \
    Link it with the shared runtime: nvcc -cudart shared, or NVCC_APPEND_FLAGS='-cudart shared' for a whole project";

unsafe extern "C" {
    static stdout: *mut libc::FILE;
    static stderr: *mut libc::FILE;
}

/// Runs one exported call.
#[inline]
pub fn enter(name: &str, body: impl FnOnce() -> Result, arguments: impl Fn() -> String) -> Status {
    let trace = Trace::begin();
    let status = error_log::note(name, body().into());
    if let Some(trace) = trace {
        trace.end(name, &arguments, status);
    }
    status
}

/// When a traced call began, and how often its thread had waited by then.
struct Trace(Instant, u64);

impl Trace {
    #[inline]
    fn begin() -> Option<Self> {
        (LazyLock::get(&TRACING) != Some(&false)).then(Self::begin_if_asked)?
    }

    #[cold]
    fn begin_if_asked() -> Option<Self> {
        TRACING.then(|| Self(Instant::now(), thread::costs().waits))
    }

    #[cold]
    fn end(self, name: &str, arguments: &dyn Fn() -> String, status: Status) {
        let (elapsed, waits) = (self.0.elapsed(), thread::costs().waits - self.1);
        say(format_args!(
            "{name}({}) = {status} in {elapsed:.1?}, waits: {waits}",
            arguments()
        ));
    }
}

/// Says, once, that a function is not supported, and returns the code for that.
pub fn unsupported(name: &str, reason: &str) -> Status {
    if name != "cuGetExportTable" {
        return refuse(name, reason);
    }
    // NVRTC asks too, and works without.
    if !is_called_from(b"libnvrtc") {
        say_once(RELINK.to_owned());
    }
    Status::NOT_SUPPORTED
}

/// Says, once, that something is not supported, and returns the code for that.
pub fn refuse(what: &str, reason: &str) -> Status {
    say_once(format!("{what} is not supported: {reason}"));
    Status::NOT_SUPPORTED
}

/// Whether a library with `name` in its path is among this function's callers.
fn is_called_from(name: &[u8]) -> bool {
    let mut frames = [ptr::null_mut::<c_void>(); 16];
    // SAFETY: there is room for that many frames.
    unsafe { libc::backtrace(frames.as_mut_ptr(), 16) };
    frames.iter().any(|&frame| {
        let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: `dladdr` takes any address, and leaves `found` zeroed or with a loaded library's path.
        let path = unsafe {
            libc::dladdr(frame, found.as_mut_ptr());
            in_str(found.assume_init().dli_fname)
        };
        path.is_some_and(|path| path.to_bytes().windows(name.len()).any(|part| part == name))
    })
}

/// Writes a line to standard error. A closed one is no reason to fail.
pub fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("margay: {line}\n").as_bytes());
}

/// Like [`say`], for a line that a program's loop could repeat without end.
pub fn say_once(line: String) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(line.clone()) {
        say(line);
    }
}

/// Prints what the driver printed, through C's streams so that it keeps its order with the program's.
pub fn relay(output: &Output) {
    // SAFETY: the streams are C's own, and each buffer has the length given.
    unsafe {
        for (bytes, stream) in [(&output.stdout, stdout), (&output.stderr, stderr)] {
            if !bytes.is_empty() {
                libc::fwrite(bytes.as_ptr().cast(), 1, bytes.len(), stream);
                libc::fflush(stream);
            }
        }
    }
}
