//! The memory that a node shares with the workers of one tenant.
//!
//! The node writes limits and gates there, and each worker its own use, so that neither asks the
//! other anything in the course of a call. A worker can write all of it. So the node decides nothing
//! from a limit that it reads back, and checks what workers report against NVML and its own clock.

mod terms;

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::futex;

pub use terms::Terms;

/// The most GPUs of one node.
pub const MAX_GPUS: usize = 64;
/// The most clients of one tenant.
pub const MAX_CLIENTS: usize = 1024;
/// The value of a limit that is not set.
pub const NO_LIMIT: u64 = u64::MAX;
/// How long work may stay unfinished before it is taken to be waiting for something, perhaps for a
/// launch that is being held back, and so stops holding anything back.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// What a tenant's launches on one GPU must do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gate {
    /// Nothing: no other tenant is busy.
    Free,
    /// Be timed, and not run far ahead of the GPU.
    #[default]
    Open,
    /// Wait.
    Shut,
}

/// What the node tells a tenant of one GPU.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Allowance {
    /// The most device memory, in bytes.
    pub memory: AtomicU64,
    /// The tenant's GPU time so far, in microseconds.
    pub gpu_time: AtomicU64,
    gate: AtomicU32,
}

impl Allowance {
    /// The state of the gate.
    #[inline]
    pub fn gate(&self) -> Gate {
        match self.gate.load(Ordering::Relaxed) {
            0 => Gate::Free,
            1 => Gate::Open,
            _ => Gate::Shut,
        }
    }

    /// Changes the gate, and wakes those who wait at it.
    pub fn set_gate(&self, gate: Gate) {
        if self.gate.swap(gate as u32, Ordering::Relaxed) == Gate::Shut as u32 && gate != Gate::Shut
        {
            // It cannot fail on mapped memory.
            let _ = futex::wake(&self.gate, futex::Flags::empty(), i32::MAX.cast_unsigned());
        }
    }

    /// Sleeps while the gate is shut, but no longer than `limit`.
    pub fn await_gate(&self, limit: Duration) {
        let limit = limit.try_into().ok();
        // Whatever ends the wait, the caller looks again.
        let _ = futex::wait(
            &self.gate,
            futex::Flags::empty(),
            Gate::Shut as u32,
            limit.as_ref(),
        );
    }
}

/// One number about a client's use of one GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Figure {
    /// The bytes that its worker has counted.
    Claimed,
    /// The most that those have been since the node began its last measurement.
    Peak,
    /// The bytes that the node has measured beyond those: contexts, code and libraries' own memory.
    Unseen,
    /// The GPU time that NVML has seen it use, in microseconds.
    Sampled,
    /// Its threads that wait to launch.
    Waiting,
    /// Its timed launches that have not finished.
    InFlight,
    /// The timed launches that have.
    Finished,
    /// Their time, in nanoseconds.
    Busy,
    /// All its launches.
    Launches,
    /// The time that its threads have waited at the gate, in nanoseconds.
    Gated,
    /// Its calls.
    Calls,
    /// Those for whose result it waited.
    Waits,
    /// Those that failed.
    Errors,
    /// The bytes that it has copied.
    Copied,
    /// The allocations that a quota refused.
    Refusals,
}

impl Figure {
    /// How many there are.
    pub const COUNT: usize = Self::Refusals as usize + 1;
}

/// One client's use of one GPU.
///
/// Every access is sequentially consistent: a worker adds its claim and then reads the others', and
/// of two that do so at once, one must see both.
#[derive(Debug)]
#[repr(C, align(128))]
pub struct Usage([AtomicU64; Figure::COUNT]);

impl Usage {
    /// One figure.
    #[inline]
    pub fn cell(&self, figure: Figure) -> &AtomicU64 {
        &self.0[figure as usize]
    }

    /// Reads a figure.
    pub fn get(&self, figure: Figure) -> u64 {
        self.cell(figure).load(Ordering::SeqCst)
    }

    /// Writes a figure.
    pub fn set(&self, figure: Figure, value: u64) {
        self.cell(figure).store(value, Ordering::SeqCst);
    }

