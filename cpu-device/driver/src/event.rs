//! Events: points in streams that the host, other streams and other processes can wait for.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use margay_abi::flags::event::{DISABLE_TIMING, INTERPROCESS};
use margay_abi::{self as abi, HostPtr, Result, Status};
use parking_lot::Mutex;

use crate::check::{ensure, given, valid};
use crate::context::Context;
use crate::graph::capture::CapturedPoint;
use crate::memory::segment::{Contents, Segment, Ticket};
use crate::queue::{Marker, Queue};
use crate::registry::{Registry, new_handle};
use crate::stream::Stream;
use crate::work::poll;

/// Every event.
pub static EVENTS: Registry<abi::Event, Event> = Registry::new(Status::INVALID_HANDLE);

/// An event.
pub struct Event {
    /// Its handle.
    pub handle: abi::Event,
    /// Its context.
    pub context: Arc<Context>,
    flags: u32,
    latest: Mutex<Latest>,
    shared: Option<Arc<SharedRecords>>,
}

/// An event's latest recording in this process.
enum Latest {
    Never,
    /// In a stream: where, unless the stream was idle, and when that was reached.
    Queued(Option<Marker>, Arc<OnceLock<Instant>>),
    Captured(CapturedPoint),
}

impl Event {
    /// Makes an event with `CU_EVENT_` flags.
    pub fn create(context: Arc<Context>, flags: u32) -> Result<abi::Event> {
        let new = || Segment::new(Contents::Event, size_of::<Counters>(), context.device);
        let segment = (flags & INTERPROCESS != 0).then(new).transpose()?;
        Self::add(context, flags, segment)
    }

    /// Opens another process's event.
    pub fn open(context: Arc<Context>, ticket: &Ticket) -> Result<abi::Event> {
        let segment = Segment::redeem(ticket, Contents::Event)?;
        valid(segment.memory().len() >= size_of::<Counters>())?;
        Self::add(context, INTERPROCESS | DISABLE_TIMING, Some(segment))
    }

    fn add(context: Arc<Context>, flags: u32, segment: Option<Segment>) -> Result<abi::Event> {
        let (handle, shared) = (new_handle(), segment.map(SharedRecords).map(Arc::new));
        EVENTS.insert(
            handle,
            Self {
                handle,
                context,
                flags,
                latest: Mutex::new(Latest::Never),
                shared,
            },
        );
        Ok(handle)
    }

    /// What another process opens it with.
    pub fn ticket(&self) -> Result<Ticket> {
        Ok(given(self.shared.as_ref())?.0.ticket(0))
    }

    /// Moves the event to the end of a stream.
    pub fn record(&self, stream: &Stream) {
        let time = Arc::new(OnceLock::new());
        let reached = time.clone();
        let shared = self.shared.clone().map(|shared| (shared.begin(), shared));
        let marker = stream.mark(move || {
            reached.get_or_init(Instant::now);
            shared.inspect(|(number, shared)| shared.finish(*number));
        });
        *self.latest.lock() = Latest::Queued(marker, time);
    }

    /// Moves the event to a point in a capture.
    pub fn record_captured(&self, point: CapturedPoint) {
        *self.latest.lock() = Latest::Captured(point);
    }

    /// The point of its latest recording, if that was in a capture.
    pub fn captured(&self) -> Option<CapturedPoint> {
        match &*self.latest.lock() {
            Latest::Captured(point) => Some(point.clone()),
            _ => None,
        }
    }

    /// Whether this process has ever recorded it.
    pub fn was_recorded(&self) -> bool {
        !matches!(*self.latest.lock(), Latest::Never)
    }

    /// Whether its latest recording, in any process, is yet to be reached.
    pub fn is_pending(&self) -> bool {
        self.shared.as_ref().map_or_else(
            || self.pending().is_some(),
            |shared| shared.unfinished().is_some(),
        )
    }

    /// A point that is reached with its latest recording, unless that has been reached.
    pub fn pending(&self) -> Option<Marker> {
        if let Some(shared) = self.shared.clone() {
            let (number, context) = (shared.unfinished()?, self.context.clone());
            let watch = move || poll(&context, || shared.is_finished(number));
            return Some(Arc::<Queue>::default().push(Vec::new(), Box::new(watch)));
        }
        match &*self.latest.lock() {
            Latest::Queued(Some(marker), _) if !marker.is_reached() => Some(marker.clone()),
            _ => None,
        }
    }

    /// When its latest recording was reached, or `None` if it has not been yet.
    pub fn time(&self) -> Result<Option<Instant>> {
        ensure(self.flags & DISABLE_TIMING == 0, Status::INVALID_HANDLE)?;
        match &*self.latest.lock() {
            Latest::Queued(_, time) => Ok(time.get().copied()),
            _ => Err(Status::INVALID_HANDLE),
        }
    }
}

/// The event that a handle names, unless its context has a sticky error.
pub fn get(handle: abi::Event) -> Result<Arc<Event>> {
    let event = EVENTS.get(handle)?;
    event.context.health()?;
    Ok(event)
}

/// An interprocess event's recordings, which are numbered from 1.
#[repr(C)]
struct Counters {
    latest: AtomicU64,
    /// Recordings in different streams may finish in any order, so each has a slot.
    finished: [AtomicU64; 4095],
}

struct SharedRecords(Segment);

impl SharedRecords {
    fn counters(&self) -> &Counters {
        // SAFETY: the mapping is aligned and large enough, and any bytes are valid atomics.
        unsafe { &*HostPtr::at(self.0.memory().start()).cast() }
    }

    fn slot(&self, number: u64) -> &AtomicU64 {
        let slots = &self.counters().finished;
        &slots[usize::try_from(number).unwrap_or(0) % slots.len()]
    }

    fn begin(&self) -> u64 {
        self.counters()
            .latest
            .fetch_add(1, Ordering::AcqRel)
            .wrapping_add(1)
    }

    fn finish(&self, number: u64) {
        self.slot(number).fetch_max(number, Ordering::Release);
    }

    fn is_finished(&self, number: u64) -> bool {
        self.slot(number).load(Ordering::Acquire) >= number
    }

    fn unfinished(&self) -> Option<u64> {
        Some(self.counters().latest.load(Ordering::Acquire))
            .filter(|&number| !self.is_finished(number))
    }
}
