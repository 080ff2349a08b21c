//! A running worker process.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::Duration;

use margay_control::{Control, Error};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};
use tempfile::TempDir;

/// A worker. Dropping it kills the process and waits until it has let go of everything.
///
/// Its descriptor becomes readable when the process has ended.
#[derive(Debug)]
pub struct Worker {
    child: Child,
    pidfd: OwnedFd,
    /// The node's own socket, which no request of the client's can keep busy. The worker ends
    /// when it closes, so a killed node leaves none behind.
    supervision: Control,
    _exchange: TempDir,
}

impl Worker {
    pub(crate) fn new(
        mut child: Child,
        supervision: Control,
        exchange: TempDir,
    ) -> io::Result<Self> {
        match pidfd_open(Pid::from_child(&child), PidfdFlags::empty()) {
            Ok(pidfd) => Ok(Self {
                child,
                pidfd,
                supervision,
                _exchange: exchange,
            }),
            Err(errno) => {
                end(&mut child);
                Err(errno.into())
            }
        }
    }

    /// The process's id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Lets the worker's devices finish their work, then stops it, so that nothing writes to the
    /// client's memory until [`resume`](Self::resume).
    ///
    /// After an error, which includes missing the deadline, the worker must be dropped.
    pub fn pause(&self, deadline: Duration) -> Result<(), Error> {
        // A timeout of zero would mean none at all.
        let deadline = deadline.max(Duration::from_millis(1));
        set_socket_timeout(&self.supervision, Timeout::Recv, Some(deadline))?;
        self.supervision.quiesce()?;
        pidfd_send_signal(&self.pidfd, Signal::STOP)?;
        let stopped_or_gone =
            WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        rustix::io::retry_on_intr(|| waitid(WaitId::PidFd(self.pidfd.as_fd()), stopped_or_gone))?;
        Ok(())
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) -> Result<(), Error> {
        pidfd_send_signal(&self.pidfd, Signal::CONT)?;
        self.supervision.resume()
    }
}

fn end(child: &mut Child) {
    match child
        .kill()
        .and_then(|()| child.wait())
        .map(|status| status.signal())
    {
        Ok(Some(signal)) if signal != Signal::KILL.as_raw() => {
            log::error!("worker {} was ended by signal {signal}", child.id());
        }
        Ok(_) => {}
        Err(error) => log::error!("cannot end worker {}: {error}", child.id()),
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        end(&mut self.child);
    }
}

impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}
