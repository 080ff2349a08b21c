//! What the program has said about its managed memory.
//!
//! Managed memory is pinned host memory here and never migrates, so hints change nothing. They
//! are kept because the program can ask for them back.

use std::ops::Range;

use margay_abi::{Location, Result, Status};
use margay_wire::window::holds;
use rangemap::RangeMap;

use super::space::pages_of;

#[derive(Clone, Default, PartialEq)]
pub struct Hints {
    pub read_mostly: bool,
    pub preferred: Location,
    pub last_prefetch: Location,
    /// Devices by ordinal, and the host as -1, in order.
    pub accessed_by: Vec<i32>,
    /// The whole allocation.
    allocation: Range<u64>,
}

// A location is two integers.
impl Eq for Hints {}

#[derive(Default)]
pub struct Advice(RangeMap<u64, Hints>);

impl Advice {
    /// Notes an allocation of managed memory.
    pub fn insert(&mut self, address: u64, len: usize) {
        let allocation = address..address + len as u64;
        if len > 0 {
            self.0.insert(
                allocation.clone(),
                Hints {
                    allocation,
                    ..Hints::default()
                },
            );
        }
    }

    /// Forgets the allocation at `address`, if it is managed.
    pub fn remove(&mut self, address: u64) {
        if let Some(allocation) = self.allocation(address) {
            self.0.remove(allocation);
        }
    }

    /// The managed allocation that holds `address`.
    pub fn allocation(&self, address: u64) -> Option<Range<u64>> {
        self.0.get(&address).map(|hints| hints.allocation.clone())
    }

    pub fn covers(&self, address: u64, len: usize) -> bool {
        self.allocation(address)
            .is_some_and(|allocation| len > 0 && holds(&allocation, address, len))
    }

    /// The runs of equal hints in the pages that a range of managed memory touches.
    pub fn runs(&self, address: u64, len: usize) -> Result<Vec<(Range<u64>, Hints)>> {
        let allocation = self
            .allocation(address)
            .filter(|_| self.covers(address, len))
            .ok_or(Status::INVALID_VALUE)?;
        let clip = |a: &Range<u64>, b: &Range<u64>| a.start.max(b.start)..a.end.min(b.end);
        let pages = clip(&pages_of(address, len)?, &allocation);
        Ok(self
            .0
            .overlapping(&pages)
            .map(|(run, hints)| (clip(run, &pages), hints.clone()))
            .collect())
    }

    pub fn update(&mut self, address: u64, len: usize, change: impl Fn(&mut Hints)) -> Result {
        for (run, mut hints) in self.runs(address, len)? {
            change(&mut hints);
            self.0.insert(run, hints);
        }
        Ok(())
    }
}
