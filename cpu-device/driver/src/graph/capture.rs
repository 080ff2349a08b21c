//! Stream capture, and the calls that it forbids.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{ThreadId, current};

use margay_abi::{CaptureMode, CaptureStatus, EdgeData, GraphNode, NodeType, Result, Status};
use parking_lot::{Mutex, MutexGuard};

use super::{GRAPHS, Graph, Operation};
use crate::check::{ensure, valid};
use crate::context::Context;
use crate::event::Event;
use crate::registry::unique_id;
use crate::stream::{Role, Stream};
use crate::thread;

static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());
/// Whether `CAPTURES` has any, which spares most calls its lock.
static ANY: AtomicBool = AtomicBool::new(false);

/// The nodes that the next node of a stream depends on, as two arrays that a query can point to.
#[derive(Clone, Default)]
pub struct Frontier {
    /// The nodes.
    pub nodes: Vec<GraphNode>,
    /// The data of the edge from each.
    pub edges: Vec<EdgeData>,
}

impl Frontier {
    fn dependencies(&self) -> Vec<(GraphNode, EdgeData)> {
        self.nodes
            .iter()
            .copied()
            .zip(self.edges.iter().copied())
            .collect()
    }

    fn extend(&mut self, dependencies: &[(GraphNode, EdgeData)]) {
        for &(node, data) in dependencies {
            if !self.nodes.contains(&node) {
                self.nodes.push(node);
                self.edges.push(data);
            }
        }
    }

    fn of(dependencies: &[(GraphNode, EdgeData)]) -> Self {
        let (nodes, edges) = dependencies.iter().copied().unzip();
        Self { nodes, edges }
    }
}

/// Where in a capture an event was recorded.
#[derive(Clone)]
pub struct CapturedPoint {
    capture: u64,
    frontier: Frontier,
}

/// A stream that takes part in a capture.
struct Member {
    stream: u64,
    context: u64,
    is_blocking: bool,
    frontier: Frontier,
}

impl Member {
    fn new(stream: &Stream, frontier: Frontier) -> Self {
        Self {
            stream: stream.id,
            context: stream.context.id,
            is_blocking: stream.role == Role::Blocking,
            frontier,
        }
    }
}

struct Capture {
    id: u64,
    graph: Arc<Graph>,
    /// Whether the capture made the graph, and so destroys it on failure.
    owns_graph: bool,
    mode: CaptureMode,
    thread: ThreadId,
    is_invalidated: bool,
    /// The stream that began it comes first.
    members: Vec<Member>,
}

impl Capture {
    fn check_valid(&self) -> Result {
        ensure(!self.is_invalidated, Status::STREAM_CAPTURE_INVALIDATED)
    }

    fn invalidate<T>(&mut self, error: Status) -> Result<T> {
        self.is_invalidated = true;
        Err(error)
    }

    fn has_unjoined_work(&self) -> bool {
        let joined = self
            .graph
            .ancestry(self.members[0].frontier.nodes.iter().copied());
        self.members
            .iter()
            .flat_map(|member| &member.frontier.nodes)
            .any(|node| !joined.contains(node))
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if self.owns_graph {
            let _ = GRAPHS.remove(self.graph.handle);
        }
    }
}

fn lock_if_any() -> Option<MutexGuard<'static, Vec<Capture>>> {
    ANY.load(Ordering::Acquire).then(|| CAPTURES.lock())
}

/// The indices of a stream's capture, and of the stream among its members.
fn locate(captures: &[Capture], stream: &Stream) -> Option<(usize, usize)> {
    captures.iter().enumerate().find_map(|(index, capture)| {
        Some((
            index,
            capture
                .members
                .iter()
                .position(|member| member.stream == stream.id)?,
        ))
    })
}

/// Invalidates the captures that `conflicts` picks, and fails if there are any.
fn forbid(error: Status, conflicts: impl Fn(&Capture) -> bool) -> Result {
    let Some(mut captures) = lock_if_any() else {
        return Ok(());
    };
    let mut outcome = Ok(());
    for capture in captures.iter_mut().filter(|capture| conflicts(capture)) {
        outcome = capture.invalidate(error);
    }
    outcome
}

/// Whether work in `stream` would have to order against a capture.
fn orders_against(stream: &Stream, capture: &Capture) -> bool {
    let is_ordered = |member: &Member| member.is_blocking && member.context == stream.context.id;
    stream.role == Role::Legacy && capture.members.iter().any(is_ordered)
}

