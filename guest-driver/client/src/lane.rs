//! One thread's command queue: sending, waiting, and ringing only for a worker that sleeps.

use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use margay_abi::{HostPtr, Result, Status};
use margay_wire::command::{Header, ReplyHeader};
use margay_wire::patience::Patience;
use margay_wire::queue::{MAX_FRAGMENT_LEN, Position, Producer, QUEUE_LEN, QueueMemory};
use margay_wire::sites::Site;

use crate::channel::Channel;
use crate::copy::Staging;
use crate::link::Bells;
use crate::memory::Block;
use crate::report::say_once;
use crate::session::{Session, lost};
use crate::thread;

pub struct Lane {
    channel: &'static Channel,
    producer: Producer,
    bells: Box<dyn Bells>,
    patience: Patience,
    /// The position of the last command sent.
    pub last: Position,
    /// The plain ring and the pinned one, each made when it is first needed.
    pub staging: [Option<Staging>; 2],
    _memory: Block,
}

impl Lane {
    /// A queue that an ended thread left, or a new one.
    #[cold]
    pub fn acquire(session: &'static Session, site: Site) -> Result<Self> {
        let channel = session.channels.get(site);
        let mut spare = channel.spare_lanes.lock();
        // One with a backlog might be blocked, on something that this thread is about to do.
        if let Some(index) = spare
            .iter_mut()
            .position(|lane| lane.producer.is_finished(lane.last))
        {
            return Ok(spare.swap_remove(index));
        }
        drop(spare);
        let memory = Block::for_site(session, site, QUEUE_LEN)?;
        let start = NonNull::new(HostPtr::at(memory.address()).cast()).ok_or(Status::UNKNOWN)?;
        // SAFETY: the block is whole pages, and the lane keeps it for as long as the producer.
        let producer = Producer::new(unsafe { QueueMemory::new(start) });
        let bells = session
            .link()
            .open_queue(memory.address())
            .map_err(|error| {
                say_once(format!("cannot open a command queue: {error}"));
                Status::OUT_OF_MEMORY
            })?;
        Ok(Self {
            channel,
            producer,
            bells,
            patience: Patience::new(channel.is_remote),
            last: 0,
            staging: [None, None],
            _memory: memory,
        })
    }

    /// Sends a command, which gets the next sequence number if it is `ordered`.
    pub fn send(&mut self, mut header: Header, ordered: bool, mut arguments: &[u8]) -> Result {
        while arguments.len() > MAX_FRAGMENT_LEN {
            let (fragment, rest) = arguments.split_at(MAX_FRAGMENT_LEN);
            self.make_room(fragment.len())?;
            self.push(
                &Header {
                    flags: Header::MORE,
                    ..Header::default()
                },
                fragment,
            )?;
            arguments = rest;
        }
        self.make_room(arguments.len())?;
        if !ordered {
            return self.push(&header, arguments);
        }
        let sequence = &self.channel.sequence;
        header.sequence = sequence.fetch_add(1, Ordering::SeqCst) + 1;
        self.push(&header, arguments)?;
        // The worker looks at other queues only after a gap in a queue's own numbers. A later
        // command may have looked before this one was there, so its successor needs a gap too.
        if sequence.load(Ordering::SeqCst) != header.sequence {
            sequence.fetch_add(1, Ordering::SeqCst);
        }
        Ok(())
    }

    /// Waits for the reply to the last command, and appends all its parts to `results`.
    pub fn receive(&mut self, results: &mut Vec<u8>) -> Result<ReplyHeader> {
        let reply = self.receive_part(results)?;
        let mut part = reply;
        while part.has(ReplyHeader::MORE) {
            self.send(
                Header {
                    flags: Header::FETCH,
                    ..Header::default()
                },
                false,
                &[],
            )?;
            part = self.receive_part(results)?;
        }
        Ok(reply)
    }

    /// Waits until the worker has finished the command at `position`.
    pub fn await_finish(&mut self, position: Position) -> Result {
        self.await_worker(position, |producer| producer.is_finished(position))
    }

    #[inline(always)]
    fn make_room(&mut self, len: usize) -> Result {
        while let Some(position) = self.producer.obstacle(len) {
            self.await_finish(position)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn push(&mut self, header: &Header, arguments: &[u8]) -> Result {
        self.last = self.producer.push(header, arguments);
        if self.producer.worker_sleeps() {
            self.ring()
        } else {
            Ok(())
        }
    }

    #[cold]
    fn ring(&self) -> Result {
        thread::count(|costs| costs.doorbells += 1);
        self.bells.ring().map_err(lost)
    }

    fn receive_part(&mut self, results: &mut Vec<u8>) -> Result<ReplyHeader> {
        let position = self.last;
        self.await_worker(position, |producer| producer.is_answered(position))?;
        Ok(self.producer.take_reply(results))
    }

    /// Waits until `is_done`, which holds at the latest when the command at `position` is finished.
    fn await_worker(
        &mut self,
        position: Position,
        is_done: impl Fn(&mut Producer) -> bool,
    ) -> Result {
        if self.producer.worker_dozes() && !is_done(&mut self.producer) {
            self.ring()?;
        }
        let is_over = self.patience.poll(|| is_done(&mut self.producer))
            || (self.producer.has_begun(position)
                && self.patience.linger(|| is_done(&mut self.producer)));
        if !is_over {
            self.producer.request_wakeup(position);
            while !is_done(&mut self.producer) {
                self.bells.wait().map_err(lost)?;
            }
        }
        Ok(())
    }
}
