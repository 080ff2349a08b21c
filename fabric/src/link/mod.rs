//! What joins a relay to its gateway: an ordered stream for frames, and a way to move bulk data.
//!
//! A transport supplies two functions, which `connect` and `accept` call once both ends have
//! authenticated. They agree on whatever they need over the [`Setup`] connection.

mod moves;
#[cfg(feature = "rdma")]
pub mod rdma;
mod tcp;
mod wire;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use margay_wire::codec::Malformed;
pub use moves::{Job, Moves, Piece};
use rustix::event::{PollFd, Timespec, poll};
pub(crate) use tcp::TcpTerms;
pub use wire::Wire;

use crate::keys::{Keys, Name};
use crate::line::Line;
use crate::memory::Span;
use crate::opening::Channel;
use crate::relay::ClientMemory;
use crate::{Setup, Transport};

/// An end that is silent for this long is taken to be gone. It leaves two seconds to act on that.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(8);

/// Why a link cannot be made, or is over.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The other end hung up.
    #[error("the other end closed the connection")]
    Closed,
    /// The other end broke the protocol.
    #[error("the other end broke the protocol: {0}")]
    Malformed(#[from] Malformed),
    /// The other end has not been heard for too long.
    #[error("the other end has stopped answering: the link is cut, or that host is frozen")]
    Silent,
    /// The worker has ended.
    #[error("the worker has ended")]
    WorkerEnded,
    /// Anything else, as its cause and cure.
    #[error("{0}")]
    Failed(String),
    /// The system refused.
    #[error(transparent)]
    Io(io::Error),
    /// The other end is not who it must be, or a record was tampered with.
    #[error("TLS failed: {0}")]
    Tls(#[from] rustls::Error),
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed,
            TimedOut => Self::Silent,
            _ => Self::Io(error),
        }
    }
}

impl From<rustix::io::Errno> for LinkError {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Bytes that arrive once and in order, in both directions. No method blocks.
///
/// One thread drives it. It calls `receive` over and over while it polls, and after every sleep.
pub trait Stream: Send {
    /// Sends as many of the bytes as there is room for, and returns how many that was.
    fn send(&mut self, bytes: &[u8]) -> Result<usize, LinkError>;

    /// Fills the start of `buffer` with what has arrived, and returns its length, or zero.
    ///
    /// It also makes whatever progress the stream needs, such as returning credits.
    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, LinkError>;

    /// Returns what to sleep on until bytes arrive or, if `wants_room`, until more can be sent.
    /// Returns `None` if there may be something to do already.
    fn arm(&mut self, wants_room: bool) -> Result<Option<PollFd<'_>>, LinkError>;
}

/// What opens one region of a client's memory to its gateway. Only the transport reads it.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Grant(pub [u64; 8]);

/// The relay's half of bulk data. It is called from another thread than the [`Stream`], and may block.
pub trait Exposure: Send {
    /// Lets the gateway read and write a region that has just been mapped. An error refuses this
    /// region, and leaves the link up.
    fn expose(&mut self, region: Span) -> Result<Grant, LinkError>;

    /// Returns once the gateway can no longer reach a region that was exposed.
    fn withdraw(&mut self, region: Span) -> Result<(), LinkError>;
}

/// The gateway's half of bulk data.
pub trait Carrier: Send {
    /// Carries out moves, on a thread of its own, until `moves` or the link fails. It touches no
    /// bounce buffer after it has returned.
    fn run(self: Box<Self>, moves: &Moves) -> LinkError;
}

/// A link, at the client's host.
pub struct RelayEnd {
    /// Carries frames.
    pub stream: Box<dyn Stream>,
    /// Opens the client's memory to the gateway.
    pub exposure: Box<dyn Exposure>,
}

/// A link, at the node.
pub struct GatewayEnd {
    /// Carries frames.
    pub stream: Box<dyn Stream>,
    /// Moves bulk data.
    pub carrier: Box<dyn Carrier>,
}

/// Makes the client's end of the link that a node has just agreed to.
pub(crate) fn connect(
    mut setup: Setup,
    channel: &Channel,
    keys: &Keys,
    memory: &Arc<ClientMemory>,
) -> Result<(Line, Box<dyn Exposure>), LinkError> {
    let (end, lifeline) = match channel.transport {
        Transport::Tcp => (tcp::connect(setup, keys, channel.tuning, memory)?, None),
        Transport::Rdma => {
            let end = rdma::connect(&mut setup, channel.tuning);
            (setup.or_refuse(end)?, Some(setup.into_socket()))
        }
    };
    Ok((Line::new(end.stream, lifeline), end.exposure))
}

/// Makes the node's end of a link.
pub(crate) fn accept(
    mut setup: Setup,
    channel: &Channel,
    client: &Name,
    terms: &TcpTerms,
) -> Result<(Line, Box<dyn Carrier>), LinkError> {
    let (end, lifeline) = match channel.transport {
        Transport::Tcp => (tcp::accept(setup, client, channel.tuning, terms)?, None),
        Transport::Rdma => {
            let end = rdma::accept(&mut setup, channel.tuning);
            (setup.or_refuse(end)?, Some(setup.into_socket()))
        }
    };
    Ok((Line::new(end.stream, lifeline), end.carrier))
}

/// Sleeps until a descriptor is ready, `limit` has passed, or a signal comes.
pub(crate) fn sleep_on(watched: &mut [PollFd<'_>], limit: Option<Duration>) -> io::Result<()> {
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    match poll(watched, limit.as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Fails, with the cure, unless this host has an RDMA port that a link could use.
pub fn check_rdma() -> Result<(), LinkError> {
    rdma::check()
}

/// What stands for the RDMA link in a build without it.
#[cfg(not(feature = "rdma"))]
pub(crate) mod rdma {
    use super::{GatewayEnd, LinkError, RelayEnd};
    use crate::far::{Near, Way};
    use crate::memory::Span;
    use crate::{Setup, Tuning};

    fn absent(host: &str) -> LinkError {
        LinkError::Failed(format!(
            "Margay on the {host} was built without RDMA: use tcp://"
        ))
    }

    pub fn check() -> Result<(), LinkError> {
        Err(absent("client's host"))
    }

    pub fn connect(_: &mut Setup, _: Tuning) -> Result<RelayEnd, LinkError> {
        Err(absent("client's host"))
    }

    pub fn accept(_: &mut Setup, _: Tuning) -> Result<GatewayEnd, LinkError> {
        Err(absent("node"))
    }

    #[derive(Default)]
    pub struct Doors {}
    #[derive(Default)]
    pub struct Pins {}
    pub enum Door {}
    pub enum Reach {}

    impl Doors {
        pub fn accept(&self, _: &mut Setup) -> Result<Door, LinkError> {
            Err(absent("node"))
        }
    }

    impl Pins {
        pub unsafe fn key(&self, door: &Door, _: Span) -> Result<u32, LinkError> {
            match *door {}
        }
    }

    impl Reach {
        pub fn connect(_: &mut Setup) -> Result<Self, LinkError> {
            Err(absent("host that dials"))
        }

        pub fn transfer(&mut self, _: Near, _: (u32, u64), _: Way) -> Result<(), LinkError> {
            match *self {}
        }
    }
}