/// Runs `action` on a stream's capture and its place in that, if it has a valid one.
fn with_member<T>(
    stream: &Stream,
    action: impl FnOnce(&mut Capture, usize) -> Result<T>,
) -> Result<Option<T>> {
    forbid(Status::STREAM_CAPTURE_IMPLICIT, |capture| {
        orders_against(stream, capture)
    })?;
    let Some(mut captures) = lock_if_any() else {
        return Ok(None);
    };
    let Some((index, member)) = locate(&captures, stream) else {
        return Ok(None);
    };
    captures[index].check_valid()?;
    action(&mut captures[index], member).map(Some)
}

/// Whether work given to a stream now would be captured.
pub fn is_capturing(stream: &Stream) -> Result<bool> {
    Ok(with_member(stream, |_, _| Ok(()))?.is_some())
}

/// If a stream is being captured, adds a node in place of its work, and says so.
pub fn intercept(
    stream: &Stream,
    operation: impl FnOnce(&Graph) -> Result<Operation>,
) -> Result<bool> {
    let captured = with_member(stream, |capture, member| {
        let frontier = &mut capture.members[member].frontier;
        let node = capture
            .graph
            .add_node(operation(&capture.graph)?, &frontier.dependencies())?;
        *frontier = Frontier::of(&[(node, EdgeData::default())]);
        Ok(())
    });
    Ok(captured?.is_some())
}

/// Refuses a call that cannot be captured, if its stream is being captured.
pub fn forbid_in(stream: &Stream) -> Result {
    with_member(stream, |capture, _| {
        capture.invalidate::<()>(Status::STREAM_CAPTURE_UNSUPPORTED)
    })
    .map(drop)
}

/// Refuses a call that acts on all of a context's streams, if one is being captured.
pub fn forbid_in_context(context: &Context) -> Result {
    forbid(Status::STREAM_CAPTURE_UNSUPPORTED, |capture| {
        capture
            .members
            .iter()
            .any(|member| member.context == context.id)
    })
}

/// Refuses a call that a capture would miss, unless the capture modes allow it.
pub fn forbid_unsafe_call() -> Result {
    forbid(Status::STREAM_CAPTURE_UNSUPPORTED, |capture| {
        let is_own = capture.thread == current().id() && capture.mode != CaptureMode::RELAXED;
        match thread::inspect(|state| state.capture_mode) {
            CaptureMode::GLOBAL => is_own || capture.mode == CaptureMode::GLOBAL,
            CaptureMode::THREAD_LOCAL => is_own,
            _ => false,
        }
    })
}

/// Refuses a question about an event that was last recorded in a capture, where it never occurs.
pub fn forbid_captured(event: &Event) -> Result {
    let Some(point) = event.captured() else {
        return Ok(());
    };
    forbid(Status::CAPTURED_EVENT, |capture| {
        capture.id == point.capture
    })?;
    Err(Status::INVALID_VALUE)
}

/// If a stream is being captured, records an event in the capture, and says so.
pub fn record(stream: &Stream, event: &Event) -> Result<bool> {
    let point = with_member(stream, |capture, member| {
        Ok(CapturedPoint {
            capture: capture.id,
            frontier: capture.members[member].frontier.clone(),
        })
    })?;
    Ok(point.map(|point| event.record_captured(point)).is_some())
}

/// If a capture has the stream or the event, makes the one wait for the other there, and says so.
pub fn wait(stream: &Stream, event: &Event) -> Result<bool> {
    let Some(point) = event.captured() else {
        // An event that was never recorded is no dependency.
        let isolate = |capture: &mut Capture, _| match event.was_recorded() {
            true => capture.invalidate(Status::STREAM_CAPTURE_ISOLATION),
            false => Ok(()),
        };
        return Ok(with_member(stream, isolate)?.is_some());
    };
    let mut captures = CAPTURES.lock();
    let index = captures
        .iter()
        .position(|capture| capture.id == point.capture)
        .ok_or(Status::INVALID_VALUE)?;
    captures[index].check_valid()?;
    match locate(&captures, stream) {
        None if stream.role == Role::Legacy => {
            return captures[index].invalidate(Status::STREAM_CAPTURE_IMPLICIT);
        }
        None => captures[index]
            .members
            .push(Member::new(stream, point.frontier)),
        Some((own, member)) if own == index => captures[own].members[member]
            .frontier
            .extend(&point.frontier.dependencies()),
        Some((own, _)) => {
            captures[index].is_invalidated = true;
            return captures[own].invalidate(Status::STREAM_CAPTURE_MERGE);
        }
    }
    Ok(true)
}

