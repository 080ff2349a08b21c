//! The structure of graphs, and their user objects.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use margay_abi::*;

use crate::check::{ensure, given, known_flags, valid};
use crate::graph::dot::Dot;
use crate::graph::user_object::{self, References, USER_OBJECTS};
use crate::graph::{self, Edge, GRAPHS, NODES, capture};
use crate::work::HostCall;

/// Nodes, each with the data of the edge from it, which a caller may leave out.
pub(super) fn dependencies(
    nodes: Option<&[GraphNode]>,
    edges: Option<&[EdgeData]>,
) -> Result<Vec<(GraphNode, EdgeData)>> {
    let data = |index: usize| edges.map_or_else(EdgeData::default, |edges| edges[index]);
    Ok(given(nodes)?
        .iter()
        .enumerate()
        .map(|(index, &node)| (node, data(index)))
        .collect())
}

/// Checks that a caller who takes no edge data misses nothing.
pub(super) fn check_lossless(mut edges: impl Iterator<Item = EdgeData>) -> Result {
    ensure(
        edges.all(|data| data == EdgeData::default()),
        Status::LOSSY_QUERY,
    )
}

/// Fills a caller's array, with zeros after the values, and gives the count that it should hear.
fn give<T: Pod>(places: OutSlice<T>, values: impl ExactSizeIterator<Item = T>) -> usize {
    let count = places.map_or(values.len(), |places| places.len().min(values.len()));
    let padded = values.chain(std::iter::repeat(T::zeroed()));
    places
        .unwrap_or_default()
        .iter()
        .zip(padded)
        .for_each(|(place, value)| place.set(value));
    count
}

/// Gives a caller one end of some edges, and their data.
fn give_edges(
    edges: &[Edge],
    end: fn(&Edge) -> GraphNode,
    nodes: OutSlice<GraphNode>,
    data: OutSlice<EdgeData>,
    count: Out<usize>,
) -> Result {
    valid(data.is_none() || nodes.is_some())?;
    if nodes.is_some() && data.is_none() {
        check_lossless(edges.iter().map(|edge| edge.data))?;
    }
    give(data, edges.iter().map(|edge| edge.data));
    count.set(give(nodes, edges.iter().map(end)))
}

pub fn cuGraphCreate(created: Out<Graph>, flags: u32) -> Result {
    valid(flags == 0)?;
    created.require()?.set(graph::Graph::create().handle);
    Ok(())
}

pub fn cuGraphClone(clone: Out<Graph>, original: Graph) -> Result {
    clone
        .require()?
        .set(GRAPHS.get(original)?.duplicate()?.handle);
    Ok(())
}

pub fn cuGraphDestroy(handle: Graph) -> Result {
    let graph = GRAPHS.get(handle)?;
    valid(!graph.is_embedded())?;
    ensure(!capture::is_target(&graph), Status::ILLEGAL_STATE)?;
    GRAPHS.remove(handle).map(drop)
}

pub fn cuGraphGetNodes(graph: Graph, nodes: OutSlice<GraphNode>, count: Out<usize>) -> Result {
    count.set(give(
        nodes,
        GRAPHS
            .get(graph)?
            .contents
            .lock()
            .nodes
            .iter()
            .map(|node| node.handle),
    ))
}

pub fn cuGraphGetRootNodes(graph: Graph, nodes: OutSlice<GraphNode>, count: Out<usize>) -> Result {
    let graph = GRAPHS.get(graph)?;
    let contents = graph.contents.lock();
    let dependent: BTreeSet<_> = contents.edges.iter().map(|edge| edge.to).collect();
    let roots: Vec<_> = contents
        .nodes
        .iter()
        .map(|node| node.handle)
        .filter(|node| !dependent.contains(node))
        .collect();
    count.set(give(nodes, roots.into_iter()))
}

pub fn cuGraphGetEdges_v2(
    graph: Graph,
    from: OutSlice<GraphNode>,
    to: OutSlice<GraphNode>,
    data: OutSlice<EdgeData>,
    count: Out<usize>,
) -> Result {
    let graph = GRAPHS.get(graph)?;
    let edges = &graph.contents.lock().edges;
    valid(from.is_some() == to.is_some())?;
    give(to, edges.iter().map(|edge| edge.to));
    give_edges(edges, |edge| edge.from, from, data, count)
}

fn edges(
    from: Option<&[GraphNode]>,
    to: Option<&[GraphNode]>,
    data: Option<&[EdgeData]>,
) -> Result<Vec<Edge>> {
    let edges = dependencies(from, data)?.into_iter().zip(given(to)?);
    Ok(edges
        .map(|((from, data), &to)| Edge { from, to, data })
        .collect())
}

