//! Stream capture.

use margay_abi::flags::capture_dependencies::SET_CAPTURE_DEPENDENCIES;
use margay_abi::*;

use super::graphs::{check_lossless, dependencies};
use crate::check::valid;
use crate::graph::{GRAPHS, capture};
use crate::{stream, thread};

pub fn cuStreamBeginCapture_v2(stream: Stream, mode: CaptureMode) -> Result {
    capture::begin(&*stream::get(stream)?, mode, None, &[])
}

pub fn cuStreamBeginCaptureToGraph(
    stream: Stream,
    graph: Graph,
    nodes: Option<&[GraphNode]>,
    edges: Option<&[EdgeData]>,
    _count: usize,
    mode: CaptureMode,
) -> Result {
    let (stream, graph, after) = (
        stream::get(stream)?,
        GRAPHS.get(graph)?,
        dependencies(nodes, edges)?,
    );
    graph.check_dependencies(&after, NodeType::KERNEL)?;
    capture::begin(&stream, mode, Some(graph), &after)
}

pub fn cuStreamEndCapture(stream: Stream, graph: Out<Graph>) -> Result {
    graph.offer(Graph::NULL);
    graph.offer(capture::end(&*stream::get(stream)?)?.handle);
    Ok(())
}

pub fn cuStreamIsCapturing(stream: Stream, status: Out<CaptureStatus>) -> Result {
    status.set(capture::status(&*stream::get(stream)?, |_, _, _| Ok(()))?)
}

pub fn cuStreamGetCaptureInfo_v3(
    stream: Stream,
    status: Out<CaptureStatus>,
    id: Out<u64>,
    graph: Out<Graph>,
    nodes: Out<HostPtr>,
    edges: Out<HostPtr>,
    count: Out<usize>,
) -> Result {
    valid(edges.is_null() || !nodes.is_null())?;
    status.set(capture::status(
        &*stream::get(stream)?,
        |capture, target, frontier| {
            if !nodes.is_null() && edges.is_null() {
                check_lossless(frontier.edges.iter().copied())?;
            }
            id.offer(capture);
            graph.offer(target.handle);
            nodes.offer(array_of(&frontier.nodes));
            edges.offer(array_of(&frontier.edges));
            count.offer(frontier.nodes.len());
            Ok(())
        },
    )?)
}

/// The address of an array that the driver owns, or null if it is empty.
pub(super) fn array_of<T>(values: &[T]) -> HostPtr {
    values
        .first()
        .map_or(HostPtr::NULL, |_| HostPtr::new(values.as_ptr()))
}

pub fn cuStreamUpdateCaptureDependencies_v2(
    stream: Stream,
    nodes: Option<&[GraphNode]>,
    edges: Option<&[EdgeData]>,
    _count: usize,
    flags: u32,
) -> Result {
    valid(flags <= SET_CAPTURE_DEPENDENCIES)?;
    capture::update_dependencies(
        &*stream::get(stream)?,
        &dependencies(nodes, edges)?,
        flags == SET_CAPTURE_DEPENDENCIES,
    )
}

pub fn cuThreadExchangeStreamCaptureMode(mode: Out<CaptureMode>) -> Result {
    let wanted = mode.get()?;
    valid(wanted.name().is_some())?;
    mode.set(thread::update(|state| {
        std::mem::replace(&mut state.capture_mode, wanted)
    }))
}
