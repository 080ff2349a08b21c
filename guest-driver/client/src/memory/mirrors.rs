//! The mirrors that devices may be using, and when each is brought up to date.
//!
//! Before work is queued, the bytes that the program has changed go to the workers; after a wait,
//! those that the devices have changed come back.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use margay_abi::{Context, Event, Result, Stream};
use parking_lot::Mutex;

use super::Mirror;
use super::mirror::{pull, push};
use super::replica::Part;
use super::settled::{LastRecord, Queued, Reach, Settled};
use crate::session::Session;
use crate::thread;

/// Part of a mirror that queued copies or graphs may still read or write.
struct InFlight {
    mirror: Arc<Mirror>,
    part: Range<u64>,
    /// The last work on it.
    queued: Queued,
}

#[derive(Default)]
struct Watched {
    /// Those that any kernel may touch.
    mapped: Vec<Arc<Mirror>>,
    in_flight: Vec<InFlight>,
}

impl Watched {
    fn mapped_parts(&self) -> impl Iterator<Item = Part<'_>> + Clone {
        (self.mapped.iter()).map(|mirror| (&**mirror, mirror.range().clone()))
    }

    fn parts(&self) -> impl Iterator<Item = Part<'_>> + Clone {
        let in_flight = self.in_flight.iter();
        (self.mapped_parts()).chain(in_flight.map(|work| (&*work.mirror, work.part.clone())))
    }
}

/// The mirrors that the device may be using. Most programs have none, and pay one load for that.
#[derive(Default)]
pub struct Mirrors {
    any: AtomicBool,
    clock: AtomicU64,
    watched: Mutex<Watched>,
    last_record: LastRecord,
}

impl Mirrors {
    fn change<T>(&self, change: impl FnOnce(&mut Watched) -> T) -> T {
        let mut watched = self.watched.lock();
        let result = change(&mut watched);
        self.any
            .store(watched.parts().next().is_some(), Ordering::Release);
        result
    }

    /// Whether the device is using no mirror.
    #[inline]
    pub fn is_idle(&self) -> bool {
        !self.any.load(Ordering::Acquire)
    }

    /// Whether a kernel or queued work may use any of a mirror.
    pub fn is_in_use(&self, mirror: &Mirror) -> bool {
        let watched = self.watched.lock();
        watched.parts().any(|(used, _)| std::ptr::eq(used, mirror))
    }

    /// Notes that any kernel may touch a mirror from now on.
    pub fn map(&self, session: &'static Session, mirror: &Arc<Mirror>) -> Result {
        self.change(|watched| {
            if !watched
                .mapped
                .iter()
                .any(|mapped| Arc::ptr_eq(mapped, mirror))
            {
                watched.mapped.push(Arc::clone(mirror));
            }
        });
        push(session, [(&**mirror, mirror.range().clone())].into_iter())
    }

    /// Notes that the device can no longer touch a mirror.
    pub fn forget(&self, mirror: &Arc<Mirror>) {
        self.change(|watched| {
            watched.mapped.retain(|mapped| !Arc::ptr_eq(mapped, mirror));
            watched
                .in_flight
                .retain(|work| !Arc::ptr_eq(&work.mirror, mirror));
        });
    }

    #[inline]
    pub fn before_submit(&self, session: &'static Session) -> Result {
        if self.is_idle() {
            return Ok(());
        }
        push(session, self.watched.lock().mapped_parts())
    }

    /// Runs `submit`, which queues work on `stream` that uses these parts of mirrors.
    #[inline]
    pub fn submit_using<'a>(
        &self,
        session: &'static Session,
        stream: Stream,
        parts: impl Iterator<Item = (&'a Arc<Mirror>, Range<u64>)> + Clone,
        submit: impl FnOnce() -> Result,
    ) -> Result {
        self.before_submit(session)?;
        if parts.clone().next().is_none() {
            return submit();
        }
        let owner = session.registry.read().stream_context(stream);
        let unfinished = Queued {
            stream: stream.or(Stream::LEGACY),
            context: owner.unwrap_or(thread::context()),
            time: u64::MAX,
        };
        for (mirror, part) in parts.clone() {
            push(session, [(&**mirror, part.clone())].into_iter())?;
            self.note(mirror, part, unfinished);
        }
        let outcome = submit();
        // Only a wait that begins from here on proves the work to be over.
        for (mirror, part) in parts {
            let time = self.clock.fetch_add(1, Ordering::SeqCst);
            self.note(mirror, part, Queued { time, ..unfinished });
        }
        outcome
    }

