//! The gateway's end of the data connections: a thread for each, and one that deals out moves.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::Shutdown;
use std::sync::OnceLock;
use std::thread;
use std::time::Instant;

use margay_wire::codec::Malformed;

use super::Order;
use crate::link::{Carrier, Job, LinkError, Moves, SILENCE_LIMIT, Stream, Wire, sleep_on};
use crate::mailbox::{Mailbox, Postbox, mailbox};

/// The data connections. The first half fetch, and the second half deliver.
pub struct Lanes(pub Vec<Wire>);

impl Carrier for Lanes {
    fn run(self: Box<Self>, moves: &Moves) -> LinkError {
        // The first thread to fail stops the others, which then fail too.
        let first = OnceLock::new();
        let fail = |Err(error): Result<Infallible, LinkError>| {
            first.get_or_init(|| error);
            moves.close();
        };
        thread::scope(|scope| {
            let mut sockets = Vec::new();
            let start = |wire: Wire| {
                sockets.push(wire.socket().try_clone()?);
                let (postbox, mailbox) = mailbox()?;
                let serve = move || fail(Lane::new(wire).serve(&mailbox, moves));
                let lane = thread::Builder::new().name("lane".to_owned());
                lane.spawn_scoped(scope, serve)?;
                Ok(postbox)
            };
            let postboxes: Result<Vec<_>, LinkError> = self.0.into_iter().map(start).collect();
            fail(postboxes.and_then(|postboxes| deal(moves, &postboxes)));
            for socket in sockets {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
        first.into_inner().unwrap_or(LinkError::Closed)
    }
}

fn deal(moves: &Moves, postboxes: &[Postbox<Job>]) -> Result<Infallible, LinkError> {
    let (lanes, mut turns) = (postboxes.len() / 2, [0; 2]);
    loop {
        let job = moves.next()?;
        let direction = usize::from(job.is_delivery());
        turns[direction] = (turns[direction] + 1) % lanes;
        postboxes[direction * lanes + turns[direction]].post(job);
    }
}

/// One connection. Orders go out without waiting for earlier answers, which come in their order.
struct Lane {
    wire: Wire,
    unsent: VecDeque<Job>,
    /// How much has gone of the first unsent job's order and bytes.
    sent: usize,
    unanswered: VecDeque<Job>,
    /// How much has come of the first unanswered job's answer.
    received: usize,
}

impl Lane {
    fn new(wire: Wire) -> Self {
        Self {
            wire,
            unsent: VecDeque::new(),
            sent: 0,
            unanswered: VecDeque::new(),
            received: 0,
        }
    }

    fn serve(mut self, mailbox: &Mailbox<Job>, moves: &Moves) -> Result<Infallible, LinkError> {
        let mut moved = Instant::now();
        loop {
            let was_idle = self.is_idle();
            self.unsent.extend(std::iter::from_fn(|| mailbox.take()));
            let has_moved = self.send()? | self.receive(moves)?;
            if has_moved || was_idle || moves.is_paused() {
                moved = Instant::now();
            }
            if has_moved {
                continue;
            }
            // Heartbeats say nothing of this connection, which can stall alone.
            let left = SILENCE_LIMIT.checked_sub(moved.elapsed());
            let limit = Some(left.ok_or(LinkError::Silent)?).filter(|_| !self.is_idle());
            if let Some(socket) = self.wire.arm(!self.unsent.is_empty())? {
                let mut watched = [mailbox.watch(), socket];
                sleep_on(&mut watched, limit)?;
                if !watched[0].revents().is_empty() {
                    mailbox.hush();
                }
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.unanswered.is_empty()
    }

    fn send(&mut self) -> Result<bool, LinkError> {
        let Some(job) = self.unsent.front() else {
            return Ok(false);
        };
        let order = Order {
            address: job.address(),
            len: job
                .bounce()
                .len()
                .try_into()
                .map_err(|_| Malformed::TooLong)?,
            is_delivery: job.is_delivery().into(),
        };
        let order = bytemuck::bytes_of(&order);
        let bytes: &[u8] = match job.is_delivery() {
            // SAFETY: the bounce buffers outlive this thread, and the bytes are only copied.
            true => unsafe { job.bounce().bytes() },
            false => &[],
        };
        let len = match self.sent.checked_sub(order.len()) {
            None => self.wire.send(&order[self.sent..])?,
            Some(done) => self.wire.send(&bytes[done..])?,
        };
        self.sent += len;
        if self.sent == order.len() + bytes.len() {
            self.sent = 0;
            self.unanswered.extend(self.unsent.pop_front());
        }
        Ok(len > 0)
    }

    fn receive(&mut self, moves: &Moves) -> Result<bool, LinkError> {
        let mut receipt = [0];
        let answer: &mut [u8] = match self.unanswered.front() {
            // SAFETY: as in `send`.
            Some(job) if !job.is_delivery() => unsafe { job.bounce().bytes() },
            _ => &mut receipt,
        };
        let len = self.wire.receive(&mut answer[self.received..])?;
        self.received += len;
        if self.received == answer.len() {
            self.received = 0;
            let job = self.unanswered.pop_front();
            moves.finish(job.ok_or(Malformed::Impossible("answer to no move"))?)?;
        }
        Ok(len > 0)
    }
}
