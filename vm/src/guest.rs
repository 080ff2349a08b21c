//! The host's side of a running guest.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::error::Step;
use crate::frame::{CHUNK, Frame};
use crate::job::{Launch, User};
use crate::qemu::Process;
use crate::{Error, Job, Machine};

/// Generous, since an emulated guest on a busy host can be many times slower than usual.
const BOOT_LIMIT: Duration = Duration::from_secs(180);
/// How much of the console an error quotes.
const LAST_WORDS: usize = 4096;

/// A job's standard streams on the host.
#[derive(Clone, Copy, Debug)]
pub struct Streams<'a> {
    /// Read to its end, at the program's pace.
    pub stdin: BorrowedFd<'a>,
    /// For stdout and stderr.
    pub outputs: [BorrowedFd<'a>; 2],
    /// Each byte read from this is the number of a signal for the program.
    pub signals: Option<BorrowedFd<'a>>,
}

/// A booted guest. Dropping it pulls the plug.
#[derive(Debug)]
pub struct Guest {
    _qemu: Process,
    port: UnixStream,
    log: File,
    user: User,
    directory: PathBuf,
}

impl Guest {
    /// Boots `machine`, which lives no longer than the calling thread. A byte on `signals` gives up.
    pub fn boot(machine: &Machine, signals: Option<BorrowedFd<'_>>) -> Result<Self, Error> {
        let (port, far_end) = UnixStream::pair().step("make a socket for the agent")?;
        let log = tempfile::tempfile().step("make a file for QEMU's log")?;
        let (qemu, user) = machine.start(far_end.as_fd(), &log)?;
        drop(far_end);
        let directory = machine.directory.clone();
        let mut guest = Self {
            _qemu: qemu,
            port,
            log,
            user,
            directory,
        };
        guest.await_boot(signals)?;
        Ok(guest)
    }

    /// Waits for the agent's first word, which it says again after each reboot.
    pub fn await_boot(&mut self, signals: Option<BorrowedFd<'_>>) -> Result<(), Error> {
        loop {
            match readable([Some(self.port.as_fd()), signals], Some(BOOT_LIMIT))? {
                [_, Some(signals)] => return Err(Error::Interrupted(read_signal(signals)?)),
                [Some(_), _] if self.receive()? == Frame::Ready => return Ok(()),
                [Some(_), _] => {}
                [None, None] => return Err(Error::BootTimeout(self.last_words())),
            }
        }
    }

    /// Runs `job` to its end. What it leaves running in the background keeps running.
    pub fn run(&mut self, job: &Job, streams: Streams<'_>) -> Result<ExitStatus, Error> {
        self.send(&Frame::Start(Box::new(Launch {
            job: job.clone(),
            user: self.user,
            directory: self.directory.clone().into(),
            terminals: streams.outputs.map(|output| output.is_terminal()),
        })))?;

        let mut wants_input = false;
        loop {
            let stdin = Some(streams.stdin).filter(|_| wants_input);
            let [port, stdin, signals] =
                readable([Some(self.port.as_fd()), stdin, streams.signals], None)?;
            if let Some(signals) = signals {
                self.send(&Frame::Signal(read_signal(signals)?))?;
            }
            if let Some(stdin) = stdin
                && let Some(bytes) = read_input(stdin)
            {
                wants_input = false;
                self.send(&Frame::Input(bytes))?;
            }
            if port.is_none() {
                continue;
            }
            match self.receive()? {
                Frame::WantInput => wants_input = true,
                Frame::Output(stream, bytes) => {
                    if write_output(streams.outputs[usize::from(stream)], &bytes).is_err() {
                        self.send(&Frame::CloseOutput(stream))?;
                    }
                }
                Frame::Exit(status) => return Ok(ExitStatus::from_raw(status)),
                _ => return Err(self.stopped()),
            }
        }
    }

    /// The end of what QEMU and the guest's console have said.
    pub fn last_words(&self) -> String {
        let len = self.log.metadata().map_or(0, |metadata| metadata.len());
        let mut bytes = [0; LAST_WORDS];
        let read = self
            .log
            .read_at(&mut bytes, len.saturating_sub(LAST_WORDS as u64))
            .unwrap_or(0);
        let printable = |c: &char| *c == '\n' || !c.is_control();
        String::from_utf8_lossy(&bytes[..read])
            .trim()
            .chars()
            .filter(printable)
            .collect()
    }

    fn send(&self, frame: &Frame) -> Result<(), Error> {
        frame.write_to(&self.port).map_err(|_| self.stopped())
    }

    fn receive(&self) -> Result<Frame, Error> {
        Frame::read_from(&self.port).map_err(|_| self.stopped())
    }

    fn stopped(&self) -> Error {
        Error::Stopped(self.last_words())
    }
}

/// Waits for some of `fds` to have input or to hang up, and returns those.
fn readable<const N: usize>(
    fds: [Option<BorrowedFd<'_>>; N],
    limit: Option<Duration>,
) -> Result<[Option<BorrowedFd<'_>>; N], Error> {
    let mut set: Vec<_> = fds
        .iter()
        .flatten()
        .map(|fd| PollFd::new(fd, PollFlags::IN))
        .collect();
    let limit = limit.and_then(|limit| limit.try_into().ok());
    rustix::io::retry_on_intr(|| poll(&mut set, limit.as_ref())).step("wait for the guest")?;
    let mut ready = set.iter().map(|fd| !fd.revents().is_empty());
    Ok(fds.map(|fd| fd.filter(|_| ready.next() == Some(true))))
}

fn read_signal(signals: BorrowedFd<'_>) -> Result<i32, Error> {
    let mut number = [0];
    rustix::io::retry_on_intr(|| rustix::io::read(signals, &mut number)).step("read a signal")?;
    Ok(number[0].into())
}

/// The next input, empty at its end or on an error; `None` if there is none after all.
fn read_input(stdin: BorrowedFd<'_>) -> Option<Vec<u8>> {
    let mut bytes = vec![0; CHUNK];
    match rustix::io::read(stdin, &mut bytes) {
        Err(Errno::AGAIN | Errno::INTR) => return None,
        result => bytes.truncate(result.unwrap_or(0)),
    }
    Some(bytes)
}

fn write_output(output: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(output, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&output, PollFlags::OUT)], None),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
