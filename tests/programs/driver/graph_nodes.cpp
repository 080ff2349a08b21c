// Each kind of node: adding it, reading it back, and changing it in a graph and in an executable.
#include "buffer.h"
#include "graphs.h"

CASE(kernel_nodes) {
    start();
    uint32_t *word = pinned();
    CUgraph graph = new_graph();
    CUgraphNode node = add(graph, {word, 1});
    CUDA_KERNEL_NODE_PARAMS seen;
    CHECK(cuGraphKernelNodeGetParams(node, &seen));
    EXPECT(seen.func == affine && seen.blockDimX == 1);
    EXPECT(*(uint32_t **)seen.kernelParams[0] == word && *(uint32_t *)seen.kernelParams[4] == 1);

    // The node's own copy of the arguments may be handed back to it.
    uint32_t two = 2;
    void *arguments[5];
    memcpy(arguments, seen.kernelParams, sizeof arguments);
    arguments[4] = &two, seen.kernelParams = arguments;
    CHECK(cuGraphKernelNodeSetParams(node, &seen));
    CUgraphExec executable = instantiate(graph);
    EXPECT_EQ(result_of(executable, word), 2);
    Append three(word, 3);
    CHECK(cuGraphExecKernelNodeSetParams(executable, node, &three.params));
    EXPECT(result_of(executable, word) == 3 && result_of(instantiate(graph), word) == 2);
}

CASE(kernel_nodes_before_cuda_12) {
    start();
    uint32_t *word = pinned();
    Affine arguments{address_of(word), address_of(word), 1, 10, 1};
    CUDA_KERNEL_NODE_PARAMS_v1 params = {affine, 1, 1, 1, 1, 1, 1, 0, arguments.pointers, nullptr};
    CUDA_KERNEL_NODE_PARAMS_v1 seen[2] = {{}, params};
    CUgraph graph = new_graph();
    CUgraphNode node;
    CHECK(call_version("cuGraphAddKernelNode", 10000, &node, graph, (CUgraphNode *)nullptr,
                       size_t{0}, &params));
    arguments.addend = 2;
    CHECK(call_version("cuGraphKernelNodeSetParams", 10000, node, &params));
    CHECK(call_version("cuGraphKernelNodeGetParams", 10000, node, seen));
    EXPECT(*(uint32_t *)seen[0].kernelParams[4] == 2 && seen[1].func == affine);
    CUgraphExec executable = instantiate(graph);
    EXPECT_EQ(result_of(executable, word), 2);
    arguments.addend = 3;
    CHECK(call_version("cuGraphExecKernelNodeSetParams", 10010, executable, node, &params));
    EXPECT_EQ(result_of(executable, word), 3);
}

CASE(kernel_nodes_have_attributes) {
    start();
    REQUIRE(COOPERATIVE_LAUNCH);
    const auto cooperative = CU_KERNEL_NODE_ATTRIBUTE_COOPERATIVE;
    CUgraph graph = new_graph();
    CUgraphNode first = add(graph, {pinned(), 1}), second = add(graph, {pinned(), 1});
    CUkernelNodeAttrValue on = {}, seen = {};
    on.cooperative = 1;
    CHECK(cuGraphKernelNodeSetAttribute(first, cooperative, &on));
    CHECK(cuGraphKernelNodeGetAttribute(second, cooperative, &seen));
    EXPECT_EQ(seen.cooperative, 0);
    CHECK(cuGraphKernelNodeCopyAttributes(second, first));
    CHECK(cuGraphKernelNodeGetAttribute(second, cooperative, &seen));
    EXPECT_EQ(seen.cooperative, 1);
}

static CUDA_MEMCPY3D word_copy(const Buffer &to, const Buffer &from, size_t index) {
    CUDA_MEMCPY3D copy = {};
    copy.srcMemoryType = from.kind == DEVICE ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    copy.dstMemoryType = to.kind == DEVICE ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    if (from.kind == DEVICE) copy.srcDevice = from.address + 4 * index, copy.dstHost = to.host();
    else copy.srcHost = from.host() + 4 * index, copy.dstDevice = to.address;
    copy.WidthInBytes = copy.srcPitch = copy.dstPitch = 4;
    copy.Height = copy.Depth = copy.srcHeight = copy.dstHeight = 1;
    return copy;
}

