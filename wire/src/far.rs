//! How a client names memory on other nodes, and what it asks of those who move bytes there.
//!
//! A worker has no network, so a *ferry* beside it moves chunks between its buffers and other
//! nodes. A *steward* on the client's host allocates far memory, and moves the client's own bytes.

use std::ops::Range;

use margay_abi::Status;

use crate::codec::{Malformed, Message, Reader, Writer};
use crate::sites::{MAX_SITES, Site};

/// The most bytes that a ferry moves at once. Both ends of a copy must cut it alike.
pub const CHUNK_LEN: usize = 2 << 20;
/// The most bytes that a steward copies for one call, so that a pause need not wait long.
pub const MAX_MOVE_LEN: usize = 16 << 20;
/// The longest errand, and the longest outcome of one.
pub const MAX_ERRAND_LEN: usize = 8 << 10;

const PEER_SHIFT: u32 = 56;
const MEETING: u64 = 1 << 63;

/// A client's number for a node that it exchanges bytes with: a site's, or a memory node's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer(u8);

impl Peer {
    const COUNT: u8 = 128;

    /// The numbers that memory nodes can get.
    pub fn lenders() -> impl ExactSizeIterator<Item = Self> {
        (MAX_SITES..Self::COUNT).map(Self)
    }

    /// The peer with a number, if there can be one.
    pub fn new(number: u64) -> Result<Self, Malformed> {
        let number = u8::try_from(number).ok().filter(|&it| it < Self::COUNT);
        number.map(Self).ok_or(Malformed::Impossible("peer"))
    }

    /// Its number.
    pub fn number(self) -> u64 {
        self.0.into()
    }

    /// Whether it is a node with the client's GPUs.
    pub fn is_site(self) -> bool {
        self.0 < MAX_SITES
    }
}

impl From<Site> for Peer {
    fn from(site: Site) -> Self {
        Self(u8::try_from(site.index()).unwrap_or_default() % MAX_SITES)
    }
}

/// The far end of a move: bytes that a peer holds, or a meeting with a chunk of its worker's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place(pub u64);

impl Place {
    /// All offsets are below this.
    pub const OFFSETS: u64 = 1 << PEER_SHIFT;
    /// The places that are meetings.
    pub const MEETINGS: Range<u64> = MEETING..u64::MAX;

    /// An offset in what a memory node holds for the client.
    pub fn memory(peer: Peer, offset: u64) -> Self {
        Self((peer.number() << PEER_SHIFT) | (offset % Self::OFFSETS))
    }

    /// Where a chunk meets the one to which `peer`'s worker gives the same key.
    pub fn meeting(peer: Peer, key: u64) -> Self {
        Self(MEETING | Self::memory(peer, key).0)
    }

    /// Whether it is a [`meeting`](Self::meeting).
    pub fn is_meeting(self) -> bool {
        self.0 & MEETING != 0
    }

    /// The node at the other end.
    pub fn peer(self) -> Peer {
        Peer(self.0.to_be_bytes()[0] % Peer::COUNT)
    }

    /// The offset, or the key.
    pub fn offset(self) -> u64 {
        self.0 % Self::OFFSETS
    }

    /// The place that many bytes on.
    #[must_use]
    pub fn after(self, len: usize) -> Self {
        Self(self.0.wrapping_add(len as u64))
    }
}

/// What a client asks of a ferry or of its steward. The numbers never change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Errand {
    /// Returns what lets another node reach a peer: a ferry's own site, or a steward's memory node.
    Introduce(Peer),
    /// Has a ferry reach a peer, unless it has.
    Connect {
        /// The number that the peer is to have.
        peer: Peer,
        /// The number that the peer knows this site by.
        own: Peer,
        /// What [`Introduce`](Self::Introduce) returned for it.
        introduction: Vec<u8>,
    },
    /// Has a ferry give up all meetings for good, because its worker will not come to some.
    Sever,
    /// Has the steward allocate far memory. Returns its place, and then its node's address as text.
    Allocate {
        /// Its size.
        len: usize,
        /// One of the nodes that the host knows, or empty for any.
        node: String,
    },
    /// Has the steward free what starts at a place.
    Free(Place),
    /// Fails if the steward has lost a memory node.
    Check(Peer),
    /// Has the steward copy between far memory. It is not supported if the nodes cannot connect.
    Copy {
        /// The destination.
        to: Place,
        /// The source.
        from: Place,
        /// At most [`MAX_MOVE_LEN`].
        len: usize,
    },
}

