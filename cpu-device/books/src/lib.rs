//! What each process holds of the CPU devices that it shares with others.
//!
//! The books are an empty file, and each figure is the length of a POSIX lock on it. So, as with a
//! GPU's kernel driver, no process can alter another's figures, none ever waits for another, and
//! those of a process that dies are gone at once.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

/// The variable that holds the number of the books' descriptor. A process must not close it, or
/// any other descriptor of that file, since that would end its locks.
pub const VARIABLE: &str = "MARGAY_CPU_BOOKS";

/// The room for one figure.
const CELL: i64 = 1 << 43;
/// Each process has a row of two cells: bytes, then microseconds.
const ROW: i64 = 2 * CELL;
/// The most processes that can use one device.
const ROWS: i64 = 4096;
const MAX_DEVICES: u8 = 64;

/// What one process has of one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Holding {
    /// The process, or zero if it is outside the reader's PID namespace.
    pub pid: u32,
    /// Its device memory.
    pub bytes: u64,
    /// How long its kernels have run.
    pub busy: Duration,
}

/// The books of one node's devices.
#[derive(Clone, Copy, Debug)]
pub struct Books(RawFd);

/// A process's own figures for one device. They last as long as the process.
#[derive(Debug)]
pub struct Row {
    books: Books,
    start: i64,
}

fn rows_of(position: u8) -> Range<i64> {
    let start = i64::from(position % MAX_DEVICES) * ROWS * ROW;
    start..start + ROWS * ROW
}

impl Books {
    /// The books that this process was given, if it runs under a node.
    pub fn inherited() -> Option<Self> {
        std::env::var(VARIABLE).ok()?.parse().ok().map(Self)
    }

    /// Takes a row for the device at `position`. A process does so once.
    pub fn enter(self, position: u8) -> Option<Row> {
        let mut starts = (0..ROWS).map(|row| rows_of(position).start + row * ROW);
        let start = starts.find(|&start| self.set(libc::F_WRLCK, start..start + 1))?;
        Some(Row { books: self, start })
    }

    /// What each process, this one included, has of the device at `position`.
    pub fn holdings(self, position: u8) -> Vec<Holding> {
        let figure = |lock: &libc::flock| lock.l_len.saturating_sub(1).unsigned_abs();
        let mut locks = self.locks(rows_of(position)).into_iter().peekable();
        let mut holdings = Vec::new();
        while let Some(memory) = locks.next() {
            let time = locks.next_if(|time| time.l_start == memory.l_start + CELL);
            if memory.l_start % ROW == 0 {
                holdings.push(Holding {
                    pid: memory.l_pid.try_into().unwrap_or(0),
                    bytes: figure(&memory),
                    busy: Duration::from_micros(time.as_ref().map_or(0, figure)),
                });
            }
        }
        holdings
    }

    /// The first lock in each cell of a range, in order. The kernel names only one for each question.
    fn locks(self, all: Range<i64>) -> Vec<libc::flock> {
        let (mut locks, mut unasked) = (Vec::new(), vec![all]);
        while let Some(range) = unasked.pop() {
            // Asked for the open file, and not for the process, so that its own locks show too.
            let found = self.ask(libc::F_OFD_GETLK, libc::F_WRLCK, &range);
            if let Some(lock) = found.filter(|lock| i32::from(lock.l_type) != libc::F_UNLCK) {
                let cell = lock.l_start.max(range.start) / CELL * CELL;
                unasked.extend([range.start..cell, cell + CELL..range.end]);
                locks.push(lock);
            }
        }
        locks.sort_by_key(|lock| lock.l_start);
        locks
    }

    fn set(self, kind: libc::c_int, range: Range<i64>) -> bool {
        self.ask(libc::F_SETLK, kind, &range).is_some()
    }

    fn ask(
        self,
        command: libc::c_int,
        kind: libc::c_int,
        range: &Range<i64>,
    ) -> Option<libc::flock> {
        // SAFETY: the structure is all integers.
        let mut lock: libc::flock = unsafe { MaybeUninit::zeroed().assume_init() };
        lock.l_type = kind.try_into().ok()?;
        lock.l_start = range.start;
        // A length of zero would reach to the end of the file.
        lock.l_len = Some(range.end - range.start).filter(|&len| len > 0)?;
        // SAFETY: both commands take this structure, and fail on a descriptor that is not open.
        (unsafe { libc::fcntl(self.0, command, &raw mut lock) } == 0).then_some(lock)
    }
}

impl Row {
    /// Records how much memory the process holds, and returns whether it could.
    pub fn set_bytes(&self, bytes: u64) -> bool {
        self.write(self.start, bytes)
    }

    /// Records how long the process's kernels have run.
    pub fn set_busy(&self, busy: Duration) {
        self.write(
            self.start + CELL,
            busy.as_micros().try_into().unwrap_or(u64::MAX),
        );
    }

    fn write(&self, cell: i64, figure: u64) -> bool {
        // A cell's last byte stays free, or the kernel would join its lock to the next.
        let Some(figure) = i64::try_from(figure)
            .ok()
            .filter(|&figure| figure < CELL - 1)
        else {
            return false;
        };
        let end = cell + 1 + figure;
        self.books.set(libc::F_WRLCK, cell..end) && self.books.set(libc::F_UNLCK, end..cell + CELL)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_grow_and_shrink_and_belong_to_one_device() {
        // SAFETY: the name is a C string.
        let books = Books(unsafe { libc::memfd_create(c"books".as_ptr(), libc::MFD_CLOEXEC) });
        let row = books.enter(63).unwrap();
        row.set_busy(Duration::from_millis(7));
        for bytes in [5 << 30, 1, 0, 4096] {
            assert!(row.set_bytes(bytes));
            let (pid, busy) = (std::process::id(), Duration::from_millis(7));
            assert_eq!(books.holdings(63), [Holding { pid, bytes, busy }]);
        }
        assert!(!row.set_bytes(u64::MAX));
        assert_eq!(books.holdings(62), []);
    }
}
