//! What the program has said about its managed memory.
//!
//! Managed memory is pinned host memory here and never migrates, so hints change nothing. They
//! are kept because the program can ask for them back.

use std::ops::Range;

use margay_abi::advice::{Hints, Remark};
use margay_abi::{Result, Status};
use margay_wire::window::holds;
use rangemap::RangeMap;

use super::space::pages_of;

/// Some neighbouring pages.
#[derive(Clone, PartialEq, Eq)]
struct Run {
    hints: Hints,
    /// The whole allocation.
    allocation: Range<u64>,
}

#[derive(Default)]
pub struct Advice(RangeMap<u64, Run>);

impl Advice {
    /// Notes an allocation of managed memory.
    pub fn insert(&mut self, address: u64, len: usize) {
        let allocation = address..address + len as u64;
        if len > 0 {
            self.0.insert(
                allocation.clone(),
                Run {
                    allocation,
                    hints: Hints::default(),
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
        self.0.get(&address).map(|run| run.allocation.clone())
    }

    pub fn covers(&self, address: u64, len: usize) -> bool {
        self.allocation(address)
            .is_some_and(|allocation| len > 0 && holds(&allocation, address, len))
    }

    /// The runs of equal hints in the pages that a range of managed memory touches.
    fn runs(&self, address: u64, len: usize) -> Result<Vec<(Range<u64>, Run)>> {
        let allocation = self
            .allocation(address)
            .filter(|_| self.covers(address, len))
            .ok_or(Status::INVALID_VALUE)?;
        let clip = |a: &Range<u64>, b: &Range<u64>| a.start.max(b.start)..a.end.min(b.end);
        let pages = clip(&pages_of(address, len)?, &allocation);
        Ok(self
            .0
            .overlapping(&pages)
            .map(|(range, run)| (clip(range, &pages), run.clone()))
            .collect())
    }

    pub fn note(&mut self, address: u64, len: usize, remark: Remark) -> Result {
        for (range, mut run) in self.runs(address, len)? {
            run.hints.note(remark);
            self.0.insert(range, run);
        }
        Ok(())
    }

    /// What holds for all of a range.
    pub fn common(&self, address: u64, len: usize) -> Result<Hints> {
        let all = self
            .runs(address, len)?
            .into_iter()
            .map(|(_, run)| run.hints);
        Ok(all
            .reduce(|all, next| all.common(&next))
            .unwrap_or_default())
    }
}
