//! A worker's moves, checked before a transport sees them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use margay_control::{Bounce, Move, Mover};
use parking_lot::RwLock;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Grant, LinkError};
use crate::memory::{Mapping, Span};
use crate::regions::Regions;

/// The part of a move that lies in one region of the client's memory.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// What [`Exposure::expose`](super::Exposure::expose) returned for the region.
    pub grant: Grant,
    /// How far into the region the piece starts.
    pub skip: u64,
    /// Its place in the bounce buffers, and its length.
    pub bounce: Span,
}

/// A move whose ranges lie in the client's regions and in the bounce buffers.
#[derive(Debug)]
pub struct Job {
    request: Move,
    bounce: Span,
    pieces: Vec<Piece>,
}

impl Job {
    /// Whether the bytes are delivered to the client, and not fetched from it.
    pub fn is_delivery(&self) -> bool {
        self.request.to_client != 0
    }

    /// Where the bytes are in the client's memory.
    pub fn address(&self) -> u64 {
        self.request.address
    }

    /// Where they are in the bounce buffers.
    pub fn bounce(&self) -> Span {
        self.bounce
    }

    /// The same bytes, cut where the client's regions meet. Nearly always there is one piece.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }
}

/// The moves that one worker asks for. Its descriptor is readable when there is one, or no more.
#[derive(Debug)]
pub struct Moves {
    mover: Mover,
    shape: Bounce,
    buffers: Mapping,
    regions: Arc<RwLock<Regions<Grant>>>,
    unfinished: AtomicUsize,
    paused: Arc<AtomicBool>,
}

impl Moves {
    /// Serves `mover`, whose bounce buffers are `file`.
    pub fn new(
        mover: Mover,
        shape: Bounce,
        file: BorrowedFd<'_>,
        regions: Arc<RwLock<Regions<Grant>>>,
        paused: Arc<AtomicBool>,
    ) -> io::Result<Self> {
        Ok(Self {
            mover,
            shape,
            buffers: Mapping::of(file, 0, shape.file_len())?,
            regions,
            unfinished: AtomicUsize::new(0),
            paused,
        })
    }

    /// The shape of the bounce buffers.
    pub fn shape(&self) -> Bounce {
        self.shape
    }

    /// All the bounce buffers. A ring costs memory only once it is touched or registered.
    pub fn buffers(&self) -> Span {
        self.buffers.span()
    }

    /// Whether the client is paused, so that its relay's silence is no fault.
    pub fn is_paused(&self) -> bool {
        self.paused.load(Ordering::Relaxed)
    }

    /// Waits for a move. It fails once the worker has ended, and the worker is ended with the link.
    pub fn next(&self) -> Result<Job, LinkError> {
        let request = self.mover.receive().map_err(worker_failed)?;
        let chunks = self.shape.depth() * self.shape.rings();
        let is_too_many = self.unfinished.fetch_add(1, Ordering::Relaxed) >= chunks;
        self.check(request).filter(|_| !is_too_many).ok_or_else(|| {
            LinkError::Failed(format!("the worker asked for an impossible {request:x?}"))
        })
    }

    /// As [`next`](Self::next), if a move is waiting.
    pub fn try_next(&self) -> Result<Option<Job>, LinkError> {
        let mut mover = [PollFd::new(&self.mover, PollFlags::IN)];
        let is_ready = poll(&mut mover, Some(&Timespec::default())) == Ok(1);
        is_ready.then(|| self.next()).transpose()
    }

    /// Tells the worker that all of a move's bytes have landed.
    pub fn finish(&self, job: Job) -> Result<(), LinkError> {
        self.unfinished.fetch_sub(1, Ordering::Relaxed);
        self.mover.send(job.request).map_err(worker_failed)
    }

    /// Makes [`next`](Self::next) and [`finish`](Self::finish) fail, on every thread.
    pub fn close(&self) {
        // It fails only if the worker has already gone.
        let _ = rustix::net::shutdown(&self.mover, rustix::net::Shutdown::Both);
    }

    fn check(&self, request: Move) -> Option<Job> {
        let (offset, len) = (usize::try_from(request.offset).ok()?, request.len as usize);
        let bounce = self.buffers().part(offset, len)?;
        let ring = |offset: usize| offset / self.shape.ring_len();
        if !(1..=self.shape.chunk_len()).contains(&len) || ring(offset) != ring(offset + len - 1) {
            return None;
        }
        let regions = self.regions.read();
        let (mut pieces, mut done) = (Vec::new(), 0);
        while done < len {
            let address = request.address.checked_add(done as u64)?;
            let (region, &grant) = regions.find(address)?;
            let piece_len = usize::try_from(region.end - address).ok()?.min(len - done);
            pieces.push(Piece {
                grant,
                skip: address - region.start,
                bounce: bounce.part(done, piece_len)?,
            });
            done += piece_len;
        }
        Some(Job {
            request,
            bounce,
            pieces,
        })
    }
}

fn worker_failed(error: margay_control::Error) -> LinkError {
    LinkError::Failed(error.to_string())
}

impl AsFd for Moves {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mover.as_fd()
    }
}
