//! Memory of which the program and the worker each have a copy.
//!
//! A third copy, the twin, holds what both last agreed on. Before work is queued, the bytes that
//! the program has changed go to the worker; after a wait, those that the device has changed come
//! back. No page is ever protected, so system calls work on the memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use margay_abi::{Context, HostPtr, Result, Status, Stream};
use parking_lot::Mutex;

use super::Block;
use super::merge::{read_if_present, write_changes};
use super::space::{len_of, pages_of};
use crate::session::Session;
use crate::{forward, thread};

const CHUNK_LEN: usize = 32 << 10;

pub struct Mirror {
    range: Range<u64>,
    /// The worker's copy and its first byte's address, or none for a module's managed variable,
    /// which has the same address there and is reached by calls.
    shadow: Option<(Arc<Block>, u64)>,
    twin: Mutex<Vec<u8>>,
}

impl Mirror {
    fn new(range: Range<u64>, shadow: Option<(Arc<Block>, u64)>) -> Result<Arc<Self>> {
        let twin = bytemuck::allocation::try_zeroed_vec(len_of(&range))
            .map_err(|()| Status::OUT_OF_MEMORY)?;
        Ok(Arc::new(Self {
            range,
            shadow,
            twin: Mutex::new(twin),
        }))
    }

    /// Mirrors some of the program's memory in a new block, at the same offset within a page.
    pub fn of_host_memory(
        session: &'static Session,
        range: &Range<u64>,
    ) -> Result<(Arc<Self>, Arc<Block>)> {
        let pages = pages_of(range.start, len_of(range))?;
        let block = Arc::new(Block::share(session, len_of(&pages))?);
        let start = block.address() + (range.start - pages.start);
        Ok((
            Self::new(range.clone(), Some((Arc::clone(&block), start)))?,
            block,
        ))
    }

    /// Mirrors a module's managed variable in this process, at its own address.
    pub fn of_managed_variable(
        session: &'static Session,
        address: u64,
        len: usize,
    ) -> Result<Arc<Self>> {
        session.space.back_device_range(address, len)?;
        // SAFETY: the range has just been made writable, and may hold an unloaded module's bytes.
        unsafe { HostPtr::at(address).cast::<u8>().write_bytes(0, len) };
        let mirror = Self::new(address..address + len as u64, None)?;
        mirror.pull(session, &mirror.range)?;
        Ok(mirror)
    }

    /// Its addresses in the program.
    pub fn range(&self) -> &Range<u64> {
        &self.range
    }

    /// The worker's address for one of the program's.
    pub fn to_shared(&self, address: u64) -> u64 {
        self.shadow
            .as_ref()
            .map_or(address, |(_, start)| start + (address - self.range.start))
    }

    /// Visits part of the mirror in chunks, each with its address, a buffer of its length, and its twin.
    fn for_chunks(
        &self,
        part: &Range<u64>,
        mut visit: impl FnMut(u64, &mut [u8], &mut [u8]) -> Result,
    ) -> Result {
        let mut twin = self.twin.lock();
        let twin = &mut twin[len_of(&(self.range.start..part.start))..][..len_of(part)];
        let mut buffer = vec![0; twin.len().min(CHUNK_LEN)];
        let mut chunks = part
            .clone()
            .step_by(CHUNK_LEN)
            .zip(twin.chunks_mut(CHUNK_LEN));
        chunks.try_for_each(|(address, twin)| visit(address, &mut buffer[..twin.len()], twin))
    }

    /// Gives the worker what the program has changed.
    fn push(&self, session: &'static Session, part: &Range<u64>) -> Result {
        self.for_chunks(part, |address, now, twin| {
            if read_if_present(HostPtr::at(address), now) && now != twin {
                match self.shadow {
                    // SAFETY: the shadow is as long as the range, and lasts as long as the mirror.
                    Some(_) => unsafe {
                        write_changes(now, twin, HostPtr::at(self.to_shared(address)))
                    },
                    None => thread::aside(session, || {
                        forward::margayWriteManaged(address, now, twin, now.len())
                    })?,
                }
                twin.copy_from_slice(now);
            }
            Ok(())
        })
    }

    /// Gives the program what the device has changed.
    fn pull(&self, session: &'static Session, part: &Range<u64>) -> Result {
        self.for_chunks(part, |address, now, twin| {
            let len = now.len();
            match self.shadow {
                // SAFETY: as in `push`.
                Some(_) => unsafe {
                    HostPtr::at(self.to_shared(address))
                        .cast::<u8>()
                        .copy_to_nonoverlapping(now.as_mut_ptr(), len)
                },
                None => thread::aside(session, || forward::margayReadManaged(now, len, address))?,
            }
            if now != twin {
                // SAFETY: the device has written these bytes, so the program gave them to it for that.
                unsafe { write_changes(now, twin, HostPtr::at(address)) };
                twin.copy_from_slice(now);
            }
            Ok(())
        })
    }
}

