//! The client's memory, as its relay maps it.
//!
//! An address that was once mapped stays readable and writable for good: letting go of the
//! client's pages puts private ones in their place. So a range that was checked is safe to use
//! whatever the client asks meanwhile, and a move that is still under way no longer reaches it.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use margay_control::Extent;
use margay_wire::window::{HUGE_PAGE_SIZE, Window, holds};
use parking_lot::RwLock;

use crate::memory::{Mapping, Span};
use crate::regions::{RegionError, Regions, window_offset};

/// Why memory cannot be mapped or unmapped.
#[derive(Debug, thiserror::Error)]
pub enum MapError {
    #[error(transparent)]
    Region(#[from] RegionError),
    #[error("the range goes past the end of its file")]
    PastEnd,
    #[error("{0}; if the memory is very fragmented, raise vm.max_map_count on the host")]
    System(#[from] io::Error),
}

/// The host part of a client's window, at any address here.
#[derive(Debug)]
pub struct ClientMemory {
    /// Holds the window, from its first multiple of a huge page: guest RAM on hugetlbfs can be
    /// mapped only at addresses that are aligned as the client's are.
    reserved: Mapping,
    regions: RwLock<Regions<()>>,
}

#[expect(clippy::cast_possible_truncation, reason = "hosts are 64-bit")]
fn size(number: u64) -> usize {
    number as usize
}

impl ClientMemory {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            reserved: Mapping::reserve(size(Window::HOST_LEN) + HUGE_PAGE_SIZE)?,
            regions: RwLock::default(),
        })
    }

    /// Where in the reservation an address of the client's is.
    fn offset(&self, address: u64) -> usize {
        let start = self.reserved.span().start().addr().get();
        start.next_multiple_of(HUGE_PAGE_SIZE) - start + size(window_offset(address))
    }

    /// Maps extents of `file` back to back from `address`, as one region, or else maps nothing.
    pub fn map(
        &self,
        address: u64,
        file: BorrowedFd<'_>,
        extents: &[Extent],
    ) -> Result<Range<u64>, MapError> {
        let status = rustix::fs::fstat(file).map_err(io::Error::from)?;
        let contents = 0..status.st_size.unsigned_abs();
        let mut len: u64 = 0;
        for extent in extents {
            if !holds(&contents, extent.offset, size(extent.len)) {
                return Err(MapError::PastEnd);
            }
            len = len.saturating_add(extent.len);
        }
        let mut regions = self.regions.write();
        regions.insert(address, len, ())?;
        let mut offset = self.offset(address);
        for extent in extents {
            let (source, extent_len) = (Some((file, extent.offset)), size(extent.len));
            if let Err(error) = self.reserved.overlay(offset, extent_len, source) {
                regions.remove(address);
                self.blank(&(address..address + len))?;
                return Err(error.into());
            }
            offset += extent_len;
        }
        Ok(address..address + len)
    }

    /// The regions in a range, which must cut none.
    pub fn within(&self, address: u64, len: u64) -> Result<Vec<Range<u64>>, RegionError> {
        self.regions.read().within(address, len)
    }

    /// Lets go of the client's pages in a region.
    pub fn unmap(&self, region: &Range<u64>) -> io::Result<()> {
        self.blank(region)?;
        self.regions.write().remove(region.start);
        Ok(())
    }

    fn blank(&self, region: &Range<u64>) -> io::Result<()> {
        let (offset, len) = (self.offset(region.start), region.end - region.start);
        self.reserved.overlay(offset, size(len), None)
    }

    /// Where the client's `len` bytes from `address` are here, if it has mapped them all.
    pub fn span(&self, address: u64, len: u64) -> Option<Span> {
        let span = self.reserved.span();
        span.part(self.offset(address), size(len))
            .filter(|_| self.regions.read().covers(address, len))
    }
}
