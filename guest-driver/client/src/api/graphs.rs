//! Graphs. The driver holds them; the client only follows which of its memory they name.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use margay_abi::*;
use margay_wire::messages::{Bytes, Callback};
use margay_wire::sites::Site;

use super::{given, require};
use crate::call::Wait;
use crate::copy::{for_graph, from_graph};
use crate::session::session;
use crate::{callbacks, forward};

/// The graph that a node or an embedded graph is launched with.
fn outermost(graph_or_node: u64) -> Result<u64> {
    let mut graph = 0;
    forward::margayOutermostGraph(graph_or_node, &mut graph).map(|()| graph)
}

/// Notes that the graph or executable graph around `heir` has copied the nodes of `original`.
fn inherit(heir: u64, original: Graph) -> Result {
    let session = session()?;
    if session.registry.read().graph_mirrors.is_empty() {
        return Ok(());
    }
    let (heir, original) = (outermost(heir)?, outermost(original.0)?);
    session
        .registry
        .write()
        .graph_mirrors
        .inherit(heir, original);
    Ok(())
}

fn forget(owner: u64) -> Result {
    // Bound, so that the mirrors are released after the lock.
    let _mirrors = session()?.registry.write().graph_mirrors.remove(owner);
    Ok(())
}

fn node_copy(copy: Option<&Memcpy3D>, owner: u64) -> Result<Memcpy3D> {
    let session = session()?;
    let site = Some(Site::of(owner)).filter(|&site| session.channels.exists(site));
    for_graph(session, site.unwrap_or_default(), given(copy)?, || {
        outermost(owner)
    })
}

/// Runs a call that takes any node's parameters, on behalf of `owner`.
fn with_node_params(
    mut params: NodeParams,
    owner: u64,
    call: impl FnOnce(&mut NodeParams) -> Result,
) -> Result {
    if params.kind == NodeType::MEMCPY {
        let node = params.params.member_mut::<MemcpyNodeParams>();
        node.copy = node_copy(Some(&node.copy), owner)?;
    }
    // Before the call, which may make the child part of the graph.
    if params.kind == NodeType::GRAPH {
        inherit(owner, params.params.member::<ChildGraphNodeParams>().graph)?;
    }
    call(&mut params)
}

pub fn cuGraphClone(clone: Out<'_, Graph>, original: Graph) -> Result {
    forward::cuGraphClone(clone, original)?;
    inherit(clone.get()?.0, original)
}

pub fn cuGraphDestroy(graph: Graph) -> Result {
    forward::cuGraphDestroy(graph)?;
    forget(graph.0)
}

pub fn cuGraphDebugDotPrint(graph: Graph, path: Option<&CStr>, flags: u32) -> Result {
    let (path, mut text) = (OsStr::from_bytes(given(path)?.to_bytes()), Bytes::default());
    forward::margayGraphDot(graph, flags, &mut text)?;
    std::fs::write(path, text.0).map_err(|_| Status::OPERATING_SYSTEM)
}

pub unsafe fn cuGraphAddNode_v2(
    node: Out<'_, GraphNode>,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    edges: Option<&[EdgeData]>,
    count: usize,
    params: Out<'_, NodeParams>,
) -> Result {
    with_node_params(params.get()?, graph.0, |sent| {
        forward::cuGraphAddNode_v2(node, graph, dependencies, edges, count, sent.into())?;
        if sent.kind == NodeType::MEM_ALLOC {
            params.set(*sent)
        } else {
            Ok(())
        }
    })
}

pub unsafe fn cuGraphNodeSetParams(node: GraphNode, params: Option<&NodeParams>) -> Result {
    with_node_params(*given(params)?, node.0, |sent| {
        forward::cuGraphNodeSetParams(node, Some(sent))
    })
}

pub unsafe fn cuGraphExecNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    params: Option<&NodeParams>,
) -> Result {
    with_node_params(*given(params)?, exec.0, |sent| {
        forward::cuGraphExecNodeSetParams(exec, node, Some(sent))
    })
}

pub unsafe fn cuGraphAddKernelNode(
    node: Out<'_, GraphNode>,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    count: usize,
    params: Option<&KernelNodeParamsV1>,
) -> Result {
    forward::cuGraphAddKernelNode_v2(node, graph, dependencies, count, Some(&widen(params)?))
}

