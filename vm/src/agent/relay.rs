//! Carrying a program's streams and signals until it exits.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, WaitOptions};

use super::program::Program;
use crate::frame::{CHUNK, Frame};

/// Enough reads to empty the largest pipe. A program's orphans may go on filling it for ever.
const FINAL_READS: usize = 32;

struct Relay<'a> {
    port: &'a File,
    pid: Pid,
    stdin: Option<OwnedFd>,
    /// Input that `stdin` has had no room for.
    unwritten: Vec<u8>,
    outputs: [Option<OwnedFd>; 2],
}

/// Returns the program's wait status.
pub fn relay(port: &File, program: Program) -> io::Result<i32> {
    let Program {
        pid,
        stdin,
        outputs,
    } = program;
    let exit = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    for stream in outputs.iter().chain([&stdin]) {
        rustix::io::ioctl_fionbio(stream, true)?;
    }
    let (stdin, outputs) = (Some(stdin), outputs.map(Some));
    let mut relay = Relay {
        port,
        pid,
        stdin,
        unwritten: Vec::new(),
        outputs,
    };

    Frame::WantInput.write_to(port)?;
    loop {
        let (has_frame, has_exited) = relay.wait(&exit)?;
        for stream in [0, 1] {
            let reads = if has_exited { FINAL_READS } else { 1 };
            for _ in 0..reads {
                relay.pass_output(stream)?;
            }
        }
        if has_exited {
            return reap(pid);
        }
        if has_frame {
            relay.obey(Frame::read_from(port)?);
        }
        relay.pass_input()?;
    }
}

impl Relay<'_> {
    /// Sleeps until there is something to do. Tells whether that is a frame, and the exit.
    fn wait(&self, exit: &OwnedFd) -> io::Result<(bool, bool)> {
        let outputs = self.outputs.iter().flatten().map(AsFd::as_fd);
        let sources = [self.port.as_fd(), exit.as_fd()].into_iter().chain(outputs);
        let stdin = self.stdin.iter().filter(|_| !self.unwritten.is_empty());
        let mut set: Vec<_> = sources
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .chain(stdin.map(|fd| PollFd::new(fd, PollFlags::OUT)))
            .collect();
        rustix::io::retry_on_intr(|| poll(&mut set, None))?;
        Ok((!set[0].revents().is_empty(), !set[1].revents().is_empty()))
    }

    fn obey(&mut self, frame: Frame) {
        match frame {
            Frame::Input(bytes) if bytes.is_empty() => self.stdin = None,
            Frame::Input(bytes) => self.unwritten = bytes,
            Frame::CloseOutput(stream) => self.outputs[usize::from(stream)] = None,
            Frame::Signal(number) => {
                if let Some(signal) = Signal::from_named_raw(number) {
                    // It fails only if the group has just ended.
                    let _ = rustix::process::kill_process_group(self.pid, signal);
                }
            }
            _ => {}
        }
    }

    fn pass_input(&mut self) -> io::Result<()> {
        let Some(stdin) = self.stdin.as_ref().filter(|_| !self.unwritten.is_empty()) else {
            return Ok(());
        };
        match rustix::io::write(stdin, &self.unwritten) {
            Ok(written) => drop(self.unwritten.drain(..written)),
            Err(Errno::AGAIN) => {}
            Err(_) => self.stdin = None,
        }
        if self.unwritten.is_empty() {
            Frame::WantInput.write_to(self.port)?;
        }
        Ok(())
    }

    fn pass_output(&mut self, stream: u8) -> io::Result<()> {
        let slot = &mut self.outputs[usize::from(stream)];
        let Some(output) = slot else { return Ok(()) };
        let mut bytes = Vec::with_capacity(CHUNK);
        match rustix::io::read(output, rustix::buffer::spare_capacity(&mut bytes)) {
            Err(Errno::AGAIN) => {}
            // A terminal's end is an error.
            Ok(0) | Err(_) => *slot = None,
            Ok(_) => Frame::Output(stream, bytes).write_to(self.port)?,
        }
        Ok(())
    }
}

/// Collects `pid`, which has exited, and any orphans that have.
fn reap(pid: Pid) -> io::Result<i32> {
    let exited = rustix::process::waitpid(Some(pid), WaitOptions::empty())?;
    while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
    Ok(exited.ok_or(Errno::CHILD)?.1.as_raw())
}
