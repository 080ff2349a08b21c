//! This worker's place in its tenant's ledger.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};
use std::{env, thread};

use margay_abi::{Device, Driver, Result, Status, Stream, Uuid};
use margay_ledger::{Allowance, Figure, Ledger, NO_LIMIT, Pages, Slot, Terms, Usage};

use crate::visit::Visit;

/// How long a refusal may wait for the node to measure again.
const MEASUREMENT_LIMIT: Duration = Duration::from_secs(1);

/// One of the tenant's clients, as NVML lists it.
pub struct Process {
    /// Its id where it runs.
    pub pid: u32,
    pub bytes: u64,
    /// Its GPU time so far, if the node measures that.
    pub busy: Duration,
}

pub struct Account {
    pages: &'static Pages,
    slot: &'static Slot,
    /// The node's GPUs, in the ledger's order.
    uuids: Vec<Uuid>,
    /// The client's, by ordinal.
    gpus: Vec<Gpu>,
    pub clears_memory: bool,
}

/// The books of one of the client's devices.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub ordinal: Device,
    position: usize,
    pages: &'static Pages,
    pub allowance: &'static Allowance,
    pub usage: &'static Usage,
}

/// Tells the driver where the CPU devices' books are. `terms` must then last as long as the process.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn offer_books(terms: &Terms) {
    if let Some(books) = &terms.books {
        // SAFETY: passed on to the caller.
        unsafe { env::set_var(margay_cpu_books::VARIABLE, books.as_raw_fd().to_string()) };
    }
}

impl Account {
    /// `visible` are the devices that the driver shows, in its order.
    pub fn new(terms: &Terms, visible: impl Iterator<Item = Uuid>) -> Self {
        // The mapping lasts as long as the process.
        let ledger: &'static Arc<Ledger> = Box::leak(Box::new(Arc::clone(&terms.ledger)));
        let (pages, slot): (&Pages, _) = (ledger, &ledger.slots[terms.slot]);
        let positions =
            visible.filter_map(|uuid| terms.gpus.iter().position(|other| *other == uuid));
        let gpus = (0..).zip(positions).map(|(ordinal, position)| Gpu {
            ordinal,
            position,
            pages,
            allowance: &pages.gpus[position],
            usage: &slot.gpus[position],
        });
        Self {
            pages,
            slot,
            uuids: terms.gpus.clone(),
            gpus: gpus.collect(),
            clears_memory: terms.clears_memory,
        }
    }

    /// Records the client's process id.
    pub fn introduce(&self, pid: u32) {
        self.slot.pid.store(pid, Ordering::Relaxed);
    }

    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    pub fn gpu(&self, ordinal: Device) -> Option<Gpu> {
        self.gpus.get(usize::try_from(ordinal).ok()?).copied()
    }

    /// The device of this thread's context. With only one, the driver is not asked.
    #[inline]
    pub fn current_gpu(&self, driver: &Driver) -> Option<Gpu> {
        if let [only] = self.gpus[..] {
            return Some(only);
        }
        let mut ordinal = 0;
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuCtxGetDevice(&mut ordinal) }.ok()?;
        self.gpu(ordinal)
    }

    /// The device on which a stream's work runs, which need not be that of this thread's context.
    #[inline]
    pub fn gpu_of(&self, driver: &Driver, stream: Stream) -> Option<Gpu> {
        let _visit = (self.gpus.len() > 1).then(|| Visit::owner_of(driver, stream));
        self.current_gpu(driver)
    }

    /// Counts the bytes of a copy.
    #[inline]
    pub fn count_copy(&self, driver: &Driver, len: usize) {
        if let Some(gpu) = self.current_gpu(driver) {
            gpu.usage.add(Figure::Copied, len as u64);
        }
    }

    /// Takes some of the tenant's pinned memory.
    pub fn pin(&self, bytes: u64) -> Result<Charge> {
        let limit = self.pages.pinned_limit.load(Ordering::SeqCst);
        let all = || self.pages.sum(|slot| slot.pinned.load(Ordering::SeqCst));
        Charge::within(limit, &self.slot.pinned, bytes, all).ok_or_else(|| {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| tell_of_quota("pinned memory", limit));
            self.gpus
                .first()
                .inspect(|gpu| gpu.usage.add(Figure::Refusals, 1));
            Status::OUT_OF_MEMORY
        })
    }

    fn position(&self, uuid: Uuid) -> Option<usize> {
        self.uuids.iter().position(|other| *other == uuid)
    }

    /// The tenant's quota of a device's memory, if it has one.
    pub fn quota(&self, uuid: Uuid) -> Option<u64> {
        let limit = self.pages.gpus[self.position(uuid)?]
            .memory
            .load(Ordering::SeqCst);
        (limit != NO_LIMIT).then_some(limit)
    }

    /// What all the tenant's clients hold of a device's memory.
    pub fn used(&self, uuid: Uuid) -> u64 {
        self.position(uuid)
            .map_or(0, |at| self.pages.sum(|slot| slot.gpus[at].memory()))
    }

    /// The tenant's clients that have used a device.
    pub fn processes(&self, uuid: Uuid) -> Vec<Process> {
        let Some(at) = self.position(uuid) else {
            return Vec::new();
        };
        let has_used =
            |slot: &&Slot| slot.gpus[at].memory() > 0 || slot.gpus[at].get(Figure::Launches) > 0;
        let describe = |slot: &Slot| Process {
            pid: slot.pid.load(Ordering::Relaxed),
            bytes: slot.gpus[at].memory(),
            busy: Duration::from_micros(slot.gpus[at].get(Figure::Sampled)),
        };
        self.pages
            .used_slots()
            .filter(has_used)
            .map(describe)
            .collect()
    }

    /// Whether the node measures time. One inside a backend does so only under a quota.
    pub fn is_measured(&self) -> bool {
        self.pages.measurements.load(Ordering::SeqCst) > 0
    }

    /// The tenant's time on a device so far.
    pub fn busy(&self, uuid: Uuid) -> Duration {
        let time = |at: usize| self.pages.gpus[at].gpu_time.load(Ordering::Relaxed);
        Duration::from_micros(self.position(uuid).map_or(0, time))
    }
}

