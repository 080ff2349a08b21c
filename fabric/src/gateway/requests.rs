//! Carries a relay's control requests out on the worker. The relay is not trusted.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use margay_control::{Control, Extent, sealed_file};
use margay_wire::queue::{Producer, QUEUE_LEN, QueueMemory, overlaps};
use margay_wire::window::{PAGE_SIZE, Window};
use parking_lot::{Mutex, RwLock};
use rustix::fs::{FallocateFlags, fallocate};

use super::pump::News;
use super::queue::{Queue, QueueMapping};
use crate::frame::{Ask, QueueId};
use crate::link::Grant;
use crate::mailbox::Postbox;
use crate::opening::Token;
use crate::regions::{Regions, window_offset};

/// The most descriptors that the node holds for one client.
const MAX_EXPORTS: usize = 4096;

pub type Failure = Box<dyn Error>;

/// The driver's descriptors that one tenant's clients have exported.
pub type Exports = Mutex<HashMap<Token, Arc<OwnedFd>>>;

/// What the client has set up in its worker.
pub struct Requests<'a> {
    control: &'a Control,
    postbox: &'a Postbox<News>,
    regions: &'a RwLock<Regions<Grant>>,
    /// What the worker maps in place of the client's pages, each at its offset in the window. It
    /// costs memory only where it is written: in queues, and in mirrors.
    stand_in: OwnedFd,
    /// The addresses of the open queues.
    queues: BTreeMap<QueueId, u64>,
    exports: &'a Exports,
    /// Those of the tenant's exports that end with this client.
    exported: Vec<Token>,
}

impl<'a> Requests<'a> {
    pub fn new(
        control: &'a Control,
        postbox: &'a Postbox<News>,
        regions: &'a RwLock<Regions<Grant>>,
        exports: &'a Exports,
    ) -> std::io::Result<Self> {
        Ok(Self {
            control,
            postbox,
            regions,
            stand_in: sealed_file("margay-stand-in", Window::HOST_LEN)?,
            queues: BTreeMap::new(),
            exports,
            exported: Vec::new(),
        })
    }

    /// Carries out any request that comes after the hello.
    pub fn carry_out(&mut self, ask: Ask) -> Result<Vec<u8>, Failure> {
        match ask {
            Ask::Map {
                address,
                len,
                grant,
            } => self.map(address, len, grant)?,
            Ask::Unmap { address, len } => self.unmap(address, len)?,
            Ask::OpenQueue { address, queue } => self.open_queue(address, queue)?,
            Ask::Export { ticket } => return Ok(self.export(ticket)?.0.to_le_bytes().into()),
            Ask::Import(token) => return Ok(self.import(token)?.to_le_bytes().into()),
            Ask::Forget(token) => self.forget(|exported| exported == token),
            Ask::Unknown(code) => {
                return Err(format!("the node has no request {code}: upgrade Margay on it").into());
            }
            Ask::Hello(_) | Ask::Quiesce | Ask::Resume => {
                return Err("that request is out of place".into());
            }
        }
        Ok(Vec::new())
    }

    fn map(&mut self, address: u64, len: u64, grant: Grant) -> Result<(), Failure> {
        self.regions.write().insert(address, len, grant)?;
        let offset = window_offset(address);
        let mapped = self
            .control
            .map(address, self.stand_in.as_fd(), &[Extent { offset, len }]);
        if mapped.is_err() {
            self.regions.write().remove(address);
        }
        Ok(mapped?)
    }

    fn unmap(&mut self, address: u64, len: u64) -> Result<(), Failure> {
        let regions = self.regions.read().within(address, len)?;
        for (id, _) in self
            .queues
            .extract_if(.., |_, start| overlaps(*start, address, len))
        {
            self.postbox.post(News::Closed(id));
        }
        self.control.unmap(address, len)?;
        for region in regions {
            self.regions.write().remove(region.start);
        }
        self.erase(address, len)
    }

    /// Frees the stand-in's pages in a range, which then reads as zeros.
    fn erase(&self, address: u64, len: u64) -> Result<(), Failure> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(
            &self.stand_in,
            flags,
            window_offset(address),
            len,
        )?)
    }

    fn open_queue(&mut self, address: u64, id: QueueId) -> Result<(), Failure> {
        let len = QUEUE_LEN as u64;
        if !address.is_multiple_of(PAGE_SIZE as u64) || !self.regions.read().covers(address, len) {
            return Err("a queue must lie in whole mapped pages".into());
        }
        let clashes = |(&other, &start): (_, &u64)| other == id || start.abs_diff(address) < len;
        if self.queues.iter().any(clashes) {
            return Err("that queue is already open".into());
        }
        self.erase(address, len)?;
        let memory = QueueMapping::new(self.stand_in.as_fd(), window_offset(address))?;
        // SAFETY: the mapping is whole pages of a file that cannot shrink, and the queue keeps it.
        let producer = Producer::new(unsafe { QueueMemory::new(memory.span().start()) });
        let queue = Queue::new(producer, self.control.open_queue(address)?, memory);
        self.queues.insert(id, address);
        self.postbox.post(News::Opened(id, queue));
        Ok(())
    }

    fn export(&mut self, ticket: u64) -> Result<Token, Failure> {
        let (fd, token) = (self.control.export(ticket)?, Token::random());
        if self.exported.len() >= MAX_EXPORTS {
            let limit =
                format!("a client of a remote GPU can hold {MAX_EXPORTS} exported descriptors");
            return Err(limit.into());
        }
        self.exports.lock().insert(token, Arc::new(fd));
        self.exported.push(token);
        Ok(token)
    }

    fn import(&self, token: Token) -> Result<u64, Failure> {
        let fd = self.exports.lock().get(&token).cloned().ok_or(
            "the descriptor is of another node or tenant, or the process that exported it has ended",
        )?;
        Ok(self.control.import(fd.as_fd())?)
    }

    fn forget(&mut self, is_closed: impl Fn(Token) -> bool) {
        for token in self.exported.extract_if(.., |token| is_closed(*token)) {
            self.exports.lock().remove(&token);
        }
    }
}

impl Drop for Requests<'_> {
    fn drop(&mut self) {
        self.forget(|_| true);
    }
}
