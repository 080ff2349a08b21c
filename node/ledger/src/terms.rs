//! The first message on a worker's supervision socket.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use margay_abi::Uuid;
use margay_control::{Error, Socket};
use margay_wire::codec::{Malformed, Reader, Writer};

use crate::{Ledger, MAX_CLIENTS, MAX_GPUS};

/// What a worker must know to keep its tenant within its limits.
#[derive(Debug)]
pub struct Terms {
    /// Its tenant's ledger.
    pub ledger: Arc<Ledger>,
    /// Its own slot there.
    pub slot: usize,
    /// The node's GPUs, in the ledger's order.
    pub gpus: Vec<Uuid>,
    /// Whether it clears device memory before its client gets it.
    pub clears_memory: bool,
    /// The file in which the CPU devices keep their books.
    pub books: Option<Arc<OwnedFd>>,
    /// The file in which the workers of one credential's remote clients keep large images.
    pub shelf: Option<Arc<OwnedFd>>,
}

impl Terms {
    /// Tells a worker.
    pub fn send(&self, supervision: &Socket) -> Result<(), Error> {
        let mut message = Vec::new();
        message.put(self.slot);
        message.put_list(&self.gpus);
        message.put_flag(self.clears_memory);
        message.put_flag(self.shelf.is_some());
        let mut files = vec![self.ledger.as_fd()];
        files.extend(self.shelf.as_ref().map(AsFd::as_fd));
        files.extend(self.books.as_ref().map(AsFd::as_fd));
        supervision.send(&message, &files)
    }

    /// Learns them from the node.
    pub fn receive(supervision: &Socket) -> Result<Self, Error> {
        let (message, files) = supervision.receive()?;
        let (mut reader, mut files) = (Reader::new(&message), files.into_iter());
        let ledger = files
            .next()
            .ok_or(Malformed::Impossible("count of descriptors"))?;
        let terms = Self {
            ledger: Arc::new(Ledger::map(ledger)?),
            slot: reader.get()?,
            gpus: reader.list()?,
            clears_memory: reader.flag()?,
            shelf: (reader.flag()?.then(|| files.next()))
                .flatten()
                .map(Arc::new),
            books: files.next().map(Arc::new),
        };
        match terms.slot < MAX_CLIENTS && terms.gpus.len() <= MAX_GPUS {
            true => Ok(terms),
            false => Err(Malformed::Impossible("place in the ledger").into()),
        }
    }
}
