//! `margay run`: a program, with a worker for each of its processes that uses CUDA.

use std::env;
use std::ffi::OsString;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, ensure};
use margay_control::{Listener, SOCKET_VARIABLE};
use margay_hub::Placement;
use margay_node::{Installation, Origin, private_folder};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::clients::Clients;
use crate::placement::PlacementArgs;
use crate::{signals, vm};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    gpus: PlacementArgs,
    #[command(flatten)]
    guest: vm::GuestArgs,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let variables = library_variables()?;
    let open = |origin| args.gpus.open(origin);
    let status = match args.guest.vm {
        true => vm::run(&args.guest, open(Origin::Vm)?, &args.command, variables)?,
        false => host(
            &open(Origin::Run)?,
            Command::new(&args.command[0]).args(&args.command[1..]),
        )?,
    };
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code
        .and_then(|code| u8::try_from(code).ok())
        .map_or(ExitCode::FAILURE, ExitCode::from))
}

/// The variables that make a program find Margay's libraries before any others.
pub fn library_variables() -> Result<Vec<(OsString, OsString)>> {
    let libraries = Installation::current()?.libraries().to_owned();
    ensure!(
        libraries.join("libcuda.so.1").exists(),
        "Margay's libraries are not in {libraries:?}: run the margay that a package installs, or that `cargo xtask dist` puts in target/dist/bin"
    );
    let audit = libraries.join("libmargay-audit.so");
    let prepend = |(name, path): (&str, _)| {
        let others = env::var_os(name).filter(|others| !others.is_empty());
        let paths = [path]
            .into_iter()
            .chain(others.iter().flat_map(env::split_paths));
        Ok((
            name.into(),
            env::join_paths(paths)
                .context("Margay cannot be used from a folder with a colon in its path")?,
        ))
    };
    // An unset PATH stands for the system's folders, which ours alone would replace.
    let programs = env::var_os("PATH").map(|_| ("PATH", libraries.join("bin")));
    [("LD_LIBRARY_PATH", libraries), ("LD_AUDIT", audit)]
        .into_iter()
        .chain(programs)
        .filter(|(_, path)| path.exists())
        .map(prepend)
        .collect()
}

/// Runs a command on these GPUs without a VM, until it ends.
pub fn host(placement: &Placement, command: &mut Command) -> Result<ExitStatus> {
    let variables = library_variables()?;
    let tenant = placement.admit()?;
    let folder = private_folder(&env::temp_dir())?;
    let socket = folder.path().join("socket");
    let listener = Listener::bind(&socket)
        .with_context(|| format!("cannot listen at {socket:?}; set TMPDIR to a short path"))?;
    let mut signals = signals::catch(&[libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP])?;

    let program = command.get_program().to_owned();
    let mut child: Child = command
        .envs(variables)
        .env(SOCKET_VARIABLE, &socket)
        .spawn()
        .with_context(|| format!("cannot run {program:?}"))?;
    let pidfd = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    let mut clients = Clients::new(&tenant, &listener);
    loop {
        let [ended, signalled] = clients.serve_until([pidfd.as_fd(), signals.as_fd()])?;
        if ended {
            return Ok(child.wait()?);
        }
        if signalled {
            let mut number = [0];
            signals.read_exact(&mut number)?;
            // A terminal has already sent its signal to the program, which shares its foreground.
            let from_terminal =
                matches!(number[0].into(), libc::SIGINT | libc::SIGQUIT) && is_in_foreground();
            if let Some(signal) =
                Signal::from_named_raw(number[0].into()).filter(|_| !from_terminal)
            {
                pidfd_send_signal(&pidfd, signal)?;
            }
        }
    }
}

fn is_in_foreground() -> bool {
    let foreground = std::fs::File::open("/dev/tty")
        .ok()
        .and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok());
    foreground == Some(rustix::process::getpgrp())
}
