//! What a relay and its gateway say on their stream.

use bytemuck::{Pod, Zeroable};
use margay_wire::codec::{Malformed, Reader, Writer};
use margay_wire::command::{Header, ReplyHeader};
use margay_wire::queue::{MAX_FRAGMENT_LEN, MAX_REPLY_PART_LEN, Position};

use crate::link::Grant;
use crate::opening::Token;

/// The longest frame, with its head.
pub const MAX_FRAME_LEN: usize = 64 << 10;
/// The most queues of one client, which is as many as a worker serves.
pub const MAX_QUEUES: QueueId = 1024;
/// The most bytes in an answer or a farewell. A longer reason is cut.
const MAX_TEXT_LEN: usize = margay_wire::handshake::MAX_LEN;

/// A queue's number on the link. The relay chooses it, and may reuse it once the queue is closed.
pub type QueueId = u16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Head {
    /// How many bytes follow.
    len: u32,
    kind: u16,
    /// The queue, or the [`Asker`], that it is about.
    subject: u16,
}

/// The numbers never change.
mod kind {
    pub const HEARTBEAT: u16 = 1;
    pub const COMMAND: u16 = 2;
    pub const FINISHED: u16 = 3;
    pub const REPLY: u16 = 4;
    pub const REQUEST: u16 = 5;
    pub const GRANTED: u16 = 6;
    pub const REFUSED: u16 = 7;
    pub const FAREWELL: u16 = 8;
}

/// Which of the relay's two sockets a request came from. Each has one request out at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asker {
    /// The client's.
    Control = 0,
    /// Its starter's.
    Supervision = 1,
}

/// A request on a control socket, without what cannot leave its host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ask {
    Hello(Vec<u8>),
    Map {
        address: u64,
        len: u64,
        grant: Grant,
    },
    Unmap {
        address: u64,
        len: u64,
    },
    OpenQueue {
        address: u64,
        queue: QueueId,
    },
    /// Answered with a token that stands for the descriptor.
    Export {
        ticket: u64,
    },
    Import(Token),
    Quiesce,
    Resume,
    /// The client has closed every descriptor that stands for this token.
    Forget(Token),
    /// One that a later release added. It is refused.
    Unknown(u32),
}

impl Ask {
    pub fn asker(&self) -> Asker {
        match self {
            Self::Quiesce | Self::Resume => Asker::Supervision,
            _ => Asker::Control,
        }
    }

    fn encode(&self, bytes: &mut Vec<u8>) {
        let mut put = |code: u32, words: &[u64], rest: &[u8]| {
            bytes.put(code);
            bytes.put_raw(bytemuck::cast_slice(words));
            bytes.put_raw(rest);
        };
        match *self {
            Self::Hello(ref hello) => put(1, &[hello.len() as u64], hello),
            Self::Map {
                address,
                len,
                grant,
            } => put(2, &[address, len], bytemuck::bytes_of(&grant)),
            Self::Unmap { address, len } => put(3, &[address, len], &[]),
            Self::OpenQueue { address, queue } => put(4, &[address], &queue.to_le_bytes()),
            Self::Export { ticket } => put(5, &[ticket], &[]),
            Self::Import(token) => put(6, &[], &token.0.to_le_bytes()),
            Self::Quiesce => put(7, &[], &[]),
            Self::Resume => put(8, &[], &[]),
            Self::Forget(token) => put(9, &[], &token.0.to_le_bytes()),
            Self::Unknown(code) => put(code, &[], &[]),
        }
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        Ok(match reader.get()? {
            1 => Self::Hello(reader.list()?),
            2 => Self::Map {
                address: reader.get()?,
                len: reader.get()?,
                grant: reader.get()?,
            },
            3 => Self::Unmap {
                address: reader.get()?,
                len: reader.get()?,
            },
            4 => Self::OpenQueue {
                address: reader.get()?,
                queue: queue_id(reader.get()?)?,
            },
            5 => Self::Export {
                ticket: reader.get()?,
            },
            6 => Self::Import(Token(reader.get()?)),
            7 => Self::Quiesce,
            8 => Self::Resume,
            9 => Self::Forget(Token(reader.get()?)),
            code => {
                rest(reader, MAX_FRAME_LEN)?;
                Self::Unknown(code)
            }
        })
    }
}

