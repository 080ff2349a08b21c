//! Signals as bytes on a pipe, which an event loop can wait for.

use std::io::{self, PipeReader};
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

static WRITER: AtomicI32 = AtomicI32::new(-1);

/// From now on each of `signals` puts its number on the pipe. Unlike a blocked signal, a caught
/// one is back to normal in the programs that this one starts.
pub fn catch(signals: &[libc::c_int]) -> io::Result<PipeReader> {
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&writer, true)?;
    WRITER.store(writer.into_raw_fd(), Ordering::Relaxed);
    for &signal in signals {
        // SAFETY: `report` makes one call, which is async-signal-safe.
        if unsafe { libc::signal(signal, report as *const () as usize) } == libc::SIG_ERR {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(reader)
}

/// Waits up to `limit` for a signal on the pipe, and returns whether there is one.
pub fn arrives(signals: &PipeReader, limit: Duration) -> io::Result<bool> {
    let (mut watched, limit) = ([PollFd::new(signals, PollFlags::IN)], limit.try_into().ok());
    Ok(rustix::io::retry_on_intr(|| poll(&mut watched, limit.as_ref()))? > 0)
}

extern "C" fn report(signal: libc::c_int) {
    // SAFETY: the descriptor was stored before this could run, and is never closed.
    let writer = unsafe { std::os::fd::BorrowedFd::borrow_raw(WRITER.load(Ordering::Relaxed)) };
    // Through rustix, which leaves `errno` alone.
    let _ = rustix::io::write(writer, &signal.to_le_bytes()[..1]);
}
