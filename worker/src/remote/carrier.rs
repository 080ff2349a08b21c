//! Copies between a remote client's memory and this host, in stream order.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, ThreadId};
use std::time::Duration;

use margay_abi::flags::{event, host_register};
use margay_abi::*;
use margay_control::{Bounce, Move, Mover};
use parking_lot::{Mutex, MutexGuard};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::pump::Pump;
use super::ring::{Counters, Jobs, has_reached};
use crate::frame::Frame;
use crate::visit::Relaxed;

/// How long a copy that finds every ring busy rests before it looks again.
const RETRY: Duration = Duration::from_micros(200);

/// Which way a copy goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    FromClient,
    ToClient,
}

/// What tells one stream from all others. The driver reuses handles, so these are ids.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Holder {
    context: Context,
    stream: Stream,
    /// For the per-thread stream.
    thread: Option<ThreadId>,
}

/// What the driver has made for a ring, which ends with a context.
#[derive(Clone, Copy)]
struct Fitting {
    /// The context's id.
    context: Context,
    /// The address of the counters on the device.
    counters: DevicePtr,
    /// Recorded after each copy.
    end: Event,
}

struct Ring {
    index: usize,
    buffers: HostPtr,
    counters: &'static Counters,
    /// Held while a copy is being queued, which can block in the driver.
    tally: Mutex<Tally>,
}

/// The values that the counters will have once all that is queued has run.
#[derive(Default)]
struct Tally {
    steps: u32,
    chunks: u32,
}

#[derive(Default)]
struct Lease {
    holder: Option<Holder>,
    fitting: Option<Fitting>,
    /// How many threads are queueing a copy, or about to.
    users: usize,
}

pub struct Carrier {
    bounce: Bounce,
    pump: &'static Pump,
    rings: Vec<Ring>,
    /// By ring.
    leases: Mutex<Vec<Lease>>,
}

impl Carrier {
    pub fn new(bounce: Bounce, file: &OwnedFd, mover: Mover) -> io::Result<Self> {
        let (len, access) = (bounce.file_len(), ProtFlags::READ | ProtFlags::WRITE);
        if rustix::fs::fstat(file)?.st_size.unsigned_abs() < len as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: the kernel chooses the address, and the mapping is never removed.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        let ring = |index| Ring {
            index,
            buffers: HostPtr::new(start.wrapping_byte_add(index * bounce.ring_len())),
            counters: Box::leak(Box::default()),
            tally: Mutex::default(),
        };
        let rings: Vec<_> = (0..bounce.rings()).map(ring).collect();
        let jobs = rings.iter().map(|ring| Jobs::new(ring.counters)).collect();
        Ok(Self {
            bounce,
            pump: Pump::start(bounce, mover, jobs)?,
            leases: Mutex::new(rings.iter().map(|_| Lease::default()).collect()),
            rings,
        })
    }

    /// Queues the moving of `len` bytes at the client's `address` on a stream of the current context.
    ///
    /// For each chunk, `step` gets its offset, its buffer and its length, and queues on the same
    /// stream what empties or fills the buffer.
    pub fn carry(
        &self,
        frame: &Frame<'_>,
        stream: Stream,
        (way, address, len): (Way, u64, usize),
        step: impl Fn(usize, HostPtr, usize) -> Result,
    ) -> Result {
        let stream = stream.or(Stream::LEGACY);
        let holder = Holder {
            context: frame.context,
            stream: frame.objects().id(stream).unwrap_or(stream),
            thread: (stream == Stream::PER_THREAD).then(|| thread::current().id()),
        };
        let ring = self.lease(holder);
        let tally = ring.tally.lock();
        let outcome = self.fit(frame, ring).and_then(|fitting| {
            let mut convoy = Convoy {
                carrier: self,
                driver: frame.driver(),
                stream,
                ring,
                fitting,
                tally,
            };
            let outcome = match way {
                Way::FromClient => convoy.fetch(address, len, step),
                Way::ToClient => convoy.deliver(address, len, step),
            };
            outcome.and(convoy.finish())
        });
        self.leases.lock()[ring.index].users -= 1;
        outcome
    }