pub fn cuGraphKernelNodeGetParams(node: GraphNode, params: Out<'_, KernelNodeParamsV1>) -> Result {
    let mut wide = KernelNodeParams::default();
    forward::cuGraphKernelNodeGetParams_v2(node, (&mut wide).into())?;
    params.set(bytemuck::cast::<_, Union<9>>(wide).member())
}

pub unsafe fn cuGraphKernelNodeSetParams(
    node: GraphNode,
    params: Option<&KernelNodeParamsV1>,
) -> Result {
    forward::cuGraphKernelNodeSetParams_v2(node, Some(&widen(params)?))
}

pub unsafe fn cuGraphExecKernelNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    params: Option<&KernelNodeParamsV1>,
) -> Result {
    forward::cuGraphExecKernelNodeSetParams_v2(exec, node, Some(&widen(params)?))
}

/// The newer structure is the older one, and two more fields that may be null.
fn widen(params: Option<&KernelNodeParamsV1>) -> Result<KernelNodeParams> {
    Ok(bytemuck::cast(Union::<9>::new(*given(params)?)))
}

pub fn cuGraphKernelNodeGetAttribute(
    node: GraphNode,
    id: LaunchAttributeId,
    value: Out<'_, LaunchAttributeValue>,
) -> Result {
    let mut attribute = LaunchAttribute {
        id,
        ..LaunchAttribute::default()
    };
    forward::margayGetNodeAttribute(node, &mut attribute)?;
    value.set(attribute.value)
}

pub fn cuGraphKernelNodeSetAttribute(
    node: GraphNode,
    id: LaunchAttributeId,
    value: Option<&LaunchAttributeValue>,
) -> Result {
    forward::margaySetNodeAttribute(
        node,
        &LaunchAttribute {
            id,
            reserved: 0,
            value: *given(value)?,
        },
    )
}

pub fn cuGraphAddMemcpyNode(
    node: Out<'_, GraphNode>,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    count: usize,
    copy: Option<&Memcpy3D>,
    owner: Context,
) -> Result {
    forward::cuGraphAddMemcpyNode(
        node,
        graph,
        dependencies,
        count,
        Some(&node_copy(copy, graph.0)?),
        owner,
    )
}

pub fn cuGraphMemcpyNodeGetParams(node: GraphNode, copy: Out<'_, Memcpy3D>) -> Result {
    forward::cuGraphMemcpyNodeGetParams(node, copy)?;
    copy.set(from_graph(session()?, copy.get()?))
}

pub fn cuGraphMemcpyNodeSetParams(node: GraphNode, copy: Option<&Memcpy3D>) -> Result {
    forward::cuGraphMemcpyNodeSetParams(node, Some(&node_copy(copy, node.0)?))
}

pub fn cuGraphExecMemcpyNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    copy: Option<&Memcpy3D>,
    owner: Context,
) -> Result {
    forward::cuGraphExecMemcpyNodeSetParams(exec, node, Some(&node_copy(copy, exec.0)?), owner)
}

pub fn cuGraphAddChildGraphNode(
    node: Out<'_, GraphNode>,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    count: usize,
    child: Graph,
) -> Result {
    forward::cuGraphAddChildGraphNode(node, graph, dependencies, count, child)?;
    inherit(graph.0, child)
}

pub fn cuGraphExecChildGraphNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    child: Graph,
) -> Result {
    forward::cuGraphExecChildGraphNodeSetParams(exec, node, child)?;
    inherit(exec.0, child)
}

pub fn cuDeviceGetGraphMemAttribute(
    device: Device,
    attribute: GraphMemAttribute,
    value: Out<'_, u64>,
) -> Result {
    let mut word = 0;
    forward::margayGetGraphMemAttribute(device, attribute, &mut word)?;
    value.set(word)
}

pub fn cuDeviceSetGraphMemAttribute(
    device: Device,
    attribute: GraphMemAttribute,
    value: Option<&u64>,
) -> Result {
    forward::margaySetGraphMemAttribute(device, attribute, *given(value)?)
}

pub fn cuGraphInstantiateWithParams(
    exec: Out<'_, GraphExec>,
    graph: Graph,
    params: Out<'_, InstantiateParams>,
    default_stream: Stream,
) -> Result {
    let asked = params.get()?;
    let mut sent = InstantiateParams {
        upload_stream: asked.upload_stream.or(default_stream),
        result: InstantiateResult::ERROR,
        ..asked
    };
    let outcome = forward::cuGraphInstantiateWithParams(exec, graph, (&mut sent).into());
    params
        .set(InstantiateParams {
            upload_stream: asked.upload_stream,
            ..sent
        })
        .and(outcome)?;
    inherit(exec.get()?.0, graph)
}