    fn note(&self, mirror: &Arc<Mirror>, part: Range<u64>, queued: Queued) {
        let is_same = |work: &&mut InFlight| {
            let Queued {
                stream, context, ..
            } = work.queued;
            Arc::ptr_eq(&work.mirror, mirror)
                && (stream, context) == (queued.stream, queued.context)
        };
        self.change(|watched| match watched.in_flight.iter_mut().find(is_same) {
            Some(work) => {
                work.part = work.part.start.min(part.start)..work.part.end.max(part.end);
                work.queued = queued;
            }
            None => watched.in_flight.push(InFlight {
                mirror: Arc::clone(mirror),
                part,
                queued,
            }),
        });
    }

    /// Whether queued work may be using the same bytes of the program's through another mirror.
    pub fn has_rival(&self, mirror: &Arc<Mirror>) -> bool {
        let Range { start, end } = *mirror.range();
        let is_rival = |work: &InFlight| {
            !Arc::ptr_eq(&work.mirror, mirror) && work.part.start < end && start < work.part.end
        };
        self.watched.lock().in_flight.iter().any(is_rival)
    }

    #[inline]
    fn settling(&self, reach: Reach) -> Settled {
        let before = self.clock.load(Ordering::SeqCst);
        Settled { reach, before }
    }

    /// What a wait for `stream` that begins now will settle.
    #[inline]
    pub fn settling_stream(&self, stream: Stream) -> Settled {
        self.settling(Reach::Stream(stream.or(Stream::LEGACY), thread::context()))
    }

    /// What a wait for `context` that begins now will settle.
    #[inline]
    pub fn settling_context(&self, context: Context) -> Settled {
        self.settling(Reach::Context(context))
    }

    /// Runs `call`, which records `event`. A `stream` is given if the event is then sure to be
    /// behind that stream's work.
    #[inline]
    pub fn record_event(
        &self,
        event: Event,
        stream: Option<Stream>,
        call: impl FnOnce() -> Result,
    ) -> Result {
        let settling = |stream: Stream| match stream.or(Stream::LEGACY) {
            Stream::LEGACY => self.settling(Reach::Blocking(thread::context())),
            _ => self.settling_stream(stream),
        };
        let settled = stream.filter(|_| !self.is_idle()).map(settling);
        self.last_record.record(event, settled, call)
    }

    /// Runs `call`, which succeeds if `event` has happened, and says what that has settled.
    #[inline]
    pub fn await_event(
        &self,
        session: &Session,
        event: Event,
        call: impl FnOnce() -> Result,
    ) -> Result<Settled> {
        if self.is_idle() {
            return call().and(Ok(Settled::NOTHING));
        }
        let settled = self.last_record.wait(event, call)?;
        // A graph may have recorded it again, behind other work.
        match session.registry.read().has_graph_events {
            true => Ok(Settled::NOTHING),
            false => Ok(settled),
        }
    }

    /// Brings back all that the device has written so far: events can make one stream's wait cover
    /// any other's work.
    #[inline]
    pub fn after_wait(&self, session: &'static Session, settled: Settled) -> Result {
        if self.is_idle() {
            return Ok(());
        }
        self.change(|watched| {
            pull(session, watched.parts())?;
            watched
                .in_flight
                .retain(|work| !settled.covers(work.queued));
            Ok(())
        })
    }

    /// Lets the work behind a host function see what it wrote.
    pub fn after_callback(&self, session: &'static Session) -> Result {
        push(session, self.watched.lock().parts())
    }
}
