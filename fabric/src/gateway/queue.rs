//! The worker's copy of one of the client's queues. It holds the same commands at the same positions.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering};

use margay_control::QueueBells;
use margay_wire::codec::Malformed;
use margay_wire::command::Header;
use margay_wire::queue::{Position, Producer, QUEUE_LEN};
use rustix::event::{PollFd, PollFlags};

use crate::frame::{Frame, QueueId};
use crate::memory::{Mapping, Span};

/// The most queues of all of a node's remote clients. Each is a mapping of the node's, which must
/// keep some of the 65,530 that Linux allows by default for its threads and its heap.
const MAX_OPEN: usize = 32_768;

static OPEN: AtomicUsize = AtomicUsize::new(0);

/// A queue's memory, counted against the node's limit.
pub struct QueueMapping(Mapping);

impl QueueMapping {
    /// Maps a queue from an offset in a file.
    pub fn new(file: BorrowedFd<'_>, offset: u64) -> io::Result<Self> {
        let mapping = Self(Mapping::of(file, offset, QUEUE_LEN)?);
        match OPEN.fetch_add(1, Ordering::Relaxed) {
            ..MAX_OPEN => Ok(mapping),
            _ => Err(io::Error::other(format!(
                "the node's remote clients have reached its limit of {MAX_OPEN} threads that use CUDA: end some"
            ))),
        }
    }

    /// Where it is.
    pub fn span(&self) -> Span {
        self.0.span()
    }
}

impl Drop for QueueMapping {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Ordering::Relaxed);
    }
}

pub struct Queue {
    producer: Producer,
    bells: QueueBells,
    /// How many commands have been pushed, seen finished, and reported as finished.
    pushed: Position,
    finished: Position,
    reported: Position,
    /// The command whose reply the client waits for.
    awaited: Option<Position>,
    /// What `pushed` and `finished` were at the last request for a wake-up.
    at_last_rest: [Position; 2],
    /// Set by a push, to whether the worker slept through it.
    unrung: Option<bool>,
    _memory: QueueMapping,
}

impl Queue {
    /// `producer` must be of a queue in `memory`.
    pub fn new(producer: Producer, bells: QueueBells, memory: QueueMapping) -> Self {
        Self {
            producer,
            bells,
            pushed: 0,
            finished: 0,
            reported: 0,
            awaited: None,
            at_last_rest: [0; 2],
            unrung: None,
            _memory: memory,
        }
    }

    /// The client had room for the command in a queue just like this one, or it broke the protocol.
    #[inline]
    pub fn push(&mut self, header: &Header, arguments: &[u8]) -> Result<(), Malformed> {
        if self.producer.obstacle(arguments.len()).is_some() {
            return Err(Malformed::Impossible("command, for a queue that is full"));
        }
        let position = self.producer.push(header, arguments);
        self.pushed = position + 1;
        if header.has(Header::FETCH) || !header.has(Header::DEFERRED | Header::MORE) {
            self.awaited = Some(position);
        }
        self.unrung = Some(self.unrung == Some(true) || self.producer.worker_sleeps());
        Ok(())
    }

    /// Wakes a resting worker once for a whole batch.
    #[inline]
    pub fn ring_if_needed(&mut self) {
        let unrung = self.unrung.take();
        if unrung.is_some_and(|sleeps| sleeps || self.producer.worker_dozes()) {
            self.bells.doorbell.ring();
        }
    }

    /// Whether the worker had commands left at the last look.
    pub fn is_busy(&self) -> bool {
        self.finished != self.pushed
    }

    /// Notes how far the worker has got, and returns whether there is anything to report.
    #[inline]
    pub fn look(&mut self) -> bool {
        if self.is_busy() {
            self.finished = self.producer.finished();
        }
        self.finished != self.reported
    }

    /// Whether the last look found the awaited command finished.
    #[inline]
    pub fn has_reply(&self) -> bool {
        self.awaited
            .is_some_and(|position| position < self.finished)
    }

    /// Appends frames for what the last look found. `results` is scratch space.
    #[inline]
    pub fn report(&mut self, queue: QueueId, results: &mut Vec<u8>, outbox: &mut Vec<u8>) {
        if let Some(position) = self.awaited.take_if(|position| *position < self.finished) {
            results.clear();
            let header = self.producer.take_reply(results);
            let (end, reply) = (position + 1, Some((header, &results[..])));
            Frame::Finished { queue, end, reply }.encode(outbox);
            self.reported = end;
        }
        if self.reported < self.finished {
            let (end, reply) = (self.finished, None);
            Frame::Finished { queue, end, reply }.encode(outbox);
            self.reported = end;
        }
    }

    /// Has the worker ring when there is more to report. Returns whether to look again soon anyway.
    ///
    /// The client may be waiting for any of its commands, but a wake-up for each would slow a
    /// backlog down. So a backlog that moves rings at its end, and one that is blocked at its next.
    pub fn request_wakeup(&mut self) -> bool {
        if !self.is_busy() {
            return false;
        }
        let now = [self.pushed, self.finished];
        let is_moving = std::mem::replace(&mut self.at_last_rest, now) != now;
        let position = if is_moving {
            self.pushed - 1
        } else {
            self.finished
        };
        self.producer.request_wakeup(position);
        position != self.finished
    }

    /// What to sleep on after [`request_wakeup`](Self::request_wakeup).
    pub fn watch(&self) -> PollFd<'_> {
        PollFd::new(&self.bells.wakeup, PollFlags::IN)
    }

    /// Readies the queue for the next sleep, after it has ended one.
    pub fn hush(&self) {
        self.bells.wakeup.clear();
    }
}
