//! The client's memory, as this process maps it.
//!
//! An address that was once mapped stays readable and writable for good: letting go of the
//! client's pages puts private ones in their place. So a range that was checked is safe to use
//! whatever the client asks meanwhile, and at worst the client loses its own data.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;

use margay_abi::{Context, HostPtr, Result, Status};
use margay_control::Extent;
use margay_wire::window::{PAGE_SIZE, Window, holds};
use parking_lot::RwLock;
use rangemap::RangeSet;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Why memory cannot be mapped or unmapped.
#[derive(Debug, thiserror::Error)]
pub enum MapError {
    #[error("the range is not whole pages of the window's host part")]
    BadRange,
    #[error("the range is already mapped")]
    Taken,
    #[error("the range goes past the end of its file")]
    PastEnd,
    #[error("the driver still has the range registered")]
    Registered,
    #[error("{0}; if the memory is very fragmented, raise vm.max_map_count on the host")]
    System(#[from] io::Error),
}

#[derive(Default)]
struct State {
    mapped: RangeSet<u64>,
    /// The ranges that the driver has registered, by start, with their ends and contexts.
    registered: BTreeMap<u64, (u64, Context)>,
}

pub struct SharedMemory {
    window: Window,
    state: RwLock<State>,
}

impl SharedMemory {
    /// The host part of `window` must be reserved for this.
    pub fn new(window: Window) -> Self {
        Self {
            window,
            state: RwLock::default(),
        }
    }

    fn pages(&self, address: u64, len: u64) -> Result<(Range<u64>, usize), MapError> {
        let size = usize::try_from(len).map_err(|_| MapError::BadRange)?;
        let is_whole = size > 0 && (address | len).is_multiple_of(PAGE_SIZE as u64);
        let is_inside = is_whole && holds(&self.window.host(), address, size);
        is_inside
            .then(|| (address..address + len, size))
            .ok_or(MapError::BadRange)
    }

    /// Maps extents of `file` back to back from `address`.
    pub fn map(
        &self,
        mut address: u64,
        file: BorrowedFd<'_>,
        extents: &[Extent],
    ) -> Result<(), MapError> {
        let file_len = rustix::fs::fstat(file)
            .map_err(io::Error::from)?
            .st_size
            .unsigned_abs();
        let mut state = self.state.write();
        for extent in extents {
            let (range, size) = self.pages(address, extent.len)?;
            if state.mapped.overlaps(&range) {
                return Err(MapError::Taken);
            }
            if !holds(&(0..file_len), extent.offset, size) {
                return Err(MapError::PastEnd);
            }
            let start = HostPtr::at(address).cast();
            // SAFETY: the range is in the window's host part, to which no reference is ever held.
            unsafe {
                mmap(
                    start,
                    size,
                    READ_WRITE,
                    MapFlags::SHARED | MapFlags::FIXED,
                    file,
                    extent.offset,
                )
                .map_err(io::Error::from)?;
                // A hint, which a host without huge pages refuses.
                let _ = madvise(start, size, Advice::LinuxHugepage);
            }
            address = range.end;
            state.mapped.insert(range);
        }
        Ok(())
    }

    /// Lets go of the client's pages in a range, and returns the range.
    pub fn unmap(&self, address: u64, len: u64) -> Result<Range<u64>, MapError> {
        let (range, size) = self.pages(address, len)?;
        let mut state = self.state.write();
        if state.is_registered(&range) {
            return Err(MapError::Registered);
        }
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: as in `map`.
        unsafe { mmap_anonymous(HostPtr::at(address).cast(), size, READ_WRITE, flags) }
            .map_err(io::Error::from)?;
        state.mapped.remove(range.clone());
        Ok(range)
    }

    /// Whether an address is in the window's host part, mapped or not.
    #[inline]
    pub fn is_host(&self, address: u64) -> bool {
        self.window.host().contains(&address)
    }

    /// Whether an address is in the window's part for what the driver maps.
    pub fn is_device(&self, address: u64) -> bool {
        self.window.device().contains(&address)
    }

    /// A pointer for the driver, if all `len` bytes from `address` are the client's.
    #[inline]
    pub fn pointer(&self, address: u64, len: usize) -> Result<HostPtr> {
        self.state.read().pointer(address, len)
    }

    /// Notes that the driver is about to register a range for `context`.
    pub fn begin_registration(
        &self,
        address: u64,
        len: usize,
        context: Context,
    ) -> Result<HostPtr> {
        let mut state = self.state.write();
        let pointer = state.pointer(address, len)?;
        let end = address + len as u64;
        if len == 0 || state.is_registered(&(address..end)) {
            return Err(Status::INVALID_VALUE);
        }
        state.registered.insert(address, (end, context));
        Ok(pointer)
    }

    /// The context for which the range that starts at `address` is registered.
    pub fn registrant(&self, address: u64) -> Option<Context> {
        self.state
            .read()
            .registered
            .get(&address)
            .map(|&(_, context)| context)
    }

    /// Notes that the driver no longer has the range that starts at `address`.
    pub fn end_registration(&self, address: u64) {
        self.state.write().registered.remove(&address);
    }

    /// Notes that the driver has dropped a context's registrations with the context.
    pub fn end_registrations_of(&self, context: Context) {
        self.state
            .write()
            .registered
            .retain(|_, (_, owner)| *owner != context);
    }
}

impl State {
    #[inline]
    fn pointer(&self, address: u64, len: usize) -> Result<HostPtr> {
        let is_mapped = self
            .mapped
            .get(&address)
            .is_some_and(|run| holds(run, address, len));
        is_mapped
            .then_some(HostPtr::at(address))
            .ok_or(Status::INVALID_VALUE)
    }

    fn is_registered(&self, range: &Range<u64>) -> bool {
        let last_before_end = self.registered.range(..range.end).next_back();
        last_before_end.is_some_and(|(_, &(end, _))| end > range.start)
    }
}
