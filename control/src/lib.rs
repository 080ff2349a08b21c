//! The socket over which a worker is told what to map and serve.
//!
//! Without a VM the client holds the other end. In a VM the backend does, on the client's behalf.
//! Calls never travel here: they go through command queues.

mod bell;
mod control;
mod mover;
mod request;
pub mod route;
mod sealed;
mod socket;

pub use bell::{Bell, QueueBells};
pub use control::Control;
pub use mover::{BadBounce, Bounce, Move, Mover};
pub use request::{Extent, Incoming, Reply, Request};
pub use sealed::sealed_file;
pub use socket::{Listener, Socket};

use std::io;

use margay_wire::codec::Malformed;

/// The variable that tells a program outside a VM where to connect.
pub const SOCKET_VARIABLE: &str = "MARGAY_SOCKET";

/// Why a request had no effect.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The other end has closed the socket.
    #[error("the worker has ended")]
    Closed,
    /// The worker would not do it, for this reason.
    #[error("{0}")]
    Refused(String),
    /// The other end broke the protocol.
    #[error(transparent)]
    Malformed(#[from] Malformed),
    /// The socket failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        use rustix::io::Errno;
        match errno {
            Errno::PIPE | Errno::CONNRESET => Self::Closed,
            _ => Self::Io(errno.into()),
        }
    }
}
