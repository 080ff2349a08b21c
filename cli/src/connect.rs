//! `margay connect`: what `margay run` is to a program, for one process that started without it.
//!
//! The libraries of a guest without the module start it, with their socket as its standard input.

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use margay_control::Socket;
use rustix::event::{PollFd, PollFlags, poll};

use crate::network::Choice;

pub fn run() -> Result<ExitCode> {
    ensure!(
        rustix::net::sockopt::socket_type(io::stdin()).is_ok(),
        "`margay connect` is for Margay's libraries to start"
    );
    if !detach().context("cannot detach from the program")? {
        return Ok(ExitCode::SUCCESS);
    }
    let client = Socket::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let admit = || -> Result<_> {
        let placement = Choice::current()?.open()?;
        Ok((placement.admit()?, placement))
    };
    match admit() {
        Ok((tenancy, _placement)) => {
            let crew = tenancy.start_on(client)?;
            let mut end = [PollFd::new(&crew, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut end, None))?;
        }
        // The library says it, as it does every other reason for having no GPU.
        Err(error) => margay_node::refuse(client, &format_args!("{error:#}"))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Forks, and returns true in the child, which the program's signals and `wait`s do not reach and
/// which holds none of its files open but standard error.
fn detach() -> io::Result<bool> {
    // SAFETY: this process has one thread, and has opened nothing yet.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        match libc::fork() {
            -1 => Err(io::Error::last_os_error()),
            0 => Ok(rustix::process::setsid().map(|_| true)?),
            _ => Ok(false),
        }
    }
}
