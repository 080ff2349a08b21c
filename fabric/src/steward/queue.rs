//! The thread that serves one of the client's queues to its steward. All in it is untrusted.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use margay_abi::Status;
use margay_control::Bell;
use margay_wire::calls;
use margay_wire::codec::{Malformed, Message, Reader};
use margay_wire::command::{Header, ReplyHeader};
use margay_wire::far::{Denial, Errand, MAX_MOVE_LEN, Outcome, Place};
use margay_wire::messages::Bytes;
use margay_wire::patience::Patience;
use margay_wire::queue::{Consumer, QUEUE_LEN, QueueMemory, Rest};
use margay_wire::window::PAGE_SIZE;
use rustix::event::{PollFd, PollFlags};

use super::{Failure, Steward};
use crate::far::Way;
use crate::link::sleep_on;
use crate::relay::end;

struct Signals {
    doorbell: Bell,
    wakeup: Bell,
    is_closed: AtomicBool,
}

/// Dropping it closes the queue.
pub struct Queue(Arc<Signals>);

impl Queue {
    /// Starts serving the queue at `address`, and returns its doorbell and wake-up with it.
    pub(super) fn open(
        steward: &'static Steward,
        address: u64,
    ) -> Result<(Self, [OwnedFd; 2]), Failure> {
        let span = steward.memory.span(address, QUEUE_LEN as u64);
        let span = span.filter(|_| address.is_multiple_of(PAGE_SIZE as u64));
        let span = span.ok_or("a queue must lie in whole mapped pages")?;
        let signals = Arc::new(Signals {
            doorbell: Bell::new()?,
            wakeup: Bell::new()?,
            is_closed: AtomicBool::new(false),
        });
        let [doorbell, wakeup] =
            [&signals.doorbell, &signals.wakeup].map(|bell| bell.as_fd().try_clone_to_owned());
        let bells = [doorbell?, wakeup?];
        let server = Server {
            steward,
            // SAFETY: the range is aligned, and stays accessible for as long as the process lives.
            consumer: Consumer::new(unsafe { QueueMemory::new(span.start()) }),
            signals: Arc::clone(&signals),
            earlier: Ok(()),
        };
        let thread = thread::Builder::new().name("queue".to_owned());
        thread.spawn(move || server.run())?;
        Ok((Self(signals), bells))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.is_closed.store(true, Ordering::SeqCst);
        self.0.doorbell.ring();
    }
}

struct Server {
    steward: &'static Steward,
    consumer: Consumer,
    signals: Arc<Signals>,
    /// How the deferred moves since the last reply went. They are all of one copy, whose last waits.
    earlier: Result<(), Status>,
}

impl Server {
    fn run(mut self) {
        let (mut patience, mut arguments) = (Patience::new(true), Vec::new());
        while !self.signals.is_closed.load(Ordering::SeqCst) {
            if !patience.poll(|| self.consumer.has_command()) {
                self.sleep();
                continue;
            }
            arguments.clear();
            if let Err(malformed) = self.serve(&mut arguments)
                && !self.signals.is_closed.load(Ordering::SeqCst)
            {
                end(Err(malformed.into()));
            }
        }
    }

    fn sleep(&mut self) {
        if self.consumer.announce(Rest::Sleep) {
            let mut doorbell = [PollFd::new(&self.signals.doorbell, PollFlags::IN)];
            sleep_on(&mut doorbell, None).unwrap_or_else(|error| end(Err(error.into())));
            self.signals.doorbell.clear();
        }
    }

    fn serve(&mut self, arguments: &mut Vec<u8>) -> Result<(), Malformed> {
        let header = self.consumer.read(arguments)?;
        if header.has(Header::MORE | Header::FETCH) {
            return Err(Malformed::TooLong);
        }
        let (mut arguments, mut results, mut flags) = (Reader::new(arguments), Vec::new(), 0);
        let outcome = if header.call == calls::margayErrand.number {
            let outcome = match Errand::decode(&mut Reader::new(arguments.bytes()?)) {
                Ok(errand) => self.steward.leases.carry_out(errand),
                Err(_) => Err(Denial::unsupported(
                    "the host's Margay is older than the guest's; upgrade it",
                )),
            };
            Bytes(Outcome(outcome).to_bytes()).encode(&mut results);
            Ok(())
        } else if header.call == calls::margayFarMove.number {
            let (words, outward) = (arguments.get()?, arguments.get()?);
            self.earlier
                .and_then(|()| self.transfer(words, Way::of(outward)))
        } else if header.call == calls::margayEndThread.number {
            Ok(())
        } else {
            flags = ReplyHeader::UNKNOWN_CALL;
            Err(Status::NOT_SUPPORTED)
        };
        self.earlier = outcome;
        if !header.has(Header::DEFERRED) {
            let status = std::mem::replace(&mut self.earlier, Ok(())).into();
            self.consumer.reply(ReplyHeader { status, flags }, &results);
        }
        if self.consumer.finish() {
            self.signals.wakeup.ring();
        }
        Ok(())
    }

    fn transfer(&self, [address, place, len]: [u64; 3], way: Way) -> Result<(), Status> {
        let (place, _moving) = (Place(place), self.steward.moving.read());
        let is_sound = len <= MAX_MOVE_LEN as u64 && !place.is_meeting() && !place.peer().is_site();
        let span = self.steward.memory.span(address, len).filter(|_| is_sound);
        let near = span.ok_or(Status::INVALID_VALUE)?.into();
        self.steward
            .roads
            .transfer(place, near, way)
            .map_err(|error| {
                self.steward.leases.complain(&error);
                Status::DEVICE_UNAVAILABLE
            })
    }
}
