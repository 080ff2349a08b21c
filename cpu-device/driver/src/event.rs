//! Events: points in streams that the host and other streams can wait for.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use margay_abi::{self as abi, Result, Status};
use parking_lot::Mutex;

use crate::check::ensure;
use crate::context::Context;
use crate::queue::Marker;
use crate::registry::{Registry, new_handle};
use crate::stream::Stream;

/// Every event.
pub static EVENTS: Registry<abi::Event, Event> = Registry::new(Status::INVALID_HANDLE);

/// An event.
pub struct Event {
    /// Its handle.
    pub handle: abi::Event,
    /// Its context.
    pub context: Arc<Context>,
    /// Its `CU_EVENT_` flags.
    pub flags: u32,
    latest: Mutex<Option<Record>>,
}

/// One recording of an event.
#[derive(Clone)]
struct Record {
    /// Where it lies, unless its stream was idle.
    marker: Option<Marker>,
    time: Arc<OnceLock<Instant>>,
}

impl Event {
    /// Makes an event.
    pub fn create(context: Arc<Context>, flags: u32) -> abi::Event {
        let handle = new_handle();
        EVENTS.insert(
            handle,
            Self {
                handle,
                context,
                flags,
                latest: Mutex::default(),
            },
        );
        handle
    }

    /// Moves the event to the end of a stream.
    pub fn record(&self, stream: &Stream) {
        let time = Arc::new(OnceLock::new());
        let reached = time.clone();
        let stamp = move || {
            reached.get_or_init(Instant::now);
        };
        let marker = stream
            .try_run_here(stamp)
            .err()
            .map(|stamp| stream.push(None, stamp));
        *self.latest.lock() = Some(Record { marker, time });
    }

    /// The point of its latest recording, unless that has been reached.
    pub fn pending(&self) -> Option<Marker> {
        let latest = self.latest.lock();
        latest
            .as_ref()?
            .marker
            .clone()
            .filter(|marker| !marker.is_reached())
    }

    /// Makes a stream's later work follow the latest recording.
    pub fn hold_back(&self, stream: &Stream) {
        stream.follow(self.pending());
    }

    /// When its latest recording was reached, or `None` if it has not been yet.
    pub fn time(&self) -> Result<Option<Instant>> {
        ensure(
            self.flags & abi::flags::event::DISABLE_TIMING == 0,
            Status::INVALID_HANDLE,
        )?;
        let latest = self.latest.lock();
        Ok(latest
            .as_ref()
            .ok_or(Status::INVALID_HANDLE)?
            .time
            .get()
            .copied())
    }
}

/// The event that a handle names, unless its context has a sticky error.
pub fn get(handle: abi::Event) -> Result<Arc<Event>> {
    let event = EVENTS.get(handle)?;
    event.context.health()?;
    Ok(event)
}
