//! Adding nodes to graphs, and reading and changing their parameters.

use std::sync::Arc;

use margay_abi::*;

use super::captures::array_of;
use super::executables::set_in_exec;
use super::graphs::dependencies;
use super::launches::geometry;
use crate::check::{convert, ensure, given, valid};
use crate::graph::{self, GRAPHS, NODES, Operation};
use crate::memory::graph_memory::GraphAllocation;
use crate::work::{
    Arguments, Attributes, Fill, HostCall, KernelLaunch, Transfer, ValueOperations, Work,
};
use crate::{caller, code, context, event, output};

/// `CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE`
const OWNERSHIP_MOVE: u32 = 1;

fn kernel(params: &KernelNodeParams) -> Result<Operation> {
    let function = match params.function {
        Function::NULL => code::function(Function(params.kernel.0), || {
            context::usable(params.context)
        })?,
        function => code::function(function, context::current)?,
    };
    let arguments = Arguments {
        pointers: params.params,
        extra: params.extra,
    };
    let launch = KernelLaunch::new(
        function,
        geometry!(params, false),
        arguments,
        Attributes::default(),
    )?;
    Ok(Operation::Work(Work::Kernel(Arc::new(launch))))
}

fn old_kernel(params: &KernelNodeParamsV1) -> Result<Operation> {
    // The newer structure begins with the older.
    kernel(&Union::<16>::new(*params).member())
}

fn copy(description: &Memcpy3D, owner: Context) -> Result<Operation> {
    context::usable(owner)?;
    Ok(Operation::Work(Work::Copy(Arc::new(given(
        Transfer::new(description)?,
    )?))))
}

fn fill(description: &MemsetNodeParams, owner: Context) -> Result<Operation> {
    context::usable(owner)?;
    Ok(Operation::Work(Work::Fill(Arc::new(given(Fill::new(
        description,
    )?)?))))
}

fn host(params: &HostNodeParams) -> Result<Operation> {
    Ok(Operation::Work(Work::Host(HostCall::new(*params)?)))
}

fn values(params: &MemOpNodeParams) -> Result<Operation> {
    valid(params.flags == 0)?;
    let operations = caller::slice(params.operations, params.count as usize)?;
    let batch = ValueOperations::new(context::usable(params.context)?.handle, operations)?;
    Ok(Operation::Work(Work::Values(Arc::new(batch))))
}

fn record(event: Event) -> Result<Operation> {
    given(event::get(event).ok()).map(Operation::Record)
}

fn wait(event: Event) -> Result<Operation> {
    given(event::get(event).ok()).map(Operation::Wait)
}

fn child(parent: &Arc<graph::Graph>, child: Graph) -> Result<Operation> {
    parent.embed_clone(&*GRAPHS.get(child)?)
}

fn allocation(graph: &graph::Graph, params: &mut MemAllocNodeParams) -> Result<Operation> {
    let access = caller::slice(params.access, params.access_count)?;
    let allocation = GraphAllocation::new(graph.id, params.len, params.properties, access)?;
    params.address = allocation.address();
    Ok(Operation::Allocate(allocation))
}

/// The operation that the general form describes, for a node of `graph`. It fills in results.
fn any(graph: &Arc<graph::Graph>, description: &mut NodeParams) -> Result<Operation> {
    valid(description.reserved0 == [0; 3] && description.reserved2 == 0)?;
    let params = &mut description.params;
    match description.kind {
        NodeType::EMPTY => Ok(Operation::Empty),
        NodeType::KERNEL => kernel(&params.member()),
        NodeType::MEMCPY => {
            let params: MemcpyNodeParams = params.member();
            valid(params.flags == 0).and_then(|()| copy(&params.copy, params.context))
        }
        NodeType::MEMSET => fill(
            &params.member(),
            params.member::<MemsetNodeParamsV2>().context,
        ),
        NodeType::HOST => host(&params.member()),
        NodeType::BATCH_MEM_OP => values(&params.member()),
        NodeType::EVENT_RECORD => record(params.member()),
        NodeType::WAIT_EVENT => wait(params.member()),
        NodeType::MEM_ALLOC => allocation(graph, params.member_mut()),
        NodeType::MEM_FREE => GraphAllocation::at(params.member()).map(Operation::Free),
        NodeType::GRAPH => {
            let params: &mut ChildGraphNodeParams = params.member_mut();
            valid(params.ownership <= OWNERSHIP_MOVE)?;
            match params.ownership {
                OWNERSHIP_MOVE => graph.adopt(GRAPHS.get(params.graph)?),
                _ => child(graph, params.graph),
            }
        }
        kind if kind.name().is_some() => Err(output::unsupported(
            &format!("a node of type {kind:?}"),
            "it is not implemented",
        )),
        _ => Err(Status::INVALID_VALUE),
    }
}

