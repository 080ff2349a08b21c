// Graphs that are built, changed and updated node by node.

#include "common.h"

#include <fstream>
#include <sstream>

__device__ int variables[2];

__global__ void subtract(int *number, int amount) { *number -= amount; }

// A kernel node's parameters, with the arguments that they point at.
struct Call {
    int *number, digit;
    void *args[2] = {&number, &digit};
    cudaKernelNodeParams params;

    Call(int *number, int digit, void (*kernel)(int *, int) = append)
        : number(number), digit(digit), params{(void *)kernel, 1, 1, 0, args, nullptr} {}
    operator const cudaKernelNodeParams *() { return &params; }
};

static cudaGraphNode_t add_append(cudaGraph_t graph, int *number, int digit,
                                  cudaGraphNode_t after = nullptr) {
    cudaGraphNode_t node;
    CHECK(cudaGraphAddKernelNode(&node, graph, after ? &after : nullptr, after ? 1 : 0,
                                 Call(number, digit)));
    return node;
}

static cudaGraph_t appending(int *number, int digit) {
    cudaGraph_t graph = new_graph();
    add_append(graph, number, digit);
    return graph;
}

static size_t node_count(cudaGraph_t graph) {
    size_t count;
    CHECK(cudaGraphGetNodes(graph, nullptr, &count));
    return count;
}

static int *numbers(int first, int second, int third) {
    int *values = pinned(3);
    values[0] = first, values[1] = second, values[2] = third;
    return values;
}

CASE(a_kernel_node_is_changed_before_and_after_instantiation) {
    int *number = on_device();
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t node = add_append(graph, number, 1);
    cudaKernelNodeParams found;
    CHECK(cudaGraphKernelNodeGetParams(node, &found));
    EXPECT(found.func == (void *)append && *(int *)found.kernelParams[1] == 1);
    CHECK(cudaGraphKernelNodeSetParams(node, Call(number, 2)));
    cudaGraphExec_t exec = instantiate(graph);
    CHECK(cudaGraphUpload(exec, 0));
    run(exec);
    CHECK(cudaGraphExecKernelNodeSetParams(exec, node, Call(number, -40, subtract)));
    run(exec);
    EXPECT_EQ(fetch(number), 42);

    unsigned enabled;
    CHECK(cudaGraphNodeSetEnabled(exec, node, 0));
    CHECK(cudaGraphNodeGetEnabled(exec, node, &enabled));
    run(exec);
    EXPECT(!enabled && fetch(number) == 42);
    CHECK(cudaGraphExecDestroy(exec));
    CHECK(cudaGraphDestroy(graph));
}

CASE(kernel_node_attributes_are_kept_and_copied) {
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t from = add_append(graph, nullptr, 1), to = add_append(graph, nullptr, 2);
    cudaKernelNodeAttrValue value = {}, found = {};
    CHECK(cudaDeviceGetStreamPriorityRange(nullptr, &value.priority));
    CHECK(cudaGraphKernelNodeSetAttribute(from, cudaKernelNodeAttributePriority, &value));
    CHECK(cudaGraphKernelNodeCopyAttributes(to, from));
    CHECK(cudaGraphKernelNodeGetAttribute(to, cudaKernelNodeAttributePriority, &found));
    EXPECT_EQ(found.priority, value.priority);
}

CASE(a_clone_is_independent) {
    int *number = on_device();
    cudaGraph_t graph = new_graph(), clone;
    cudaGraphNode_t first = add_append(graph, number, 1), empty, found;
    CHECK(cudaGraphAddEmptyNode(&empty, graph, &first, 1));
    cudaGraphNode_t last = add_append(graph, number, 2, empty);
    cudaGraphNodeType type;
    CHECK(cudaGraphNodeGetType(empty, &type));
    EXPECT_EQ(type, cudaGraphNodeTypeEmpty);
    CHECK(cudaGraphClone(&clone, graph));
    CHECK(cudaGraphNodeFindInClone(&found, last, clone));
    CHECK(cudaGraphDestroyNode(found));
    EXPECT(node_count(graph) == 3 && node_count(clone) == 2);
    run(graph);
    run(clone);
    EXPECT_EQ(fetch(number), 121);
}