CASE(copy_nodes_read_their_source_at_each_launch) {
    start();
    for (Kind kind : {PINNED, REGISTERED, PAGEABLE}) {
        Buffer source(kind, 12), middle(DEVICE, 4), result(kind, 4);
        uint32_t *words = (uint32_t *)source.host(), *seen = (uint32_t *)result.host();
        CUgraph graph = new_graph();
        CUgraphNode in, out, step;
        CUDA_MEMCPY3D copy = word_copy(middle, source, 0), kept;
        CHECK(cuGraphAddMemcpyNode(&in, graph, nullptr, 0, &copy, context));
        step = add(graph, {middle.address, 9}, {in});
        copy = word_copy(result, middle, 0);
        CHECK(cuGraphAddMemcpyNode(&out, graph, &step, 1, &copy, context));
        copy = word_copy(middle, source, 1);
        CHECK(cuGraphMemcpyNodeSetParams(in, &copy));
        CHECK(cuGraphMemcpyNodeGetParams(in, &kept));
        EXPECT(kept.srcHost == copy.srcHost && kept.dstDevice == middle.address &&
               kept.WidthInBytes == 4);

        CUgraphExec executable = instantiate(graph);
        for (uint32_t value : {1, 2, 2}) {
            words[1] = value;
            EXPECT_EQ(result_of(executable, seen), value * 10 + 9);
        }
        copy = word_copy(middle, source, 2);
        CHECK(cuGraphExecMemcpyNodeSetParams(executable, in, &copy, context));
        CHECK(cuGraphDestroy(graph));
        words[2] = 3;
        EXPECT_EQ(result_of(executable, seen), 39);
        CHECK(cuGraphExecDestroy(executable));
    }
}

CASE(memset_nodes) {
    start();
    CUdeviceptr memory = allocate(1024);
    CUgraph graph = new_graph();
    CUgraphNode node;
    CUDA_MEMSET_NODE_PARAMS fill = {memory, 512, 1, 2, 1, 2}, seen;
    CHECK(cuMemsetD8(memory, 0xff, 1024));
    CHECK(cuGraphAddMemsetNode(&node, graph, nullptr, 0, &fill, context));
    fill.value = 2;
    CHECK(cuGraphMemsetNodeSetParams(node, &fill));
    CHECK(cuGraphMemsetNodeGetParams(node, &seen));
    EXPECT_BYTES(&seen, &fill, sizeof fill);
    CUgraphExec executable = instantiate(graph);
    run(executable);
    EXPECT(value_at(memory) == 0xffff0002 && value_at(memory + 512) == 0xffff0002);
    fill.value = 3;
    CHECK(cuGraphExecMemsetNodeSetParams(executable, node, &fill, context));
    run(executable);
    EXPECT_EQ(value_at(memory + 512), 0xffff0003);
}

template <uint32_t DIGIT> static void append_on_host(void *word) {
    *(uint32_t *)word = *(uint32_t *)word * 10 + DIGIT;
}

CASE(host_nodes_run_at_every_launch) {
    start();
    uint32_t *word = pinned();
    CUgraph graph = new_graph();
    CUgraphNode first = add(graph, {word, 1}), node;
    CUDA_HOST_NODE_PARAMS call = {append_on_host<9>, nullptr}, seen;
    CHECK(cuGraphAddHostNode(&node, graph, &first, 1, &call));
    add(graph, {word, 3}, {node});
    call = {append_on_host<2>, word};
    CHECK(cuGraphHostNodeSetParams(node, &call));
    CHECK(cuGraphHostNodeGetParams(node, &seen));
    EXPECT(seen.fn == call.fn && seen.userData == word);
    CUgraphExec executable = instantiate(graph);
    CHECK(cuGraphLaunch(executable, nullptr));
    run(executable);
    EXPECT_EQ(*word, 123123);
    call.fn = append_on_host<5>;
    CHECK(cuGraphExecHostNodeSetParams(executable, node, &call));
    CHECK(cuGraphDestroy(graph));
    EXPECT_EQ(result_of(executable, word), 153);
}