fn add(
    node: Out<GraphNode>,
    graph: Graph,
    nodes: Option<&[GraphNode]>,
    edges: Option<&[EdgeData]>,
    operation: impl FnOnce(&Arc<graph::Graph>) -> Result<Operation>,
) -> Result {
    let (graph, after) = (GRAPHS.get(graph)?, dependencies(nodes, edges)?);
    node.require()?;
    // Making the operation may take a graph over, which a later failure could not undo.
    graph.check_dependencies(&after, NodeType::KERNEL)?;
    node.set(graph.add_node(operation(&graph)?, &after)?)
}

fn set(node: GraphNode, operation: Operation) -> Result {
    let node = NODES.get(node)?;
    node.set(operation.with_attributes_of(&node.operation())?)
}

/// The parts of a node's operation that match a pattern, or `INVALID_VALUE` for another type.
macro_rules! parts {
    ($node:expr, $pattern:pat => $parts:expr) => {
        match NODES.get($node)?.operation() {
            $pattern => $parts,
            _ => return Err(Status::INVALID_VALUE),
        }
    };
}

/// For each type of node, defines the functions that add one, change one, and change one in an
/// executable graph, from their last parameter and the operation that it gives.
macro_rules! editors {
    ($($add:ident, $set:ident, $set_in_exec:ident: |$params:ident: $type:ty| $operation:expr;)*) => {$(
        pub fn $add(node: Out<GraphNode>, graph: Graph, after: Option<&[GraphNode]>, _count: usize, $params: $type) -> Result {
            add(node, graph, after, None, |_| $operation)
        }

        pub fn $set(node: GraphNode, $params: $type) -> Result {
            set(node, $operation?)
        }

        pub fn $set_in_exec(exec: GraphExec, node: GraphNode, $params: $type) -> Result {
            set_in_exec(exec, node, $operation?)
        }
    )*};
}

editors! {
    cuGraphAddKernelNode_v2, cuGraphKernelNodeSetParams_v2, cuGraphExecKernelNodeSetParams_v2:
        |params: Option<&KernelNodeParams>| kernel(given(params)?);
    cuGraphAddKernelNode, cuGraphKernelNodeSetParams, cuGraphExecKernelNodeSetParams:
        |params: Option<&KernelNodeParamsV1>| old_kernel(given(params)?);
    cuGraphAddHostNode, cuGraphHostNodeSetParams, cuGraphExecHostNodeSetParams:
        |params: Option<&HostNodeParams>| host(given(params)?);
    cuGraphAddBatchMemOpNode, cuGraphBatchMemOpNodeSetParams, cuGraphExecBatchMemOpNodeSetParams:
        |params: Option<&MemOpNodeParams>| values(given(params)?);
    cuGraphAddEventRecordNode, cuGraphEventRecordNodeSetEvent, cuGraphExecEventRecordNodeSetEvent:
        |event: Event| record(event);
    cuGraphAddEventWaitNode, cuGraphEventWaitNodeSetEvent, cuGraphExecEventWaitNodeSetEvent:
        |event: Event| wait(event);
}

pub fn cuGraphAddNode_v2(
    node: Out<GraphNode>,
    graph: Graph,
    after: Option<&[GraphNode]>,
    edges: Option<&[EdgeData]>,
    _count: usize,
    params: Out<NodeParams>,
) -> Result {
    let mut description = params.get()?;
    add(node, graph, after, edges, |graph| {
        any(graph, &mut description)
    })?;
    params.set(description)
}

/// The operation that the general form describes, to replace that of a node.
fn replacement(node: GraphNode, params: Option<&NodeParams>) -> Result<Operation> {
    let (node, mut description) = (NODES.get(node)?, *given(params)?);
    valid(description.kind == node.operation().kind())?;
    ensure(
        !matches!(description.kind, NodeType::MEM_ALLOC | NodeType::MEM_FREE),
        Status::NOT_SUPPORTED,
    )?;
    any(&node.graph()?, &mut description)
}