/// Part of a mirror that queued copies or graphs may still read or write.
struct InFlight {
    mirror: Arc<Mirror>,
    part: Range<u64>,
    stream: Stream,
    context: Context,
    /// When work on it was last queued.
    time: u64,
}

/// The work that a wait has shown to be over.
#[derive(Clone, Copy)]
pub struct Settled {
    /// Null for the whole context.
    stream: Stream,
    context: Context,
    before: u64,
}

impl Settled {
    pub const NOTHING: Self = Self {
        stream: Stream::NULL,
        context: Context::NULL,
        before: 0,
    };

    fn covers(&self, work: &InFlight) -> bool {
        // Each thread has its own per-thread stream, so that name proves nothing.
        let same_stream = self.stream == work.stream && self.stream != Stream::PER_THREAD;
        work.time < self.before
            && self.context == work.context
            && (self.stream.is_null() || same_stream)
    }
}

#[derive(Default)]
struct Watched {
    /// Those that any kernel may touch.
    mapped: Vec<Arc<Mirror>>,
    in_flight: Vec<InFlight>,
}

impl Watched {
    fn parts(&self) -> impl Iterator<Item = (&Mirror, &Range<u64>)> {
        let mapped = self.mapped.iter().map(|mirror| (&**mirror, &mirror.range));
        mapped.chain(
            self.in_flight
                .iter()
                .map(|work| (&*work.mirror, &work.part)),
        )
    }
}

/// The mirrors that the device may be using. Most programs have none, and pay one load for that.
#[derive(Default)]
pub struct Mirrors {
    any: AtomicBool,
    clock: AtomicU64,
    watched: Mutex<Watched>,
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
        mirror.push(session, &mirror.range)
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
        self.watched
            .lock()
            .mapped
            .iter()
            .try_for_each(|mirror| mirror.push(session, &mirror.range))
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
        for (mirror, part) in parts.clone() {
            mirror.push(session, &part)?;
            self.note(mirror, part, stream, u64::MAX);
        }
        let outcome = submit();
        // Only a wait that begins from here on proves the work to be over.
        parts.for_each(|(mirror, part)| {
            self.note(
                mirror,
                part,
                stream,
                self.clock.fetch_add(1, Ordering::SeqCst),
            )
        });
        outcome
    }

    fn note(&self, mirror: &Arc<Mirror>, part: Range<u64>, stream: Stream, time: u64) {
        let (stream, context) = (stream.or(Stream::LEGACY), thread::context());
        let is_same = |work: &&mut InFlight| {
            Arc::ptr_eq(&work.mirror, mirror) && (work.stream, work.context) == (stream, context)
        };
        self.change(|watched| match watched.in_flight.iter_mut().find(is_same) {
            Some(work) => {
                (work.part, work.time) = (
                    work.part.start.min(part.start)..work.part.end.max(part.end),
                    time,
                )
            }
            None => watched.in_flight.push(InFlight {
                mirror: Arc::clone(mirror),
                part,
                stream,
                context,
                time,
            }),
        });
    }

    /// Whether queued work may be using the same bytes of the program's through another mirror.
    pub fn has_rival(&self, mirror: &Arc<Mirror>) -> bool {
        let Range { start, end } = mirror.range;
        let is_rival = |work: &InFlight| {
            !Arc::ptr_eq(&work.mirror, mirror) && work.part.start < end && start < work.part.end
        };
        self.watched.lock().in_flight.iter().any(is_rival)
    }

    /// What a wait for `stream` that begins now will settle.
    #[inline]
    pub fn settling_stream(&self, stream: Stream) -> Settled {
        Settled {
            stream: stream.or(Stream::LEGACY),
            ..self.settling_context(thread::context())
        }
    }

    /// What a wait for `context` that begins now will settle.
    #[inline]
    pub fn settling_context(&self, context: Context) -> Settled {
        Settled {
            stream: Stream::NULL,
            context,
            before: self.clock.load(Ordering::SeqCst),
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
            watched
                .parts()
                .try_for_each(|(mirror, part)| mirror.pull(session, part))?;
            watched.in_flight.retain(|work| !settled.covers(work));
            Ok(())
        })
    }

    /// Lets the work behind a host function see what it wrote.
    pub fn after_callback(&self, session: &'static Session) -> Result {
        self.watched
            .lock()
            .parts()
            .try_for_each(|(mirror, part)| mirror.push(session, part))
    }
}
