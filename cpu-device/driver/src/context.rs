//! Contexts: what owns streams, modules and memory, and what a fault ruins.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use margay_abi::{self as abi, CacheConfig, Result, Status};
use margay_ptx_machine::limits::DEFAULT_STACK_BYTES;
use parking_lot::Mutex;

use crate::check::ensure;
use crate::device::{self, Device};
use crate::graph::capture;
use crate::memory::heap::Heap;
use crate::memory::{pool, space};
use crate::queue::{Marker, Queue};
use crate::registry::{Registry, new_handle, unique_id};
use crate::stream::{STREAMS, Stream};
use crate::{code, event, output, reference, texture, thread};

static CONTEXTS: Registry<abi::Context, Context> = Registry::new(Status::INVALID_CONTEXT);

/// The fault that has made CUDA unusable in this process, if any.
static PROCESS_FAULT: AtomicU32 = AtomicU32::new(0);

/// A context. A primary one is made anew, under its old handle, each time that it is activated.
pub struct Context {
    /// Its handle.
    pub handle: abi::Context,
    /// A number that no other context has had.
    pub id: u64,
    /// Its device.
    pub device: &'static Device,
    /// The private handle of its legacy default stream.
    pub legacy_stream: abi::Stream,
    /// What programs can change.
    pub settings: Mutex<Settings>,
    /// The ids of the contexts whose memory its kernels may reach.
    pub peers: Mutex<BTreeSet<u64>>,
    /// The memory behind device `malloc`, once a kernel has called it.
    pub heap: Mutex<Option<Heap>>,
    /// How many calls of `cuCtxAttach` no `cuCtxDetach` has matched yet.
    pub attachments: Mutex<u64>,
    /// Set on a fault, to end the kernels that are running.
    pub cancel: AtomicBool,
    fault: AtomicU32,
    /// Cleans up after work, apart from every stream.
    epilogue: Arc<Queue>,
    /// What all work must follow.
    barriers: Mutex<Vec<Marker>>,
    legacy_queue: Arc<Queue>,
    /// The other streams' queues, which outlive their streams until they run dry, and whether
    /// each orders against the legacy stream.
    queues: Mutex<Vec<(Weak<Queue>, bool)>>,
}

/// A context's settings.
#[derive(Clone, Copy)]
pub struct Settings {
    /// Its `CU_CTX_` flags.
    pub flags: u32,
    /// Its limits, indexed by [`abi::Limit`].
    pub limits: [usize; 7],
    /// A hint that is only reported back.
    pub cache: CacheConfig,
}

impl Context {
    /// Makes a context under `handle`.
    pub fn create(handle: abi::Context, device: &'static Device, flags: u32) -> Result {
        Status(PROCESS_FAULT.load(Ordering::Acquire)).ok()?;
        let context = Arc::new(Self {
            handle,
            id: unique_id(),
            device,
            legacy_stream: new_handle(),
            settings: Mutex::new(Settings {
                flags,
                limits: [
                    DEFAULT_STACK_BYTES as usize,
                    1 << 20,
                    8 << 20,
                    2,
                    2048,
                    64,
                    0,
                ],
                cache: CacheConfig::NONE,
            }),
            peers: Mutex::default(),
            heap: Mutex::default(),
            attachments: Mutex::default(),
            cancel: AtomicBool::new(false),
            fault: AtomicU32::new(0),
            epilogue: Arc::default(),
            barriers: Mutex::default(),
            legacy_queue: Arc::default(),
            queues: Mutex::default(),
        });
        STREAMS.insert(
            context.legacy_stream,
            Stream::legacy(&context, &context.legacy_queue),
        );
        CONTEXTS.insert(handle, context);
        Ok(())
    }

    /// Lets its work finish, then ends it with all that it owns.
    pub fn destroy(&self) {
        let _ = CONTEXTS.remove(self.handle);
        self.drain();
        self.ruin(Status::CONTEXT_IS_DESTROYED);
        STREAMS.remove_if(|stream| stream.context.id == self.id);
        event::EVENTS.remove_if(|event| event.context.id == self.id);
        capture::release_context(self);
        code::release_context(self);
        reference::release_context(self);
        texture::release_context(self);
        self.heap.lock().take();
        space::remove_if(|block| block.context.is_some_and(|owner| owner.id == self.id));
    }

    /// The sticky error, if there is one.
    pub fn health(&self) -> Result {
        Status(self.fault.load(Ordering::Acquire)).ok()
    }

    /// Records a kernel's fault. A failed assertion ruins its context, and any other the process.
    pub fn fail(&self, fault: Status) {
        self.ruin(fault);
        if fault != Status::ASSERT {
            keep_first(&PROCESS_FAULT, fault);
            CONTEXTS
                .all()
                .iter()
                .for_each(|context| context.ruin(fault));
        }
    }

    fn ruin(&self, fault: Status) {
        keep_first(&self.fault, fault);
        self.cancel.store(true, Ordering::Release);
    }

    /// The value of a limit, unless the device does not have it.
    pub fn limit(&self, limit: abi::Limit) -> Option<usize> {
        self.settings.lock().limits.get(limit.0 as usize).copied()
    }

