//! A worker, as the one who asked for it holds it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use margay_control::{Error, Socket};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Signal, pidfd_send_signal};

use crate::keeper;
use crate::protocol::{self, Ending, Order, Tug};

/// How long a node may take to answer, beyond what the order itself takes.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// A worker. Dropping it kills the process and waits until it has let go of everything.
///
/// Its descriptor becomes readable when the process has ended.
#[derive(Debug)]
pub struct Worker {
    id: u32,
    pidfd: OwnedFd,
    /// Leads to the thread that keeps the process, in this program or in `margay node`.
    leash: Socket,
    turn: Mutex<()>,
    ending: OnceLock<Ending>,
}

impl Worker {
    pub(crate) fn new(id: u32, pidfd: OwnedFd, leash: Socket) -> Self {
        Self {
            id,
            pidfd,
            leash,
            turn: Mutex::new(()),
            ending: OnceLock::new(),
        }
    }

    /// Runs any command that acts as a worker does: it serves `control` on its standard input, and
    /// quiesces and resumes as asked on its standard output, until either closes.
    pub fn spawn(command: Command, control: Socket) -> io::Result<Self> {
        let (id, pidfd, leash) = keeper::start(command, control, None)?;
        Ok(Self::new(id, pidfd, leash))
    }

    /// The process's id.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// Lets the worker's devices finish their work, then stops it, so that nothing writes to the
    /// client's memory until [`resume`](Self::resume).
    ///
    /// After an error, which includes missing the deadline, the worker must be dropped.
    pub fn pause(&self, deadline: Duration) -> Result<(), Error> {
        self.order(&Order::Pause { deadline }, deadline)
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) -> Result<(), Error> {
        self.order(&Order::Resume, Duration::ZERO)
    }

    /// Kills the process, whichever user it belongs to, and does not wait.
    pub fn kill(&self) {
        // The signal is quicker, where it is allowed. Both fail once the worker is dead.
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
        let _ = shutdown(&self.leash, Shutdown::Write);
    }

    /// Why the node ended the worker, such as an eviction, once it has.
    pub fn end_reason(&self) -> Option<&str> {
        self.ending()?.reason.as_deref()
    }

    /// Its exit status, once it has ended, unless a signal ended it.
    pub fn exit_code(&self) -> Option<i32> {
        self.ending()?.code
    }

    fn ending(&self) -> Option<&Ending> {
        self.has_ended(Duration::ZERO).then(|| self.await_keeper());
        self.ending.get()
    }

    fn order(&self, order: &Order, duration: Duration) -> Result<(), Error> {
        let _turn = self.turn.lock();
        protocol::send(&self.leash, order, &[])?;
        self.listen(duration)
    }

    fn listen(&self, duration: Duration) -> Result<(), Error> {
        let limit = duration.saturating_add(ANSWER_LIMIT);
        set_socket_timeout(&self.leash, Timeout::Recv, Some(limit))?;
        match protocol::receive(&self.leash)?.0 {
            Tug::Done => Ok(()),
            Tug::Failed(reason) => Err(io::Error::other(reason).into()),
            Tug::Ended(ending) => {
                self.ending.get_or_init(|| ending);
                Err(Error::Closed)
            }
        }
    }

    /// The keeper lets go of the leash last of all.
    fn await_keeper(&self) {
        let _turn = self.turn.lock();
        let _ = set_socket_timeout(&self.leash, Timeout::Recv, Some(ANSWER_LIMIT));
        while let Ok((tug, _)) = protocol::receive(&self.leash) {
            if let Tug::Ended(ending) = tug {
                self.ending.get_or_init(|| ending);
            }
        }
    }

    fn has_ended(&self, within: Duration) -> bool {
        let within = Timespec::try_from(within).ok();
        let mut death = [PollFd::new(&self.pidfd, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut death, within.as_ref())) == Ok(1)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
        self.await_keeper();
        if !self.has_ended(ANSWER_LIMIT) {
            log::error!("worker {} was killed, and will not die", self.id);
        }
    }
}

impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}
