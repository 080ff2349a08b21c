//! The sixteen barriers of a block.

use crate::code::Barrier as Kind;

pub const BARRIERS: usize = 16;

#[derive(Clone, Copy, Default)]
struct Tally {
    threads: u32,
    /// How many of them gave a true predicate, and how many a false one.
    trues: u32,
    falses: u32,
}

#[derive(Clone, Copy, Default)]
struct Barrier {
    /// How many times it has completed.
    generation: u32,
    arrived: Tally,
    completed: Tally,
}

/// What a waiting thread holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    barrier: u32,
    generation: u32,
}

#[derive(Default)]
pub struct Barriers {
    barriers: [Barrier; BARRIERS],
    /// The block's threads that have not exited.
    live: u32,
    /// One bit for each barrier that threads have arrived at.
    pending: u32,
    /// One bit for each barrier that waits for the whole block.
    block_wide: u32,
}

impl Barriers {
    pub fn reset(&mut self, threads: u32) {
        for barrier in super::mask::set_bits(std::mem::take(&mut self.pending)) {
            self.barriers[barrier].arrived = Tally::default();
        }
        (self.live, self.block_wide) = (threads, 0);
    }

    pub fn live(&self) -> u32 {
        self.live
    }

    /// Counts threads in at a barrier that waits for `expected` of them, or for all if that is 0.
    #[inline]
    pub fn arrive(
        &mut self,
        barrier: usize,
        expected: u32,
        threads: u32,
        votes: [u32; 2],
    ) -> Ticket {
        let Barrier {
            generation,
            arrived,
            ..
        } = &mut self.barriers[barrier];
        let ticket = Ticket {
            barrier: crate::types::index(barrier),
            generation: *generation,
        };
        arrived.threads = arrived.threads.saturating_add(threads);
        arrived.trues = arrived.trues.saturating_add(votes[0]);
        arrived.falses = arrived.falses.saturating_add(votes[1]);
        self.pending |= 1 << barrier;
        self.block_wide |= u32::from(expected == 0) << barrier;
        self.complete_if(barrier, if expected == 0 { self.live } else { expected });
        ticket
    }

    /// Whether so many threads, arriving together, would be the first and the last at a barrier.
    #[inline]
    pub fn need_only(&self, threads: u32) -> bool {
        threads == self.live && self.pending == 0
    }

    /// Stops waiting for threads that have exited.
    #[inline]
    pub fn leave(&mut self, threads: u32) {
        self.live -= threads;
        for barrier in super::mask::set_bits(self.block_wide) {
            self.complete_if(barrier, self.live);
        }
    }

    #[inline]
    fn complete_if(&mut self, barrier: usize, expected: u32) {
        let Barrier {
            generation,
            arrived,
            completed,
        } = &mut self.barriers[barrier];
        if arrived.threads >= expected {
            *generation = generation.wrapping_add(1);
            *completed = std::mem::take(arrived);
            self.pending &= !(1 << barrier);
            self.block_wide &= !(1 << barrier);
        }
    }

    #[inline]
    pub fn is_open(&self, ticket: Ticket) -> bool {
        self.barriers[ticket.barrier as usize].generation != ticket.generation
    }

    /// What a reduction outputs, once its barrier is open.
    pub fn result(&self, ticket: Ticket, kind: Kind) -> u64 {
        let Tally { trues, falses, .. } = self.barriers[ticket.barrier as usize].completed;
        match kind {
            Kind::All => (falses == 0).into(),
            Kind::Any => (trues != 0).into(),
            _ => trues.into(),
        }
    }
}
