//! What each of the program's threads has: its stack of contexts, and a queue to each site.
//!
//! Programs call CUDA from exit handlers, after Rust would have destroyed a thread-local. So this
//! one has no destructor, and a pthread key's cleans up, which does not run for `exit`.

use std::cell::{Cell, RefCell, RefMut};
use std::ffi::c_void;
use std::mem::{ManuallyDrop, replace};
use std::ptr;
use std::sync::LazyLock;

use margay_abi::{Context, Result, Status};
use margay_wire::costs::Costs;
use margay_wire::sites::Site;

use crate::call::{Buffers, Wait};
use crate::forward;
use crate::lane::Lane;
use crate::session::{Session, session};

struct Thread {
    /// The top of the stack, or null.
    context: Cell<Context>,
    lower_contexts: RefCell<Vec<Context>>,
    /// By site.
    lanes: RefCell<Vec<Option<Lane>>>,
    /// Where the next call goes, whatever its arguments.
    forced_site: Cell<Option<Site>>,
    buffers: Cell<Option<Box<Buffers>>>,
    scratch: Cell<Vec<u8>>,
    costs: Cell<Costs>,
    in_callback: Cell<bool>,
}

thread_local! {
    static THREAD: ManuallyDrop<Thread> = const {
        ManuallyDrop::new(Thread {
            context: Cell::new(Context::NULL),
            lower_contexts: RefCell::new(Vec::new()),
            lanes: RefCell::new(Vec::new()),
            forced_site: Cell::new(None),
            buffers: Cell::new(None),
            scratch: Cell::new(Vec::new()),
            costs: Cell::new(Costs::NONE),
            in_callback: Cell::new(false),
        })
    };
}

impl Thread {
    /// The place for its queue to a site, unless a call is using a queue.
    #[inline]
    fn lane(&self, site: Site) -> Option<RefMut<'_, Option<Lane>>> {
        let mut lanes = self.lanes.try_borrow_mut().ok()?;
        if lanes.len() <= site.index() {
            clean_up_at_exit();
            lanes.resize_with(site.index() + 1, || None);
        }
        Some(RefMut::map(lanes, |lanes| &mut lanes[site.index()]))
    }

    /// Leaves its queue to a site for other threads, and takes `other` in its place.
    fn exchange_lane(&self, session: &Session, site: Site, other: Option<Lane>) {
        let old = self
            .lane(site)
            .and_then(|mut own| replace(&mut *own, other));
        session.channels.get(site).spare_lanes.lock().extend(old);
    }
}

/// Has [`clean_up`] run when this thread ends.
#[cold]
fn clean_up_at_exit() {
    static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: the pointer is to a local, and the library is never unloaded.
        (unsafe { libc::pthread_key_create(&mut key, Some(clean_up)) } == 0).then_some(key)
    });
    if let Some(key) = *KEY {
        // SAFETY: the key exists. Any value but null has the destructor run.
        unsafe { libc::pthread_setspecific(key, ptr::dangling::<c_void>()) };
    }
}

extern "C" fn clean_up(_: *mut c_void) {
    THREAD.with(|thread| {
        if let Ok(session) = session() {
            for site in session.channels.sites().chain(session.channels.steward()) {
                if thread.lane(site).is_some_and(|lane| lane.is_some())
                    && at_site(site, || forward::margayEndThread(Wait::No)).is_ok()
                {
                    thread.exchange_lane(session, site, None);
                }
            }
            thread.lanes.take();
        }
        thread.lower_contexts.take();
        thread.buffers.take();
        thread.scratch.take();
    });
}

/// In a forked child, forgets the queues that are the parent's.
pub fn disown_lanes() {
    THREAD.with(|thread| {
        if let Ok(mut lanes) = thread.lanes.try_borrow_mut() {
            std::mem::take(&mut *lanes).leak();
        }
    });
}

/// The current context, or null.
#[inline]
pub fn context() -> Context {
    THREAD.with(|thread| thread.context.get())
}

