// Building, inspecting, cloning, instantiating and updating graphs, and the objects that they own.
#include "graphs.h"

CASE(a_graph_lists_its_nodes_and_edges) {
    start();
    uint32_t *word = pinned();
    CUgraph graph = new_graph();
    CUgraphNode first = add(graph, {word, 1}), middle, last;
    CHECK(cuGraphAddEmptyNode(&middle, graph, &first, 1));
    last = add(graph, {word, 2}, {middle});
    EXPECT(type_of(first) == CU_GRAPH_NODE_TYPE_KERNEL &&
           type_of(middle) == CU_GRAPH_NODE_TYPE_EMPTY);

    CUgraphNode from[4] = {last, last, last, last}, to[4];
    CUgraphEdgeData data[4];
    size_t count = 4;
    CHECK(cuGraphGetNodes(graph, from, &count));
    EXPECT(count == 3 && from[3] == nullptr);
    for (auto node : {first, middle, last})
        EXPECT(from[0] == node || from[1] == node || from[2] == node);
    CHECK(cuGraphGetRootNodes(graph, from, &count));
    EXPECT(count == 1 && from[0] == first);
    CHECK(cuGraphGetEdges(graph, nullptr, nullptr, &count));
    EXPECT_EQ(count, 2);
    memset(data, 0xff, sizeof data);
    CHECK(cuGraphGetEdges_v2(graph, from, to, data, &count));
    for (int i = 0; i < 2; i++)
        EXPECT(to[i] == (from[i] == first ? middle : last) && data[i].type == 0);

    CHECK(cuGraphNodeGetDependencies(middle, from, &count));
    EXPECT(count == 1 && from[0] == first);
    CHECK(cuGraphNodeGetDependentNodes(middle, to, &count));
    EXPECT(count == 1 && to[0] == last);
    CHECK(cuGraphNodeGetDependencies_v2(last, from, data, &count));
    CHECK(cuGraphNodeGetDependentNodes_v2(first, to, data, &count));
    EXPECT(count == 1 && from[0] == middle && to[0] == middle);
    EXPECT_EQ(result_of(instantiate(graph), word), 12);

    CHECK(cuGraphDestroyNode(middle));
    CHECK(cuGraphGetEdges(graph, nullptr, nullptr, &count));
    EXPECT(count == 0 && node_count(graph) == 2);
}

CASE(edges_decide_the_order) {
    start();
    uint32_t *word = pinned();
    CUgraph graph = new_graph();
    CUgraphNode one = add(graph, {word, 1}), two = add(graph, {word, 2});
    CUgraphExec executable;
    CUgraphEdgeData full = {};
    CHECK(cuGraphAddDependencies(graph, &two, &one, 1));
    EXPECT_EQ(result_of(instantiate(graph), word), 21);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuGraphAddDependencies(graph, &two, &one, 1));
    CHECK(cuGraphRemoveDependencies(graph, &two, &one, 1));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuGraphRemoveDependencies(graph, &two, &one, 1));
    CHECK(cuGraphAddDependencies_v2(graph, &one, &two, &full, 1));
    EXPECT_EQ(result_of(instantiate(graph), word), 12);

    CHECK(cuGraphAddDependencies(graph, &two, &one, 1));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuGraphInstantiate(&executable, graph, 0));
    CHECK(cuGraphRemoveDependencies_v2(graph, &one, &two, &full, 1));
    EXPECT_EQ(result_of(instantiate(graph), word), 21);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuGraphAddEmptyNode(&two, new_graph(), &one, 1));
}

CASE(clones_and_executables_are_independent_of_the_original) {
    start();
    uint32_t *word = pinned();
    CUgraph graph = new_graph(), clone;
    CUgraphNode original = add(graph, {word, 1}), twin;
    CHECK(cuGraphClone(&clone, graph));
    CHECK(cuGraphNodeFindInClone(&twin, original, clone));
    add(clone, {word, 2}, {twin});
    CUgraphExec executable = instantiate(graph);
    CHECK(cuGraphDestroy(graph));
    EXPECT_EQ(result_of(executable, word), 1);
    EXPECT_EQ(result_of(instantiate(clone), word), 12);

    // Launches of one executable follow each other, even across streams, and outlive it.
    CUstream first = new_stream(), second = new_stream();
    Gate gate(first);
    append(first, address_of(word), 3);
    CHECK(cuGraphLaunch(executable, first));
    CHECK(cuGraphLaunch(executable, second));
    CHECK(cuGraphExecDestroy(executable));
    linger();
    gate.open();
    EXPECT_EQ(word_after(second, address_of(word)), 12311);
}