CASE(linear_copy_nodes_read_their_source_at_each_launch) {
    int *source = numbers(1, 2, 3), *device = on_device();
    const cudaMemcpyKind kind = cudaMemcpyHostToDevice;
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t node;
    CHECK(cudaGraphAddMemcpyNode1D(&node, graph, nullptr, 0, device, source, 4, kind));
    source[0] = 9;
    run(graph);
    EXPECT_EQ(fetch(device), 9);
    CHECK(cudaGraphMemcpyNodeSetParams1D(node, device, source + 1, 4, kind));
    cudaGraphExec_t exec = instantiate(graph);
    run(exec);
    EXPECT_EQ(fetch(device), 2);
    CHECK(cudaGraphExecMemcpyNodeSetParams1D(exec, node, device, source + 2, 4, kind));
    run(exec);
    EXPECT_EQ(fetch(device), 3);
}

CASE(copy_nodes_reach_variables) {
    int *source = numbers(1, 2, 3), *result = pinned(3);
    const cudaMemcpyKind up = cudaMemcpyHostToDevice, down = cudaMemcpyDeviceToHost;
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t in, out;
    CHECK(cudaGraphAddMemcpyNodeToSymbol(&in, graph, nullptr, 0, variables, source, 4, 0, up));
    CHECK(cudaGraphAddMemcpyNodeFromSymbol(&out, graph, &in, 1, result, variables, 4, 0, down));
    run(graph);
    CHECK(cudaGraphMemcpyNodeSetParamsToSymbol(in, variables, source + 1, 4, 4, up));
    CHECK(cudaGraphMemcpyNodeSetParamsFromSymbol(out, result + 1, variables, 4, 4, down));
    cudaGraphExec_t exec = instantiate(graph);
    run(exec);
    CHECK(cudaGraphExecMemcpyNodeSetParamsToSymbol(exec, in, variables, source + 2, 4, 0, up));
    CHECK(cudaGraphExecMemcpyNodeSetParamsFromSymbol(exec, out, result + 2, variables, 4, 0, down));
    run(exec);
    EXPECT_BYTES(result, source, 3 * sizeof(int));
    EXPECT_ERROR(cudaErrorInvalidValue,
                 cudaGraphMemcpyNodeSetParamsToSymbol(in, variables, source, 8, 4, up));
}

CASE(a_copy_node_gives_its_box_back_in_elements) {
    int *source = numbers(1, 2, 3), *device = on_device(), result[4];
    cudaChannelFormatDesc format = cudaCreateChannelDesc<int>();
    cudaMemcpy3DParms copy = {}, found;
    CHECK(cudaMallocArray(&copy.dstArray, &format, 4, 1));
    copy.srcPtr = make_cudaPitchedPtr(source, 12, 12, 1);
    copy.dstPos.x = 1;
    copy.extent = {3, 1, 1};
    copy.kind = cudaMemcpyHostToDevice;
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t node;
    CHECK(cudaGraphAddMemcpyNode(&node, graph, nullptr, 0, &copy));
    CHECK(cudaGraphMemcpyNodeGetParams(node, &found));
    EXPECT(found.dstArray == copy.dstArray && found.dstPos.x == 1 && found.extent.width == 3);
    EXPECT(found.srcPtr.ptr == source && !found.srcArray);
    run(graph);
    CHECK(cudaMemcpy2DFromArray(result, 16, copy.dstArray, 0, 0, 16, 1, cudaMemcpyDeviceToHost));
    EXPECT_BYTES(result + 1, source, 12);

    copy = {nullptr, {}, copy.srcPtr, nullptr, {}, {device, 4, 4, 1}, {4, 1, 1}, copy.kind};
    CHECK(cudaGraphMemcpyNodeSetParams(node, &copy));
    cudaGraphExec_t exec = instantiate(graph);
    run(exec);
    EXPECT_EQ(fetch(device), 1);
    copy.srcPos.x = 8;
    CHECK(cudaGraphExecMemcpyNodeSetParams(exec, node, &copy));
    run(exec);
    EXPECT_EQ(fetch(device), 3);
}

CASE(a_memset_node_is_changed_before_and_after_instantiation) {
    int *number = on_device();
    cudaMemsetParams fill = {number, 0, 0x11, 1, 4, 1}, found;
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t node;
    CHECK(cudaGraphAddMemsetNode(&node, graph, nullptr, 0, &fill));
    fill.value = 0x22;
    CHECK(cudaGraphMemsetNodeSetParams(node, &fill));
    CHECK(cudaGraphMemsetNodeGetParams(node, &found));
    EXPECT(found.dst == number && found.value == 0x22 && found.width == 4);
    cudaGraphExec_t exec = instantiate(graph);
    run(exec);
    fill.value = 0x33;
    fill.width = 1;
    CHECK(cudaGraphExecMemsetNodeSetParams(exec, node, &fill));
    run(exec);
    EXPECT_EQ(fetch(number), 0x22222233);
}

