//! What joins a relay to its gateway: an ordered stream for frames, and a way to move bulk data.
//!
//! A transport supplies two functions, which [`connect`] and [`accept`] call once both ends have
//! authenticated. They agree on whatever they need over the [`Setup`] connection.

mod moves;

use std::io;

use bytemuck::{Pod, Zeroable};
use margay_wire::codec::Malformed;
pub use moves::{Job, Moves, Piece};
use rustix::event::PollFd;

use crate::memory::Span;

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