pub fn cuGraphAddDependencies_v2(
    graph: Graph,
    from: Option<&[GraphNode]>,
    to: Option<&[GraphNode]>,
    data: Option<&[EdgeData]>,
    _count: usize,
) -> Result {
    GRAPHS.get(graph)?.add_edges(&edges(from, to, data)?)
}

pub fn cuGraphRemoveDependencies_v2(
    graph: Graph,
    from: Option<&[GraphNode]>,
    to: Option<&[GraphNode]>,
    data: Option<&[EdgeData]>,
    _count: usize,
) -> Result {
    GRAPHS.get(graph)?.remove_edges(&edges(from, to, data)?)
}

pub fn cuGraphDebugDotPrint(graph: Graph, path: Option<&CStr>, _flags: u32) -> Result {
    let text = Dot(&*GRAPHS.get(graph)?).to_string();
    std::fs::write(OsStr::from_bytes(given(path)?.to_bytes()), text)
        .or(Err(Status::OPERATING_SYSTEM))
}

pub fn cuGraphNodeGetType(node: GraphNode, kind: Out<NodeType>) -> Result {
    kind.set(NODES.get(node)?.operation().kind())
}

/// The edges that have a node at one end.
fn edges_at(node: GraphNode, end: fn(&Edge) -> GraphNode) -> Result<Vec<Edge>> {
    let graph = NODES.get(node)?.graph()?;
    Ok(graph
        .contents
        .lock()
        .edges
        .iter()
        .filter(|edge| end(edge) == node)
        .copied()
        .collect())
}

pub fn cuGraphNodeGetDependencies_v2(
    node: GraphNode,
    nodes: OutSlice<GraphNode>,
    data: OutSlice<EdgeData>,
    count: Out<usize>,
) -> Result {
    give_edges(
        &edges_at(node, |edge| edge.to)?,
        |edge| edge.from,
        nodes,
        data,
        count,
    )
}

pub fn cuGraphNodeGetDependentNodes_v2(
    node: GraphNode,
    nodes: OutSlice<GraphNode>,
    data: OutSlice<EdgeData>,
    count: Out<usize>,
) -> Result {
    give_edges(
        &edges_at(node, |edge| edge.from)?,
        |edge| edge.to,
        nodes,
        data,
        count,
    )
}

pub fn cuGraphNodeFindInClone(found: Out<GraphNode>, original: GraphNode, clone: Graph) -> Result {
    NODES.get(original)?;
    let clone = GRAPHS.get(clone)?;
    found.set(
        given(
            clone
                .contents
                .lock()
                .nodes
                .iter()
                .find(|node| node.original == original),
        )?
        .handle,
    )
}

pub fn cuGraphDestroyNode(node: GraphNode) -> Result {
    let graph = NODES.get(node)?.graph()?;
    ensure(!capture::is_target(&graph), Status::ILLEGAL_STATE)?;
    graph.remove_node(node)
}

fn reference_count(count: u32) -> Result<u64> {
    valid(count.cast_signed() > 0).map(|()| count.into())
}

pub fn cuUserObjectCreate(
    created: Out<UserObject>,
    user_data: HostPtr,
    function: HostPtr,
    references: u32,
    flags: u32,
) -> Result {
    valid(flags == flags::user_object::NO_DESTRUCTOR_SYNC)?;
    let destructor = HostCall::new(HostNodeParams {
        function,
        user_data,
    })?;
    created.require()?.set(user_object::UserObject::create(
        destructor,
        reference_count(references)?,
    ));
    Ok(())
}

pub fn cuUserObjectRetain(object: UserObject, count: u32) -> Result {
    USER_OBJECTS.get(object)?.retain(reference_count(count)?)
}

pub fn cuUserObjectRelease(object: UserObject, count: u32) -> Result {
    USER_OBJECTS.get(object)?.release(reference_count(count)?)
}

pub fn cuGraphRetainUserObject(graph: Graph, object: UserObject, count: u32, flags: u32) -> Result {
    let (graph, object, count) = (
        GRAPHS.get(graph)?,
        USER_OBJECTS.get(object)?,
        reference_count(count)?,
    );
    known_flags(flags, flags::graph_user_object::KNOWN)?;
    if flags & flags::graph_user_object::MOVE == 0 {
        object.retain(count)?;
    }
    graph
        .contents
        .lock()
        .user_objects
        .push(References::adopt(object, count));
    Ok(())
}

pub fn cuGraphReleaseUserObject(graph: Graph, object: UserObject, count: u32) -> Result {
    let (graph, object) = (GRAPHS.get(graph)?, USER_OBJECTS.get(object)?);
    References::release_from(
        &mut graph.contents.lock().user_objects,
        &object,
        reference_count(count)?,
    )
}
