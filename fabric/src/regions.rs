//! The ranges of a client's window that it has mapped. Relay and gateway each keep their own list.

use std::collections::BTreeMap;
use std::ops::Range;

use margay_wire::window::{PAGE_SIZE, Window};

/// The most regions of one client, which is more than Linux lets a process map by default.
const MAX_REGIONS: usize = 1 << 17;

/// Why a range cannot be mapped or unmapped.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RegionError {
    /// It is empty, unaligned, or outside the window.
    #[error("the range is not whole pages of the window's host part")]
    BadRange,
    /// It overlaps a region.
    #[error("the range is already mapped")]
    Taken,
    /// It would cut a region, which an adapter has registered as a whole.
    #[error("memory that a remote GPU uses must be unmapped as it was mapped, not in part")]
    Partial,
    /// There are too many.
    #[error("a client of a remote GPU can map at most {MAX_REGIONS} regions")]
    TooMany,
}

/// Disjoint ranges in the host part of one window, each with a value.
#[derive(Debug)]
pub struct Regions<T> {
    /// Learnt from the first region, so that the hello can pass unread.
    window: Option<Window>,
    by_start: BTreeMap<u64, (u64, T)>,
}

impl<T> Default for Regions<T> {
    fn default() -> Self {
        Self {
            window: None,
            by_start: BTreeMap::new(),
        }
    }
}

/// How far into its window an address is.
pub fn window_offset(address: u64) -> u64 {
    address % Window::LEN
}

impl<T> Regions<T> {
    fn pages(&self, address: u64, len: u64) -> Result<(Window, Range<u64>), RegionError> {
        let is_whole = len > 0 && (address | len).is_multiple_of(PAGE_SIZE as u64);
        self.window
            .or_else(|| Window::at(address - window_offset(address)))
            .zip(address.checked_add(len))
            .filter(|(window, end)| {
                is_whole && window.host().contains(&address) && *end <= window.host().end
            })
            .map(|(window, end)| (window, address..end))
            .ok_or(RegionError::BadRange)
    }

    /// Adds a region.
    pub fn insert(&mut self, address: u64, len: u64, value: T) -> Result<(), RegionError> {
        let (window, range) = self.pages(address, len)?;
        let last_before_end = self.by_start.range(..range.end).next_back();
        if last_before_end.is_some_and(|(_, &(end, _))| end > address) {
            return Err(RegionError::Taken);
        }
        if self.by_start.len() >= MAX_REGIONS {
            return Err(RegionError::TooMany);
        }
        self.window = Some(window);
        self.by_start.insert(address, (range.end, value));
        Ok(())
    }

    /// The regions in a range, which may have gaps but must cut none.
    pub fn within(&self, address: u64, len: u64) -> Result<Vec<Range<u64>>, RegionError> {
        let (_, range) = self.pages(address, len)?;
        let cuts = |edge| self.find(edge).is_some_and(|(found, _)| found.start < edge);
        if cuts(range.start) || cuts(range.end) {
            return Err(RegionError::Partial);
        }
        let regions = self.by_start.range(range);
        Ok(regions.map(|(&start, &(end, _))| start..end).collect())
    }

    /// Removes the region that starts at `address`.
    pub fn remove(&mut self, address: u64) {
        self.by_start.remove(&address);
    }

    /// The region that holds `address`.
    pub fn find(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (&start, (end, value)) = self.by_start.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    /// Whether all `len` bytes from `address` are in regions, and there is at least one.
    pub fn covers(&self, mut address: u64, len: u64) -> bool {
        let Some(end) = address.checked_add(len) else {
            return false;
        };
        while let Some((region, _)) = self.find(address) {
            if region.end >= end {
                return len > 0;
            }
            address = region.end;
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::RegionError::{BadRange, Partial, Taken};
    use super::*;

    const BASE: u64 = 0x4800_0000_0000;

    #[test]
    fn only_whole_free_pages_of_one_window_are_mapped() {
        let mut regions = Regions::default();
        assert_eq!(regions.insert(0x1000, 0x1000, ()), Err(BadRange));
        assert_eq!(regions.insert(BASE + 0x1000, 0x2000, ()), Ok(()));
        for (address, len, error) in [
            (BASE, 0, BadRange),
            (BASE + 1, 0x1000, BadRange),
            (BASE + 0x4000, u64::MAX - 0xfff, BadRange),
            (BASE + Window::HOST_LEN - 0x1000, 0x2000, BadRange),
            (BASE - Window::LEN, 0x1000, BadRange),
            (BASE, 0x2000, Taken),
            (BASE + 0x2000, 0x2000, Taken),
        ] {
            assert_eq!(regions.insert(address, len, ()), Err(error));
        }
    }

    #[test]
    fn a_range_may_span_neighbours_but_no_gap_and_cuts_no_region() {
        let mut regions = Regions::default();
        for start in [0, 0x2000, 0x5000] {
            regions.insert(BASE + start, 0x2000, ()).unwrap();
        }
        assert!(regions.covers(BASE + 1, 0x3fff));
        assert!(!regions.covers(BASE + 1, 0x4000) && !regions.covers(BASE, 0));
        assert!(!regions.covers(BASE, u64::MAX));
        assert_eq!(regions.within(BASE, 0x7000).unwrap().len(), 3);
        assert_eq!(regions.within(BASE, 0x3000), Err(Partial));
        assert_eq!(regions.within(BASE + 0x1000, 0x3000), Err(Partial));
    }
}
