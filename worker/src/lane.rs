//! The thread that serves one command queue, and so stands for one of the client's threads.
//!
//! Current contexts, capture modes and the per-thread stream belong to threads, and almost any
//! call can block. So the match is one to one.

use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use margay_control::Bell;
use margay_wire::calls;
use margay_wire::codec::Malformed;
use margay_wire::command::{Header, ReplyHeader};
use margay_wire::patience::Patience;
use margay_wire::queue::{Consumer, MAX_REPLY_PART_LEN, QUEUE_LEN, QueueMemory, Rest};
use margay_wire::window::PAGE_SIZE;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::abandon;
use crate::client::Client;
use crate::dispatch::Executor;
use crate::order::Place;
use crate::tally::Tally;

/// After a deferred command more are likely, and are not urgent. Napping between looks spares the
/// client a doorbell, which in a VM is an exit, even when the two share a core.
const NAP: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000,
};
const NAPS: u32 = 100;
/// A buffer that grew past this for one long message is given back.
const KEPT_CAPACITY: usize = 1 << 20;

struct Signals {
    doorbell: Bell,
    wakeup: Bell,
    closed: AtomicBool,
}

/// Dropping it closes the queue.
pub struct LaneHandle(Arc<Signals>);

impl Drop for LaneHandle {
    fn drop(&mut self) {
        self.0.closed.store(true, Ordering::SeqCst);
        self.0.doorbell.ring();
    }
}

/// Starts serving the queue at `address`, and returns its doorbell and wake-up with it.
pub fn open(
    client: &'static Client,
    address: u64,
) -> Result<(LaneHandle, [OwnedFd; 2]), Box<dyn Error>> {
    let start = client
        .memory
        .pointer(address, QUEUE_LEN)
        .ok()
        .filter(|start| start.0.is_multiple_of(PAGE_SIZE));
    let start = start
        .and_then(|start| NonNull::new(start.cast()))
        .ok_or("a queue must lie in whole mapped pages")?;
    // SAFETY: the range is aligned, and shared memory stays accessible once it has been mapped.
    let consumer = Consumer::new(unsafe { QueueMemory::new(start) });
    let signals = Arc::new(Signals {
        doorbell: Bell::new()?,
        wakeup: Bell::new()?,
        closed: AtomicBool::new(false),
    });
    let bells = [
        signals.doorbell.as_fd().try_clone_to_owned()?,
        signals.wakeup.as_fd().try_clone_to_owned()?,
    ];
    let lane = Lane {
        client,
        place: client.turns.join(consumer.backlog()),
        consumer,
        signals: Arc::clone(&signals),
        tally: Tally::default(),
        patience: Patience::new(client.carrier.get().is_some()),
        expects_more: false,
        arguments: Vec::new(),
        results: Vec::new(),
        sent: 0,
    };
    lane.spawn()?;
    Ok((LaneHandle(signals), bells))
}

struct Lane {
    client: &'static Client,
    consumer: Consumer,
    signals: Arc<Signals>,
    place: Place,
    patience: Patience,
    tally: Tally,
    /// Whether the last command was deferred.
    expects_more: bool,
    arguments: Vec<u8>,
    results: Vec<u8>,
    /// How much of `results` the client has.
    sent: usize,
}

impl Lane {
    fn spawn(self) -> std::io::Result<()> {
        thread::Builder::new()
            .name("queue".to_owned())
            .stack_size(8 << 20)
            .spawn(move || self.run())
            .map(drop)
    }

    fn run(mut self) {
        let mut executor = Executor::new(self.client);
        while self.await_command() {
            match self.serve_command(&mut executor) {
                // The client gives the queue to its next thread, which must find no state of the last.
                Ok(call) if call == calls::margayEndThread.number => {
                    return self.spawn().unwrap_or_else(|error| abandon(error));
                }
                Ok(_) => {}
                Err(_) if self.signals.closed.load(Ordering::SeqCst) => return,
                Err(malformed) => abandon(malformed),
            }
        }
    }

    /// Returns false once the queue is closed.
    #[inline]
    fn await_command(&mut self) -> bool {
        if !self.patience.poll(|| self.consumer.has_command()) {
            self.rest();
        }
        !self.signals.closed.load(Ordering::Relaxed)
    }

    #[cold]
    fn rest(&mut self) {
        self.tally.flush();
        if self.expects_more {
            for _ in 0..NAPS {
                if !self.block(Rest::Doze) {
                    break;
                }
            }
            self.consumer.stir();
        }
        while self.block(Rest::Sleep) {}
    }

    /// Rests once. Returns false, without resting, if there is something to do.
    fn block(&mut self, rest: Rest) -> bool {
        if self.signals.closed.load(Ordering::SeqCst)
            || self.consumer.has_command()
            || !self.consumer.announce(rest)
        {
            return false;
        }
        let mut doorbell = [PollFd::new(&self.signals.doorbell, PollFlags::IN)];
        if poll(&mut doorbell, (rest == Rest::Doze).then_some(&NAP)) == Ok(1) {
            self.signals.doorbell.clear();
        }
        true
    }

    /// Serves one descriptor, and returns the number of the call that it completed, or zero.
    #[inline]
    fn serve_command(&mut self, executor: &mut Executor) -> Result<u16, Malformed> {
        let header = self.consumer.read(&mut self.arguments)?;
        let mut completed = 0;
        if header.has(Header::FETCH) {
            self.send_part(ReplyHeader::default());
        } else if !header.has(Header::MORE) {
            self.place.await_turn(&header);
            if !header.has(Header::DEFERRED) {
                self.consumer.begin();
            }
            recycle(&mut self.results);
            self.sent = 0;
            let reply = executor.execute(&header, &self.arguments, &mut self.results)?;
            if !header.has(Header::DEFERRED) {
                self.send_part(reply);
            }
            self.tally.count(self.client, &header, reply.status);
            recycle(&mut self.arguments);
            completed = header.call;
        }
        self.expects_more = header.has(Header::DEFERRED);
        if self.consumer.finish() {
            self.signals.wakeup.ring();
        }
        self.place.announce_movement();
        Ok(completed)
    }

    #[inline]
    fn send_part(&mut self, mut header: ReplyHeader) {
        let rest = &self.results[self.sent..];
        let part = &rest[..rest.len().min(MAX_REPLY_PART_LEN)];
        if part.len() < rest.len() {
            header.flags |= ReplyHeader::MORE;
        }
        self.consumer.reply(header, part);
        self.sent += part.len();
    }
}

#[inline]
fn recycle(buffer: &mut Vec<u8>) {
    buffer.clear();
    buffer.shrink_to(KEPT_CAPACITY);
}
