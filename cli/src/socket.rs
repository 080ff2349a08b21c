//! The socket on which a service waits: one that it makes, or one that it inherits.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};

#[derive(Debug, clap::Args)]
pub struct SocketArgs {
    /// Listen on this Unix socket
    #[arg(long, value_name = "PATH")]
    socket_path: Option<PathBuf>,
    /// Use this inherited listening socket instead
    #[arg(long, value_name = "FDNUM", value_parser = clap::value_parser!(RawFd).range(0..))]
    fd: Option<RawFd>,
}

impl SocketArgs {
    /// Call this first: an inherited number means nothing once we open files of our own.
    pub fn listen<L: From<OwnedFd>>(
        &self,
        bind: impl FnOnce(&Path) -> io::Result<L>,
    ) -> Result<(L, Option<SocketName<'_>>)> {
        match (&self.socket_path, self.fd) {
            (Some(path), None) => {
                make_way(path)?;
                let listener = bind(path).with_context(|| format!("cannot listen on {path:?}"))?;
                Ok((listener, Some(SocketName(path))))
            }
            (None, Some(fd)) => Ok((inherit(fd)?.into(), None)),
            _ => bail!("give either --socket-path or --fd"),
        }
    }
}

/// Removes a socket's name when it is dropped.
pub struct SocketName<'a>(&'a Path);

impl Drop for SocketName<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.0);
    }
}

/// Removes a socket that a killed service left behind, and nothing else.
fn make_way(path: &Path) -> Result<()> {
    let Ok(metadata) = fs::symlink_metadata(path) else {
        return Ok(());
    };
    ensure!(
        metadata.file_type().is_socket(),
        "{path:?} exists and is not a socket"
    );
    match UnixStream::connect(path) {
        Ok(_) => bail!("something already listens on {path:?}: give each VM a socket of its own"),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            fs::remove_file(path).with_context(|| format!("cannot replace {path:?}"))
        }
        Err(_) => Ok(()),
    }
}

fn inherit(number: RawFd) -> Result<OwnedFd> {
    // SAFETY: nothing here closes descriptors, and one that is not open only makes the calls fail.
    let fd = unsafe { BorrowedFd::borrow_raw(number) };
    let is_listening = rustix::net::sockopt::socket_acceptconn(fd) == Ok(true);
    ensure!(
        is_listening,
        "--fd={number} is not a listening socket: call listen() on it first"
    );
    // Workers must not inherit it.
    rustix::io::fcntl_setfd(fd, rustix::io::FdFlags::CLOEXEC)?;
    Ok(fd.try_clone_to_owned()?)
}