    /// The ring that a stream is using, or one that is idle, best of all in the same context.
    fn lease(&self, holder: Holder) -> &Ring {
        loop {
            let mut leases = self.leases.lock();
            let rank = |ring: &Ring| {
                let lease = &leases[ring.index];
                let is_idle = lease.users == 0
                    && (ring.tally.try_lock())
                        .is_some_and(|tally| has_reached(&ring.counters.passed, tally.steps));
                match lease.fitting {
                    _ if lease.holder == Some(holder) => Some(0),
                    _ if !is_idle => None,
                    Some(fitting) if fitting.context == holder.context => Some(1),
                    None => Some(2),
                    Some(_) => Some(3),
                }
            };
            let ranked = self
                .rings
                .iter()
                .filter_map(|ring| Some((rank(ring)?, ring)));
            if let Some((_, ring)) = ranked.min_by_key(|&(rank, _)| rank) {
                leases[ring.index].holder = Some(holder);
                leases[ring.index].users += 1;
                return ring;
            }
            drop(leases);
            thread::sleep(RETRY);
        }
    }

    /// Registers a ring for the current context, unless it is.
    fn fit(&self, frame: &Frame<'_>, ring: &Ring) -> Result<Fitting> {
        let old = self.leases.lock()[ring.index].fitting;
        if let Some(fitting) = old.filter(|fitting| fitting.context == frame.context) {
            return Ok(fitting);
        }
        let (driver, counters) = (frame.driver(), HostPtr::new(ring.counters));
        let mut fitting = Fitting {
            context: frame.context,
            counters: 0,
            end: Event::NULL,
        };
        let flags = host_register::PORTABLE | host_register::DEVICEMAP;
        let _relaxed = Relaxed::new(driver);
        // SAFETY: both ranges last as long as the process, and no stream is using them.
        let outcome = unsafe {
            let unregister = || [ring.buffers, counters].map(|at| driver.cuMemHostUnregister(at));
            if let Some(old) = old {
                // These fail only after a fault, and then so does what follows.
                let _ = (unregister(), driver.cuEventDestroy_v2(old.end));
            }
            let mut register = || {
                driver.cuMemHostRegister_v2(ring.buffers, self.bounce.ring_len(), flags)?;
                driver.cuMemHostRegister_v2(counters, size_of::<Counters>(), flags)?;
                driver.cuMemHostGetDevicePointer_v2(&mut fitting.counters, counters, 0)?;
                let kind = event::BLOCKING_SYNC | event::DISABLE_TIMING;
                driver.cuEventCreate(&mut fitting.end, kind)
            };
            register().inspect_err(|_| _ = unregister())
        };
        self.leases.lock()[ring.index].fitting = outcome.ok().map(|()| fitting);
        outcome.map(|()| fitting)
    }

    /// Waits for the queued copies that use a part of the client's memory.
    pub fn settle(&self, driver: &Driver, range: &Range<u64>) -> Result {
        let busy = (0..self.rings.len()).filter(|&ring| self.pump.touches(ring, range));
        let fittings = busy.filter_map(|ring| self.leases.lock()[ring].fitting);
        let ends: Vec<_> = fittings.map(|fitting| fitting.end).collect();
        // SAFETY: the handles are the driver's.
        let wait = |end| unsafe { driver.cuEventSynchronize(end) };
        let _relaxed = Relaxed::new(driver);
        ends.into_iter().try_for_each(wait)
    }

    /// Lets moves fail alone. `report` gets the context of each that does.
    pub fn on_failure(&'static self, report: impl Fn(Context) + Send + Sync + 'static) {
        let report = move |ring: usize| {
            let holder = self.leases.lock().get(ring).and_then(|lease| lease.holder);
            holder.into_iter().for_each(|it| report(it.context));
        };
        self.pump.on_failure.get_or_init(|| Box::new(report));
    }

    /// Whether a context has still to move anything at these addresses.
    pub fn has_queued(&self, context: Context, range: &Range<u64>) -> bool {
        let mut busy = (0..self.rings.len()).filter(|&ring| self.pump.touches(ring, range));
        busy.any(|ring| (self.leases.lock()[ring].holder).is_some_and(|it| it.context == context))
    }

    /// Gives up the copies of a context that has ended, and waits until none is on its way.
    pub fn forget(&self, context: Context) {
        for ring in &self.rings {
            let fitting = self.leases.lock()[ring.index].fitting;
            if fitting.is_none_or(|fitting| fitting.context != context) {
                continue;
            }
            let tally = ring.tally.lock();
            self.pump.cancel(ring.index);
            // First, or the ring could be taken while it seemed to be registered.
            self.leases.lock()[ring.index].fitting = None;
            ring.counters.moved.store(tally.chunks, Ordering::Release);
            ring.counters.passed.store(tally.steps, Ordering::Release);
        }
    }
}