/// One frame. The relay sends commands and requests, and the gateway all else but heartbeats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// Sent by either end that has had nothing to say for a while.
    Heartbeat,
    /// One descriptor of a queue.
    Command {
        queue: QueueId,
        header: Header,
        arguments: &'a [u8],
    },
    /// The worker has finished the commands before `end`, and perhaps answered the last of them.
    Finished {
        queue: QueueId,
        end: Position,
        reply: Option<(ReplyHeader, &'a [u8])>,
    },
    Request(Ask),
    /// What a request returned, or the reason for its refusal.
    Answer(Asker, Result<&'a [u8], &'a [u8]>),
    /// Why the node ends the client.
    Farewell(&'a [u8]),
}

/// Appends a frame whose body `fill` appends.
#[inline]
fn enclose<T>(
    bytes: &mut Vec<u8>,
    kind: u16,
    subject: u16,
    fill: impl FnOnce(&mut Vec<u8>) -> T,
) -> T {
    let start = bytes.len();
    let len = 0;
    bytes.put(Head { len, kind, subject });
    let outcome = fill(bytes);
    let len = u32::try_from(bytes.len() - start - size_of::<Head>()).unwrap_or(u32::MAX);
    bytes[start..][..size_of::<u32>()].copy_from_slice(&len.to_le_bytes());
    outcome
}

/// Appends a command's frame. `fill` appends its header and arguments, straight from the queue.
#[inline]
pub fn put_command<T>(
    bytes: &mut Vec<u8>,
    queue: QueueId,
    fill: impl FnOnce(&mut Vec<u8>) -> T,
) -> T {
    enclose(bytes, kind::COMMAND, queue, fill)
}

fn queue_id(number: u16) -> Result<QueueId, Malformed> {
    let id = Some(number).filter(|&id| id < MAX_QUEUES);
    id.ok_or(Malformed::Impossible("queue"))
}

fn rest<'a>(reader: &mut Reader<'a>, limit: usize) -> Result<&'a [u8], Malformed> {
    match reader.remaining() {
        len if len <= limit => reader.raw(len),
        _ => Err(Malformed::TooLong),
    }
}

impl<'a> Frame<'a> {
    /// Appends the frame.
    #[inline]
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let mut put_text = |kind, subject, text: &[u8]| {
            let text = &text[..text.len().min(MAX_TEXT_LEN)];
            enclose(bytes, kind, subject, |bytes| bytes.put_raw(text));
        };
        match *self {
            Self::Heartbeat => put_text(kind::HEARTBEAT, 0, &[]),
            Self::Answer(asker, Ok(result)) => put_text(kind::GRANTED, asker as u16, result),
            Self::Answer(asker, Err(reason)) => put_text(kind::REFUSED, asker as u16, reason),
            Self::Farewell(reason) => put_text(kind::FAREWELL, 0, reason),
            Self::Request(ref ask) => enclose(bytes, kind::REQUEST, 0, |bytes| ask.encode(bytes)),
            Self::Command {
                queue,
                header,
                arguments,
            } => put_command(bytes, queue, |bytes| {
                bytes.put(header);
                bytes.put_raw(arguments);
            }),
            Self::Finished { queue, end, reply } => {
                let kind = reply.map_or(kind::FINISHED, |_| kind::REPLY);
                enclose(bytes, kind, queue, |bytes| {
                    bytes.put(end);
                    if let Some((header, results)) = reply {
                        bytes.put(header);
                        bytes.put_raw(results);
                    }
                });
            }
        }
    }

    /// Takes the first frame off `bytes`, if all of it is there.
    #[inline]
    pub fn take(bytes: &mut &'a [u8]) -> Result<Option<Self>, Malformed> {
        let mut reader = Reader::new(bytes);
        let Ok(head) = reader.get::<Head>() else {
            return Ok(None);
        };
        if head.len as usize > MAX_FRAME_LEN - size_of::<Head>() {
            return Err(Malformed::TooLong);
        }
        let Ok(body) = reader.raw(head.len as usize) else {
            return Ok(None);
        };
        *bytes = &bytes[size_of::<Head>() + body.len()..];
        let mut reader = Reader::new(body);
        let frame = Self::decode(head, &mut reader)?;
        reader.finish().map(|()| Some(frame))
    }

    #[inline]
    fn decode(head: Head, reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let asker = || match head.subject {
            0 => Ok(Asker::Control),
            1 => Ok(Asker::Supervision),
            _ => Err(Malformed::Impossible("asker")),
        };
        Ok(match head.kind {
            kind::HEARTBEAT => Self::Heartbeat,
            kind::COMMAND => Self::Command {
                queue: queue_id(head.subject)?,
                header: reader.get()?,
                arguments: rest(reader, MAX_FRAGMENT_LEN)?,
            },
            kind::FINISHED | kind::REPLY => Self::Finished {
                queue: queue_id(head.subject)?,
                end: reader.get()?,
                reply: match head.kind {
                    kind::REPLY => Some((reader.get()?, rest(reader, MAX_REPLY_PART_LEN)?)),
                    _ => None,
                },
            },
            kind::REQUEST => Self::Request(Ask::decode(reader)?),
            kind::GRANTED => Self::Answer(asker()?, Ok(rest(reader, MAX_TEXT_LEN)?)),
            kind::REFUSED => Self::Answer(asker()?, Err(rest(reader, MAX_TEXT_LEN)?)),
            kind::FAREWELL => Self::Farewell(rest(reader, MAX_TEXT_LEN)?),
            _ => return Err(Malformed::Impossible("kind of frame")),
        })
    }
}
