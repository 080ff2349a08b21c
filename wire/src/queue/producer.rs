//! The client's end of a queue.

use std::sync::atomic::{Ordering, fence};

use super::layout::{
    self, ARENA, CACHE_LINE, Descriptor, MAX_FRAGMENT_LEN, MAX_REPLY_PART_LEN, QUEUE_LEN, SIZE,
};
use super::{Position, QueueMemory, ring_index};
use crate::command::{Header, ReplyHeader};

const ARENA_LEN: usize = QUEUE_LEN - ARENA;

/// The client's end of a queue.
#[derive(Debug)]
pub struct Producer {
    memory: QueueMemory,
    next: Position,
    /// How many commands the worker was last seen to have finished.
    finished: Position,
    /// Arena bytes handed out since the start, with those skipped at each wrap.
    head: usize,
    /// What `head` was when each slot's command was placed.
    starts: Box<[usize; SIZE]>,
}

impl Producer {
    /// Lays a queue out in zeroed memory, before the worker is told of it.
    pub fn new(memory: QueueMemory) -> Self {
        // Descriptors are used in order, so the ring never changes and stays in both caches.
        for (slot, index) in (0..SIZE).zip(0_u16..) {
            memory.write(layout::AVAILABLE_RING + 2 * slot, index);
        }
        memory
            .index(layout::USED_EVENT)
            .store(u16::MAX, Ordering::Relaxed);
        Self {
            memory,
            next: 0,
            finished: 0,
            head: 0,
            starts: Box::new([0; SIZE]),
        }
    }

    /// Where a command with `len` bytes of arguments would start and end, as values of `head`.
    #[inline]
    fn place(&self, len: usize) -> (usize, usize) {
        let len = (size_of::<Header>() + len).next_multiple_of(CACHE_LINE);
        let fits = self.head % ARENA_LEN + len <= ARENA_LEN;
        let start = if fits {
            self.head
        } else {
            self.head.next_multiple_of(ARENA_LEN)
        };
        (start, start + len)
    }

    /// A command to wait for before `len` bytes of arguments can be pushed, if there is no room.
    ///
    /// It is some way into the backlog, so that a full queue costs one wait in many commands.
    #[inline]
    pub fn obstacle(&mut self, len: usize) -> Option<Position> {
        if self.has_room(len) {
            return None;
        }
        self.refresh();
        (!self.has_room(len)).then(|| self.finished + (self.next - self.finished) / 4)
    }

    #[inline]
    fn has_room(&self, len: usize) -> bool {
        let pending = self.next - self.finished;
        let oldest = self.starts[layout::slot(self.finished)];
        pending == 0 || (pending < SIZE as u64 && self.place(len).1 - oldest <= ARENA_LEN)
    }

    /// Publishes a command for which there is room, and returns its position.
    ///
    /// # Panics
    /// If `arguments` is longer than [`MAX_FRAGMENT_LEN`].
    #[inline]
    pub fn push(&mut self, header: &Header, arguments: &[u8]) -> Position {
        assert!(arguments.len() <= MAX_FRAGMENT_LEN);
        let position = self.next;
        let (start, end) = self.place(arguments.len());
        let offset = ARENA + start % ARENA_LEN;
        #[expect(clippy::cast_possible_truncation, reason = "bounded by the assertion")]
        let len = (size_of::<Header>() + arguments.len()) as u32;
        self.memory.write(offset, *header);
        self.memory
            .write_bytes(offset + size_of::<Header>(), arguments);
        self.memory.write(
            layout::descriptor(position),
            Descriptor {
                offset,
                len,
                flags: 0,
                next: 0,
            },
        );
        self.starts[layout::slot(position)] = start;
        (self.head, self.next) = (end, position + 1);
        // Pairs with the acquire in `Backlog::published`.
        self.memory
            .index(layout::AVAILABLE_INDEX)
            .store(ring_index(self.next), Ordering::Release);
        position
    }

    /// Whether the worker went to sleep before it saw the command just pushed.
    #[inline]
    pub fn worker_sleeps(&self) -> bool {
        // Pairs with the fence in `Consumer::announce`: one side sees the other's store.
        fence(Ordering::SeqCst);
        let event = self
            .memory
            .index(layout::AVAILABLE_EVENT)
            .load(Ordering::Relaxed);
        event == ring_index(self.next).wrapping_sub(1)
    }

    /// Whether the worker is napping, and so worth waking before waiting for it.
    #[inline]
    pub fn worker_dozes(&self) -> bool {
        self.memory.index(layout::DOZING).load(Ordering::Relaxed) != 0
    }

    fn refresh(&mut self) {
        // Pairs with the release in `Consumer::finish`.
        let used = self
            .memory
            .index(layout::USED_INDEX)
            .load(Ordering::Acquire);
        let unfinished = u64::from(ring_index(self.next).wrapping_sub(used));
        self.finished = self.finished.max(self.next.saturating_sub(unfinished));
    }

    /// How many commands the worker has finished.
    #[inline]
    pub fn finished(&mut self) -> Position {
        self.refresh();
        self.finished
    }

    /// Whether the worker has finished the command at `position`.
    #[inline]
    pub fn is_finished(&mut self, position: Position) -> bool {
        if position >= self.finished {
            self.refresh();
        }
        position < self.finished
    }

    /// Whether the worker has said that the call at `position` is under way.
    pub fn has_begun(&self, position: Position) -> bool {
        self.memory.counter(layout::BEGUN).load(Ordering::Relaxed) == position + 1
    }

    /// Whether the reply to the command at `position` has come.
    #[inline]
    pub fn is_answered(&self, position: Position) -> bool {
        // Pairs with the release in `Consumer::reply`.
        self.memory
            .counter(layout::REPLY_STAMP)
            .load(Ordering::Acquire)
            == position + 1
    }

    /// Asks for a wake-up when the command at `position` is finished. Check again before sleeping.
    pub fn request_wakeup(&self, position: Position) {
        self.memory
            .index(layout::USED_EVENT)
            .store(ring_index(position), Ordering::Relaxed);
        // Pairs with the fence in `Consumer::finish`.
        fence(Ordering::SeqCst);
    }

    /// Appends the reply that has come to `results`, and returns its header.
    #[inline]
    pub fn take_reply(&self, results: &mut Vec<u8>) -> ReplyHeader {
        let len = self
            .memory
            .read::<usize>(layout::REPLY_LEN)
            .min(MAX_REPLY_PART_LEN);
        self.memory.append_to(results, layout::REPLY_DATA, len);
        // The worker has read the lines that the next command goes in. They come back meanwhile.
        self.memory.claim(layout::descriptor(self.next));
        self.memory.claim(ARENA + self.head % ARENA_LEN);
        self.memory.read(layout::REPLY_HEADER)
    }
}