CASE(every_version_instantiates) {
    start();
    uint32_t *word = pinned();
    CUgraph graph = new_graph();
    CUgraphExec executable;
    CUgraphNode culprit;
    cuuint64_t flags;
    char log[64];
    add(graph, {word, 7});
    for (int version : {10000, 11000}) {
        CHECK(call_version("cuGraphInstantiate", version, &executable, graph, &culprit, log,
                           sizeof log));
        EXPECT_EQ(result_of(executable, word), 7);
    }
    CUDA_GRAPH_INSTANTIATE_PARAMS params = {};
    params.flags =
        CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD | CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    params.hUploadStream = new_stream();
    params.result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    CHECK(cuGraphInstantiateWithParams(&executable, graph, &params));
    EXPECT_EQ(params.result_out, CUDA_GRAPH_INSTANTIATE_SUCCESS);
    CHECK(cuGraphExecGetFlags(executable, &flags));
    EXPECT_EQ(flags, CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
    *word = 0;
    CHECK(cuGraphUpload(executable, params.hUploadStream));
    EXPECT_EQ(word_after(params.hUploadStream, address_of(word)), 0);
    EXPECT_EQ(result_of(executable, word), 7);
}

CASE(an_update_takes_parameters_but_not_a_new_shape) {
    start();
    uint32_t *word = pinned();
    auto chain = [&](uint32_t first, uint32_t second) {
        CUgraph graph = new_graph();
        add(graph, {word, second}, {add(graph, {word, first})});
        return graph;
    };
    CUgraphExec executable = instantiate(chain(1, 2));
    CUgraphExecUpdateResultInfo info;
    CUgraphExecUpdateResult result;
    CUgraphNode culprit;

    // A launch that is already queued keeps the old parameters.
    Gate gate(nullptr);
    CHECK(cuGraphLaunch(executable, nullptr));
    Thread opener([&] {
        linger();
        gate.open();
    });
    CHECK(cuGraphExecUpdate(executable, chain(3, 4), &info));
    EXPECT_EQ(info.result, CU_GRAPH_EXEC_UPDATE_SUCCESS);
    run(executable);
    EXPECT_EQ(*word, 1234);
    CHECK(call_version("cuGraphExecUpdate", 10020, executable, chain(5, 6), &culprit, &result));
    EXPECT(result == CU_GRAPH_EXEC_UPDATE_SUCCESS && result_of(executable, word) == 56);

    CUgraph longer = chain(7, 8), retyped = new_graph();
    add(longer, {word, 9});
    EXPECT_ERROR(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE,
                 cuGraphExecUpdate(executable, longer, &info));
    EXPECT_EQ(info.result, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
    CUgraphNode first = add(retyped, {word, 7});
    CUDA_HOST_NODE_PARAMS call = {[](void *) {}, nullptr};
    CHECK(cuGraphAddHostNode(&culprit, retyped, &first, 1, &call));
    EXPECT_ERROR(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE,
                 cuGraphExecUpdate(executable, retyped, &info));
    EXPECT(info.result == CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED &&
           info.errorNode == culprit);
    EXPECT_EQ(result_of(executable, word), 56);
}

CASE(a_disabled_node_does_nothing) {
    start();
    uint32_t *word = pinned();
    CUgraph graph = new_graph();
    CUgraphNode middle = add(graph, {word, 2}, {add(graph, {word, 1})});
    add(graph, {word, 3}, {middle});
    CUgraphExec executable = instantiate(graph);
    for (unsigned enabled : {0, 1}) {
        unsigned seen = 9;
        CHECK(cuGraphNodeSetEnabled(executable, middle, enabled));
        CHECK(cuGraphNodeGetEnabled(executable, middle, &seen));
        EXPECT(seen == enabled && result_of(executable, word) == (enabled ? 123 : 13));
    }
}

CASE(a_graph_is_drawn_to_the_programs_own_file) {
    start();
    CUgraph graph = new_graph();
    uint32_t *word = pinned();
    char path[] = "graph-XXXXXX", text[4096] = {};
    int file = mkstemp(path);
    add(graph, {word, 2}, {add(graph, {word, 1})});
    CHECK(cuGraphDebugDotPrint(graph, path, 0));
    unlink(path);
    EXPECT(read(file, text, sizeof text - 1) > 0);
    EXPECT(strstr(text, "digraph") && strstr(text, "affine") && strstr(text, "->"));
    EXPECT_ERROR(CUDA_ERROR_OPERATING_SYSTEM, cuGraphDebugDotPrint(graph, "no/such/folder", 0));
}

static CUuserObject new_user_object(Signal *destroyed) {
    CUuserObject object;
    CHECK(cuUserObjectCreate(
        &object, destroyed, [](void *signal) { ((Signal *)signal)->raise(); }, 1,
        CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    return object;
}

CASE(a_user_object_ends_with_its_last_reference) {
    static Signal destroyed;
    start();
    CUgraph graph = new_graph();
    CUuserObject object = new_user_object(&destroyed);
    CHECK(cuUserObjectRetain(object, 2));
    CHECK(cuGraphRetainUserObject(graph, object, 1, 0));
    CHECK(cuUserObjectRelease(object, 3));
    linger();
    EXPECT(!destroyed.take());
    CHECK(cuGraphReleaseUserObject(graph, object, 1));
    destroyed.wait();
}

CASE(an_executable_keeps_its_graphs_user_objects) {
    static Signal destroyed;
    start();
    CUgraph graph = new_graph();
    add(graph, {pinned(), 1});
    CHECK(
        cuGraphRetainUserObject(graph, new_user_object(&destroyed), 1, CU_GRAPH_USER_OBJECT_MOVE));
    CUgraphExec executable = instantiate(graph);
    CHECK(cuGraphDestroy(graph));
    run(executable);
    linger();
    EXPECT(!destroyed.take());
    CHECK(cuGraphExecDestroy(executable));
    destroyed.wait();
}
