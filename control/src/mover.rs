//! How a worker reaches the memory of a client on another host.
//!
//! Such a worker maps none of the client's pages. It shares bounce buffers with the gateway that
//! ends the network link, and asks it to move chunks between those and the client's memory.

use std::os::fd::{AsFd, BorrowedFd};

use bytemuck::{Pod, Zeroable};
use margay_wire::codec::{Malformed, Reader, Writer};

use crate::{Error, Socket};

/// The shape of the bounce buffers: rings of chunks, back to back in one file.
///
/// A stream holds a ring while it has copies queued, so that the network fills or empties one chunk
/// while the GPU's copy engine works on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounce {
    chunk_len: usize,
    depth: usize,
    rings: usize,
}

/// A shape of bounce buffers that is out of bounds.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "a chunk must be a multiple of 4 KiB up to 16 MiB, the depth 1 to 32, and the rings 1 to 64, with 1 GiB in all"
)]
pub struct BadBounce;

impl Bounce {
    /// The shape of the rings that a worker shares with its ferry.
    pub const FERRY: Self = Self {
        chunk_len: margay_wire::far::CHUNK_LEN,
        depth: 4,
        rings: 16,
    };

    /// Checks a shape.
    pub fn new(chunk_len: usize, depth: usize, rings: usize) -> Result<Self, BadBounce> {
        let is_valid = (1..=16 << 20).contains(&chunk_len)
            && chunk_len.is_multiple_of(margay_wire::window::PAGE_SIZE)
            && (1..=32).contains(&depth)
            && (1..=64).contains(&rings)
            && chunk_len * depth * rings <= 1 << 30;
        let bounce = Self {
            chunk_len,
            depth,
            rings,
        };
        is_valid.then_some(bounce).ok_or(BadBounce)
    }

    /// The longest move.
    pub fn chunk_len(self) -> usize {
        self.chunk_len
    }

    /// The chunks in a ring.
    pub fn depth(self) -> usize {
        self.depth
    }

    /// How many streams can have copies queued at once. Lower rings are used first.
    pub fn rings(self) -> usize {
        self.rings
    }

    /// The size of a ring.
    pub fn ring_len(self) -> usize {
        self.chunk_len * self.depth
    }

    /// The size of the file.
    pub fn file_len(self) -> usize {
        self.ring_len() * self.rings
    }

    /// Appends the shape to a message.
    pub fn encode(self, message: &mut Vec<u8>) {
        message.put([self.chunk_len, self.depth, self.rings]);
    }

    /// Reads a shape from a message.
    pub fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let [chunk_len, depth, rings] = reader.get()?;
        Self::new(chunk_len, depth, rings)
            .map_err(|BadBounce| Malformed::Impossible("bounce shape"))
    }
}

/// One chunk's journey. The worker is not trusted, so the gateway checks both ranges.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Move {
    /// Where the bytes are in the client's shared memory.
    pub address: u64,
    /// Where they are in the bounce file. No other unfinished move has this chunk.
    pub offset: u64,
    /// How many there are: at least one, and at most a chunk.
    pub len: u32,
    /// Zero to fetch them from the client, and otherwise to deliver them to it.
    pub to_client: u32,
}

impl Move {
    /// A bit that a ferry sets in `to_client` of a move that it has given up.
    pub const FAILED: u32 = 1 << 31;
}

/// Either end of the socket between a worker and its gateway.
///
/// The worker sends each [`Move`], and the gateway sends it back once its bytes have landed, in any
/// order. A gateway's move cannot fail alone: the client then ends.
#[derive(Debug)]
pub struct Mover(Socket);

impl Mover {
    /// Uses one end of a pair.
    pub fn new(socket: Socket) -> Self {
        Self(socket)
    }

    /// Asks for a move, or reports it done.
    pub fn send(&self, chunk: Move) -> Result<(), Error> {
        self.0.send(bytemuck::bytes_of(&chunk), &[])
    }

    /// Waits for the other end to send a move.
    pub fn receive(&self) -> Result<Move, Error> {
        // One byte more than a move, so that a longer message is noticed.
        let mut message = [0; size_of::<Move>() + 1];
        match rustix::io::retry_on_intr(|| rustix::io::read(&self.0, &mut message))? {
            0 => Err(Error::Closed),
            len => bytemuck::try_pod_read_unaligned(&message[..len])
                .map_err(|_| Malformed::Impossible("move").into()),
        }
    }
}

impl AsFd for Mover {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
