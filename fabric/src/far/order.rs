//! What is said on a visit, and on the connection that holds a lease: orders, and their answers.

use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use margay_wire::codec::{Malformed, Reader};
use margay_wire::far::MAX_ERRAND_LEN;
use rustix::event::{PollFd, PollFlags};

use crate::link::{LinkError, SILENCE_LIMIT, Stream, Wire, sleep_on};

/// How long an order is given that makes the node dial, pin or free.
pub const SLOW: Duration = SILENCE_LIMIT.saturating_mul(4);

/// What an order asks for, with what its words are. The numbers never change.
pub mod kind {
    /// An offset and a length. The bytes follow the answer.
    pub const READ: u64 = 1;
    /// An offset and a length. The bytes follow the order.
    pub const WRITE: u64 = 2;
    /// An offset. The answer is the start, length and remote key of a registration that holds it.
    pub const EXPOSE: u64 = 3;
    /// A key, a length and a way. The answer is the offset of the worker's chunk, once that is ready.
    pub const MEET: u64 = 4;
    /// Gives that chunk back to the worker. It has no answer.
    pub const PART: u64 = 5;
    /// A peer's number, and the length of the introduction that follows.
    pub const CONNECT: u64 = 6;
    /// An offset, a length, and a place at a peer from which the node is to read them.
    pub const FETCH: u64 = 7;
    /// An offset, a length, and the offset from which the node is to copy them.
    pub const SHIFT: u64 = 8;
    /// On a lease: a length. The answer is an offset.
    pub const ALLOCATE: u64 = 9;
    /// On a lease: an offset.
    pub const FREE: u64 = 10;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Order {
    pub kind: u64,
    pub words: [u64; 3],
}

/// What comes before an answer, or before the reason for a refusal.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Head {
    is_granted: u32,
    len: u32,
}

/// A connection that carries orders one way, and answers the other.
///
/// After [`LinkError::Failed`], which is a refusal, it can go on. After any other error it cannot.
#[derive(Debug)]
pub struct Talk(pub Wire);

impl Talk {
    /// Sends an order, and any bytes that go with it.
    pub fn order(&mut self, kind: u64, words: [u64; 3], bytes: &[u8]) -> Result<(), LinkError> {
        self.0
            .send_all(bytemuck::bytes_of(&Order { kind, words }))?;
        self.0.send_all(bytes)
    }

    /// Waits for an answer, for as long as `limit` if there is one.
    pub fn answer<T: Pod>(&mut self, limit: Option<Duration>) -> Result<T, LinkError> {
        let mut head = Head::zeroed();
        self.receive(bytemuck::bytes_of_mut(&mut head), limit)?;
        let body = self.attachment(head.len.into())?;
        match head.is_granted {
            0 => Err(LinkError::Failed(String::from_utf8_lossy(&body).into())),
            _ => Ok(Reader::new(&body).get()?),
        }
    }

    /// Waits for an order, however long that takes.
    pub fn next_order(&mut self) -> Result<Order, LinkError> {
        let mut order = Order::zeroed();
        self.receive(bytemuck::bytes_of_mut(&mut order), None)?;
        Ok(order)
    }

    /// Answers an order.
    pub fn reply<T: Pod>(&mut self, outcome: &Result<T, String>) -> Result<(), LinkError> {
        let body = match outcome {
            Ok(answer) => bytemuck::bytes_of(answer),
            Err(reason) => &reason.as_bytes()[..reason.len().min(MAX_ERRAND_LEN)],
        };
        let head = Head {
            is_granted: outcome.is_ok().into(),
            len: body.len().try_into().map_err(|_| Malformed::TooLong)?,
        };
        self.0.send_all(&[bytemuck::bytes_of(&head), body].concat())
    }

    /// Receives a short run of bytes.
    pub fn attachment(&mut self, len: u64) -> Result<Vec<u8>, LinkError> {
        let len = usize::try_from(len)
            .ok()
            .filter(|&len| len <= MAX_ERRAND_LEN);
        let mut bytes = vec![0; len.ok_or(Malformed::TooLong)?];
        self.receive(&mut bytes, Some(SILENCE_LIMIT))?;
        Ok(bytes)
    }

    /// Fills `buffer`, unless nothing comes for as long as `limit`.
    pub fn receive(
        &mut self,
        mut buffer: &mut [u8],
        limit: Option<Duration>,
    ) -> Result<(), LinkError> {
        let mut heard = Instant::now();
        while !buffer.is_empty() {
            let len = self.0.receive(buffer)?;
            buffer = &mut buffer[len..];
            if len > 0 {
                heard = Instant::now();
                continue;
            }
            let left =
                limit.map(|limit| limit.checked_sub(heard.elapsed()).ok_or(LinkError::Silent));
            let left = left.transpose()?;
            if let Some(socket) = self.0.arm(false)? {
                sleep_on(&mut [socket], left)?;
            }
        }
        Ok(())
    }
}

/// Whether the other end has closed a connection, or the kernel has given it up.
pub fn has_hung_up(socket: &std::net::TcpStream) -> bool {
    let mut watched = [PollFd::new(socket, PollFlags::RDHUP)];
    sleep_on(&mut watched, Some(Duration::ZERO)).is_ok() && !watched[0].revents().is_empty()
}

/// What an order of a later release is told.
pub fn unknown(kind: u64) -> LinkError {
    LinkError::Failed(format!(
        "the node has no order {kind}: upgrade Margay on it"
    ))
}