impl Message for Errand {
    fn encode(&self, message: &mut Vec<u8>) {
        let (code, words, bytes): (u32, [u64; 3], &[u8]) = match self {
            Self::Introduce(peer) => (1, [peer.number(), 0, 0], &[]),
            Self::Connect {
                peer,
                own,
                introduction,
            } => (2, [peer.number(), own.number(), 0], introduction),
            Self::Sever => (3, [0; 3], &[]),
            Self::Allocate { len, node } => (4, [0, 0, *len as u64], node.as_bytes()),
            Self::Free(place) => (5, [place.0, 0, 0], &[]),
            Self::Check(peer) => (6, [peer.number(), 0, 0], &[]),
            Self::Copy { to, from, len } => (7, [to.0, from.0, *len as u64], &[]),
        };
        message.put(code);
        message.put(words);
        message.put_list(bytes);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let code: u32 = reader.get()?;
        let ([first, second], len): ([u64; 2], usize) = (reader.get()?, reader.get()?);
        let bytes = reader.bytes()?;
        Ok(match code {
            1 => Self::Introduce(Peer::new(first)?),
            2 => Self::Connect {
                peer: Peer::new(first)?,
                own: Peer::new(second)?,
                introduction: bytes.to_vec(),
            },
            3 => Self::Sever,
            4 => Self::Allocate {
                len,
                node: String::from_utf8_lossy(bytes).into_owned(),
            },
            5 => Self::Free(Place(first)),
            6 => Self::Check(Peer::new(first)?),
            7 if len <= MAX_MOVE_LEN => Self::Copy {
                to: Place(first),
                from: Place(second),
                len,
            },
            _ => return Err(Malformed::Impossible("errand")),
        })
    }
}

/// Why an errand had no effect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Denial {
    /// What the program's call should return.
    pub status: Status,
    /// The cause and the cure, for the user.
    pub reason: String,
}

impl Denial {
    /// A denial with this status.
    pub fn new(status: Status, reason: impl ToString) -> Self {
        let reason = reason.to_string();
        Self { status, reason }
    }

    /// One that says that this way is closed, though another may be open.
    pub fn unsupported(reason: impl ToString) -> Self {
        Self::new(Status::NOT_SUPPORTED, reason)
    }
}

/// How an errand ended: a status, and then its result or the reason for its denial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome(pub Result<Vec<u8>, Denial>);

impl Message for Outcome {
    fn encode(&self, message: &mut Vec<u8>) {
        let (status, bytes) = match &self.0 {
            Ok(result) => (Status::SUCCESS, &result[..]),
            Err(denial) => (denial.status, denial.reason.as_bytes()),
        };
        message.put(status);
        message.put_list(&bytes[..bytes.len().min(MAX_ERRAND_LEN / 2)]);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(Self(match reader.get::<Status>()?.ok() {
            Ok(()) => Ok(reader.list()?),
            Err(status) => Err(Denial::new(status, reader.text()?)),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_keeps_its_peer_and_offset_apart() {
        let peer = Peer::lenders().last().unwrap();
        for (place, is_meeting) in [
            (Place::memory(peer, Place::OFFSETS - 2), false),
            (Place::meeting(peer, Place::OFFSETS - 2), true),
        ] {
            let parts = (place.peer(), place.offset(), place.is_meeting());
            assert_eq!(parts, (peer, Place::OFFSETS - 2, is_meeting));
            assert_eq!(Place::MEETINGS.contains(&place.0), is_meeting);
        }
    }

    #[test]
    fn errands_come_back_and_impossible_ones_are_refused() {
        let (peer, own) = (Peer(20), Peer(1));
        let (to, from) = (Place(1), Place(2));
        let again = |errand: &Errand| Errand::decode(&mut Reader::new(&errand.to_bytes()));
        for errand in [
            Errand::Introduce(peer),
            Errand::Connect {
                peer,
                own,
                introduction: vec![7; 3],
            },
            Errand::Sever,
            Errand::Allocate {
                len: 5,
                node: "a".to_owned(),
            },
            Errand::Free(to),
            Errand::Check(peer),
            Errand::Copy { to, from, len: 3 },
        ] {
            assert_eq!(again(&errand), Ok(errand));
        }
        let len = MAX_MOVE_LEN + 1;
        assert!(again(&Errand::Copy { to, from, len }).is_err());
        assert!(again(&Errand::Check(Peer(Peer::COUNT))).is_err());
    }
}
