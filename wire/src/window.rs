//! The range of addresses that mean the same in a client and its worker.
//!
//! Pointers inside kernel arguments cannot be translated, so both processes keep one range free.
//! The client places shared host memory in its lower part. The driver, left nowhere higher to go,
//! places device memory in its upper part.

use std::ops::Range;

use crate::sites::Seat;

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

    /// What each of several sites has of the host part for memory that no other needs.
    const PRIVATE_LEN: u64 = 1 << 35;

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

    /// One site's slice of the part for what drivers map.
    pub fn device_slice(self, seat: Seat) -> Range<u64> {
        let len = ((Self::LEN - Self::HOST_LEN) / seat.count()) >> 30 << 30;
        let start = self.device().start + seat.site().index() as u64 * len;
        start..start + len
    }

    /// Where a site's queues and staging buffers go. Among several, only that site maps them.
    pub fn private(self, seat: Seat) -> Range<u64> {
        let start = self.common(seat).end + seat.site().index() as u64 * Self::PRIVATE_LEN;
        match seat.count() {
            1 => self.host(),
            _ => start..start + Self::PRIVATE_LEN,
        }
    }

    /// Where memory goes that every site maps. Any of their seats gives the same.
    pub fn common(self, seat: Seat) -> Range<u64> {
        match seat.count() {
            1 => self.host(),
            count => self.base..self.host().end - count * Self::PRIVATE_LEN,
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sites::MAX_SITES;

    #[test]
    fn the_sites_parts_lie_side_by_side_in_the_window() {
        let window = Window::candidates().next().unwrap();
        assert_eq!(window.device_slice(Seat::ALONE), window.device());
        for seats in (2..=MAX_SITES.into()).map(Seat::all) {
            let parts: Vec<_> = (seats.clone().take(1).map(|seat| window.common(seat)))
                .chain(seats.clone().map(|seat| window.private(seat)))
                .chain(seats.map(|seat| window.device_slice(seat)))
                .collect();
            assert!(parts.iter().all(|part| !part.is_empty()));
            assert!(parts.windows(2).all(|pair| pair[0].end == pair[1].start));
            assert!(parts.last().unwrap().end <= window.all().end);
        }
    }
}