CASE(child_graph_nodes_hold_a_clone) {
    start();
    uint32_t *word = pinned();
    CUgraph parent = new_graph(), child = new_graph(), held, other = new_graph();
    CUgraphNode first = add(parent, {word, 1}), node, inner;
    size_t count = 1;
    add(child, {word, 2});
    CHECK(cuGraphAddChildGraphNode(&node, parent, &first, 1, child));
    CHECK(cuGraphDestroy(child));
    add(parent, {word, 4}, {node});
    EXPECT_EQ(result_of(instantiate(parent), word), 124);

    CHECK(cuGraphChildGraphNodeGetGraph(node, &held));
    CHECK(cuGraphGetNodes(held, &inner, &count));
    add(held, {word, 3}, {inner});
    CUgraphExec executable = instantiate(parent);
    EXPECT_EQ(result_of(executable, word), 1234);
    add(other, {word, 8}, {add(other, {word, 7})});
    CHECK(cuGraphExecChildGraphNodeSetParams(executable, node, other));
    EXPECT_EQ(result_of(executable, word), 1784);
}

CASE(event_nodes_meet_work_outside_the_graph) {
    start();
    uint32_t *word = pinned();
    CUdeviceptr address = address_of(word);
    CUstream before = new_stream(), launcher = new_stream(), after = new_stream();
    CUevent unused = new_event(), begun = new_event(), ended = new_event(), seen;
    CUgraph graph = new_graph();
    CUgraphNode wait, record;
    CHECK(cuGraphAddEventWaitNode(&wait, graph, nullptr, 0, unused));
    CUgraphNode step = add(graph, {word, 2}, {wait});
    CHECK(cuGraphAddEventRecordNode(&record, graph, &step, 1, unused));
    CHECK(cuGraphEventWaitNodeSetEvent(wait, begun));
    CHECK(cuGraphEventRecordNodeSetEvent(record, ended));
    CHECK(cuGraphEventWaitNodeGetEvent(wait, &seen));
    EXPECT_EQ(seen, begun);
    CHECK(cuGraphEventRecordNodeGetEvent(record, &seen));
    EXPECT_EQ(seen, ended);

    CUgraphExec executable = instantiate(graph);
    for (int round = 0; round < 2; round++) {
        *word = 0;
        Gate gate(before);
        append(before, address, 1);
        CHECK(cuEventRecord(begun, before));
        CHECK(cuGraphLaunch(executable, launcher));
        CHECK(cuStreamWaitEvent(after, ended, 0));
        append(after, address, 3);
        linger();
        gate.open();
        EXPECT_EQ(word_after(after, address), 123);
        CHECK(cuGraphExecEventWaitNodeSetEvent(executable, wait, begun = new_event()));
        CHECK(cuGraphExecEventRecordNodeSetEvent(executable, record, ended = new_event()));
    }
}

CASE(memory_operation_nodes) {
    start();
    uint32_t *word = pinned();
    CUstreamBatchMemOpParams write = {};
    write.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, address_of(word), {1}, 0, 0};
    CUDA_BATCH_MEM_OP_NODE_PARAMS batch = {context, 1, &write, 0}, seen;
    CUgraph graph = new_graph();
    CUgraphNode node;
    CHECK(cuGraphAddBatchMemOpNode(&node, graph, nullptr, 0, &batch));
    write.writeValue.value = 2;
    CHECK(cuGraphBatchMemOpNodeSetParams(node, &batch));
    write.writeValue.value = 3;
    CHECK(cuGraphBatchMemOpNodeGetParams(node, &seen));
    EXPECT(seen.ctx == context && seen.count == 1 && seen.paramArray[0].writeValue.value == 2);
    CUgraphExec executable = instantiate(graph);
    EXPECT_EQ(result_of(executable, word), 2);
    CHECK(cuGraphExecBatchMemOpNodeSetParams(executable, node, &batch));
    EXPECT_EQ(result_of(executable, word), 3);
}

static uint64_t graph_memory(CUgraphMem_attribute which) {
    uint64_t bytes = ~0ull;
    CHECK(cuDeviceGetGraphMemAttribute(device, which, &bytes));
    return bytes;
}

static CUDA_MEM_ALLOC_NODE_PARAMS a_megabyte() {
    CUDA_MEM_ALLOC_NODE_PARAMS params = {};
    REQUIRE(MEMORY_POOLS_SUPPORTED);
    params.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    params.poolProps.location = on_device();
    params.bytesize = MiB;
    return params;
}

