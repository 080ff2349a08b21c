//! Streams, and the order that the default streams impose.

use std::sync::Arc;

use margay_abi::{self as abi, LaunchAttributeId, Result, Status, flags};
use parking_lot::Mutex;

use crate::context::{self, Context};
use crate::graph::{Operation, capture};
use crate::queue::{Marker, Queue};
use crate::registry::{Registry, unique_id};
use crate::thread;
use crate::work::{Attributes, Work};

/// Every stream. The default streams have private handles.
pub static STREAMS: Registry<abi::Stream, Stream> = Registry::new(Status::INVALID_HANDLE);

/// The numerically highest priority, which is the least urgent.
pub const LEAST_PRIORITY: i32 = 0;
/// The most urgent priority. Priorities are hints, and the host's scheduler does not see them.
pub const GREATEST_PRIORITY: i32 = -5;

/// How a stream orders against the others of its context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It waits for every blocking stream.
    Legacy,
    /// It waits for the legacy stream.
    Blocking,
    /// It waits for none.
    NonBlocking,
}

/// A stream.
pub struct Stream {
    /// A number that no other stream has had.
    pub id: u64,
    /// Its context.
    pub context: Arc<Context>,
    /// How it orders against other streams.
    pub role: Role,
    /// Its priority and other hints.
    pub attributes: Mutex<Attributes>,
    /// Its work.
    pub queue: Arc<Queue>,
}

impl Stream {
    /// A stream with `CU_STREAM_` flags.
    pub fn new(context: &Arc<Context>, flags: u32) -> Self {
        let blocking = flags & flags::stream::NON_BLOCKING == 0;
        let role = if blocking {
            Role::Blocking
        } else {
            Role::NonBlocking
        };
        Self::with_queue(context, role, context.new_queue(blocking))
    }

    /// A context's legacy stream.
    pub fn legacy(context: &Arc<Context>, queue: &Arc<Queue>) -> Self {
        Self::with_queue(context, Role::Legacy, queue.clone())
    }

    fn with_queue(context: &Arc<Context>, role: Role, queue: Arc<Queue>) -> Self {
        Self {
            id: unique_id(),
            context: context.clone(),
            role,
            attributes: Mutex::default(),
            queue,
        }
    }

    /// Its priority.
    pub fn priority(&self) -> i32 {
        self.attributes
            .lock()
            .get(LaunchAttributeId::PRIORITY)
            .member()
    }

    /// The work of other streams that its next job must follow.
    fn implicit_dependencies(&self) -> Vec<Marker> {
        match self.role {
            Role::Legacy => self.context.blocking_work(),
            Role::Blocking => self.context.legacy_work().into_iter().collect(),
            Role::NonBlocking => Vec::new(),
        }
    }

    /// The work that must finish for the stream to count as idle.
    pub fn unfinished(&self) -> Vec<Marker> {
        let mut work = match self.role {
            Role::Legacy => self.context.blocking_work(),
            _ => Vec::new(),
        };
        work.extend(self.queue.unfinished());
        work
    }

    /// Queues a job, which runs even after a fault.
    pub fn push(&self, after: Option<Marker>, job: impl FnOnce() + Send + 'static) -> Marker {
        let mut dependencies = self.implicit_dependencies();
        dependencies.extend(after);
        self.queue.push(dependencies, Box::new(job))
    }

    /// Has a quick job run in its turn, and gives the point after it unless it has run already.
    pub fn mark(&self, job: impl FnOnce() + Send + 'static) -> Option<Marker> {
        self.try_run_here(job).err().map(|job| self.push(None, job))
    }

    /// Makes later work follow some points.
    pub fn follow(&self, markers: impl IntoIterator<Item = Marker>) {
        for marker in markers {
            self.push(Some(marker), || ());
        }
    }

    /// Runs a job on this thread if nothing is ahead of it, and otherwise gives it back.
    pub fn try_run_here<F: FnOnce()>(&self, job: F) -> Result<(), F> {
        if self.implicit_dependencies().is_empty() {
            self.queue.try_run_here(job)
        } else {
            Err(job)
        }
    }

    /// Queues work, however full the stream is.
    pub fn enqueue(&self, work: Work) -> Marker {
        let context = self.context.clone();
        self.push(None, move || work.run(&context))
    }

    /// Takes the work of an asynchronous call, or gives it to a capture.
    pub fn submit(&self, work: Work) -> Result {
        if !capture::intercept(self, |_| Ok(Operation::Work(work.clone())))? {
            self.queue.wait_for_room();
            self.enqueue(work);
        }
        Ok(())
    }

    /// Does the work of a blocking call.
    pub fn complete(&self, work: Work) -> Result {
        capture::forbid_in(self)?;
        if self.try_run_here(|| work.run(&self.context)).is_err() {
            self.enqueue(work).wait();
        }
        self.context.synchronized()
    }
}

/// The stream that a handle names, unless its context has a sticky error.
pub fn get(handle: abi::Stream) -> Result<Arc<Stream>> {
    let stream = STREAMS.get(match handle {
        abi::Stream::NULL | abi::Stream::LEGACY => context::current()?.legacy_stream,
        abi::Stream::PER_THREAD => per_thread(&context::current()?),
        created => created,
    })?;
    stream.context.health()?;
    Ok(stream)
}

fn per_thread(context: &Arc<Context>) -> abi::Stream {
    thread::update(|state| {
        let streams = &mut state.default_streams;
        if let Some(&(_, stream)) = streams.iter().find(|(owner, _)| *owner == context.id) {
            return stream;
        }
        streams.retain(|&(_, stream)| STREAMS.get(stream).is_ok());
        let stream = STREAMS.add(Stream::new(context, 0));
        streams.push((context.id, stream));
        stream
    })
}
