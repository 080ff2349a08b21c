//! Keeps the program's order across its threads.
//!
//! A deferred call has returned in the program before the driver has seen it, so another thread's
//! later call must not overtake it. A call that waits needs no such care: until it is answered,
//! nothing in the program can come after it.
//!
//! Natively a thread blocks when the driver's queue is full, and another may be the one to
//! unblock it. So a backlog that has stopped moving holds back only the commands that share a
//! stream or an event with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use margay_wire::command::Header;
use margay_wire::patience::Patience;
use margay_wire::queue::Backlog;
use parking_lot::{Condvar, Mutex, RwLock};

/// A backlog that has not moved for this long is taken to be blocked in the driver.
const STALL: Duration = Duration::from_millis(1);

struct Queue {
    backlog: Backlog,
    /// The position at which the backlog was last found blocked, so that it is timed only once.
    stalled_at: AtomicU64,
}

/// The client's queues, and the threads that wait for one of them to move.
#[derive(Default)]
pub struct Turns {
    queues: RwLock<Vec<Arc<Queue>>>,
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    moved: Condvar,
}

/// One queue's place among the others.
pub struct Place {
    turns: &'static Turns,
    queue: Arc<Queue>,
    /// Every deferred command up to this sequence number is known to have finished.
    settled: u64,
    patience: Patience,
}

impl Turns {
    pub fn join(&'static self, backlog: Backlog) -> Place {
        let queue = Arc::new(Queue {
            backlog,
            stalled_at: AtomicU64::new(u64::MAX),
        });
        self.queues.write().push(Arc::clone(&queue));
        Place {
            turns: self,
            queue,
            settled: 0,
            patience: Patience::default(),
        }
    }

    /// Sleeps until `backlog` moves on from `position`, or for `timeout`. Returns whether it moved.
    fn await_movement(&self, backlog: &Backlog, position: u64, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        let mut lock = self.lock.lock();
        // Pairs with the fence in `Consumer::finish`, which comes before `Place::announce_movement`.
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        while backlog.finished() == position
            && !self.moved.wait_until(&mut lock, deadline).timed_out()
        {}
        self.sleepers.fetch_sub(1, Ordering::SeqCst);
        backlog.finished() != position
    }
}

impl Place {
    /// Waits until the command may start.
    #[inline]
    pub fn await_turn(&mut self, header: &Header) {
        let follows_own = header.sequence == self.settled.wrapping_add(1);
        if header.sequence != 0 && (follows_own || self.await_others(header)) {
            self.settled = header.sequence;
        }
    }

    /// Returns whether the command has passed no backlog.
    #[cold]
    fn await_others(&mut self, header: &Header) -> bool {
        let is_ahead = |queue: &&Arc<Queue>| {
            !Arc::ptr_eq(queue, &self.queue) && queue.backlog.any_before(header.sequence, |_| true)
        };
        let ahead: Vec<_> = self
            .turns
            .queues
            .read()
            .iter()
            .filter(is_ahead)
            .cloned()
            .collect();
        ahead
            .iter()
            .filter(|queue| !self.await_queue(queue, header))
            .count()
            == 0
    }

    /// Returns whether the queue has caught up, and false if the command passes it.
    fn await_queue(
        &mut self,
        Queue {
            backlog,
            stalled_at,
        }: &Queue,
        header: &Header,
    ) -> bool {
        loop {
            let position = backlog.finished();
            if !backlog.any_before(header.sequence, |_| true) {
                return true;
            }
            let is_stalled = stalled_at.load(Ordering::Relaxed) == position;
            if is_stalled
                && !backlog.any_before(header.sequence, |earlier| {
                    earlier.scope.overlaps(&header.scope)
                })
            {
                return false;
            }
            let timeout = if is_stalled {
                Duration::from_secs(60)
            } else {
                STALL
            };
            if !self.patience.poll(|| backlog.finished() != position)
                && !self.turns.await_movement(backlog, position, timeout)
            {
                stalled_at.store(position, Ordering::Relaxed);
            }
        }
    }

    /// Wakes the threads that wait for this queue, after it has finished a command.
    #[inline]
    pub fn announce_movement(&self) {
        if self.turns.sleepers.load(Ordering::SeqCst) != 0 {
            let _lock = self.turns.lock.lock();
            self.turns.moved.notify_all();
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.turns
            .queues
            .write()
            .retain(|queue| !Arc::ptr_eq(queue, &self.queue));
    }
}