    /// Raises a figure.
    #[inline]
    pub fn add(&self, figure: Figure, amount: u64) {
        self.cell(figure).fetch_add(amount, Ordering::SeqCst);
    }

    /// Lowers a figure.
    pub fn subtract(&self, figure: Figure, amount: u64) {
        self.cell(figure).fetch_sub(amount, Ordering::SeqCst);
    }

    /// The device memory that counts against the quota.
    pub fn memory(&self) -> u64 {
        self.get(Figure::Claimed)
            .saturating_add(self.get(Figure::Unseen))
    }

    /// Sets every figure to zero, and returns what they were.
    pub fn take(&self) -> [u64; Figure::COUNT] {
        self.0.each_ref().map(|cell| cell.swap(0, Ordering::SeqCst))
    }
}

/// One client's part. No total is kept, so a worker that is killed leaves none wrong.
#[derive(Debug)]
#[repr(C)]
pub struct Slot {
    /// The client's process id where it runs, or zero if it has not said.
    pub pid: AtomicU32,
    /// The bytes that it has pinned.
    pub pinned: AtomicU64,
    /// By the GPU's position in the node.
    pub gpus: [Usage; MAX_GPUS],
}

/// The contents of a ledger.
#[derive(Debug)]
#[repr(C)]
pub struct Pages {
    /// The most pinned memory, in bytes.
    pub pinned_limit: AtomicU64,
    /// How many measurements the node has made.
    pub measurements: AtomicU64,
    /// No slot from this one on is in use.
    pub slots_end: AtomicU64,
    /// By the GPU's position in the node.
    pub gpus: [Allowance; MAX_GPUS],
    /// One for each client.
    pub slots: [Slot; MAX_CLIENTS],
}

impl Pages {
    /// The slots that may be in use. Those that are not hold zeros.
    pub fn used_slots(&self) -> impl Iterator<Item = &Slot> {
        let end = usize::try_from(self.slots_end.load(Ordering::SeqCst));
        self.slots.iter().take(end.unwrap_or(MAX_CLIENTS))
    }

    /// The sum of something over the tenant's clients.
    pub fn sum(&self, of: impl Fn(&Slot) -> u64) -> u64 {
        self.used_slots().map(of).fold(0, u64::saturating_add)
    }
}

/// A mapping of one tenant's ledger. Only the pages that are touched take memory.
#[derive(Debug)]
pub struct Ledger {
    pages: NonNull<Pages>,
    file: OwnedFd,
}

// SAFETY: the mapping holds only atomics, and any thread may unmap it.
unsafe impl Send for Ledger {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ledger {}

impl Ledger {
    /// A ledger of zeros.
    pub fn new() -> io::Result<Self> {
        Self::map(margay_control::sealed_file(
            "margay-ledger",
            size_of::<Pages>() as u64,
        )?)
    }

    fn map(file: OwnedFd) -> io::Result<Self> {
        let len = size_of::<Pages>();
        if rustix::fs::fstat(&file)?.st_size.unsigned_abs() != len as u64 {
            return Err(io::Error::other(
                "the node is of another release: restart it",
            ));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at no fixed address disturbs nothing.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0) }?;
        let pages = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { pages, file })
    }
}

impl Deref for Ledger {
    type Target = Pages;

    #[inline]
    fn deref(&self) -> &Pages {
        // SAFETY: the mapping is aligned and long enough, its file cannot shrink, and any bytes are
        // valid atomics.
        unsafe { self.pages.as_ref() }
    }
}

impl AsFd for Ledger {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        let _ = unsafe { munmap(self.pages.as_ptr().cast(), size_of::<Pages>()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_cannot_take_the_pages_from_under_the_node() {
        let ledger = Ledger::new().unwrap();
        assert!(rustix::fs::ftruncate(&ledger, 0).is_err());
        ledger.slots_end.store(u64::MAX, Ordering::SeqCst);
        for slot in [0, MAX_CLIENTS - 1] {
            ledger.slots[slot].gpus[0].set(Figure::Claimed, u64::MAX);
        }
        assert_eq!(ledger.sum(|slot| slot.gpus[0].memory()), u64::MAX);
    }
}
