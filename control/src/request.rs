//! Requests and replies, and the worker's end of the socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytemuck::{Pod, Zeroable};
use margay_wire::codec::{Malformed, Reader, Writer};

use crate::{Bounce, Error, Mover, Socket};

/// A run of bytes in a file.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Extent {
    /// Where it starts, at a page boundary.
    pub offset: u64,
    /// Its length, in whole pages.
    pub len: u64,
}

/// The first word of each request. The numbers never change.
pub(crate) mod code {
    pub const HELLO: u32 = 1;
    pub const MAP: u32 = 2;
    pub const UNMAP: u32 = 3;
    pub const OPEN_QUEUE: u32 = 4;
    pub const EXPORT: u32 = 5;
    pub const IMPORT: u32 = 6;
    pub const QUIESCE: u32 = 7;
    pub const RESUME: u32 = 8;
    pub const OPEN_MOVER: u32 = 9;
    pub const OPEN_FERRY: u32 = 10;
}

/// What a worker is asked. [`Control`](crate::Control)'s methods say what each means.
#[derive(Debug)]
#[expect(missing_docs, reason = "documented on `Control`")]
pub enum Request {
    Hello(Vec<u8>),
    Map {
        address: u64,
        file: OwnedFd,
        extents: Vec<Extent>,
    },
    Unmap {
        address: u64,
        len: u64,
    },
    OpenQueue {
        address: u64,
    },
    Export {
        ticket: u64,
    },
    Import(OwnedFd),
    Quiesce,
    Resume,
    OpenMover {
        bounce: Bounce,
        file: OwnedFd,
        mover: Mover,
    },
    OpenFerry(Socket),
}

/// What a worker returns for a request that it carried out.
#[derive(Debug, Default)]
pub struct Reply {
    /// The answer to a hello, or a ticket.
    pub bytes: Vec<u8>,
    /// A queue's doorbell and wake-up, or an exported descriptor.
    pub fds: Vec<OwnedFd>,
}

/// The worker's end of a control socket.
#[derive(Debug)]
pub struct Incoming(Socket);

impl Incoming {
    /// Serves requests that arrive on `socket`.
    pub fn new(socket: Socket) -> Self {
        Self(socket)
    }

    /// Waits for a request.
    pub fn next(&self) -> Result<Request, Error> {
        let (message, mut fds) = self.0.receive()?;
        let mut reader = Reader::new(&message);
        let mut fd = || {
            fds.pop()
                .ok_or(Malformed::Impossible("count of descriptors"))
        };
        let request = match reader.get()? {
            code::HELLO => Request::Hello(reader.list()?),
            code::MAP => Request::Map {
                address: reader.get()?,
                extents: reader.list()?,
                file: fd()?,
            },
            code::UNMAP => Request::Unmap {
                address: reader.get()?,
                len: reader.get()?,
            },
            code::OPEN_QUEUE => Request::OpenQueue {
                address: reader.get()?,
            },
            code::EXPORT => Request::Export {
                ticket: reader.get()?,
            },
            code::IMPORT => Request::Import(fd()?),
            code::QUIESCE => Request::Quiesce,
            code::RESUME => Request::Resume,
            code::OPEN_MOVER => Request::OpenMover {
                bounce: Bounce::decode(&mut reader)?,
                mover: Mover::new(fd()?.into()),
                file: fd()?,
            },
            code::OPEN_FERRY => Request::OpenFerry(fd()?.into()),
            _ => return Err(Malformed::Impossible("request").into()),
        };
        reader.finish()?;
        Ok(request)
    }

    /// Answers the last request, with a reason if it was refused.
    pub fn answer(&self, outcome: Result<Reply, String>) -> Result<(), Error> {
        let mut message = Vec::new();
        message.put_flag(outcome.is_ok());
        let reply = outcome.unwrap_or_else(|reason| Reply {
            bytes: reason.into_bytes(),
            fds: Vec::new(),
        });
        message.put_list(&reply.bytes);
        self.0.send(
            &message,
            &reply.fds.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )
    }
}

impl AsFd for Incoming {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
