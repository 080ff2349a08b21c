//! Serves the relay's control sockets, by doing its own part of each request and passing it on.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::error::Error;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use margay_control::{Bell, Extent, Incoming, Reply, Request, Socket};
use margay_wire::codec::Reader;
use margay_wire::queue::{QUEUE_LEN, QueueMemory, ReadAhead, overlaps};
use margay_wire::window::PAGE_SIZE;
use rustix::event::{PollFd, PollFlags};
use rustix::net::{RecvFlags, SendFlags};

use super::ClientMemory;
use super::pump::{Errand, Outcome};
use crate::frame::{Ask, MAX_QUEUES, QueueId};
use crate::link::{Exposure, sleep_on};
use crate::mailbox::Postbox;
use crate::memory::Span;
use crate::opening::Token;

type Failure = Box<dyn Error>;

/// The way to the gateway, through the hot thread.
pub struct Gateway(pub Postbox<Errand>);

impl Gateway {
    /// Waits for the gateway's answer.
    pub fn ask(&self, ask: Ask) -> Outcome {
        let (sender, answer) = mpsc::channel();
        self.0.post(Errand::Ask(ask, sender));
        let lost = |_| Err("the link to the node is lost".to_owned());
        answer.recv().unwrap_or_else(lost)
    }

    /// Serves the socket of the relay's starter.
    pub fn supervise(&self, socket: &Incoming) -> Result<Infallible, margay_control::Error> {
        loop {
            let outcome = match socket.next()? {
                Request::Quiesce => self.ask(Ask::Quiesce),
                Request::Resume => self.ask(Ask::Resume),
                _ => Err("a relay's starter can only pause and resume it".to_owned()),
            };
            socket.answer(outcome.map(|_| Reply::default()))?;
        }
    }
}

/// What the client has set up.
pub struct Requests {
    pub gateway: Arc<Gateway>,
    pub memory: Arc<ClientMemory>,
    pub exposure: Box<dyn Exposure>,
    pub doorbell: OwnedFd,
    /// The addresses of the open queues.
    pub queues: BTreeMap<QueueId, u64>,
    /// For each exported descriptor, a socket that hangs up once nobody holds its stand-in.
    pub exports: Vec<(Socket, Token)>,
}

impl Requests {
    /// Serves the client's socket.
    pub fn serve(&mut self, socket: &Incoming) -> Result<Infallible, margay_control::Error> {
        loop {
            self.await_request(socket)?;
            let outcome = self.carry_out(socket.next()?);
            socket.answer(outcome.map_err(|error| error.to_string()))?;
        }
    }

    /// Meanwhile it lets the node close what the client has closed, which may free device memory.
    fn await_request(&mut self, socket: &Incoming) -> std::io::Result<()> {
        while !self.exports.is_empty() {
            let exports = self.exports.iter();
            let mut watched: Vec<_> = exports
                .map(|(ours, _)| PollFd::new(ours, PollFlags::empty()))
                .chain([PollFd::new(socket, PollFlags::IN)])
                .collect();
            sleep_on(&mut watched, None)?;
            match watched.iter().position(|fd| !fd.revents().is_empty()) {
                Some(index) if index < self.exports.len() => {
                    let (_, token) = self.exports.swap_remove(index);
                    // It is refused only if the link is lost.
                    let _ = self.gateway.ask(Ask::Forget(token));
                }
                Some(_) => break,
                None => {}
            }
        }
        Ok(())
    }

    fn carry_out(&mut self, request: Request) -> Result<Reply, Failure> {
        let mut reply = Reply::default();
        match request {
            Request::Map {
                address,
                file,
                extents,
            } => self.map(address, file.as_fd(), &extents)?,
            Request::Unmap { address, len } => self.unmap(address, len)?,
            Request::OpenQueue { address } => reply.fds = self.open_queue(address)?.into(),
            Request::Export { ticket } => reply.fds.push(self.export(ticket)?),
            Request::Import(fd) => reply.bytes = self.gateway.ask(Ask::Import(token_in(&fd)?))?,
            _ => return Err("that request is not a client's to make".into()),
        }
        Ok(reply)
    }

