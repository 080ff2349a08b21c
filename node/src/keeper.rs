//! The thread that is a worker's parent: it pauses it, logs its words, and reaps it.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use margay_control::{Control, Error, Socket};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid,
};

use crate::authority::Seat;
use crate::protocol::{self, Ending, Order, Tug};

/// The longest line of a worker's. The rest of a longer one counts as another.
const MAX_LINE_LEN: usize = 2048;
/// The most reads of what a dead worker left in its pipe.
const LAST_READS: usize = 64;
const RESUME_LIMIT: Duration = Duration::from_secs(5);

/// Starts a worker, and returns its process id, its pidfd and its leash.
pub fn start(
    command: Command,
    control: Socket,
    seat: Option<Seat>,
) -> io::Result<(u32, OwnedFd, Socket)> {
    let (holder, leash) = Socket::pair()?;
    let (started, outcome) = mpsc::sync_channel(1);
    thread::Builder::new()
        .name("keeper".to_owned())
        .spawn(move || {
            let ending = match Keeper::new(command, control, seat) {
                Ok((keeper, pidfd)) => {
                    let _ = started.send(Ok((keeper.child.0.id(), pidfd)));
                    keeper.run(&leash)
                }
                Err(error) => return drop(started.send(Err(error))),
            };

            // Nobody may be listening.
            let _ = protocol::send(&leash, &Tug::Ended(ending), &[]);
        })?;
    let (id, pidfd) = outcome.recv().map_err(io::Error::other)??;
    Ok((id, pidfd, holder))
}

/// A child that is killed and reaped on drop.
pub struct Doomed(pub Child);

impl Drop for Doomed {
    fn drop(&mut self) {
        // Both fail only if it has been reaped already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Keeper {
    child: Doomed,
    pidfd: OwnedFd,
    /// The node's own socket, which no request of the client's can keep busy. The worker ends
    /// when it closes, so a killed node leaves none behind.
    supervision: Control,
    stderr: Option<ChildStderr>,
    unlogged: Vec<u8>,
    /// Its place among its tenant's clients. It is last, so that it is free only once the
    /// process has let go of all that it was charged for.
    seat: Option<Seat>,
}

impl Keeper {
    fn new(
        mut command: Command,
        control: Socket,
        seat: Option<Seat>,
    ) -> io::Result<(Self, OwnedFd)> {
        let (supervision, theirs) = Socket::pair()?;
        if let Some(seat) = &seat {
            seat.terms.send(&supervision).map_err(io::Error::other)?;
            command.stderr(Stdio::piped());
        }
        // Its own process group, so that Ctrl-C reaches the program and not the worker under it.
        command
            .process_group(0)
            .stdin(OwnedFd::from(control))
            .stdout(OwnedFd::from(theirs));
        let mut child = Doomed(command.spawn()?);
        let pidfd = pidfd_open(Pid::from_child(&child.0), PidfdFlags::empty())?;
        let stderr = child.0.stderr.take();
        if let Some(stderr) = &stderr {
            rustix::io::ioctl_fionbio(stderr, true)?;
        }
        if let Some(seat) = &seat {
            seat.occupy(child.0.id(), pidfd.try_clone()?);
        }
        let holders = pidfd.try_clone()?;
        let keeper = Self {
            child,
            pidfd,
            supervision: Control::new(supervision),
            stderr,
            unlogged: Vec::new(),
            seat,
        };
        Ok((keeper, holders))
    }

    /// Returns once the worker is gone.
    fn run(mut self, leash: &Socket) -> Ending {
        loop {
            let mut watched = vec![
                PollFd::new(&self.pidfd, PollFlags::IN),
                PollFd::new(leash, PollFlags::IN),
            ];
            watched.extend(
                self.stderr
                    .iter()
                    .map(|pipe| PollFd::new(pipe, PollFlags::IN)),
            );
            if retry_on_intr(|| poll(&mut watched, None)).is_err() {
                break;
            }
            let [ended, ordered] = [0, 1].map(|index| !watched[index].revents().is_empty());
            self.read_stderr();
            if ended || (ordered && self.obey(leash).is_err()) {
                break;
            }
        }
        let _ = self.child.0.kill();
        let status = self.child.0.wait().ok();
        let signal = status.and_then(|status| status.signal());
        (0..LAST_READS).find(|_| !self.read_stderr());
        self.log_lines(true);
        if let Some(signal) = signal.filter(|&signal| signal != Signal::KILL.as_raw()) {
            self.log(&format!("was ended by signal {signal}"));
        }
        Ending {
            code: status.and_then(|status| status.code()),
            reason: self.seat.as_ref().and_then(Seat::end_reason),
        }
    }

    fn obey(&self, leash: &Socket) -> Result<(), Error> {
        let outcome = match protocol::receive(leash)?.0 {
            Order::Pause { deadline } => self.pause(deadline),
            Order::Resume => self.resume(),
        };
        let answer = outcome.map_or_else(|error| Tug::Failed(error.to_string()), |()| Tug::Done);
        protocol::send(leash, &answer, &[])
    }

    fn pause(&self, deadline: Duration) -> Result<(), Error> {
        // A timeout of zero would mean none at all.
        let deadline = deadline.max(Duration::from_millis(1));
        set_socket_timeout(&self.supervision, Timeout::Recv, Some(deadline))?;
        self.supervision.quiesce()?;
        pidfd_send_signal(&self.pidfd, Signal::STOP)?;
        let stopped_or_gone =
            WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        retry_on_intr(|| waitid(WaitId::PidFd(self.pidfd.as_fd()), stopped_or_gone))?;
        self.seat.iter().for_each(|seat| seat.set_paused(true));
        Ok(())
    }

    fn resume(&self) -> Result<(), Error> {
        self.seat.iter().for_each(|seat| seat.set_paused(false));
        pidfd_send_signal(&self.pidfd, Signal::CONT)?;
        set_socket_timeout(&self.supervision, Timeout::Recv, Some(RESUME_LIMIT))?;
        self.supervision.resume()
    }

    /// Returns whether there was anything to read.
    fn read_stderr(&mut self) -> bool {
        let mut bytes = [0; MAX_LINE_LEN];
        match self.stderr.as_mut().map(|pipe| pipe.read(&mut bytes)) {
            Some(Ok(0)) => self.stderr = None,
            Some(Ok(len)) => {
                self.unlogged.extend(&bytes[..len]);
                self.log_lines(false);
                return true;
            }
            Some(Err(_)) | None => {}
        }
        false
    }

    fn log_lines(&mut self, is_last: bool) {
        while !self.unlogged.is_empty() {
            let start = &self.unlogged[..self.unlogged.len().min(MAX_LINE_LEN)];
            let len = match start.iter().position(|&byte| byte == b'\n') {
                Some(end) => end + 1,
                None if is_last || start.len() == MAX_LINE_LEN => start.len(),
                None => return,
            };
            let line = String::from_utf8_lossy(&start[..len]);
            self.log(line.strip_prefix("margay: ").unwrap_or(&line).trim_end());
            self.unlogged.drain(..len);
        }
    }

    fn log(&self, text: &str) {
        let line = format_args!("worker {}: {text}", self.child.0.id());
        match &self.seat {
            Some(seat) => seat.log(line),
            None => log::error!("{line}"),
        }
    }
}