/// One copy, as it is being queued.
struct Convoy<'a> {
    carrier: &'a Carrier,
    driver: &'a Driver,
    stream: Stream,
    ring: &'a Ring,
    fitting: Fitting,
    tally: MutexGuard<'a, Tally>,
}

impl Convoy<'_> {
    /// Each chunk's offset in the copy, its buffer, and its move.
    fn chunks(
        &self,
        way: Way,
        address: u64,
        len: usize,
    ) -> impl Iterator<Item = (usize, HostPtr, Move)> + use<> {
        let (bounce, ring, buffers) = (self.carrier.bounce, self.ring.index, self.ring.buffers);
        (0..len).step_by(bounce.chunk_len()).map(move |offset| {
            let slot = offset % bounce.ring_len();
            #[expect(clippy::cast_possible_truncation, reason = "a chunk is at most 16 MiB")]
            let chunk = Move {
                address: address + offset as u64,
                offset: (ring * bounce.ring_len() + slot) as u64,
                len: bounce.chunk_len().min(len - offset) as u32,
                to_client: (way == Way::ToClient).into(),
            };
            (offset, HostPtr(buffers.0 + slot), chunk)
        })
    }

    /// How many chunks before the one at `offset` must be out of the ring for it to have a buffer.
    fn must_leave(&self, offset: usize) -> u32 {
        let bounce = self.carrier.bounce;
        let count = (offset / bounce.chunk_len() + 1).saturating_sub(bounce.depth());
        u32::try_from(count).unwrap_or(u32::MAX)
    }

    fn fetch(
        &mut self,
        address: u64,
        len: usize,
        empty: impl Fn(usize, HostPtr, usize) -> Result,
    ) -> Result {
        // The source is read only once the stream gets here: earlier work may be writing it.
        let start = self.pass()?;
        for (offset, buffer, chunk) in self.chunks(Way::FromClient, address, len) {
            self.await_chunks(self.tally.chunks.wrapping_add(1))?;
            self.queue(chunk, start.wrapping_add(self.must_leave(offset)));
            empty(offset, buffer, chunk.len as usize)?;
            self.pass()?;
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        address: u64,
        len: usize,
        fill: impl Fn(usize, HostPtr, usize) -> Result,
    ) -> Result {
        let start = self.tally.chunks;
        for (offset, buffer, chunk) in self.chunks(Way::ToClient, address, len) {
            if let gone @ 1.. = self.must_leave(offset) {
                self.await_chunks(start.wrapping_add(gone))?;
            }
            fill(offset, buffer, chunk.len as usize)?;
            let filled = self.pass()?;
            self.queue(chunk, filled);
        }
        Ok(())
    }

    /// Holds the stream until every chunk has landed, which leaves the ring idle.
    fn finish(mut self) -> Result {
        self.await_chunks(self.tally.chunks)?;
        self.pass()?;
        // SAFETY: the handles are the driver's.
        unsafe { self.driver.cuEventRecord(self.fitting.end, self.stream) }
    }

    fn queue(&mut self, chunk: Move, after: u32) {
        self.tally.chunks = self.tally.chunks.wrapping_add(1);
        self.carrier.pump.queue(self.ring.index, chunk, after);
    }

    /// Has the stream announce its next step, and returns that.
    fn pass(&mut self) -> Result<u32> {
        let step = self.tally.steps.wrapping_add(1);
        let counter = self.on_device(&self.ring.counters.passed);
        // SAFETY: the handle is the driver's, and the counter is registered.
        unsafe { (self.driver).cuStreamWriteValue32_v2(self.stream, counter, step, 0) }?;
        self.tally.steps = step;
        Ok(step)
    }

    fn await_chunks(&self, count: u32) -> Result {
        let counter = self.on_device(&self.ring.counters.moved);
        // SAFETY: as in `pass`. No flags ask for a comparison that allows for wrapping.
        unsafe { (self.driver).cuStreamWaitValue32_v2(self.stream, counter, count, 0) }
    }

    fn on_device(&self, counter: &AtomicU32) -> DevicePtr {
        let offset = ptr::from_ref(counter).addr() - ptr::from_ref(self.ring.counters).addr();
        self.fitting.counters + offset as u64
    }
}