    fn span(&self, range: &Range<u64>) -> Result<Span, Failure> {
        let span = self.memory.span(range.start, range.end - range.start);
        Ok(span.ok_or("the range is not mapped")?)
    }

    fn map(
        &mut self,
        address: u64,
        file: BorrowedFd<'_>,
        extents: &[Extent],
    ) -> Result<(), Failure> {
        let region = self.memory.map(address, file, extents)?;
        let (span, len) = (self.span(&region)?, region.end - address);
        let refusal = match self.exposure.expose(span) {
            Err(error) => error.to_string(),
            Ok(grant) => {
                let ask = Ask::Map {
                    address,
                    len,
                    grant,
                };
                let Err(reason) = self.gateway.ask(ask) else {
                    return Ok(());
                };
                self.exposure.withdraw(span)?;
                reason
            }
        };
        self.memory.unmap(&region)?;
        Err(refusal.into())
    }

    fn unmap(&mut self, address: u64, len: u64) -> Result<(), Failure> {
        let regions = self.memory.within(address, len)?;
        for (id, _) in self
            .queues
            .extract_if(.., |_, start| overlaps(*start, address, len))
        {
            self.gateway.0.post(Errand::Close(id));
        }
        self.gateway.ask(Ask::Unmap { address, len })?;
        for region in regions {
            self.exposure.withdraw(self.span(&region)?)?;
            self.memory.unmap(&region)?;
        }
        Ok(())
    }

    fn open_queue(&mut self, address: u64) -> Result<[OwnedFd; 2], Failure> {
        let span = self.memory.span(address, QUEUE_LEN as u64);
        let span = span.filter(|_| address.is_multiple_of(PAGE_SIZE as u64));
        let span = span.ok_or("a queue must lie in whole mapped pages")?;
        let queue = (0..MAX_QUEUES)
            .find(|id| !self.queues.contains_key(id))
            .filter(|_| self.queues.values().all(|&start| start != address))
            .ok_or_else(|| {
                format!("at most {MAX_QUEUES} threads of a process can use CUDA at once, each with its own queue")
            })?;
        let wakeup = Bell::new()?;
        let bells = [
            self.doorbell.try_clone()?,
            wakeup.as_fd().try_clone_to_owned()?,
        ];
        // SAFETY: the range is aligned, and stays accessible for as long as the process lives.
        let commands = ReadAhead::new(unsafe { QueueMemory::new(span.start()) });
        // Before the client hears of it, so that the hot thread never merges without this queue.
        self.gateway.0.post(Errand::Open(queue, commands, wakeup));
        if let Err(reason) = self.gateway.ask(Ask::OpenQueue { address, queue }) {
            self.gateway.0.post(Errand::Close(queue));
            return Err(reason.into());
        }
        self.queues.insert(queue, address);
        Ok(bells)
    }

    /// The driver's descriptor stays on the node. Its stand-in is a socket that holds a token.
    fn export(&mut self, ticket: u64) -> Result<OwnedFd, Failure> {
        let (ours, stand_in) = Socket::pair()?;
        let answer = self.gateway.ask(Ask::Export { ticket })?;
        let token = Token(Reader::new(&answer).get()?);
        rustix::net::send(&ours, &token.0.to_le_bytes(), SendFlags::NOSIGNAL)?;
        self.exports.push((ours, token));
        Ok(stand_in.into())
    }
}

fn token_in(stand_in: &OwnedFd) -> Result<Token, Failure> {
    let mut token = [0; size_of::<Token>()];
    match rustix::net::recv(stand_in, &mut token, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
        Ok((len, _)) if len == token.len() => Ok(Token(u128::from_le_bytes(token))),
        _ => Err("the descriptor was not exported from a remote GPU".into()),
    }
}