pub fn push_context(context: Context) {
    THREAD.with(|thread| {
        let below = thread.context.replace(context);
        if !below.is_null() {
            clean_up_at_exit();
            thread.lower_contexts.borrow_mut().push(below);
        }
    });
}

/// Returns the context that was current, or null.
pub fn pop_context() -> Context {
    THREAD.with(|thread| {
        thread
            .context
            .replace(thread.lower_contexts.borrow_mut().pop().unwrap_or_default())
    })
}

pub fn replace_context(context: Context) {
    THREAD.with(|thread| thread.context.set(context));
}

/// The site of the current context, or the first.
#[inline]
pub fn site() -> Site {
    Site::of(context().0)
}

/// Runs `body` with another context current.
pub fn within<T>(context: Context, body: impl FnOnce() -> T) -> T {
    let own = THREAD.with(|thread| thread.context.replace(context));
    let result = body();
    replace_context(own);
    result
}

/// Has the first call that `body` makes go to a site, whatever its arguments.
pub fn at_site<T>(site: Site, body: impl FnOnce() -> T) -> T {
    THREAD.with(|thread| thread.forced_site.set(Some(site)));
    let result = body();
    take_forced_site();
    result
}

pub fn take_forced_site() -> Option<Site> {
    THREAD.with(|thread| thread.forced_site.take())
}

/// Runs `body` with this thread's queue to a site, which it gets now if it has none.
#[inline]
pub fn with_lane<T>(
    session: &'static Session,
    site: Site,
    body: impl FnOnce(&mut Lane) -> Result<T>,
) -> Result<T> {
    THREAD.with(|thread| {
        // Host functions may not call CUDA, and neither may a signal handler that interrupts it.
        let lane = thread.lane(site).filter(|_| !thread.in_callback.get());
        match &mut *lane.ok_or(Status::NOT_PERMITTED)? {
            Some(lane) => body(lane),
            none => body(none.insert(Lane::acquire(session, site)?)),
        }
    })
}

/// Has the call that `body` makes go to a site on another queue, so that it is not stuck behind
/// this thread's backlog.
pub fn aside<T>(
    session: &'static Session,
    site: Site,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    THREAD.with(|thread| {
        let mut lane = thread.lane(site).ok_or(Status::NOT_PERMITTED)?;
        let own = lane.replace(Lane::acquire(session, site)?);
        drop(lane);
        let result = at_site(site, body);
        thread.exchange_lane(session, site, own);
        result
    })
}

/// Takes this thread's buffers. A call made while another is being encoded gets fresh ones.
#[inline]
pub fn take_buffers() -> Box<Buffers> {
    THREAD
        .with(|thread| thread.buffers.take())
        .unwrap_or_default()
}

#[inline]
pub fn return_buffers(buffers: Box<Buffers>) {
    // Tested here, so that the usual case makes no call to drop nothing.
    if let Some(surplus) = THREAD.with(|thread| thread.buffers.replace(Some(buffers))) {
        drop(surplus);
    }
}

/// Takes a buffer for a launch's arguments, so that a launch allocates nothing.
#[inline]
pub fn take_scratch() -> Vec<u8> {
    THREAD.with(|thread| thread.scratch.take())
}

#[inline]
pub fn return_scratch(scratch: Vec<u8>) {
    THREAD.with(|thread| thread.scratch.set(scratch));
}

/// Runs one of the program's host functions.
pub fn run_callback(body: impl FnOnce()) {
    THREAD.with(|thread| {
        thread.in_callback.set(true);
        body();
        thread.in_callback.set(false);
    });
}

#[inline]
pub fn count(add: impl FnOnce(&mut Costs)) {
    THREAD.with(|thread| {
        let mut costs = thread.costs.get();
        add(&mut costs);
        thread.costs.set(costs);
    });
}

#[inline]
pub fn count_wait() {
    count(|costs| costs.waits += 1);
}

/// What this thread's calls have cost so far.
pub fn costs() -> Costs {
    THREAD.with(|thread| thread.costs.get())
}

/// A number that no other living thread has.
pub fn id() -> usize {
    THREAD.with(|thread| ptr::from_ref(thread).addr())
}
