//! `margay backend`: the vhost-user device for one VM, by QEMU's conventions for such programs.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};
use margay_hub::Placement;
use margay_node::{Origin, Size};
use margay_vhost_backend::Backend;

use crate::placement::PlacementArgs;
use crate::signals;

/// QEMU's list of types has no compute device, and it is as a block device that ours is attached.
const CAPABILITIES: &str = r#"{"type": "block", "features": []}"#;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Listen for the VMM on this Unix socket
    #[arg(long, value_name = "PATH")]
    socket_path: Option<PathBuf>,
    /// Use this inherited listening socket instead
    #[arg(long, value_name = "FDNUM", value_parser = clap::value_parser!(RawFd).range(0..))]
    fd: Option<RawFd>,
    /// Print the backend's type and features as JSON, and exit
    #[arg(long)]
    print_capabilities: bool,
    #[command(flatten)]
    gpus: PlacementArgs,
    /// The most memory that the guest may pin, such as 8G [default: all its RAM]
    #[arg(long, value_name = "SIZE")]
    pin_limit: Option<Size>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.print_capabilities {
        println!("{CAPABILITIES}");
        return Ok(ExitCode::SUCCESS);
    }
    // The socket comes first: an inherited number means nothing once we open files of our own.
    let (listener, _name) = match (&args.socket_path, args.fd) {
        (Some(path), None) => (listen(path)?, Some(SocketName(path))),
        (None, Some(fd)) => (inherit(fd)?, None),
        _ => bail!("give either --socket-path or --fd"),
    };
    let stop = signals::catch(&[libc::SIGTERM, libc::SIGINT])?;
    new(args.gpus.open(Origin::Vm)?, args.pin_limit)?.serve(&listener, stop.as_fd())?;
    Ok(ExitCode::SUCCESS)
}

/// A backend for a VM with these GPUs.
pub fn new(placement: Placement, pin_limit: Option<Size>) -> Result<Backend> {
    // Each command queue takes two descriptors.
    crate::node::allow_all_descriptors()?;
    Ok(Backend {
        host: Arc::new(placement),
        pin_limit: pin_limit.map(Size::bytes),
    })
}

/// Removes a socket's name when it is dropped.
struct SocketName<'a>(&'a Path);

impl Drop for SocketName<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.0);
    }
}

/// Replaces a socket that a killed backend left behind, and nothing else.
fn listen(path: &Path) -> Result<UnixListener> {
    if let Ok(metadata) = fs::symlink_metadata(path) {
        ensure!(
            metadata.file_type().is_socket(),
            "{path:?} exists and is not a socket"
        );
        match UnixStream::connect(path) {
            Ok(_) => {
                bail!("something already listens on {path:?}: give each VM a socket of its own")
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path).with_context(|| format!("cannot replace {path:?}"))?;
            }
            Err(_) => {}
        }
    }
    UnixListener::bind(path).with_context(|| format!("cannot listen on {path:?}"))
}

fn inherit(number: RawFd) -> Result<UnixListener> {
    // SAFETY: nothing here closes descriptors, and one that is not open only makes the calls fail.
    let fd = unsafe { BorrowedFd::borrow_raw(number) };
    let is_listening = rustix::net::sockopt::socket_acceptconn(fd) == Ok(true);
    ensure!(
        is_listening,
        "--fd={number} is not a listening socket: call listen() on it first"
    );
    // Workers must not inherit it.
    rustix::io::fcntl_setfd(fd, rustix::io::FdFlags::CLOEXEC)?;
    Ok(fd.try_clone_to_owned()?.into())
}
