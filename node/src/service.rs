//! The sockets on which `margay node` serves its host.

use std::fs::{self, File};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use margay_control::Listener;
use parking_lot::Mutex;

use crate::authority::{Authority, MAX_TENANCIES};
use crate::node::Place;
use crate::{Config, Node, connection, metrics, operator};

/// How long a listener rests when the process is out of descriptors or threads.
const BACKOFF: Duration = Duration::from_millis(100);

const MAX_OPERATORS: usize = 64;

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
    /// The system refuses the address for metrics.
    #[error(
        "cannot serve metrics at {0} ({1}): give --metrics a free port, and no address or one of this host's"
    )]
    Metrics(SocketAddr, io::Error),
}

/// Reads the configuration anew, or says what is wrong with it.
pub type Load = Arc<dyn Fn() -> Result<Config, String> + Send + Sync>;

/// Replaces a node's configuration, one reload at a time.
pub(crate) struct Reloader(Mutex<Load>);

impl Reloader {
    /// Returns the keys whose change needs a restart.
    pub fn reload(&self, authority: &Authority) -> Result<Vec<&'static str>, String> {
        let load = self.0.lock();
        let outcome = load().and_then(|config| {
            authority
                .reconfigure(config)
                .map_err(|error| error.to_string())
        });
        let outcome = outcome.map_err(|error| format!("{error} (the running configuration stays)"));
        match outcome.as_deref() {
            Ok([]) => log::info!("reloaded the configuration"),
            Ok(keys) => log::warn!(
                "reloaded the configuration, but a change of {} needs a restart",
                keys.join(", ")
            ),
            Err(error) => log::error!("{error}"),
        }
        outcome
    }
}

/// A node that serves its host. Dropping it ends its clients, and removes its sockets' names.
pub struct Service {
    authority: Arc<Authority>,
    reloader: Arc<Reloader>,
    socket: PathBuf,
    /// Held while the names are this node's.
    _lock: File,
}

/// Where the operator reaches the node whose tenants connect at `socket`.
pub(crate) fn control_path(socket: &Path) -> PathBuf {
    beside(socket, ".control")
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
    /// Serves tenants at `socket` and the operator beside it, on threads that last as long as the process.
    pub fn start(node: &Node, socket: &Path, load: Load) -> Result<Self, ServiceError> {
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
        let service = Self {
            authority: Arc::clone(authority),
            reloader: Arc::new(Reloader(Mutex::new(load))),
            socket: socket.to_owned(),
            _lock: lock,
        };
        authority.watch();
        service.listen_for_operator().map_err(failed)?;
        listen_for_tenants(authority, socket).map_err(failed)?;
        Ok(service)
    }

    /// Where tenants connect.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Serves Prometheus metrics, and returns the address that it got.
    pub fn serve_metrics(&self, address: SocketAddr) -> Result<SocketAddr, ServiceError> {
        let serve = || {
            let listener = TcpListener::bind(address)?;
            let bound = listener.local_addr()?;
            metrics::serve(&self.authority, listener).map(|()| bound)
        };
        serve().map_err(|error| ServiceError::Metrics(address, error))
    }

    /// Reads the configuration again, and logs what came of it.
    pub fn reload(&self) {
        let _ = self.reloader.reload(&self.authority);
    }

    fn listen_for_operator(&self) -> io::Result<()> {
        let path = control_path(&self.socket);
        clear(&path)?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        let (authority, reloader) = (Arc::clone(&self.authority), Arc::clone(&self.reloader));
        serve_each(
            "operator",
            MAX_OPERATORS,
            move || listener.accept(),
            move |(stream, _)| {
                if let Err(error) = operator::serve(&authority, &reloader, &stream) {
                    log::debug!("an operator's connection failed: {error}");
                }
            },
        )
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
        self.authority.close();
        let _ = clear(&self.socket);
        let _ = clear(&control_path(&self.socket));
    }
}
