//! The thread that asks the gateway for each chunk when its stream is ready for it.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use margay_control::{Bell, Bounce, Error, Move, Mover};
use margay_wire::codec::Malformed;
use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::ring::Jobs;
use crate::{abandon, exit};

/// A device cannot wake a thread, so a stream is looked at after naps. A nap is this share of the
/// time for which nothing has happened, which bounds both the delay and the cost.
const NAP_SHARE: u32 = 8;
const NAPS: Range<Duration> = Duration::from_micros(10)..Duration::from_millis(1);

pub struct Pump {
    bounce: Bounce,
    mover: Mover,
    /// By ring.
    jobs: Mutex<Vec<Jobs>>,
    landed: Condvar,
    /// Rung for a new job.
    bell: Bell,
    /// Is told the ring of a move that has failed, before that ring's stream goes on.
    pub on_failure: OnceLock<Box<dyn Fn(usize) + Send + Sync>>,
}

impl Pump {
    pub fn start(bounce: Bounce, mover: Mover, jobs: Vec<Jobs>) -> io::Result<&'static Self> {
        let pump: &'static Self = Box::leak(Box::new(Self {
            bounce,
            mover,
            jobs: Mutex::new(jobs),
            landed: Condvar::new(),
            bell: Bell::new()?,
            on_failure: OnceLock::new(),
        }));
        let run = || match pump.run() {
            Err(Error::Closed) => exit(0),
            Err(error) => abandon(error),
        };
        std::thread::Builder::new()
            .name("pump".to_owned())
            .spawn::<_, ()>(run)?;
        Ok(pump)
    }

    /// Has a chunk moved once its ring's stream has passed the step `after`.
    pub fn queue(&self, ring: usize, chunk: Move, after: u32) {
        let mut jobs = self.jobs.lock();
        // Otherwise the thread is already watching this ring.
        if !jobs[ring].awaits_stream() {
            self.bell.ring();
        }
        jobs[ring].push(chunk, after);
    }

    /// Whether a ring has still to move any of this part of the client's memory.
    pub fn touches(&self, ring: usize, range: &Range<u64>) -> bool {
        self.jobs.lock()[ring].touches(range)
    }

    /// Drops a ring's waiting chunks, and waits for those that are on their way.
    pub fn cancel(&self, ring: usize) {
        let mut jobs = self.jobs.lock();
        jobs[ring].cancel();
        (self.landed).wait_while(&mut jobs, |jobs| !jobs[ring].is_empty());
    }

    fn run(&self) -> Result<std::convert::Infallible, Error> {
        let mut last_news = Instant::now();
        loop {
            while let Some(chunk) = self.take_ready() {
                self.mover.send(chunk)?;
                last_news = Instant::now();
            }
            let nap = (last_news.elapsed() / NAP_SHARE).clamp(NAPS.start, NAPS.end);
            let is_watching = self.jobs.lock().iter().any(Jobs::awaits_stream);
            let nap = Timespec::try_from(nap).ok().filter(|_| is_watching);
            let mut watched = [
                PollFd::new(&self.mover, PollFlags::IN),
                PollFd::new(&self.bell, PollFlags::IN),
            ];
            if rustix::io::retry_on_intr(|| poll(&mut watched, nap.as_ref()))? > 0 {
                last_news = Instant::now();
            }
            if !watched[0].revents().is_empty() {
                self.complete(self.mover.receive()?)?;
            }
            if !watched[1].revents().is_empty() {
                self.bell.clear();
            }
        }
    }

    fn take_ready(&self) -> Option<Move> {
        self.jobs.lock().iter_mut().find_map(Jobs::take_ready)
    }

    fn complete(&self, mut chunk: Move) -> Result<(), Malformed> {
        let ring = usize::try_from(chunk.offset / self.bounce.ring_len() as u64);
        if chunk.to_client & Move::FAILED != 0
            && let (Some(report), Ok(ring)) = (self.on_failure.get(), ring)
        {
            chunk.to_client &= !Move::FAILED;
            report(ring);
        }
        let mut jobs = self.jobs.lock();
        let jobs = ring.ok().and_then(|ring| jobs.get_mut(ring));
        let was_asked = jobs.is_some_and(|jobs| jobs.complete(chunk));
        self.landed.notify_all();
        was_asked.then_some(()).ok_or(Malformed::Impossible("move"))
    }
}