CASE(a_host_node_is_changed_before_and_after_instantiation) {
    int calls[3] = {};
    cudaHostNodeParams host = {[](void *count) { ++*(int *)count; }, &calls[0]}, found;
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t node;
    CHECK(cudaGraphAddHostNode(&node, graph, nullptr, 0, &host));
    host.userData = &calls[1];
    CHECK(cudaGraphHostNodeSetParams(node, &host));
    CHECK(cudaGraphHostNodeGetParams(node, &found));
    EXPECT(found.fn == host.fn && found.userData == &calls[1]);
    cudaGraphExec_t exec = instantiate(graph);
    run(exec);
    run(exec);
    host.userData = &calls[2];
    CHECK(cudaGraphExecHostNodeSetParams(exec, node, &host));
    run(exec);
    EXPECT(calls[0] == 0 && calls[1] == 2 && calls[2] == 1);
}

CASE(a_child_graph_runs_in_its_parents_order) {
    int *number = on_device();
    cudaGraph_t graph = new_graph(), embedded;
    cudaGraphNode_t first = add_append(graph, number, 1), child;
    CHECK(cudaGraphAddChildGraphNode(&child, graph, &first, 1, appending(number, 2)));
    CHECK(cudaGraphChildGraphNodeGetGraph(child, &embedded));
    EXPECT_EQ(node_count(embedded), 1);
    cudaGraphExec_t exec = instantiate(graph);
    run(exec);
    CHECK(cudaGraphExecChildGraphNodeSetParams(exec, child, appending(number, 3)));
    run(exec);
    EXPECT_EQ(fetch(number), 1213);
}

CASE(event_nodes_join_a_graph_to_streams) {
    cudaEvent_t unused = new_event(), also_unused = new_event(), found;
    cudaEvent_t awaited = new_event(), recorded = new_event();
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t wait, record;
    CHECK(cudaGraphAddEventWaitNode(&wait, graph, nullptr, 0, awaited));
    CHECK(cudaGraphAddEventRecordNode(&record, graph, &wait, 1, recorded));
    CHECK(cudaGraphEventWaitNodeSetEvent(wait, unused));
    CHECK(cudaGraphEventWaitNodeGetEvent(wait, &found));
    EXPECT_EQ(found, unused);
    CHECK(cudaGraphEventRecordNodeSetEvent(record, also_unused));
    CHECK(cudaGraphEventRecordNodeGetEvent(record, &found));
    EXPECT_EQ(found, also_unused);
    cudaGraphExec_t exec = instantiate(graph);
    CHECK(cudaGraphExecEventWaitNodeSetEvent(exec, wait, awaited));
    CHECK(cudaGraphExecEventRecordNodeSetEvent(exec, record, recorded));

    cudaStream_t held = new_stream(), launching = new_stream();
    Gate gate(held);
    CHECK(cudaEventRecord(awaited, held));
    CHECK(cudaGraphLaunch(exec, launching));
    usleep(10000);
    EXPECT_ERROR(cudaErrorNotReady, cudaEventQuery(recorded));
    gate.open();
    CHECK(cudaEventSynchronize(recorded));
}

static cudaMemAllocNodeParams allocation(size_t size) {
    cudaMemAllocNodeParams params = {};
    params.poolProps.allocType = cudaMemAllocationTypePinned;
    params.poolProps.location = device_location();
    params.bytesize = size;
    return params;
}

static unsigned long long graph_memory(cudaGraphMemAttributeType which) {
    unsigned long long value;
    CHECK(cudaDeviceGetGraphMemAttribute(0, which, &value));
    return value;
}

