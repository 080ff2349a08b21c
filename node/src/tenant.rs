//! A group of clients that may share memory with each other, and with nobody else.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::sync::Arc;

use margay_control::{Control, Socket};
use tempfile::TempDir;

use crate::Worker;
use crate::node::Launcher;

/// One boot of a VM, or one `margay run`.
#[derive(Clone, Debug)]
pub struct Tenant {
    launcher: Arc<Launcher>,
    /// Where its workers leave IPC handles for each other, each in a folder of its own.
    exchange: Arc<TempDir>,
}

impl Tenant {
    pub(crate) fn new(launcher: Arc<Launcher>) -> io::Result<Self> {
        let exchange = Arc::new(crate::private_folder(&std::env::temp_dir())?);
        Ok(Self { launcher, exchange })
    }

    /// Starts a worker for a client in a VM, and returns it with its control socket.
    pub fn start_worker(&self) -> io::Result<(Worker, Control)> {
        let (ours, theirs) = Socket::pair()?;
        Ok((self.start_worker_on(theirs)?, Control::new(ours)))
    }

    /// Starts a worker for the client at the other end of `control`.
    pub fn start_worker_on(&self, control: Socket) -> io::Result<Worker> {
        let (supervision, theirs) = Socket::pair()?;
        let folder = crate::private_folder(self.exchange.path())?;
        let mut command = self.launcher.command();
        command.arg("--exchange").arg(folder.path());
        for device in &self.launcher.devices {
            command.arg("--device").arg(device.to_string());
        }
        // Its own process group, so that Ctrl-C reaches the program and not the worker under it.
        command
            .process_group(0)
            .stdin(OwnedFd::from(control))
            .stdout(OwnedFd::from(theirs));
        Worker::new(command.spawn()?, Control::new(supervision), folder)
    }
}