pub fn cuGraphInstantiateWithFlags(exec: Out<'_, GraphExec>, graph: Graph, flags: u64) -> Result {
    require(flags & u64::from(flags::instantiate::UPLOAD) == 0)?;
    let mut params = InstantiateParams {
        flags,
        ..InstantiateParams::default()
    };
    cuGraphInstantiateWithParams(exec, graph, (&mut params).into(), Stream::LEGACY)
}

pub fn cuGraphInstantiate_v2(
    exec: Out<'_, GraphExec>,
    graph: Graph,
    error_node: Out<'_, GraphNode>,
    log: OutSlice<'_, u8>,
    _len: usize,
) -> Result {
    let mut params = InstantiateParams::default();
    let outcome = cuGraphInstantiateWithParams(exec, graph, (&mut params).into(), Stream::LEGACY);
    error_node.offer(params.error_node);
    write_text(
        log.unwrap_or_default(),
        outcome
            .err()
            .and(params.result.name())
            .unwrap_or_default()
            .as_bytes(),
    );
    outcome
}

pub fn cuGraphExecUpdate_v2(
    exec: GraphExec,
    graph: Graph,
    info: Out<'_, UpdateResultInfo>,
) -> Result {
    forward::cuGraphExecUpdate_v2(exec, graph, info)?;
    forget(exec.0)?;
    inherit(exec.0, graph)
}

pub fn cuGraphExecUpdate(
    exec: GraphExec,
    graph: Graph,
    error_node: Out<'_, GraphNode>,
    result: Out<'_, UpdateResult>,
) -> Result {
    let mut info = UpdateResultInfo {
        result: UpdateResult::ERROR,
        ..UpdateResultInfo::default()
    };
    let outcome = cuGraphExecUpdate_v2(exec, graph, (&mut info).into());
    error_node.offer(info.error_node);
    result.offer(info.result);
    outcome
}

pub fn cuGraphAddEventRecordNode(
    node: Out<'_, GraphNode>,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    count: usize,
    event: Event,
) -> Result {
    session()?.registry.write().has_graph_events = true;
    forward::cuGraphAddEventRecordNode(node, graph, dependencies, count, event)
}

pub fn cuGraphAddEventWaitNode(
    node: Out<'_, GraphNode>,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    count: usize,
    event: Event,
) -> Result {
    session()?.registry.write().has_graph_events = true;
    forward::cuGraphAddEventWaitNode(node, graph, dependencies, count, event)
}

pub fn cuGraphExecDestroy(exec: GraphExec) -> Result {
    forward::cuGraphExecDestroy(exec)?;
    forget(exec.0)
}

pub fn cuGraphLaunch(exec: GraphExec, stream: Stream) -> Result {
    let session = session()?;
    let registry = session.registry.read();
    let wait = if registry.has_graph_memory || registry.has_graph_events {
        Wait::Yes
    } else {
        Wait::UnlessRepeated
    };
    let mirrors = registry.graph_mirrors.of(exec.0).to_vec();
    drop(registry);
    // What an earlier graph writes to its own mirror reaches these only through the program's memory.
    if mirrors
        .iter()
        .any(|mirror| session.mirrors.has_rival(mirror))
    {
        super::cuStreamSynchronize(stream)?;
    }
    let parts = mirrors
        .iter()
        .map(|mirror| (mirror, mirror.range().clone()));
    session.mirrors.submit_using(session, stream, parts, || {
        forward::cuGraphLaunch(wait, exec, stream)
    })
}

pub unsafe fn cuUserObjectCreate(
    object: Out<'_, UserObject>,
    user_data: HostPtr,
    destroy: HostPtr,
    references: u32,
    flags: u32,
) -> Result {
    require(!object.is_null() && !destroy.is_null())?;
    callbacks::start()?;
    let (destructor, mut created) = (
        Callback {
            function: destroy,
            user_data,
            ..Callback::default()
        },
        UserObject::NULL,
    );
    forward::margayCreateUserObject(&mut created, &destructor, references, flags)?;
    object.set(created)
}
