//! The graph nodes whose parameters differ from the driver's: kernels, copies and memsets.

use margay_abi::*;
use margay_cudart_abi::*;

use crate::copy::{self, Linear};
use crate::errors::required;
use crate::{context, cu, registry};

/// The runtime's kernel node has the layout of the driver's first one, with an entry for a function.
fn kernel_node(params: Option<&KernelNodeParamsV1>) -> Result<KernelNodeParams> {
    let params = *required(params)?;
    let function = registry::function(HostPtr::at(params.function.0))?;
    Ok(resize(KernelNodeParamsV1 { function, ..params }))
}

pub fn cudaGraphAddKernelNode(
    node: Out<GraphNode>,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    count: usize,
    params: Option<&KernelNodeParamsV1>,
) -> Result {
    cu::cuGraphAddKernelNode_v2(
        node,
        graph,
        dependencies,
        count,
        Some(&kernel_node(params)?),
    )
}

pub fn cudaGraphKernelNodeGetParams(node: GraphNode, params: Out<KernelNodeParamsV1>) -> Result {
    let mut found = cu::get(|found| cu::cuGraphKernelNodeGetParams_v2(node, found))?;
    match registry::entry_of(found.kernel, found.function) {
        Some(entry) => found.function = Function(entry.address()),
        None if !found.kernel.is_null() => found.function = Function(found.kernel.0),
        None => {}
    }
    params.set(resize(found))
}

pub fn cudaGraphKernelNodeSetParams(
    node: GraphNode,
    params: Option<&KernelNodeParamsV1>,
) -> Result {
    cu::cuGraphKernelNodeSetParams_v2(node, Some(&kernel_node(params)?))
}

pub fn cudaGraphExecKernelNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    params: Option<&KernelNodeParamsV1>,
) -> Result {
    cu::cuGraphExecKernelNodeSetParams_v2(exec, node, Some(&kernel_node(params)?))
}

/// Defines the functions that add a copy node, change it, and change it in an executable graph,
/// for one way to describe the copy.
macro_rules! copy_nodes {
    ($($add:ident, $set:ident, $update:ident ($($param:ident: $type:ty),*) $copy:block)*) => {$(
        pub fn $add(
            node: Out<GraphNode>,
            graph: Graph,
            dependencies: Option<&[GraphNode]>,
            count: usize,
            $($param: $type),*
        ) -> Result {
            let owner = context::current()?;
            cu::cuGraphAddMemcpyNode(node, graph, dependencies, count, Some(&$copy?), owner)
        }

        pub fn $set(node: GraphNode, $($param: $type),*) -> Result {
            cu::cuGraphMemcpyNodeSetParams(node, Some(&$copy?))
        }

        pub fn $update(exec: GraphExec, node: GraphNode, $($param: $type),*) -> Result {
            cu::cuGraphExecMemcpyNodeSetParams(exec, node, Some(&$copy?), context::current()?)
        }
    )*};
}

copy_nodes! {
    cudaGraphAddMemcpyNode, cudaGraphMemcpyNodeSetParams, cudaGraphExecMemcpyNodeSetParams
    (copy: Option<&Copy3D>) {
        copy::to_driver(required(copy)?)
    }

    cudaGraphAddMemcpyNode1D, cudaGraphMemcpyNodeSetParams1D, cudaGraphExecMemcpyNodeSetParams1D
    (destination: DevicePtr, source: DevicePtr, len: usize, kind: CopyKind) {
        Linear { destination, source, len, kind }.describe()
    }

    cudaGraphAddMemcpyNodeToSymbol,
    cudaGraphMemcpyNodeSetParamsToSymbol,
    cudaGraphExecMemcpyNodeSetParamsToSymbol
    (symbol: HostPtr, source: DevicePtr, len: usize, offset: usize, kind: CopyKind) {
        Linear::to_symbol(symbol, source, len, offset, kind)?.describe()
    }

    cudaGraphAddMemcpyNodeFromSymbol,
    cudaGraphMemcpyNodeSetParamsFromSymbol,
    cudaGraphExecMemcpyNodeSetParamsFromSymbol
    (destination: DevicePtr, symbol: HostPtr, len: usize, offset: usize, kind: CopyKind) {
        Linear::from_symbol(destination, symbol, len, offset, kind)?.describe()
    }
}

pub fn cudaGraphMemcpyNodeGetParams(node: GraphNode, copy: Out<Copy3D>) -> Result {
    let drivers = cu::get(|drivers| cu::cuGraphMemcpyNodeGetParams(node, drivers))?;
    copy.set(copy::from_driver(&drivers)?)
}

pub fn cudaGraphAddMemsetNode(
    node: Out<GraphNode>,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    count: usize,
    fill: Option<&MemsetNodeParams>,
) -> Result {
    cu::cuGraphAddMemsetNode(node, graph, dependencies, count, fill, context::current()?)
}

pub fn cudaGraphExecMemsetNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    fill: Option<&MemsetNodeParams>,
) -> Result {
    cu::cuGraphExecMemsetNodeSetParams(exec, node, fill, context::current()?)
}

/// Any node's parameters, in the driver's form.
fn any_node(mut node: NodeParams) -> Result<NodeParams> {
    let context = context::current()?;
    match node.kind {
        NodeType::KERNEL => node.params = Union::new(kernel_node(Some(&node.params.member()))?),
        NodeType::MEMCPY => {
            let CopyNode { flags, copy, .. } = node.params.member();
            let copy = copy::to_driver(&copy)?;
            node.params = Union::new(MemcpyNodeParams {
                flags,
                reserved: 0,
                context,
                copy,
            });
        }
        NodeType::MEMSET => node.params.member_mut::<MemsetNodeParamsV2>().context = context,
        _ => {}
    }
    Ok(node)
}

pub fn cudaGraphAddNode_13(
    node: Out<GraphNode>,
    graph: Graph,
    dependencies: Option<&[GraphNode]>,
    edges: Option<&[EdgeData]>,
    count: usize,
    params: Out<NodeParams>,
) -> Result {
    let mut drivers = any_node(params.get()?)?;
    cu::cuGraphAddNode_v2(
        node,
        graph,
        dependencies,
        edges,
        count,
        (&mut drivers).into(),
    )?;
    match drivers.kind {
        // The driver has filled the address in.
        NodeType::MEM_ALLOC => params.set(drivers),
        _ => Ok(()),
    }
}

pub fn cudaGraphNodeSetParams(node: GraphNode, params: Option<&NodeParams>) -> Result {
    cu::cuGraphNodeSetParams(node, Some(&any_node(*required(params)?)?))
}

pub fn cudaGraphExecNodeSetParams(
    exec: GraphExec,
    node: GraphNode,
    params: Option<&NodeParams>,
) -> Result {
    cu::cuGraphExecNodeSetParams(exec, node, Some(&any_node(*required(params)?)?))
}
