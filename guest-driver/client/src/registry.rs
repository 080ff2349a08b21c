//! What the client knows of the driver's objects: enough to answer the simplest calls, and to tell
//! that the commonest will succeed. The worker stays the authority; what is not here is asked.

use margay_abi::{Context, Device, Event, Function, LinkState, Result, Status, Stream};
use margay_wire::handles::Table;
use margay_wire::sites::Site;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::api::{KnownFunction, Linker, Namesakes};
use crate::memory::{Advice, DeviceRanges, GraphMirrors, HostRegions};
use crate::thread;

#[derive(Clone, Copy)]
pub struct ContextInfo {
    pub device: Device,
    /// How often a primary context is retained, or none for a created one.
    pub retained: Option<u32>,
    /// False for a primary context between its reset or last release and its next retention.
    pub is_active: bool,
}

/// A stream that is being captured. The per-thread stream also needs its thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Capture {
    stream: Stream,
    thread: usize,
    context: Context,
}

#[derive(Default)]
pub struct Registry {
    pub contexts: FxHashMap<Context, ContextInfo>,
    /// How many calls of `cuCtxAttach` on each context no `cuCtxDetach` has matched yet.
    pub attachments: FxHashMap<Context, u64>,
    /// Streams and events, with their contexts. Events that other processes can see are left out,
    /// so that their records and waits are never deferred.
    pub members: Table<Context>,
    /// The events that have left `members` because a capture may have recorded them.
    pub captured_events: FxHashSet<Event>,
    pub functions: FxHashMap<Function, KnownFunction>,
    /// The last value set for each attribute of a function or kernel.
    pub function_attributes: FxHashMap<(u64, u32, Device), i32>,
    pub namesakes: Namesakes,
    pub linkers: FxHashMap<LinkState, Linker>,
    pub device_ranges: DeviceRanges,
    pub host_regions: HostRegions,
    pub advice: Advice,
    pub graph_mirrors: GraphMirrors,
    /// Whether a graph has allocated or freed memory, after which relaunching one can fail.
    pub has_graph_memory: bool,
    /// Whether a graph has had an event node. A launch's scope does not name such an event, so
    /// another thread's use of it could pass a deferred launch.
    pub has_graph_events: bool,
    /// The streams on which captures began, until they end.
    pub captures: Vec<Capture>,
    /// The contexts in which a call has returned an error that stays.
    pub failed: FxHashSet<Context>,
}

impl Registry {
    pub fn has_hazards(&self) -> bool {
        !self.captures.is_empty() || !self.failed.is_empty()
    }

    /// What is known of `context`, or for null of the current one, with the error for neither.
    pub fn context(&self, context: Context) -> Result<ContextInfo> {
        let (id, gone) = match thread::context() {
            current if context.is_null() && !current.is_null() => {
                (current, Status::CONTEXT_IS_DESTROYED)
            }
            _ => (context, Status::INVALID_CONTEXT),
        };
        self.contexts.get(&id).copied().ok_or(gone)
    }

    /// The current context, if it can take work.
    #[inline]
    pub fn active_context(&self) -> Option<(Context, Device)> {
        let current = thread::context();
        self.contexts
            .get(&current)
            .filter(|info| info.is_active)
            .map(|info| (current, info.device))
    }

    /// A context at a site that can take work: the current one, if it is such.
    pub fn context_on(&self, site: Site) -> Option<Context> {
        let current = self.contexts.get_key_value(&thread::context());
        (current.into_iter().chain(&self.contexts))
            .find(|(context, info)| info.is_active && Site::of(context.0) == site)
            .map(|(&context, _)| context)
    }

    /// The context of a stream, with the error for one that does not exist.
    pub fn stream_context(&self, stream: Stream) -> Result<Context> {
        if stream.is_builtin() {
            return self.context(Context::NULL).map(|_| thread::context());
        }
        self.member(stream).ok_or(Status::INVALID_HANDLE)
    }

    #[inline]
    fn member<H: margay_abi::Handle>(&self, id: H) -> Option<Context> {
        self.members
            .get(id.bits())
            .copied()
            .filter(|_| margay_wire::handles::is_kind(id.bits(), H::KIND))
    }

    /// The current context and its device, if it is active and `stream` is one of its streams.
    #[inline]
    pub fn ready(&self, stream: Stream) -> Option<(Context, Device)> {
        self.active_context()
            .filter(|&(current, _)| stream.is_builtin() || self.member(stream) == Some(current))
    }

    #[inline]
    pub fn event_context(&self, event: Event) -> Option<Context> {
        self.member(event)
    }

    /// What identifies a capture that this thread begins on `stream`.
    pub fn capture_on(&self, stream: Stream) -> Capture {
        let thread = if stream == Stream::PER_THREAD {
            thread::id()
        } else {
            0
        };
        Capture {
            stream,
            thread,
            context: self.stream_context(stream).unwrap_or_default(),
        }
    }

    /// Forgets one capture on `stream`, if there is one.
    pub fn end_capture(&mut self, stream: Stream) {
        let ended = self.capture_on(stream);
        if let Some(index) = self.captures.iter().position(|capture| *capture == ended) {
            self.captures.swap_remove(index);
        }
    }

    /// Forgets what is known of functions, because some have been unloaded.
    pub fn forget_functions(&mut self) {
        self.functions.clear();
        self.function_attributes.clear();
    }

    /// Forgets the objects that ended with a context. Its memory is released separately.
    pub fn forget_contents(&mut self, context: Context) {
        self.members.remove_owned(context.0);
        self.forget_functions();
        self.captures.retain(|capture| capture.context != context);
        self.failed.remove(&context);
    }
}