/// Starts to capture a stream: into a new graph, or after some nodes of a given one.
pub fn begin(
    stream: &Stream,
    mode: CaptureMode,
    into: Option<Arc<Graph>>,
    after: &[(GraphNode, EdgeData)],
) -> Result {
    valid(mode.name().is_some())?;
    ensure(
        stream.role != Role::Legacy,
        Status::STREAM_CAPTURE_UNSUPPORTED,
    )?;
    let mut captures = CAPTURES.lock();
    ensure(locate(&captures, stream).is_none(), Status::ILLEGAL_STATE)?;
    captures.push(Capture {
        id: unique_id(),
        owns_graph: into.is_none(),
        graph: into.unwrap_or_else(Graph::create),
        mode,
        thread: current().id(),
        is_invalidated: false,
        members: vec![Member::new(stream, Frontier::of(after))],
    });
    ANY.store(true, Ordering::Release);
    Ok(())
}

/// Ends the capture that a stream began, and gives its graph.
pub fn end(stream: &Stream) -> Result<Arc<Graph>> {
    let mut captures = CAPTURES.lock();
    let (index, member) = locate(&captures, stream).ok_or(Status::ILLEGAL_STATE)?;
    if member != 0 {
        return captures[index].invalidate(Status::STREAM_CAPTURE_UNMATCHED);
    }
    let mut capture = captures.remove(index);
    ANY.store(!captures.is_empty(), Ordering::Release);
    let is_right_thread = capture.mode == CaptureMode::RELAXED || capture.thread == current().id();
    ensure(is_right_thread, Status::STREAM_CAPTURE_WRONG_THREAD)?;
    capture.check_valid()?;
    ensure(
        !capture.has_unjoined_work(),
        Status::STREAM_CAPTURE_UNJOINED,
    )?;
    capture.owns_graph = false;
    Ok(capture.graph.clone())
}

fn abandon(began_in: impl Fn(&Member) -> bool) {
    if let Some(mut captures) = lock_if_any() {
        captures.retain(|capture| !began_in(&capture.members[0]));
        ANY.store(!captures.is_empty(), Ordering::Release);
    }
}

/// Ends the capture that a destroyed stream began.
pub fn release_stream(stream: &Stream) {
    abandon(|origin| origin.stream == stream.id);
}

/// Ends the captures that a destroyed context's streams began.
pub fn release_context(context: &Context) {
    abandon(|origin| origin.context == context.id);
}

/// Whether a capture is adding to a graph.
pub fn is_target(graph: &Graph) -> bool {
    lock_if_any()
        .is_some_and(|captures| captures.iter().any(|capture| capture.graph.id == graph.id))
}

/// A stream's status. If it is active, `inspect` gets the capture's id, graph and frontier.
pub fn status(
    stream: &Stream,
    inspect: impl FnOnce(u64, &Graph, &Frontier) -> Result,
) -> Result<CaptureStatus> {
    let Some(captures) = lock_if_any() else {
        return Ok(CaptureStatus::NONE);
    };
    // Merely asking about the legacy stream invalidates nothing.
    ensure(
        !captures
            .iter()
            .any(|capture| orders_against(stream, capture)),
        Status::STREAM_CAPTURE_IMPLICIT,
    )?;
    match locate(&captures, stream).map(|(index, member)| (&captures[index], member)) {
        None => Ok(CaptureStatus::NONE),
        Some((capture, _)) if capture.is_invalidated => Ok(CaptureStatus::INVALIDATED),
        Some((capture, member)) => inspect(
            capture.id,
            &capture.graph,
            &capture.members[member].frontier,
        )
        .map(|()| CaptureStatus::ACTIVE),
    }
}

/// Adds to what a stream's next node depends on, or replaces that.
pub fn update_dependencies(
    stream: &Stream,
    dependencies: &[(GraphNode, EdgeData)],
    replace: bool,
) -> Result {
    let updated = with_member(stream, |capture, member| {
        capture
            .graph
            .check_dependencies(dependencies, NodeType::KERNEL)?;
        let frontier = &mut capture.members[member].frontier;
        if replace {
            *frontier = Frontier::default();
        }
        frontier.extend(dependencies);
        Ok(())
    });
    updated?.ok_or(Status::ILLEGAL_STATE)
}
