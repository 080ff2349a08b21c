// Making, running and inspecting graphs.
#pragma once

#include "support.h"

inline CUgraph new_graph() {
    CUgraph graph;
    CHECK(cuGraphCreate(&graph, 0));
    return graph;
}

inline CUgraphExec instantiate(CUgraph graph, unsigned long long flags = 0) {
    CUgraphExec executable;
    CHECK(cuGraphInstantiate(&executable, graph, flags));
    return executable;
}

inline void run(CUgraphExec executable) {
    CHECK(cuGraphLaunch(executable, nullptr));
    CHECK(cuStreamSynchronize(nullptr));
}

// What the graph makes of a pinned word that starts as zero.
inline uint32_t result_of(CUgraphExec executable, uint32_t *word) {
    *word = 0;
    run(executable);
    return *word;
}

inline size_t node_count(CUgraph graph) {
    size_t count = 99;
    CHECK(cuGraphGetNodes(graph, nullptr, &count));
    return count;
}

inline CUgraphNodeType type_of(CUgraphNode node) {
    CUgraphNodeType type;
    CHECK(cuGraphNodeGetType(node, &type));
    return type;
}

// The parameters of a kernel node that appends a digit to a word.
struct Append {
    Affine arguments;
    CUDA_KERNEL_NODE_PARAMS params = {affine, 1, 1, 1, 1, 1, 1, 0, arguments.pointers, {}, {}, {}};

    Append(CUdeviceptr word, uint32_t digit) : arguments{word, word, 1, 10, digit} {}
    Append(uint32_t *word, uint32_t digit) : Append(address_of(word), digit) {}
};

inline CUgraphNode add(CUgraph graph, const Append &kernel,
                       std::initializer_list<CUgraphNode> after = {}) {
    CUgraphNode node;
    CHECK(cuGraphAddKernelNode(&node, graph, after.begin(), after.size(), &kernel.params));
    return node;
}

template <class Body>
CUgraph capture(CUstream stream, Body body,
                CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) {
    CUgraph graph;
    CHECK(cuStreamBeginCapture(stream, mode));
    body();
    CHECK(cuStreamEndCapture(stream, &graph));
    return graph;
}
