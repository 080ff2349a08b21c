//! Bounds-checked access to a queue's memory, which the other side may change at any moment.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU16, AtomicU64};

use bytemuck::Pod;

use super::layout::QUEUE_LEN;

/// A queue's memory. No reference into it is ever made, other than to atomics.
///
/// Offsets come from the layout or from a checked descriptor; one out of range is a bug, and panics.
#[derive(Clone, Copy, Debug)]
pub struct QueueMemory(NonNull<u8>);

// SAFETY: the memory is shared by design, and only reached by atomics and by copying.
unsafe impl Send for QueueMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for QueueMemory {}

impl QueueMemory {
    /// # Safety
    /// `start` must be aligned to 8 bytes, and [`QUEUE_LEN`] bytes from it must stay readable and
    /// writable for as long as this value or any copy of it is used.
    pub unsafe fn new(start: NonNull<u8>) -> Self {
        Self(start)
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= QUEUE_LEN && offset <= QUEUE_LEN - len);
        self.0.as_ptr().wrapping_add(offset)
    }

    #[inline]
    pub(super) fn index(&self, offset: usize) -> &AtomicU16 {
        assert!(offset.is_multiple_of(2));
        // SAFETY: in bounds and aligned, and this process reaches the word only atomically.
        unsafe { AtomicU16::from_ptr(self.at(offset, 2).cast()) }
    }

    #[inline]
    pub(super) fn counter(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: in bounds and aligned, and this process reaches the word only atomically.
        unsafe { AtomicU64::from_ptr(self.at(offset, 8).cast()) }
    }

    /// Reads a value once, so that what is checked is what is used.
    #[inline]
    pub(super) fn read<T: Pod>(&self, offset: usize) -> T {
        assert!(offset.is_multiple_of(align_of::<T>()));
        // SAFETY: in bounds and aligned, and any bytes are a valid `T`.
        unsafe { self.at(offset, size_of::<T>()).cast::<T>().read_volatile() }
    }

    #[inline]
    pub(super) fn write<T: Pod>(&self, offset: usize, value: T) {
        self.write_bytes(offset, bytemuck::bytes_of(&value));
    }

    #[inline]
    pub(super) fn write_bytes(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: in bounds, and `bytes` is private memory, so the two do not overlap.
        unsafe {
            self.at(offset, bytes.len())
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    #[inline]
    pub(super) fn append_to(&self, message: &mut Vec<u8>, offset: usize, len: usize) {
        let source = self.at(offset, len);
        message.reserve(len);
        // SAFETY: in bounds, and the copy fills the `len` bytes just reserved.
        unsafe {
            message
                .as_mut_ptr()
                .add(message.len())
                .copy_from_nonoverlapping(source, len);
            message.set_len(message.len() + len);
        }
    }

    /// Starts fetching a cache line that is about to be read.
    #[inline]
    pub(super) fn prefetch(&self, offset: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch cannot fault, and every x86-64 processor has SSE.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(self.0.as_ptr().wrapping_add(offset).cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = offset;
    }

    /// Starts taking a cache line that is about to be written from the core that has it.
    #[inline]
    pub(super) fn claim(&self, offset: usize) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and x86-64 processors that lack this one ignore it.
        unsafe {
            let line = self.0.as_ptr().wrapping_add(offset);
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = offset;
    }
}
