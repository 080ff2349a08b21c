//! The places that a gang's threads are at.

use std::cmp::Reverse;

use crate::exec::barrier::Ticket;
use crate::exec::mask::Mask;

/// Lanes that are at the same op of the same frame.
#[derive(Clone, Copy)]
pub struct Path {
    pub lanes: Mask,
    pub frame: usize,
    /// The frame's depth in calls.
    pub depth: u32,
    pub pc: u32,
}

impl Path {
    #[inline(always)]
    pub fn at(self, pc: u32) -> Self {
        Self { pc, ..self }
    }

    #[inline(always)]
    pub fn with(self, lanes: Mask) -> Self {
        Self { lanes, ..self }
    }

    /// Its priority: the deepest in calls, and then the earliest in the code, runs first.
    #[inline(always)]
    fn rank(&self) -> (u32, usize, Reverse<u32>) {
        (self.depth, self.frame, Reverse(self.pc))
    }
}

/// The paths that can run, the most urgent last.
#[derive(Default)]
pub struct Ready(Vec<Path>);

impl Ready {
    /// Adds a path, or its lanes to one that is in the same place.
    #[inline(always)]
    pub fn add(&mut self, path: Path) {
        if self.0.last().is_none_or(|last| last.rank() < path.rank()) {
            return self.0.push(path);
        }
        match self.0.iter().rposition(|other| other.rank() <= path.rank()) {
            Some(same) if self.0[same].rank() == path.rank() => {
                self.0[same].lanes = self.0[same].lanes | path.lanes;
            }
            Some(below) => self.0.insert(below + 1, path),
            None => self.0.insert(0, path),
        }
    }

    #[inline(always)]
    pub fn take(&mut self) -> Option<Path> {
        self.0.pop()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The paths in the running frame, earliest first.
    #[inline(always)]
    pub fn in_frame(&self, frame: usize) -> impl Iterator<Item = &Path> {
        self.0
            .iter()
            .rev()
            .take_while(move |path| path.frame == frame)
    }
}

/// Why a path cannot run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// It is set aside until the gang's next turn.
    Turn,
    /// It is at a barrier op.
    Barrier(Ticket),
    /// It is at a warp-wide op, for which some lanes are missing.
    Collective,
}