pub fn cuGraphNodeSetParams(node: GraphNode, params: Option<&NodeParams>) -> Result {
    set(node, replacement(node, params)?)
}

pub fn cuGraphExecNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    params: Option<&NodeParams>,
) -> Result {
    set_in_exec(exec, node, replacement(node, params)?)
}

pub fn cuGraphAddEmptyNode(
    node: Out<GraphNode>,
    graph: Graph,
    after: Option<&[GraphNode]>,
    _count: usize,
) -> Result {
    add(node, graph, after, None, |_| Ok(Operation::Empty))
}

fn launch_of(node: GraphNode) -> Result<Arc<KernelLaunch>> {
    Ok(parts!(node, Operation::Work(Work::Kernel(launch)) => launch))
}

fn kernel_params(node: GraphNode) -> Result<KernelNodeParams> {
    let (launch, node) = (launch_of(node)?, NODES.get(node)?);
    let (function, geometry) = (&launch.function, launch.geometry);
    let pointer = |parameter: &margay_ptx_machine::Parameter| {
        HostPtr::new(launch.parameters[parameter.offset as usize..].as_ptr())
    };
    let mut pointers = node.argument_pointers.lock();
    // Refilled in place, so that the array from an earlier query stays valid.
    pointers.clear();
    pointers.extend(function.kernel().parameters.iter().map(pointer));
    Ok(KernelNodeParams {
        function: function.handle,
        grid_x: geometry.grid.x,
        grid_y: geometry.grid.y,
        grid_z: geometry.grid.z,
        block_x: geometry.block.x,
        block_y: geometry.block.y,
        block_z: geometry.block.z,
        shared_bytes: geometry.dynamic_shared_bytes,
        params: array_of(&pointers),
        kernel: function.library_kernel,
        context: function.module.context.handle,
        ..KernelNodeParams::default()
    })
}

pub fn cuGraphKernelNodeGetParams_v2(node: GraphNode, params: Out<KernelNodeParams>) -> Result {
    params.set(kernel_params(node)?)
}

pub fn cuGraphKernelNodeGetParams(node: GraphNode, params: Out<KernelNodeParamsV1>) -> Result {
    params.set(Union::<16>::new(kernel_params(node)?).member())
}

fn set_attributes(node: GraphNode, attributes: Attributes) -> Result {
    let launch = launch_of(node)?.with_attributes(attributes)?;
    NODES
        .get(node)?
        .set(Operation::Work(Work::Kernel(Arc::new(launch))))
}

pub fn cuGraphKernelNodeCopyAttributes(destination: GraphNode, source: GraphNode) -> Result {
    set_attributes(destination, launch_of(source)?.attributes())
}

pub fn cuGraphKernelNodeGetAttribute(
    node: GraphNode,
    id: LaunchAttributeId,
    value: Out<LaunchAttributeValue>,
) -> Result {
    Attributes::check_for_node(id)?;
    value.set(launch_of(node)?.attributes().get(id))
}

pub fn cuGraphKernelNodeSetAttribute(
    node: GraphNode,
    id: LaunchAttributeId,
    value: Option<&LaunchAttributeValue>,
) -> Result {
    Attributes::check_for_node(id)?;
    let mut attributes = launch_of(node)?.attributes();
    attributes.set(id, given(value)?)?;
    set_attributes(node, attributes)
}

pub fn cuGraphAddMemcpyNode(
    node: Out<GraphNode>,
    graph: Graph,
    after: Option<&[GraphNode]>,
    _count: usize,
    description: Option<&Memcpy3D>,
    owner: Context,
) -> Result {
    add(node, graph, after, None, |_| {
        copy(given(description)?, owner)
    })
}

pub fn cuGraphMemcpyNodeGetParams(node: GraphNode, description: Out<Memcpy3D>) -> Result {
    description.set(parts!(node, Operation::Work(Work::Copy(transfer)) => transfer.description))
}

pub fn cuGraphMemcpyNodeSetParams(node: GraphNode, description: Option<&Memcpy3D>) -> Result {
    set(node, copy(given(description)?, Context::NULL)?)
}

pub fn cuGraphExecMemcpyNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    description: Option<&Memcpy3D>,
    owner: Context,
) -> Result {
    let old = parts!(node, Operation::Work(Work::Copy(transfer)) => transfer.description);
    let new = given(description)?;
    valid(
        [&old, new]
            .iter()
            .all(|copy| copy.height == 1 && copy.depth == 1),
    )?;
    set_in_exec(exec, node, copy(new, owner)?)
}

pub fn cuGraphAddMemsetNode(
    node: Out<GraphNode>,
    graph: Graph,
    after: Option<&[GraphNode]>,
    _count: usize,
    description: Option<&MemsetNodeParams>,
    owner: Context,
) -> Result {
    add(node, graph, after, None, |_| {
        fill(given(description)?, owner)
    })
}

pub fn cuGraphMemsetNodeGetParams(node: GraphNode, description: Out<MemsetNodeParams>) -> Result {
    description.set(parts!(node, Operation::Work(Work::Fill(fill)) => fill.description))
}

pub fn cuGraphMemsetNodeSetParams(
    node: GraphNode,
    description: Option<&MemsetNodeParams>,
) -> Result {
    set(node, fill(given(description)?, Context::NULL)?)
}

pub fn cuGraphExecMemsetNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    description: Option<&MemsetNodeParams>,
    owner: Context,
) -> Result {
    set_in_exec(exec, node, fill(given(description)?, owner)?)
}

pub fn cuGraphHostNodeGetParams(node: GraphNode, params: Out<HostNodeParams>) -> Result {
    params.set(parts!(node, Operation::Work(Work::Host(call)) => call.description))
}

pub fn cuGraphAddChildGraphNode(
    node: Out<GraphNode>,
    graph: Graph,
    after: Option<&[GraphNode]>,
    _count: usize,
    embedded: Graph,
) -> Result {
    add(node, graph, after, None, |parent| child(parent, embedded))
}

pub fn cuGraphChildGraphNodeGetGraph(node: GraphNode, graph: Out<Graph>) -> Result {
    graph.set(parts!(node, Operation::Child(child) => child.0.handle))
}

pub fn cuGraphExecChildGraphNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    embedded: Graph,
) -> Result {
    set_in_exec(exec, node, child(&NODES.get(node)?.graph()?, embedded)?)
}

pub fn cuGraphEventRecordNodeGetEvent(node: GraphNode, event: Out<Event>) -> Result {
    event.set(parts!(node, Operation::Record(event) => event.handle))
}

pub fn cuGraphEventWaitNodeGetEvent(node: GraphNode, event: Out<Event>) -> Result {
    event.set(parts!(node, Operation::Wait(event) => event.handle))
}

pub fn cuGraphBatchMemOpNodeGetParams(node: GraphNode, params: Out<MemOpNodeParams>) -> Result {
    let batch = parts!(node, Operation::Work(Work::Values(batch)) => batch);
    let (count, operations) = (
        convert(batch.description.len())?,
        array_of(&batch.description),
    );
    params.set(MemOpNodeParams {
        context: batch.context,
        count,
        operations,
        ..Default::default()
    })
}

pub fn cuGraphAddMemAllocNode(
    node: Out<GraphNode>,
    graph: Graph,
    after: Option<&[GraphNode]>,
    _count: usize,
    params: Out<MemAllocNodeParams>,
) -> Result {
    let mut description = params.get()?;
    add(node, graph, after, None, |graph| {
        allocation(graph, &mut description)
    })?;
    params.set(description)
}

pub fn cuGraphMemAllocNodeGetParams(node: GraphNode, params: Out<MemAllocNodeParams>) -> Result {
    let allocation = parts!(node, Operation::Allocate(allocation) => allocation);
    params.set(MemAllocNodeParams {
        properties: allocation.properties,
        access: array_of(&allocation.access),
        access_count: allocation.access.len(),
        len: allocation.block.0.len,
        address: allocation.address(),
    })
}

pub fn cuGraphAddMemFreeNode(
    node: Out<GraphNode>,
    graph: Graph,
    after: Option<&[GraphNode]>,
    _count: usize,
    address: DevicePtr,
) -> Result {
    add(node, graph, after, None, |_| {
        GraphAllocation::at(address).map(Operation::Free)
    })
}

pub fn cuGraphMemFreeNodeGetParams(node: GraphNode, address: Out<DevicePtr>) -> Result {
    address.set(parts!(node, Operation::Free(allocation) => allocation.address()))
}
