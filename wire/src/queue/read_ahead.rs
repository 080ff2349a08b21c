//! A relay's end of a queue. It reads commands long before a distant worker finishes them.

use std::sync::atomic::{Ordering, fence};

use super::layout::{self, MAX_FRAGMENT_LEN, MAX_REPLY_PART_LEN, SIZE};
use super::{Consumer, Position, QueueMemory, Rest, ring_index};
use crate::codec::Malformed;
use crate::command::{Header, ReplyHeader};

/// A relay's end of a queue. It trusts neither the queue's memory nor the positions it is given.
#[derive(Debug)]
pub struct ReadAhead {
    /// Stands at the oldest unfinished command.
    consumer: Consumer,
    /// The position of the oldest unread command.
    unread: Position,
    /// The position after the newest command at the last [`look`](Self::look).
    seen: Position,
}

impl ReadAhead {
    /// Takes up a queue that has carried no command yet.
    pub fn new(memory: QueueMemory) -> Self {
        Self {
            consumer: Consumer::new(memory),
            unread: 0,
            seen: 0,
        }
    }

    /// Notes how far the client has got, and returns whether any command is unread.
    #[inline]
    pub fn look(&mut self) -> Result<bool, Malformed> {
        self.seen = self.consumer.backlog.published(self.unread);
        if self.seen - self.consumer.next > SIZE as u64 {
            return Err(Malformed::Impossible("available index"));
        }
        Ok(self.seen != self.unread)
    }

    /// The sequence numbers of the commands that were unread at the last look, oldest first.
    #[inline]
    pub fn sequences(&self) -> impl Iterator<Item = u64> {
        // A bad descriptor counts as unordered, so that it is read, and refused, at once.
        (self.unread..self.seen).map(|position| {
            let command = self.consumer.backlog.command(position);
            command.map_or(0, |(header, ..)| header.sequence)
        })
    }

    /// Appends the oldest unread command, header and all, to `bytes`, and returns the header.
    ///
    /// # Panics
    /// If the last look left none.
    #[inline]
    pub fn read(&mut self, bytes: &mut Vec<u8>) -> Result<Header, Malformed> {
        assert!(self.unread < self.seen);
        let backlog = &self.consumer.backlog;
        let (header, offset, len) = backlog.command(self.unread)?;
        if len > MAX_FRAGMENT_LEN {
            return Err(Malformed::TooLong);
        }
        bytes.extend_from_slice(bytemuck::bytes_of(&header));
        backlog.memory.append_to(bytes, offset, len);
        self.unread += 1;
        Ok(header)
    }

    /// Gives back every command before `end`, answering the last of them if there is a `reply`.
    /// Returns whether the client wants waking.
    #[inline]
    pub fn finish(
        &mut self,
        end: Position,
        reply: Option<(ReplyHeader, &[u8])>,
    ) -> Result<bool, Malformed> {
        if end <= self.consumer.next || end > self.unread {
            return Err(Malformed::Impossible("finished position"));
        }
        if reply.is_some_and(|(_, results)| results.len() > MAX_REPLY_PART_LEN) {
            return Err(Malformed::TooLong);
        }
        let mut wants_waking = false;
        while self.consumer.next + 1 < end {
            wants_waking |= self.consumer.finish();
        }
        if let Some((header, results)) = reply {
            self.consumer.reply(header, results);
        }
        Ok(self.consumer.finish() || wants_waking)
    }

    /// Tells the client how the relay will rest, and returns whether it still may.
    pub fn announce(&mut self, rest: Rest) -> Result<bool, Malformed> {
        let (is_dozing, event) = match rest {
            Rest::Doze => (true, self.unread.wrapping_sub(1)),
            Rest::Sleep => (false, self.unread),
        };
        self.tell(is_dozing, event);
        // Pairs with the fence in `Producer::worker_sleeps`.
        fence(Ordering::SeqCst);
        Ok(!self.look()?)
    }

    /// Tells the client that the relay is polling, so that its next command needs no doorbell.
    #[inline]
    pub fn stir(&mut self) {
        self.tell(false, self.unread.wrapping_sub(1));
    }

    /// The client rings after it publishes the command at `event`.
    fn tell(&self, is_dozing: bool, event: Position) {
        let memory = &self.consumer.backlog.memory;
        memory
            .index(layout::DOZING)
            .store(is_dozing.into(), Ordering::Relaxed);
        memory
            .index(layout::AVAILABLE_EVENT)
            .store(ring_index(event), Ordering::Relaxed);
    }
}
