//! How long to poll before sleeping.
//!
//! Polling saves a wake-up when the peer runs on another core, and wastes the peer's time when it
//! shares this one. Neither end can see which holds across a VM's boundary, so each goes by
//! whether polling has paid lately.

use std::hint::spin_loop;
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{mem, thread};

/// Long enough for a sleeping peer to wake and answer.
const LONGEST: Duration = Duration::from_micros(100);
/// Below this, polling is given up.
const SHORTEST: Duration = Duration::from_micros(2);
/// Once it is given up, at most this many waits pass between tries.
const LONGEST_PAUSE: u32 = 256;
/// Enough that a prompt answer is never late for a look at the clock.
const POLLS_PER_CLOCK_READ: u32 = 256;
/// A yield that lasts this long gave the core to a thread that computes. A sleeper is woken ahead
/// of such a thread, while one that yields waits out its whole turn.
const TURN: Duration = Duration::from_micros(500);
/// So no polling follows for this many times as long, which bounds the time that is lost.
const CROWDED_FACTOR: u32 = 32;

/// How long a call that is under way is polled for. Waking takes some 50 µs, which is 1% of this.
const LINGERING: Duration = Duration::from_millis(5);
/// With fewer cores, the work that is waited for may want this one.
const CORES_TO_LINGER: usize = 4;

/// One thread's memory of whether polling pays.
#[derive(Debug)]
pub struct Patience {
    budget: Duration,
    /// How many waits to sleep through before trying again.
    skips: u32,
    /// What `skips` becomes when the next try fails.
    pause: u32,
    yields: bool,
    crowded_until: Option<Instant>,
}

impl Default for Patience {
    fn default() -> Self {
        Self {
            budget: LONGEST,
            skips: 0,
            pause: 1,
            yields: false,
            crowded_until: None,
        }
    }
}

impl Patience {
    /// For one end of a queue. If the other host is remote, this one has a relay or a gateway that
    /// takes turns with it, perhaps on the same core. Beside a network a system call costs little,
    /// so it then yields where it would spin.
    pub fn new(is_remote: bool) -> Self {
        Self {
            yields: is_remote,
            ..Self::default()
        }
    }

    /// Polls `ready` for as long as that is likely to pay, and returns its last answer.
    #[inline]
    pub fn poll(&mut self, mut ready: impl FnMut() -> bool) -> bool {
        if ready() {
            return true;
        }
        if self.yields {
            return self.poll_yielding(ready);
        }
        let Some(limit) = self.limit() else {
            return false;
        };
        let mut started = None;
        loop {
            for _ in 0..POLLS_PER_CLOCK_READ {
                spin_loop();
                if ready() {
                    self.win();
                    return true;
                }
            }
            if started.get_or_insert_with(Instant::now).elapsed() >= limit {
                self.lose();
                return false;
            }
        }
    }

    /// Goes on after a [`poll`](Self::poll) that failed only because the call is a long one, if
    /// there are cores to spare. Returns whether it is over.
    pub fn linger(&mut self, ready: impl FnMut() -> bool) -> bool {
        static HAS_CORES: LazyLock<bool> = LazyLock::new(|| {
            thread::available_parallelism().is_ok_and(|cores| cores.get() >= CORES_TO_LINGER)
        });
        // If polling was skipped, the peer may have begun only by taking this core.
        *HAS_CORES && self.budget >= SHORTEST && self.yield_for(LINGERING, ready)
    }

    fn poll_yielding(&mut self, ready: impl FnMut() -> bool) -> bool {
        (self.limit()).is_some_and(|limit| self.yield_for(limit, ready))
    }

    /// Lets other threads have this core before each look, and returns whether a look succeeded.
    fn yield_for(&mut self, limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
        let started = Instant::now();
        if self.crowded_until.is_some_and(|end| started < end) {
            return false;
        }
        let mut before = Duration::ZERO;
        loop {
            thread::yield_now();
            let waited = started.elapsed();
            let away = waited - mem::replace(&mut before, waited);
            if away >= TURN {
                self.crowded_until = Some(started + away.min(16 * TURN) * CROWDED_FACTOR);
                self.lose();
                return ready();
            }
            if waited >= limit {
                self.lose();
                return ready();
            }
            if ready() {
                self.win();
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

    #[inline]
    fn win(&mut self) {
        (self.budget, self.skips, self.pause) = (LONGEST, 0, 1);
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

    #[test]
    fn a_thread_that_lost_its_core_for_a_turn_stops_yielding_for_a_while() {
        let (mut patience, mut looks) = (Patience::new(true), 0);
        // An earlier loss of the core, to a busy machine, does as well as this sleep.
        while patience.crowded_until.is_none() {
            patience.win();
            patience.poll(|| {
                thread::sleep(TURN);
                false
            });
        }
        patience.win();
        let end = patience.crowded_until.unwrap();
        patience.poll(|| {
            looks += 1;
            false
        });
        assert!(looks == 1 || Instant::now() >= end);
        patience.crowded_until = Some(Instant::now());
        patience.win();
        assert!(polls(&mut patience));
    }
}