CASE(a_graph_allocates_and_frees) {
    int *source = numbers(4, 0, 0), *result = pinned(), *freed;
    cudaMemAllocNodeParams params = allocation(1 << 20), found;
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t alloc, in, out, release;
    CHECK(cudaGraphAddMemAllocNode(&alloc, graph, nullptr, 0, &params));
    int *number = (int *)params.dptr;
    CHECK(
        cudaGraphAddMemcpyNode1D(&in, graph, &alloc, 1, number, source, 4, cudaMemcpyHostToDevice));
    cudaGraphNode_t kernel = add_append(graph, number, 5, in);
    CHECK(cudaGraphAddMemcpyNode1D(&out, graph, &kernel, 1, result, number, 4,
                                   cudaMemcpyDeviceToHost));
    CHECK(cudaGraphAddMemFreeNode(&release, graph, &out, 1, number));
    CHECK(cudaGraphMemAllocNodeGetParams(alloc, &found));
    CHECK(cudaGraphMemFreeNodeGetParams(release, &freed));
    EXPECT(found.dptr == number && found.bytesize == 1 << 20 && freed == number);

    cudaGraphExec_t exec = instantiate(graph);
    run(exec);
    EXPECT(*result == 45 && graph_memory(cudaGraphMemAttrUsedMemHigh) >= 1 << 20);
    CHECK(cudaGraphExecDestroy(exec));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaDeviceGraphMemTrim(0));
    EXPECT_EQ(graph_memory(cudaGraphMemAttrReservedMemCurrent), 0);
    unsigned long long zero = 0;
    CHECK(cudaDeviceSetGraphMemAttribute(0, cudaGraphMemAttrUsedMemHigh, &zero));
    EXPECT_EQ(graph_memory(cudaGraphMemAttrUsedMemHigh), 0);
}

CASE(any_node_is_changed_through_one_structure) {
    int *number = on_device();
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t node = add_append(graph, number, 1);
    Call call(number, 2);
    cudaGraphNodeParams any = {};
    any.type = cudaGraphNodeTypeKernel;
    any.kernel = {(void *)append, 1, 1, 0, call.args, nullptr};
    CHECK(cudaGraphNodeSetParams(node, &any));
    cudaGraphExec_t exec = instantiate(graph);
    run(exec);
    call.digit = 3;
    CHECK(cudaGraphExecNodeSetParams(exec, node, &any));
    run(exec);
    EXPECT_EQ(fetch(number), 23);
}

CASE(an_update_takes_new_arguments_but_no_new_shape) {
    int *number = on_device();
    cudaGraphExec_t exec = instantiate(appending(number, 1));
    cudaGraph_t other = appending(number, 2);
    cudaGraphExecUpdateResultInfo info;
    CHECK(cudaGraphExecUpdate(exec, other, &info));
    add_append(other, number, 3);
    EXPECT_ERROR(cudaErrorGraphExecUpdateFailure, cudaGraphExecUpdate(exec, other, &info));
    EXPECT_EQ(info.result, cudaGraphExecUpdateErrorTopologyChanged);
    run(exec);
    EXPECT_EQ(fetch(number), 2);
}

CASE(instantiation_keeps_its_flags) {
    int *number = on_device();
    cudaGraph_t graph = appending(number, 6);
    cudaGraphExec_t exec;
    unsigned long long flags;
    CHECK(cudaGraphInstantiateWithFlags(&exec, graph, cudaGraphInstantiateFlagAutoFreeOnLaunch));
    CHECK(cudaGraphExecGetFlags(exec, &flags));
    EXPECT_EQ(flags, cudaGraphInstantiateFlagAutoFreeOnLaunch);
    cudaGraphInstantiateParams params = {cudaGraphInstantiateFlagUpload, new_stream(), nullptr,
                                         cudaGraphInstantiateError};
    CHECK(cudaGraphInstantiateWithParams(&exec, graph, &params));
    EXPECT_EQ(params.result_out, cudaGraphInstantiateSuccess);
    run(exec);
    EXPECT_EQ(fetch(number), 6);
}

CASE(a_user_object_ends_with_its_last_reference) {
    static std::atomic<int> destroyed;
    cudaUserObject_t object;
    cudaGraph_t graph = new_graph();
    CHECK(cudaUserObjectCreate(&object, nullptr, [](void *) { destroyed++; }, 1,
                               cudaUserObjectNoDestructorSync));
    CHECK(cudaUserObjectRetain(object, 2));
    CHECK(cudaGraphRetainUserObject(graph, object, 2, cudaGraphUserObjectMove));
    CHECK(cudaUserObjectRelease(object, 1));
    CHECK(cudaGraphReleaseUserObject(graph, object, 1));
    usleep(10000);
    EXPECT_EQ(destroyed, 0);
    CHECK(cudaGraphDestroy(graph));
    while (!destroyed) usleep(200);
}

CASE(a_graph_is_drawn_into_a_file) {
    char path[] = "/tmp/graph-XXXXXX";
    close(mkstemp(path));
    CHECK(cudaGraphDebugDotPrint(appending(nullptr, 1), path, cudaGraphDebugDotFlagsVerbose));
    std::stringstream text;
    text << std::ifstream(path).rdbuf();
    unlink(path);
    EXPECT(text.str().find("digraph") != std::string::npos);
    EXPECT(text.str().find("append") != std::string::npos);
}
