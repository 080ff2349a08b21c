//! `margay worker`, which only a node starts. Its standard input is the client's control socket,
//! and its standard output the node's.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use margay_abi::Uuid;
use margay_wire::codec::Message;
use margay_worker::{Config, LibraryFolder};
use rustix::stdio::{dup2_stdin, dup2_stdout};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The driver to load, in place of NVIDIA's
    #[arg(long)]
    driver: Option<PathBuf>,
    /// A device that the client may use
    #[arg(long = "device")]
    devices: Vec<Uuid>,
    /// Where to leave IPC handles
    #[arg(long, required_unless_present = "probe")]
    exchange: Option<PathBuf>,
    /// A folder with NVIDIA's maths libraries, as MAJOR=FOLDER
    #[arg(long)]
    libraries: Vec<LibraryFolder>,
    /// Only describe the driver's devices, on standard output
    #[arg(long, conflicts_with = "exchange")]
    probe: bool,
}

pub fn run(
    Args {
        driver,
        devices,
        exchange,
        libraries,
        ..
    }: Args,
) -> Result<ExitCode> {
    let (control, supervision) = take_sockets()?;
    margay_sandbox::enter()?;
    if let Some(exchange) = exchange {
        margay_worker::serve(
            &Config {
                driver,
                devices,
                exchange,
                libraries,
            },
            control.into(),
            supervision.into(),
        );
    }
    match margay_worker::probe(driver.as_deref()) {
        Ok(machine) => File::from(supervision)
            .write_all(&machine.to_bytes())
            .map(|()| ExitCode::SUCCESS),
        // The node adds the prefix.
        Err(error) => writeln!(io::stderr(), "{error}").map(|()| ExitCode::FAILURE),
    }
    .map_err(Into::into)
}

/// Moves the control and supervision sockets off standard input and output.
pub fn take_sockets() -> io::Result<(OwnedFd, OwnedFd)> {
    let (control, supervision) = (
        io::stdin().as_fd().try_clone_to_owned()?,
        io::stdout().as_fd().try_clone_to_owned()?,
    );
    // A driver that writes to a descriptor itself then writes to the log.
    dup2_stdin(File::open("/dev/null")?)?;
    dup2_stdout(io::stderr())?;
    Ok((control, supervision))
}
