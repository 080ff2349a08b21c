//! Names a denied system call in the log, and makes it fail with `EPERM`.
//!
//! The kernel has already refused the call, so nothing here is needed for safety. If the thread has
//! `SIGSYS` blocked, the kernel ends the worker instead.

use std::ffi::{c_int, c_void};
use std::io::{self, Cursor, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

use syscalls::Sysno;

use crate::checked;

/// Each call is logged once, so that a client cannot flood the log. Unknown ones share the last.
static LOGGED: [AtomicBool; 1024] = [const { AtomicBool::new(false) }; _];

/// The `si_code` of a signal that a filter raised.
const SYS_SECCOMP: c_int = 1;

pub fn report() -> io::Result<()> {
    // SAFETY: zeroes are a valid `sigaction`, and the handler is safe to run at any point.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = denied as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        checked(libc::sigaction(libc::SIGSYS, &action, ptr::null_mut())).map(drop)
    }
}

/// It neither allocates nor locks, and leaves `errno` alone.
extern "C" fn denied(_: c_int, info: &libc::siginfo_t, context: *mut c_void) {
    if info.si_code != SYS_SECCOMP {
        return;
    }
    // SAFETY: the kernel passes the interrupted thread's context, and loads it again on return.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    let [number, first, second] =
        [libc::REG_RAX, libc::REG_RDI, libc::REG_RSI].map(|name| registers[name as usize]);
    registers[libc::REG_RAX as usize] = (-libc::EPERM).into();

    let index = usize::try_from(number).unwrap_or(usize::MAX);
    if LOGGED[index.min(LOGGED.len() - 1)].swap(true, Ordering::Relaxed) {
        return;
    }
    let name = Sysno::new(index).map_or("an unknown call", |call| call.name());
    let mut line = Cursor::new([0; 160]);
    let _ = writeln!(
        line,
        "margay: the sandbox denied {name} (system call {number}; arguments {first:#x}, {second:#x})"
    );
    let len = usize::try_from(line.position()).unwrap_or(0);
    let _ = rustix::io::write(io::stderr(), &line.get_ref()[..len]);
}
