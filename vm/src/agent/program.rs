//! Starting a job's program.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Gid, Pid, Resource, Rlimit, Uid};
use rustix::pty::OpenptFlags;
use rustix::termios::{OptionalActions, OutputModes};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::job::{Launch, User};

/// A running program, which leads its own process group, and our ends of its streams.
pub struct Program {
    pub pid: Pid,
    pub stdin: OwnedFd,
    pub outputs: [OwnedFd; 2],
}

pub fn start(launch: &Launch) -> io::Result<Program> {
    let Launch { job, user, .. } = launch;
    let (name, arguments) = job.command.split_first().ok_or(io::ErrorKind::NotFound)?;
    let (their_stdin, stdin) = pipe()?;
    let [stdout, stderr] = launch
        .terminals
        .map(|wanted| if wanted { terminal() } else { pipe() });
    let ((stdout, their_stdout), (stderr, their_stderr)) = (stdout?, stderr?);
    for stream in [&their_stdin, &their_stdout, &their_stderr] {
        // So that the program can open /dev/stdout and the like.
        std::os::unix::fs::fchown(stream, Some(user.uid), Some(user.gid))?;
    }

    let mut command = Command::new(name);
    command
        .args(arguments)
        .env_clear()
        .envs(job.environment.iter().cloned())
        .current_dir(&launch.directory)
        .stdin(their_stdin)
        .stdout(their_stdout)
        .stderr(their_stderr)
        .process_group(0);
    let user = Some(*user).filter(|_| !job.as_root);
    // SAFETY: the closure only makes system calls.
    unsafe {
        command.pre_exec(move || {
            let files = Rlimit {
                current: Some(1024),
                maximum: Some(1 << 19),
            };
            rustix::process::setrlimit(Resource::Nofile, files)?;
            user.map_or(Ok(()), become_user)
        });
    }
    let pid = Pid::from_child(&command.spawn()?);
    Ok(Program {
        pid,
        stdin,
        outputs: [stdout, stderr],
    })
}

fn become_user(user: User) -> io::Result<()> {
    thread::set_keep_capabilities(user.overrides_permissions)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(user.gid))?;
    thread::set_thread_uid(Uid::from_raw(user.uid))?;
    if user.overrides_permissions {
        let kept = CapabilitySet::DAC_OVERRIDE;
        let sets = CapabilitySets {
            effective: kept,
            permitted: kept,
            inheritable: kept,
        };
        thread::set_capabilities(None, sets)?;
        thread::configure_capability_in_ambient_set(kept, true)?;
    }
    Ok(())
}

/// The end to read, and the end to write.
fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))
}

/// Like a pipe, but C's stdio flushes each line into it.
fn terminal() -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let reader = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&reader)?;
    let writer = rustix::pty::ioctl_tiocgptpeer(&reader, flags)?;
    // The host's terminal translates line ends; they must not be translated twice.
    let mut modes = rustix::termios::tcgetattr(&writer)?;
    modes.output_modes.remove(OutputModes::OPOST);
    rustix::termios::tcsetattr(&writer, OptionalActions::Now, &modes)?;
    Ok((reader, writer))
}