CASE(memory_nodes_allocate_and_free_within_a_launch) {
    start();
    uint32_t *word = pinned();
    CUDA_MEM_ALLOC_NODE_PARAMS params = a_megabyte(), seen;
    CUgraph graph = new_graph();
    CUgraphNode allocation, release;
    CUdeviceptr freed;
    CHECK(cuGraphAddMemAllocNode(&allocation, graph, nullptr, 0, &params));
    CHECK(cuGraphMemAllocNodeGetParams(allocation, &seen));
    EXPECT(seen.dptr == params.dptr && seen.bytesize == MiB);
    Append in(params.dptr, 1), out(word, 2);
    in.arguments.from = address_of(word), out.arguments.from = params.dptr;
    CUgraphNode last = add(graph, out, {add(graph, in, {allocation})});
    CHECK(cuGraphAddMemFreeNode(&release, graph, &last, 1, params.dptr));
    CHECK(cuGraphMemFreeNodeGetParams(release, &freed));
    EXPECT_EQ(freed, params.dptr);

    CUgraphExec executable = instantiate(graph);
    run(executable);
    run(executable);
    EXPECT_EQ(*word, 1212);
    EXPECT(graph_memory(CU_GRAPH_MEM_ATTR_USED_MEM_HIGH) >= MiB);
    CHECK(cuGraphExecDestroy(executable));
    CHECK(cuGraphDestroy(graph));
    CHECK(cuDeviceGraphMemTrim(device));
    EXPECT_EQ(graph_memory(CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT), 0);
    uint64_t zero = 0;
    CHECK(cuDeviceSetGraphMemAttribute(device, CU_GRAPH_MEM_ATTR_USED_MEM_HIGH, &zero));
    EXPECT_EQ(graph_memory(CU_GRAPH_MEM_ATTR_USED_MEM_HIGH), 0);
}

CASE(an_allocation_outlives_its_launch_until_it_is_freed) {
    start();
    CUDA_MEM_ALLOC_NODE_PARAMS params = a_megabyte();
    CUgraph graph = new_graph();
    CUgraphNode allocation;
    CHECK(cuGraphAddMemAllocNode(&allocation, graph, nullptr, 0, &params));
    Append fill(params.dptr, 7);
    fill.arguments.factor = 0;
    add(graph, fill, {allocation});
    CUgraphExec executable = instantiate(graph);
    run(executable);
    EXPECT_EQ(value_at(params.dptr), 7);
    CHECK(cuMemFreeAsync(params.dptr, nullptr));
    run(executable);
    EXPECT_EQ(value_at(params.dptr), 7);
    // The launch must fail by the time that the program has waited for it.
    CUresult error = cuGraphLaunch(executable, nullptr);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, error ? error : cuCtxSynchronize());
}

CASE(one_call_adds_and_changes_any_node) {
    start();
    uint32_t *word = pinned();
    Affine arguments{address_of(word), address_of(word), 1, 10, 2};
    CUgraph graph = new_graph();
    CUgraphNode nodes[3];
    CUgraphNodeParams fill = {}, kernel = {}, host = {};
    CUgraphEdgeData full = {};
    fill.type = CU_GRAPH_NODE_TYPE_MEMSET;
    fill.memset = {address_of(word), 4, 1, 4, 1, 1, context};
    kernel.type = CU_GRAPH_NODE_TYPE_KERNEL;
    kernel.kernel = {affine, 1, 1, 1, 1, 1, 1, 0, arguments.pointers, nullptr, nullptr, nullptr};
    host.type = CU_GRAPH_NODE_TYPE_HOST;
    host.host = {append_on_host<3>, word};
    CHECK(cuGraphAddNode(&nodes[0], graph, nullptr, 0, &fill));
    CHECK(cuGraphAddNode_v2(&nodes[1], graph, &nodes[0], &full, 1, &kernel));
    CHECK(cuGraphAddNode(&nodes[2], graph, &nodes[1], 1, &host));
    CUgraphExec executable = instantiate(graph);
    EXPECT_EQ(result_of(executable, word), 123);

    arguments.addend = 5, host.host.fn = append_on_host<6>;
    CHECK(cuGraphNodeSetParams(nodes[1], &kernel));
    CHECK(cuGraphExecNodeSetParams(executable, nodes[2], &host));
    EXPECT(result_of(executable, word) == 126 && result_of(instantiate(graph), word) == 153);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuGraphNodeSetParams(nodes[0], &kernel));
}
