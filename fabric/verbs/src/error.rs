//! What can go wrong, and the cure.

use std::io;
use std::net::SocketAddr;

use rustix::process::{Resource, getrlimit};

/// Why RDMA is of no use here, or an operation failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel knows of no adapter.
    #[error(
        "this host has no RDMA adapter: load its driver and check with `rdma link`, or use tcp:// instead"
    )]
    NoAdapter,
    /// These ports are all that there are.
    #[error(
        "no RDMA port is up ({0}): check the cable, `ip link set INTERFACE up`, and on InfiniBand that a subnet manager runs"
    )]
    PortsDown(String),
    /// These ports are up, and cannot be named to the connection manager.
    #[error(
        "no RDMA port that is up has an IP address ({0}): give one to its interface, which on InfiniBand needs `modprobe ib_ipoib`"
    )]
    NoAddress(String),
    /// rdma-core does not load.
    #[error("cannot load rdma-core ({0}): install librdmacm1 and ibverbs-providers")]
    NoLibrary(String),
    /// The connection manager's device does not open.
    #[error(
        "cannot open the RDMA connection manager ({0}): run `modprobe rdma_ucm`, install ibverbs-providers, and check the permissions in /dev/infiniband"
    )]
    NoManager(io::Error),
    /// The process may not lock that much memory.
    #[error(
        "cannot {doing} within a memlock limit of {} KiB: raise it with `ulimit -l unlimited`, or LimitMEMLOCK=infinity in a systemd unit",
        limit >> 10
    )]
    Memlock {
        /// What needed the memory.
        doing: String,
        /// The limit in bytes.
        limit: u64,
    },
    /// A connection was not made.
    #[error(
        "cannot reach {0} over RDMA ({1}): check that both ports are on one network, with `rping`"
    )]
    Unreachable(SocketAddr, String),
    /// The other end did not connect in time.
    #[error(
        "no RDMA connection came to {0}: check that both ports are on one network, with `rping`"
    )]
    NobodyCame(SocketAddr),
    /// A work request failed, which ends its connection.
    #[error("an RDMA operation failed: {0}")]
    Failed(String),
    /// A call into rdma-core failed.
    #[error("cannot {0}: {1}")]
    System(String, io::Error),
}

impl Error {
    /// The failure that `errno` describes.
    pub(crate) fn last(doing: &str) -> Self {
        Self::System(doing.to_owned(), io::Error::last_os_error())
    }

    /// The same, for a step that locks memory.
    pub(crate) fn last_locking(doing: &str) -> Self {
        let error = io::Error::last_os_error();
        match (error.raw_os_error(), getrlimit(Resource::Memlock).current) {
            (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Self::Memlock {
                doing: doing.to_owned(),
                limit,
            },
            _ => Self::System(doing.to_owned(), error),
        }
    }
}

/// Checks a call that returns zero, or sets `errno`.
pub(crate) fn sets_errno(result: i32, doing: &str) -> Result<(), Error> {
    match result {
        0 => Ok(()),
        _ => Err(Error::last(doing)),
    }
}

/// Checks a call that returns its error number.
pub(crate) fn returns_errno(result: i32, doing: &str) -> Result<(), Error> {
    match result {
        0 => Ok(()),
        _ => Err(Error::System(
            doing.to_owned(),
            io::Error::from_raw_os_error(result.abs()),
        )),
    }
}
