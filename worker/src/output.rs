//! Collects what the driver prints, such as a kernel's `printf`, for the client's own streams.
//!
//! Drivers print through C's `stdout` and `stderr`. Replacing those costs no system call to find
//! out, after each call, whether anything was printed.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{io, mem, ptr, slice};

use margay_wire::messages::Output;
use parking_lot::Mutex;

/// The most unread bytes that are kept for each stream. Like the driver's own buffer, it drops the rest.
const MAX_UNREAD: usize = 64 << 20;

static UNREAD: Mutex<Output> = Mutex::new(Output {
    stdout: Vec::new(),
    stderr: Vec::new(),
});
static PENDING: AtomicBool = AtomicBool::new(false);

type Write = unsafe extern "C" fn(*mut c_void, *const c_char, usize) -> isize;

/// glibc's `cookie_io_functions_t`.
#[repr(C)]
struct StreamFunctions {
    read: usize,
    write: Write,
    seek: usize,
    close: usize,
}

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
    static mut stderr: *mut libc::FILE;
    fn fopencookie(
        cookie: *mut c_void,
        mode: *const c_char,
        functions: StreamFunctions,
    ) -> *mut libc::FILE;
}

/// Replaces C's `stdout` and `stderr`. Call it while this is the only thread.
pub fn capture() -> io::Result<()> {
    let (out, err) = (
        open(write::<{ libc::STDOUT_FILENO }>)?,
        open(write::<{ libc::STDERR_FILENO }>)?,
    );
    // SAFETY: glibc documents these as assignable, and no other thread reads them.
    unsafe { (stdout, stderr) = (out, err) };
    Ok(())
}

fn open(write: Write) -> io::Result<*mut libc::FILE> {
    // SAFETY: the mode is a C string, and glibc allows the other functions to be null.
    let stream = unsafe {
        fopencookie(
            ptr::null_mut(),
            c"w".as_ptr(),
            StreamFunctions {
                read: 0,
                write,
                seek: 0,
                close: 0,
            },
        )
    };
    if stream.is_null() {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the stream is open and unused.
    unsafe { libc::setbuf(stream, ptr::null_mut()) };
    Ok(stream)
}

unsafe extern "C" fn write<const FD: c_int>(
    _: *mut c_void,
    bytes: *const c_char,
    len: usize,
) -> isize {
    // SAFETY: stdio passes `len` readable bytes.
    append(FD, unsafe { slice::from_raw_parts(bytes.cast(), len) });
    len.cast_signed()
}

fn append(fd: c_int, bytes: &[u8]) {
    let mut unread = UNREAD.lock();
    let stream = if fd == libc::STDOUT_FILENO {
        &mut unread.stdout
    } else {
        &mut unread.stderr
    };
    stream.extend_from_slice(&bytes[..bytes.len().min(MAX_UNREAD - stream.len())]);
    PENDING.store(true, Ordering::Release);
}

/// Adds a line of Margay's own for the client's standard error.
pub fn tell(line: &str) {
    append(libc::STDERR_FILENO, format!("margay: {line}\n").as_bytes());
}

#[inline]
pub fn is_pending() -> bool {
    PENDING.load(Ordering::Acquire)
}

pub fn take() -> Output {
    let mut unread = UNREAD.lock();
    PENDING.store(false, Ordering::Release);
    mem::take(&mut unread)
}
