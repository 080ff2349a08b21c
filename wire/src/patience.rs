//! How long to poll before sleeping.
//!
//! Polling saves a wake-up when the peer runs on another core, and wastes the peer's time when it
//! shares this one. Neither end can see which holds across a VM's boundary, so each goes by
//! whether polling has paid lately.

use std::hint::spin_loop;
use std::time::{Duration, Instant};

/// Long enough for a sleeping peer to wake and answer.
const LONGEST: Duration = Duration::from_micros(100);
/// Below this, polling is given up.
const SHORTEST: Duration = Duration::from_micros(2);
/// Once it is given up, at most this many waits pass between tries.
const LONGEST_PAUSE: u32 = 256;
/// Enough that a prompt answer is never late for a look at the clock.
const POLLS_PER_CLOCK_READ: u32 = 256;

/// One thread's memory of whether polling pays.
#[derive(Debug)]
pub struct Patience {
    budget: Duration,
    /// How many waits to sleep through before trying again.
    skips: u32,
    /// What `skips` becomes when the next try fails.
    pause: u32,
}

impl Default for Patience {
    fn default() -> Self {
        Self {
            budget: LONGEST,
            skips: 0,
            pause: 1,
        }
    }
}

impl Patience {
    /// Polls `ready` for as long as that is likely to pay, and returns its last answer.
    #[inline]
    pub fn poll(&mut self, mut ready: impl FnMut() -> bool) -> bool {
        if ready() {
            return true;
        }
        let Some(limit) = self.limit() else {
            return false;
        };
        let mut started = None;
        loop {
            for _ in 0..POLLS_PER_CLOCK_READ {
                spin_loop();
                if ready() {
                    *self = Self::default();
                    return true;
                }
            }
            if started.get_or_insert_with(Instant::now).elapsed() >= limit {
                self.lose();
                return false;
            }
        }
    }

    /// As [`poll`](Self::poll), for a `ready` that makes a system call anyway: other threads get
    /// this core before each look.
    pub fn poll_yielding(&mut self, mut ready: impl FnMut() -> bool) -> bool {
        let Some(limit) = self.limit() else {
            return ready();
        };
        let started = Instant::now();
        loop {
            std::thread::yield_now();
            // A thread that keeps the core for its whole turn would have given way to a sleeper.
            let is_late = started.elapsed() >= limit;
            let is_ready = ready();
            if is_late {
                self.lose();
                return is_ready;
            }
            if is_ready {
                *self = Self::default();
                return true;
            }
        }
    }

    /// How long to poll this time, if at all.
    #[inline]
    fn limit(&mut self) -> Option<Duration> {
        if self.skips > 0 {
            self.skips -= 1;
            return None;
        }
        Some(if self.budget < SHORTEST {
            LONGEST
        } else {
            self.budget
        })
    }

    fn lose(&mut self) {
        self.budget /= 2;
        if self.budget < SHORTEST {
            self.skips = self.pause;
            self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a wait that never ends was polled for.
    fn polls(patience: &mut Patience) -> bool {
        let mut asked = 0;
        patience.poll(|| {
            asked += 1;
            false
        });
        asked > 1
    }

    #[test]
    fn polling_is_given_up_when_it_fails_and_resumed_when_it_pays() {
        let mut patience = Patience::default();
        let tries = (0..2000).filter(|_| polls(&mut patience)).count();
        assert!((10..30).contains(&tries), "{tries}");
        loop {
            let mut answers = [false, true].into_iter();
            if patience.poll(|| answers.next().unwrap()) {
                break;
            }
        }
        assert!(polls(&mut patience) && polls(&mut patience));
    }
}
