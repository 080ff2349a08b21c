//! The sockets on which `margay node` serves its host.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use margay_control::Listener;

use crate::authority::{Authority, MAX_TENANCIES};
use crate::node::Place;
use crate::{Node, connection};

/// How long a listener rests when the process is out of descriptors or threads.
const BACKOFF: Duration = Duration::from_millis(100);

/// Why a node cannot listen.
#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    /// Another node does.
    #[error("another node listens at {0:?}: use that one, or give this one another --socket")]
    Taken(PathBuf),
    /// The system refuses.
    #[error(
        "cannot listen at {0:?} ({1}): give --socket a path of under 100 bytes, in a folder that this user may write to"
    )]
    Io(PathBuf, io::Error),
}

/// A node that serves the backends and runs of its host. Dropping it removes its sockets' names.
#[derive(Debug)]
pub struct Service {
    socket: PathBuf,
    /// Held while the names are this node's.
    _lock: File,
}

fn beside(socket: &Path, suffix: &str) -> PathBuf {
    let mut path = socket.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// Removes a socket that a killed node left behind, and nothing else.
fn clear(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.file_type().is_socket() => fs::remove_file(path),
        Ok(_) => Err(io::Error::other("it exists and is not a socket")),
        Err(_) => Ok(()),
    }
}

impl Service {
    /// Serves tenants at `socket`, on threads that last as long as the process.
    pub fn start(node: &Node, socket: &Path) -> Result<Self, ServiceError> {
        let failed = |error| ServiceError::Io(socket.to_owned(), error);
        let Place::Here(authority) = &node.place else {
            return Err(ServiceError::Taken(socket.to_owned()));
        };
        socket
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .map_err(failed)?;
        let lock = File::create(beside(socket, ".lock")).map_err(failed)?;
        lock.try_lock()
            .map_err(|_| ServiceError::Taken(socket.to_owned()))?;
        listen_for_tenants(authority, socket).map_err(failed)?;
        Ok(Self {
            socket: socket.to_owned(),
            _lock: lock,
        })
    }
}

fn listen_for_tenants(authority: &Arc<Authority>, socket: &Path) -> io::Result<()> {
    clear(socket)?;
    let listener = Listener::bind(socket)?;
    fs::set_permissions(socket, fs::Permissions::from_mode(0o660))?;
    let authority = Arc::clone(authority);
    // Some more than can be admitted, so that the rest learn why they are not.
    serve_each(
        "tenant",
        MAX_TENANCIES + 64,
        move || listener.accept(),
        move |socket| {
            let outcome = connection::serve(&authority, &socket);
            log::debug!("a tenant's connection ended: {outcome:?}");
        },
    )
}

/// Gives each connection a thread, up to `limit` at once, and hangs up on the rest.
pub(crate) fn serve_each<C: Send + 'static>(
    name: &'static str,
    limit: usize,
    accept: impl Fn() -> io::Result<C> + Send + 'static,
    serve: impl Fn(C) + Send + Sync + 'static,
) -> io::Result<()> {
    let serve = Arc::new(serve);
    let serve_next = move || -> io::Result<()> {
        let (connection, serve) = (accept()?, Arc::clone(&serve));
        // Each thread holds one reference.
        if Arc::strong_count(&serve) <= limit + 1 {
            thread::Builder::new()
                .name(name.to_owned())
                .spawn(move || serve(connection))?;
        }
        Ok(())
    };
    let listen = move || {
        loop {
            if let Err(error) = serve_next() {
                log::debug!("cannot take a connection: {error}");
                thread::sleep(BACKOFF);
            }
        }
    };
    thread::Builder::new()
        .name(format!("{name}s"))
        .spawn(listen)
        .map(drop)
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = clear(&self.socket);
    }
}
