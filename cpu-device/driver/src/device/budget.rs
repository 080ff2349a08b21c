//! A device's memory and time, which under a node it shares with the other workers.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use margay_cpu_books::{Books, Row};
use parking_lot::Mutex;

/// How much busy time may go unrecorded, so that short kernels cost no system call each.
const BUSY_STEP: Duration = Duration::from_millis(5);

/// What this process has taken of one device.
pub struct Budget {
    position: u8,
    total: usize,
    books: Option<Books>,
    /// Taken at first use, as a GPU lists only the processes that have used it.
    row: OnceLock<Option<Row>>,
    used: Mutex<usize>,
    clock: Mutex<Clock>,
}

/// Counts the time during which at least one kernel runs.
#[derive(Default)]
struct Clock {
    running: usize,
    counted_to: Option<Instant>,
    busy: Duration,
    recorded: Duration,
}

impl Budget {
    pub fn new(position: u8, total: usize) -> Self {
        Self {
            position,
            total,
            books: Books::inherited(),
            row: OnceLock::new(),
            used: Mutex::new(0),
            clock: Mutex::default(),
        }
    }

    fn row(&self) -> Option<&Row> {
        self.row
            .get_or_init(|| self.books?.enter(self.position))
            .as_ref()
    }

    /// What all processes hold, given what this one does.
    fn used_by_all(&self, own: usize) -> usize {
        let Some(books) = self.books else { return own };
        let holdings = books.holdings(self.position).into_iter();
        let sum = holdings.fold(0, |sum: u64, holding| sum.saturating_add(holding.bytes));
        sum.try_into().unwrap_or(usize::MAX)
    }

    fn record(&self, used: usize) -> bool {
        self.books.is_none() || self.row().is_some_and(|row| row.set_bytes(used as u64))
    }

    pub fn free(&self) -> usize {
        self.total
            .saturating_sub(self.used_by_all(*self.used.lock()))
    }

    /// Takes memory, if there is that much.
    pub fn take(&self, bytes: usize) -> bool {
        let mut used = self.used.lock();
        // A request that cannot fit must not, even for a moment, make those of others fail.
        if bytes > self.total.saturating_sub(self.used_by_all(*used)) {
            return false;
        }
        // Each records before it looks again, so two cannot both take the last of it.
        let fits = self.record(*used + bytes) && self.used_by_all(*used + bytes) <= self.total;
        match fits {
            true => *used += bytes,
            false => _ = self.record(*used),
        }
        fits
    }

    pub fn give_back(&self, bytes: usize) {
        let mut used = self.used.lock();
        *used -= bytes;
        self.record(*used);
    }

    /// Runs a kernel, and counts its time.
    pub fn while_busy(&self, kernel: impl FnOnce()) {
        let Some(row) = self.row() else {
            return kernel();
        };
        self.count_time(row, |running| running + 1);
        kernel();
        self.count_time(row, |running| running - 1);
    }

    fn count_time(&self, row: &Row, change: impl FnOnce(usize) -> usize) {
        let clock = &mut *self.clock.lock();
        let now = Instant::now();
        if let Some(then) = clock.counted_to.replace(now).filter(|_| clock.running > 0) {
            clock.busy += now - then;
        }
        clock.running = change(clock.running);
        if clock.busy >= clock.recorded + BUSY_STEP {
            clock.recorded = clock.busy;
            row.set_busy(clock.busy);
        }
    }
}