    /// Whether the program has asked that its plain copies and memsets always wait.
    pub fn sync_memops(&self) -> bool {
        self.settings.lock().flags & abi::flags::context::SYNC_MEMOPS != 0
    }

    /// Whether this is its device's primary context.
    pub fn is_primary(&self) -> bool {
        self.device.primary.lock().handle == self.handle
    }

    /// Makes the queue of a new stream.
    pub fn new_queue(&self, blocking: bool) -> Arc<Queue> {
        let queue = Arc::<Queue>::default();
        let mut barriers = self.barriers.lock();
        barriers.retain(|barrier| !barrier.is_reached());
        if !barriers.is_empty() {
            queue.push(barriers.clone(), Box::new(|| ()));
        }
        let mut queues = self.queues.lock();
        queues.retain(|(queue, _)| queue.strong_count() > 0);
        queues.push((Arc::downgrade(&queue), blocking));
        queue
    }

    /// The unfinished work of the legacy stream.
    pub fn legacy_work(&self) -> Option<Marker> {
        self.legacy_queue.unfinished()
    }

    /// The unfinished work of the streams that order against the legacy stream.
    pub fn blocking_work(&self) -> Vec<Marker> {
        let queues = self.queues.lock();
        let blocking = queues.iter().filter(|(_, blocking)| *blocking);
        blocking
            .filter_map(|(queue, _)| queue.upgrade()?.unfinished())
            .collect()
    }

    /// The queue of every stream.
    fn queues(&self) -> Vec<Arc<Queue>> {
        let queues = self.queues.lock();
        let others = queues.iter().filter_map(|(queue, _)| queue.upgrade());
        others.chain([self.legacy_queue.clone()]).collect()
    }

    /// All its unfinished work.
    pub fn work(&self) -> Vec<Marker> {
        self.queues().iter().filter_map(Queue::unfinished).collect()
    }

    /// Makes the later work of every stream, even of one yet to be made, follow a point.
    pub fn hold_back(&self, marker: &Marker) {
        self.barriers.lock().push(marker.clone());
        for queue in self.queues() {
            queue.push(vec![marker.clone()], Box::new(|| ()));
        }
    }

    /// Has a quick job run after the work submitted so far, without waiting for that.
    pub fn after_work(&self, job: impl FnOnce() + Send + 'static) {
        match self.work() {
            work if work.is_empty() => job(),
            work => drop(self.epilogue.push(work, Box::new(job))),
        }
    }

    /// Ends a call that has waited for work: gives its output, and then its fault.
    pub fn synchronized(&self) -> Result {
        output::flush();
        pool::trim_to_thresholds();
        self.health()
    }

    /// Waits for the work submitted so far.
    pub fn drain(&self) {
        let epilogue = self.epilogue.unfinished();
        self.work().iter().chain(&epilogue).for_each(Marker::wait);
        output::flush();
    }
}

fn keep_first(slot: &AtomicU32, fault: Status) {
    let _ = slot.compare_exchange(0, fault.0, Ordering::AcqRel, Ordering::Acquire);
}

/// A device's primary context, active or not.
pub struct Primary {
    /// Its handle, which never changes.
    pub handle: abi::Context,
    /// How often it is retained.
    pub references: u64,
    /// The flags that it gets when it is activated.
    pub flags: u32,
}

impl Primary {
    /// One that is inactive.
    pub fn new() -> Self {
        Self {
            handle: new_handle(),
            references: 0,
            flags: 0,
        }
    }

    /// The context, if it is active.
    pub fn active(&self) -> Option<Arc<Context>> {
        CONTEXTS.get(self.handle).ok()
    }

    /// Makes it inactive, and forgets its flags.
    pub fn reset(&mut self) {
        self.active().inspect(|context| context.destroy());
        self.flags = 0;
    }
}

/// The top of this thread's stack, or null.
pub fn current_handle() -> abi::Context {
    thread::inspect(|state| state.contexts.last().copied().unwrap_or_default())
}

/// The context that a handle names, ruined or not.
pub fn get(handle: abi::Context) -> Result<Arc<Context>> {
    CONTEXTS.get(handle)
}

/// The context that a handle names, or the current one for null, ruined or not.
pub fn get_or_current(handle: abi::Context) -> Result<Arc<Context>> {
    if !handle.is_null() {
        return get(handle);
    }
    let current = current_handle();
    ensure(!current.is_null(), Status::INVALID_CONTEXT)?;
    get(current).or(Err(Status::CONTEXT_IS_DESTROYED))
}

/// As [`get_or_current`], for a call that a sticky error fails.
pub fn usable(handle: abi::Context) -> Result<Arc<Context>> {
    let context = get_or_current(handle)?;
    context.health()?;
    Ok(context)
}

/// The current context, unless it has a sticky error.
pub fn current() -> Result<Arc<Context>> {
    usable(abi::Context::NULL)
}

/// Checks that a handle may be made current, as an inactive primary context's may.
pub fn check_handle(handle: abi::Context) -> Result {
    let is_primary = || {
        device::all()
            .iter()
            .any(|device| device.primary.lock().handle == handle)
    };
    ensure(get(handle).is_ok() || is_primary(), Status::INVALID_CONTEXT)
}

/// Waits for the work submitted so far to any context.
pub fn drain_all() {
    CONTEXTS.all().iter().for_each(|context| context.drain());
}
