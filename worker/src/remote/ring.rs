//! One ring of bounce buffers, and the two counters by which a stream and the network take turns.
//!
//! The stream raises one counter as it passes each step, and waits on the other, which counts the
//! chunks that the network has moved. So every driver call of a copy is queued at once on the
//! program's own stream, and nothing that the stream waits for needs the driver.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use margay_control::Move;

/// The counters, in a page that the device can reach. Both wrap.
#[repr(C, align(4096))]
#[derive(Default)]
pub struct Counters {
    /// The last step that the stream has passed.
    pub passed: AtomicU32,
    /// Keeps the two writers off each other's cache line.
    _apart: [u64; 16],
    /// How many chunks have landed, with none missing before them.
    pub moved: AtomicU32,
}

struct Job {
    chunk: Move,
    /// The step that the stream must have passed first.
    after: u32,
    is_done: bool,
}

/// The chunks that a ring has still to move, in order.
pub struct Jobs {
    counters: &'static Counters,
    queue: VecDeque<Job>,
    /// How many at the front of the queue the gateway has been asked for.
    asked: usize,
}

/// Whether a counter that wraps has reached a value, as a stream's wait judges it.
pub fn has_reached(counter: &AtomicU32, value: u32) -> bool {
    (counter.load(Ordering::Acquire).wrapping_sub(value)).cast_signed() >= 0
}

impl Jobs {
    pub fn new(counters: &'static Counters) -> Self {
        Self {
            counters,
            queue: VecDeque::new(),
            asked: 0,
        }
    }

    pub fn push(&mut self, chunk: Move, after: u32) {
        self.queue.push_back(Job {
            chunk,
            after,
            is_done: false,
        });
    }

    /// The next chunk to ask for, if the stream has come far enough.
    pub fn take_ready(&mut self) -> Option<Move> {
        let job = self.queue.get(self.asked)?;
        has_reached(&self.counters.passed, job.after).then(|| {
            self.asked += 1;
            job.chunk
        })
    }

    /// Notes that a chunk has landed, and returns whether it was one that had been asked for.
    pub fn complete(&mut self, chunk: Move) -> bool {
        let mut asked = self.queue.iter_mut().take(self.asked);
        let Some(job) = asked.find(|job| !job.is_done && job.chunk == chunk) else {
            return false;
        };
        job.is_done = true;
        while self.queue.pop_front_if(|job| job.is_done).is_some() {
            self.asked -= 1;
            self.counters.moved.fetch_add(1, Ordering::Release);
        }
        true
    }

    /// Drops the chunks that have not been asked for, because their stream will never go on.
    pub fn cancel(&mut self) {
        self.queue.truncate(self.asked);
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a chunk is waiting for the stream, which only polling can tell of.
    pub fn awaits_stream(&self) -> bool {
        self.asked < self.queue.len()
    }

    /// Whether any chunk lies in this part of the client's memory.
    pub fn touches(&self, range: &Range<u64>) -> bool {
        (self.queue.iter()).any(|job| range.contains(&job.chunk.address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_start_with_their_step_and_count_only_in_order() {
        let counters: &Counters = Box::leak(Box::default());
        counters.passed.store(u32::MAX - 1, Ordering::Relaxed);
        let mut jobs = Jobs::new(counters);
        let [first, second] = [0, 1].map(|offset| Move {
            offset,
            ..bytemuck::Zeroable::zeroed()
        });
        jobs.push(first, u32::MAX);
        jobs.push(second, 0);
        assert_eq!(jobs.take_ready(), None);
        assert!(!jobs.complete(first));

        counters.passed.store(0, Ordering::Relaxed);
        assert_eq!(
            [jobs.take_ready(), jobs.take_ready()],
            [first, second].map(Some)
        );
        assert!(jobs.complete(second) && !jobs.complete(second));
        assert_eq!(counters.moved.load(Ordering::Relaxed), 0);
        assert!(jobs.complete(first) && jobs.is_empty());
        assert_eq!(counters.moved.load(Ordering::Relaxed), 2);
    }
}
