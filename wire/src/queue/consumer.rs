//! The worker's end of a queue. Everything in the queue's memory is untrusted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use super::layout::{self, ARENA, CACHE_LINE, Descriptor, MAX_REPLY_PART_LEN, QUEUE_LEN, SIZE};
use super::{Position, QueueMemory, ring_index};
use crate::codec::Malformed;
use crate::command::{Header, MAX_MESSAGE_LEN, ReplyHeader};

/// A view of a queue's unfinished commands, for the threads that serve the client's other queues.
#[derive(Clone, Debug)]
pub struct Backlog {
    pub(super) memory: QueueMemory,
    finished: Arc<AtomicU64>,
}

impl Backlog {
    /// The position of the oldest unfinished command.
    #[inline]
    pub fn finished(&self) -> Position {
        self.finished.load(Ordering::SeqCst)
    }

    /// The position after the newest command, given that of one which is not after it.
    #[inline]
    pub(super) fn published(&self, from: Position) -> Position {
        // Pairs with the release in `Producer::push`.
        let index = self
            .memory
            .index(layout::AVAILABLE_INDEX)
            .load(Ordering::Acquire);
        from + u64::from(index.wrapping_sub(ring_index(from)))
    }

    /// The header of the command at `position`, and the offset and length of its arguments.
    #[inline]
    pub(super) fn command(&self, position: Position) -> Result<(Header, usize, usize), Malformed> {
        let Descriptor {
            offset, len, flags, ..
        } = self.memory.read(layout::descriptor(position));
        let len = len as usize;
        let inside = (ARENA..QUEUE_LEN).contains(&offset) && len <= QUEUE_LEN - offset;
        if !inside || flags != 0 || len < size_of::<Header>() || !offset.is_multiple_of(CACHE_LINE)
        {
            return Err(Malformed::Impossible("descriptor"));
        }
        Ok((
            self.memory.read(offset),
            offset + size_of::<Header>(),
            len - size_of::<Header>(),
        ))
    }

    /// Whether any unfinished deferred command from before `sequence` satisfies `wanted`.
    pub fn any_before(&self, sequence: u64, wanted: impl Fn(&Header) -> bool) -> bool {
        let first = self.finished();
        let end = self.published(first);
        for position in (first..end)
            .filter(|&position| position >= self.finished())
            .take(2 * SIZE)
        {
            let command = self.command(position);
            // The client may have reused the slot while it was being read.
            fence(Ordering::Acquire);
            match command {
                Ok((header, ..)) if position >= self.finished() && header.sequence != 0 => {
                    if header.sequence >= sequence {
                        return false;
                    }
                    if header.has(Header::DEFERRED) && wanted(&header) {
                        return true;
                    }
                }
                _ => {}
            }
        }
        false
    }
}

/// How the worker is about to wait for a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Briefly, and then it looks again. Only a client that waits needs to ring.
    Doze,
    /// Until the doorbell rings.
    Sleep,
}

/// The worker's end of a queue.
#[derive(Debug)]
pub struct Consumer {
    pub(super) backlog: Backlog,
    pub(super) next: Position,
    /// The position after the newest command seen.
    published: Position,
    /// Where the next command most likely starts.
    expected: usize,
}

impl Consumer {
    /// Takes up a queue that has carried no command yet.
    pub fn new(memory: QueueMemory) -> Self {
        let backlog = Backlog {
            memory,
            finished: Arc::default(),
        };
        Self {
            backlog,
            next: 0,
            published: 0,
            expected: ARENA,
        }
    }

    /// The view for other threads.
    pub fn backlog(&self) -> Backlog {
        self.backlog.clone()
    }

    /// Whether a command is waiting.
    #[inline]
    pub fn has_command(&mut self) -> bool {
        if self.published == self.next {
            self.published = self.backlog.published(self.next);
        }
        self.published != self.next
    }

    /// Copies the waiting command out: appends its arguments to `arguments`, and returns its header.
    #[inline]
    pub fn read(&mut self, arguments: &mut Vec<u8>) -> Result<Header, Malformed> {
        let memory = &self.backlog.memory;
        // The command's lines then travel together with its descriptor's, and not after it.
        memory.prefetch(self.expected);
        memory.prefetch(self.expected + CACHE_LINE);
        if self.published - self.next > SIZE as u64 {
            return Err(Malformed::Impossible("available index"));
        }
        let (header, offset, len) = self.backlog.command(self.next)?;
        if arguments.len() + len > MAX_MESSAGE_LEN {
            return Err(Malformed::TooLong);
        }
        memory.append_to(arguments, offset, len);
        self.expected = (offset + len).next_multiple_of(CACHE_LINE);
        Ok(header)
    }

    /// Tells a client that waits for the command last read that its call is under way.
    #[inline]
    pub fn begin(&self) {
        let begun = self.backlog.memory.counter(layout::BEGUN);
        begun.store(self.next + 1, Ordering::Relaxed);
    }

    /// Answers the command last read, before finishing it.
    ///
    /// # Panics
    /// If `results` is longer than [`MAX_REPLY_PART_LEN`].
    #[inline]
    pub fn reply(&mut self, header: ReplyHeader, results: &[u8]) {
        assert!(results.len() <= MAX_REPLY_PART_LEN);
        let memory = &self.backlog.memory;
        memory.write_bytes(layout::REPLY_DATA, results);
        memory.write(layout::REPLY_HEADER, header);
        memory.write(layout::REPLY_LEN, results.len());
        // Pairs with the acquire in `Producer::is_answered`.
        memory
            .counter(layout::REPLY_STAMP)
            .store(self.next + 1, Ordering::Release);
    }

    /// Gives the command last read back, and returns whether the client wants waking for it.
    #[inline]
    pub fn finish(&mut self) -> bool {
        let memory = &self.backlog.memory;
        let position = self.next;
        let slot = layout::slot(position);
        self.next += 1;
        // Other threads must see that the command is over before the client can reuse its slot.
        self.backlog.finished.store(self.next, Ordering::Release);
        memory.write(layout::USED_RING + 8 * slot, slot as u64);
        // Pairs with the acquire in `Producer::refresh`.
        memory
            .index(layout::USED_INDEX)
            .store(ring_index(self.next), Ordering::Release);
        // Pairs with the fence in `Producer::request_wakeup`.
        fence(Ordering::SeqCst);
        memory.index(layout::USED_EVENT).load(Ordering::Relaxed) == ring_index(position)
    }

    /// Tells the client how the worker will rest, and returns whether it still may.
    pub fn announce(&mut self, rest: Rest) -> bool {
        let memory = &self.backlog.memory;
        match rest {
            Rest::Doze => memory.index(layout::DOZING).store(1, Ordering::Relaxed),
            Rest::Sleep => memory
                .index(layout::AVAILABLE_EVENT)
                .store(ring_index(self.next), Ordering::Relaxed),
        }
        // Pairs with the fence in `Producer::worker_sleeps`.
        fence(Ordering::SeqCst);
        !self.has_command()
    }

    /// Tells the client that the worker no longer dozes.
    pub fn stir(&mut self) {
        self.backlog
            .memory
            .index(layout::DOZING)
            .store(0, Ordering::Relaxed);
    }
}
