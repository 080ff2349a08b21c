//! What a link can do without Margay: a bare stream and a bare round trip, to a peer on the node's
//! host. Over TCP they use the socket options and the cipher that Margay does.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};

use margay_fabric::keys::{Keys, NodeKeys};
use margay_fabric::link::{LinkError, Stream, Wire};
use margay_fabric::{Setup, Transport};
use margay_wire::codec::{Malformed, Reader, Writer};

use crate::Error;
use crate::perftest::Test;
use crate::remote::LARGE_COPY;
use crate::subject::{BATCH, time};

/// About the size of a small call.
pub(crate) const MESSAGE_LEN: usize = 64;
/// Changes whenever the requests do.
const VERSION: u32 = 1;

/// How each end waits for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Waiting {
    Polling,
    Sleeping,
}

/// What a peer can be asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// Send each of a batch of messages back.
    Echo(Waiting),
    /// Receive this many bytes, and say so.
    Take(usize),
    /// Send this many bytes.
    Give(usize),
}

impl Request {
    fn send(self, transport: Transport, wire: &mut Wire) -> Result<(), LinkError> {
        let (kind, len): (usize, _) = match self {
            Self::Echo(Waiting::Polling) => (0, 0),
            Self::Echo(Waiting::Sleeping) => (1, 0),
            Self::Take(len) => (2, len),
            Self::Give(len) => (3, len),
        };
        let mut message = Vec::new();
        message.put_flag(transport == Transport::Rdma);
        message.put([kind, len]);
        wire.send_all(&message)
    }

    fn receive(wire: &mut Wire) -> Result<(Self, Transport), LinkError> {
        let mut message = [0; 1 + 2 * size_of::<usize>()];
        wire.receive_all(&mut message)?;
        let mut reader = Reader::new(&message);
        let transport = if reader.flag()? {
            Transport::Rdma
        } else {
            Transport::Tcp
        };
        let request = match reader.get::<[usize; 2]>()? {
            [0, 0] => Self::Echo(Waiting::Polling),
            [1, 0] => Self::Echo(Waiting::Sleeping),
            [2, len @ 1..=LARGE_COPY] => Self::Take(len),
            [3, len @ 1..=LARGE_COPY] => Self::Give(len),
            _ => return Err(Malformed::Impossible("request").into()),
        };
        Ok((request, transport))
    }
}

fn receive_message(wire: &mut Wire, waiting: Waiting) -> Result<(), LinkError> {
    let (mut message, mut filled) = ([0; MESSAGE_LEN], 0);
    while waiting == Waiting::Polling && filled < MESSAGE_LEN {
        filled += wire.receive(&mut message[filled..])?;
    }
    wire.receive_all(&mut message[filled..])
}

/// The start of `memory`, which grows as needed. Like a copy's, all of its pages are real.
fn room(memory: &mut Vec<u8>, len: usize) -> &mut [u8] {
    memory.resize(memory.len().max(len), 0x5a);
    &mut memory[..len]
}

/// Is the peer of one [`Raw`], which must authenticate as a node's client does, until it hangs up.
pub fn serve_raw(socket: TcpStream, keys: &NodeKeys, is_encrypted: bool) -> Result<(), Error> {
    let mut setup = Setup::accept(socket, keys)?;
    let (port, mut terms) = (setup.local_addr().port(), Vec::new());
    terms.put(VERSION);
    terms.put_flag(is_encrypted);
    setup.send(&terms)?;
    let (mut wire, mut memory) = (setup.into_wire(is_encrypted), Vec::new());
    loop {
        match Request::receive(&mut wire) {
            Ok((request, Transport::Rdma)) => {
                let _server = Test::like(request).serve(port)?;
                wire.send_all(&[0])?;
                wire.receive_all(&mut [0])?;
            }
            Ok((Request::Echo(waiting), _)) => {
                for _ in 0..BATCH {
                    receive_message(&mut wire, waiting)?;
                    wire.send_all(&[0; MESSAGE_LEN])?;
                }
            }
            Ok((Request::Take(len), _)) => {
                wire.receive_all(room(&mut memory, len))?;
                wire.send_all(&[0])?;
            }
            Ok((Request::Give(len), _)) => wire.send_all(room(&mut memory, len))?,
            Err(LinkError::Closed) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

/// A connection to a peer that runs [`serve_raw`]. For RDMA the two run perftest.
#[derive(Debug)]
pub struct Raw {
    wire: Wire,
    peer: SocketAddr,
    transport: Transport,
    is_encrypted: bool,
    memory: Vec<u8>,
}

impl Raw {
    /// Connects and authenticates.
    pub fn connect(
        peer: impl ToSocketAddrs,
        keys: &Keys,
        transport: Transport,
    ) -> Result<Self, LinkError> {
        let mut setup = Setup::connect(peer, keys)?;
        let terms = setup.receive()?;
        let mut terms = Reader::new(&terms);
        if terms.get::<u32>()? != VERSION {
            return Err(LinkError::Failed(
                "the peer is of another release: use one on both hosts".into(),
            ));
        }
        let (peer, is_encrypted) = (setup.peer_addr(), terms.flag()?);
        Ok(Self {
            wire: setup.into_wire(is_encrypted),
            peer,
            transport,
            is_encrypted,
            memory: Vec::new(),
        })
    }

    /// What the raw figures are those of.
    pub fn name(&self) -> &'static str {
        match self.transport {
            Transport::Rdma => "perftest",
            Transport::Tcp if self.is_encrypted => "TLS",
            Transport::Tcp => "plain TCP",
        }
    }

    /// The seconds that one round trip or one transfer takes, over one turn.
    pub(crate) fn time(&mut self, request: Request) -> Result<f64, Error> {
        let Self { wire, memory, .. } = self;
        if self.transport == Transport::Rdma {
            request.send(Transport::Rdma, wire)?;
            wire.receive_all(&mut [0])?;
            let seconds = Test::like(request).time(self.peer);
            wire.send_all(&[0])?;
            return seconds;
        }
        let (count, bytes) = match request {
            Request::Echo(_) => (BATCH, &mut [][..]),
            Request::Take(len) | Request::Give(len) => (1, room(memory, len)),
        };
        let turn = time(count, || {
            request.send(Transport::Tcp, wire)?;
            match request {
                Request::Echo(waiting) => (0..BATCH).try_for_each(|_| {
                    wire.send_all(&[0; MESSAGE_LEN])?;
                    receive_message(wire, waiting)
                }),
                Request::Take(_) => wire
                    .send_all(bytes)
                    .and_then(|()| wire.receive_all(&mut [0])),
                Request::Give(_) => wire.receive_all(bytes),
            }
        });
        Ok(turn?.seconds)
    }
}