/// Programs that probe for the largest size that fits hear it only once.
fn tell_of_quota(kind: &str, limit: u64) {
    crate::output::tell(&format!(
        "an allocation was refused: the processes of this VM or run may hold {} MiB of {kind} in all",
        limit >> 20
    ));
}

impl Gpu {
    pub fn limit(self) -> u64 {
        self.allowance.memory.load(Ordering::SeqCst)
    }

    pub fn used(self) -> u64 {
        self.pages.sum(|slot| slot.gpus[self.position].memory())
    }

    /// Takes some of the tenant's quota, if that much is left.
    pub fn try_charge(self, bytes: u64) -> Option<Charge> {
        let charge = Charge::within(
            self.limit(),
            self.usage.cell(Figure::Claimed),
            bytes,
            || self.used(),
        )?;
        self.note_peak();
        Some(charge)
    }

    /// Counts memory that the driver has taken already.
    pub fn force_charge(self, bytes: u64) -> Charge {
        let charge = Charge::new(self.usage.cell(Figure::Claimed), bytes);
        self.note_peak();
        charge
    }

    fn note_peak(self) {
        let claimed = self.usage.get(Figure::Claimed);
        self.usage
            .cell(Figure::Peak)
            .fetch_max(claimed, Ordering::SeqCst);
    }

    /// Tries a last time. What the node measured may have been freed since, so if only that is in
    /// the way, it waits for a measurement that began after now.
    pub fn charge(self, bytes: u64) -> Result<Charge> {
        let measurements = || self.pages.measurements.load(Ordering::SeqCst);
        let claimed = || {
            self.pages
                .sum(|slot| slot.gpus[self.position].get(Figure::Claimed))
        };
        let (start, first) = (Instant::now(), measurements());
        loop {
            let is_last =
                measurements().wrapping_sub(first) >= 2 || start.elapsed() > MEASUREMENT_LIMIT;
            if let Some(charge) = self.try_charge(bytes) {
                return Ok(charge);
            }
            if is_last || claimed().saturating_add(bytes) > self.limit() {
                break;
            }
            thread::sleep(Duration::from_millis(10));
        }
        static ONCE: Once = Once::new();
        if self.limit() != NO_LIMIT {
            ONCE.call_once(|| tell_of_quota("device memory", self.limit()));
            self.usage.add(Figure::Refusals, 1);
        }
        Err(Status::OUT_OF_MEMORY)
    }
}

/// Part of a quota, which is given back on drop.
pub struct Charge {
    cell: &'static AtomicU64,
    bytes: u64,
}

impl Charge {
    /// More than any device has, and little enough that the charges of all threads cannot wrap.
    const MAX: u64 = 1 << 50;

    fn new(cell: &'static AtomicU64, bytes: u64) -> Self {
        let bytes = bytes.min(Self::MAX);
        cell.fetch_add(bytes, Ordering::SeqCst);
        Self { cell, bytes }
    }

    fn within(
        limit: u64,
        cell: &'static AtomicU64,
        bytes: u64,
        all: impl Fn() -> u64,
    ) -> Option<Self> {
        if limit == NO_LIMIT || bytes == 0 {
            return Some(Self::new(cell, bytes));
        }
        // A request that cannot fit must not, even for a moment, make those of others fail. One
        // that can is added before the second look, so two cannot both take the last of it.
        let charge = (all().saturating_add(bytes) <= limit).then(|| Self::new(cell, bytes))?;
        (all() <= limit).then_some(charge)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.cell.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}
