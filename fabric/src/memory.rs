//! Memory that another process shares, and may change at any moment.

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const BLANK: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// A run of bytes in a [`Mapping`]. It does not keep the mapping alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a span is only an address and a length; using the memory takes `unsafe`.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

#[expect(clippy::len_without_is_empty, reason = "nothing asks")]
impl Span {
    /// Its first byte.
    pub fn start(self) -> NonNull<u8> {
        self.start
    }

    /// Its length.
    pub fn len(self) -> usize {
        self.len
    }

    /// The `len` bytes from `offset`, if they are all inside.
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        let start = NonNull::new(self.start.as_ptr().wrapping_add(offset))?;
        (offset.checked_add(len)? <= self.len).then_some(Self { start, len })
    }

    /// The bytes, to hand to a socket.
    ///
    /// # Safety
    /// They must stay mapped while the slice is used. Another process can change them meanwhile,
    /// so the slice may only be copied to or from, and no decision may rest on what it holds.
    pub unsafe fn bytes<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

/// A range of this process's addresses, unmapped on drop.
#[derive(Debug)]
pub struct Mapping(Span);

impl Mapping {
    /// Maps part of a file, shared.
    pub fn of(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        let mapping = Self::reserve(len)?;
        mapping.overlay(0, len, Some((file, offset)))?;
        Ok(mapping)
    }

    /// Maps `len` bytes of zeros that neither a child process nor a core file gets.
    pub fn lent(len: usize) -> io::Result<Self> {
        let mapping = Self::reserve(len)?;
        mapping.overlay(0, len, None)?;
        let start = mapping.0.start.as_ptr().cast();
        // SAFETY: the range is this mapping's own, and the advice changes none of its bytes.
        unsafe {
            madvise(start, len, Advice::LinuxDontFork)?;
            madvise(start, len, Advice::LinuxDontDump)?;
            // A hint, which a host without huge pages refuses.
            let _ = madvise(start, len, Advice::LinuxHugepage);
        }
        Ok(mapping)
    }

    /// Takes `len` addresses, with nothing behind them.
    pub fn reserve(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses addresses that are free.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), BLANK) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self(Span { start, len }))
    }

    /// Puts a file's pages, from an offset in it, behind part of the range; or blank private pages.
    /// Either way that part stays readable and writable until the mapping is dropped.
    pub fn overlay(
        &self,
        offset: usize,
        len: usize,
        source: Option<(BorrowedFd<'_>, u64)>,
    ) -> io::Result<()> {
        let part = self.0.part(offset, len);
        let start = part.ok_or(io::ErrorKind::InvalidInput)?.start.as_ptr();
        // SAFETY: the range is this mapping's own, and nothing relies on what it holds.
        unsafe {
            if let Some((file, position)) = source {
                let flags = MapFlags::SHARED | MapFlags::FIXED;
                mmap(start.cast(), len, READ_WRITE, flags, file, position)?;
                // A hint, which a host without huge pages refuses.
                let _ = madvise(start.cast(), len, Advice::LinuxHugepage);
            } else {
                mmap_anonymous(start.cast(), len, READ_WRITE, BLANK | MapFlags::FIXED)?;
            }
        }
        Ok(())
    }

    /// All of the range.
    pub fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own, and whoever uses a span of it keeps it alive.
        let _ = unsafe { munmap(self.0.start.as_ptr().cast(), self.0.len) };
    }
}
