//! Structures of graphs and their nodes.

use crate::*;

c_structs! {
    /// A kernel node, before CUDA 12.
    KernelNodeParamsV1 = "CUDA_KERNEL_NODE_PARAMS_v1" {
        function: Function,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        padding: u32,
        params: HostPtr,
        extra: HostPtr,
    }

    /// A kernel node. `kernel` and `context` count only when `function` is null.
    KernelNodeParams = "CUDA_KERNEL_NODE_PARAMS_v2" {
        function: Function,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        padding: u32,
        params: HostPtr,
        extra: HostPtr,
        kernel: Kernel,
        context: Context,
    }

    /// A copy node, as a member of [`NodeParams`].
    MemcpyNodeParams = "CUDA_MEMCPY_NODE_PARAMS" {
        flags: i32,
        reserved: i32,
        context: Context,
        copy: Memcpy3D,
    }

    /// A memset node.
    MemsetNodeParams = "CUDA_MEMSET_NODE_PARAMS_v1" {
        destination: DevicePtr,
        pitch: usize,
        value: u32,
        element_size: u32,
        width: usize,
        height: usize,
    }

    /// A memset node, as a member of [`NodeParams`].
    MemsetNodeParamsV2 = "CUDA_MEMSET_NODE_PARAMS_v2" {
        destination: DevicePtr,
        pitch: usize,
        value: u32,
        element_size: u32,
        width: usize,
        height: usize,
        context: Context,
    }

    /// A node that calls a host function.
    HostNodeParams = "CUDA_HOST_NODE_PARAMS" {
        function: HostPtr,
        user_data: HostPtr,
    }

    /// A node that runs another graph.
    ChildGraphNodeParams = "CUDA_CHILD_GRAPH_NODE_PARAMS" {
        graph: Graph,
        ownership: u32,
        padding: u32,
    }

    /// A node that allocates. The driver fills `address` in.
    MemAllocNodeParams = "CUDA_MEM_ALLOC_NODE_PARAMS" {
        properties: PoolProperties,
        access: HostPtr,
        access_count: usize,
        len: usize,
        address: DevicePtr,
    }

    /// A node of stream memory operations.
    MemOpNodeParams = "CUDA_BATCH_MEM_OP_NODE_PARAMS" {
        context: Context,
        count: u32,
        padding0: u32,
        operations: HostPtr,
        flags: u32,
        padding1: u32,
    }

    /// Any node. An event node's member is an [`Event`], and a free node's a [`DevicePtr`].
    NodeParams = "CUgraphNodeParams" {
        kind: NodeType,
        reserved0: [i32; 3],
        params: Union<29>,
        reserved2: i64,
    }

    /// What an edge means. All zeros is a full dependency.
    EdgeData = "CUgraphEdgeData" {
        from_port: u8,
        to_port: u8,
        kind: u8,
        reserved: [u8; 5],
    }

    /// The settings and outcome of instantiating a graph.
    InstantiateParams = "CUDA_GRAPH_INSTANTIATE_PARAMS" {
        flags: u64,
        upload_stream: Stream,
        error_node: GraphNode,
        result: InstantiateResult,
        padding: u32,
    }

    /// The outcome of updating an executable graph.
    UpdateResultInfo = "CUgraphExecUpdateResultInfo" {
        result: UpdateResult,
        padding: u32,
        error_node: GraphNode,
        error_from_node: GraphNode,
    }
}
