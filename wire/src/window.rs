//! The range of addresses that mean the same in a client and its worker.
//!
//! Pointers inside kernel arguments cannot be translated, so both processes keep one range free.
//! The client places shared host memory in its lower part. The driver, left nowhere higher to go,
//! places device memory in its upper part.

use std::ops::Range;

/// The size of a page, to which shared memory is aligned.
pub const PAGE_SIZE: usize = 4096;

/// The size of the runs in which large shared memory is best made.
pub const HUGE_PAGE_SIZE: usize = 2 << 20;

/// A channel's window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    base: u64,
}

impl Window {
    /// The most shared host memory that a client can have.
    pub const HOST_LEN: u64 = 1 << 40;
    /// The length of the whole window.
    pub const LEN: u64 = 1 << 43;

    /// Where windows may lie: above AddressSanitizer's shadow, and below where Linux loads programs.
    const PLACES: Range<u64> = 3 * Self::LEN..10 * Self::LEN;

    /// Every possible window, in the order in which a client should try them.
    pub fn candidates() -> impl Iterator<Item = Self> {
        let slots = Self::PLACES.start / Self::LEN..Self::PLACES.end / Self::LEN;
        slots.rev().map(|slot| Self {
            base: slot * Self::LEN,
        })
    }

    /// The window that starts at `base`, if one can.
    pub fn at(base: u64) -> Option<Self> {
        Self::candidates().find(|window| window.base == base)
    }

    /// All of the window.
    pub fn all(self) -> Range<u64> {
        self.base..self.base + Self::LEN
    }

    /// The part for shared host memory.
    pub fn host(self) -> Range<u64> {
        self.base..self.base + Self::HOST_LEN
    }

    /// The part for what the driver maps.
    pub fn device(self) -> Range<u64> {
        self.base + Self::HOST_LEN..self.base + Self::LEN
    }
}

/// Whether `range` holds all `len` bytes from `start`.
#[inline]
pub fn holds(range: &Range<u64>, start: u64, len: usize) -> bool {
    start >= range.start
        && start
            .checked_add(len as u64)
            .is_some_and(|end| end <= range.end)
}
