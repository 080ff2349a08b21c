// Capturing streams into graphs.
#include "buffer.h"
#include "graphs.h"

static CUstreamCaptureStatus status_of(CUstream stream) {
    CUstreamCaptureStatus status;
    CHECK(cuStreamIsCapturing(stream, &status));
    return status;
}

CASE(captured_work_runs_at_each_launch_and_not_before) {
    start();
    CUstream stream = new_stream(), side = new_stream();
    CUevent fork = new_event(), join = new_event();
    uint32_t *word = pinned();
    CUdeviceptr address = address_of(word);
    CUgraph graph = capture(stream, [&] {
        append(stream, address, 1);
        CHECK(cuEventRecord(fork, stream));
        CHECK(cuStreamWaitEvent(side, fork, 0));
        EXPECT_EQ(status_of(side), CU_STREAM_CAPTURE_STATUS_ACTIVE);
        append(side, address, 2);
        CHECK(cuEventRecord(join, side));
        CHECK(cuStreamWaitEvent(stream, join, 0));
        CHECK(cuLaunchHostFunc(stream, [](void *at) { *(uint32_t *)at *= 10; }, word));
    });
    EXPECT(status_of(stream) == CU_STREAM_CAPTURE_STATUS_NONE &&
           status_of(side) == status_of(stream));
    CHECK(cuCtxSynchronize());
    EXPECT(*word == 0 && node_count(graph) == 3);
    CUgraphExec executable = instantiate(graph);
    for (int i = 0; i < 3; i++) CHECK(cuGraphLaunch(executable, side));
    EXPECT_EQ(word_after(side, address), 120120120);
}

static void check_captured_copies(Kind kind, size_t size, bool in_joined_stream) {
    CUstream origin = new_stream(), stream = in_joined_stream ? new_stream() : origin;
    CUevent event = new_event();
    Buffer source(kind, size), middle(DEVICE, size), result(kind, size), other(DEVICE, size);
    CUgraphExec executable = instantiate(capture(origin, [&] {
        CHECK(cuEventRecord(event, origin));
        CHECK(cuStreamWaitEvent(stream, event, 0));
        CHECK(cuMemcpyHtoDAsync(middle.address, source.host(), size, stream));
        CHECK(cuMemsetD8Async(middle.address, 0, 1, stream));
        CHECK(cuMemcpyAsync(result.address, middle.address, size, stream));
        CHECK(cuEventRecord(event, stream));
        CHECK(cuStreamWaitEvent(origin, event, 0));
    }));
    for (int launch = 0; launch < 2; launch++) {
        Bytes contents(size, launch), unrelated(size, 9);
        source.write(contents.data);
        // Other pageable copies must not disturb what the graph reads.
        other.write(unrelated.data);
        run(executable);
        contents.data[0] = 0;
        result.expect(contents.data, "captured copies");
    }
    CHECK(cuGraphExecDestroy(executable));
}

CASE(captured_copies_use_the_programs_buffers_at_each_launch) {
    start();
    for (Kind kind : {PINNED, REGISTERED, MANAGED}) check_captured_copies(kind, 5000, false);
}

CASE(captured_copies_of_pageable_memory_use_it_at_each_launch) {
    start();
    check_captured_copies(PAGEABLE, 40, false);
    check_captured_copies(PAGEABLE, 3 * MiB + 1, false);
    check_captured_copies(PAGEABLE, 5000, true);
}

CASE(one_graph_reads_the_pageable_memory_that_the_last_one_wrote) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(1), pair = allocate(8);
    uint32_t relay[2] = {};
    CUgraphExec writer =
        instantiate(capture(stream, [&] { CHECK(cuMemcpyDtoHAsync(relay, word, 4, stream)); }));
    CUgraphExec reader =
        instantiate(capture(stream, [&] { CHECK(cuMemcpyHtoDAsync(pair, relay, 8, stream)); }));
    CHECK(cuGraphLaunch(writer, stream));
    CHECK(cuGraphLaunch(reader, stream));
    EXPECT_EQ(word_after(stream, pair), 1);
}

CASE(captured_allocations_become_memory_nodes) {
    start();
    REQUIRE(MEMORY_POOLS_SUPPORTED);
    CUstream stream = new_stream();
    uint32_t *word = pinned();
    CUgraph graph = capture(stream, [&] {
        CUdeviceptr scratch;
        CHECK(cuMemAllocAsync(&scratch, 4, stream));
        CHECK(cuMemsetD32Async(scratch, 1, 1, stream));
        append(stream, scratch, 2);
        CHECK(cuMemcpyDtoHAsync(word, scratch, 4, stream));
        CHECK(cuMemFreeAsync(scratch, stream));
    });
    CUgraphNode root;
    size_t count = 1;
    CHECK(cuGraphGetRootNodes(graph, &root, &count));
    EXPECT(type_of(root) == CU_GRAPH_NODE_TYPE_MEM_ALLOC && node_count(graph) == 5);
    CUgraphExec executable = instantiate(graph);
    EXPECT(result_of(executable, word) == 12 && result_of(executable, word) == 12);
}

CASE(a_capture_shows_and_takes_its_dependencies) {
    start();
    CUstream stream = new_stream();
    uint32_t *word = pinned();
    CUstreamCaptureStatus status;
    cuuint64_t id, same_id;
    CUgraph growing, graph;
    const CUgraphNode *leaves;
    const CUgraphEdgeData *edges;
    size_t count;
    CHECK(call_version("cuStreamBeginCapture", 10000, stream));
    append(stream, address_of(word), 1);
    CHECK(cuStreamGetCaptureInfo(stream, &status, &id, &growing, &leaves, &count));
    EXPECT(status == CU_STREAM_CAPTURE_STATUS_ACTIVE && count == 1);
    CUgraphNode added = add(growing, {word, 2}, {leaves[0]});
    CHECK(cuStreamUpdateCaptureDependencies(stream, &added, 1, CU_STREAM_SET_CAPTURE_DEPENDENCIES));
    CHECK(cuStreamGetCaptureInfo_v3(stream, &status, nullptr, nullptr, &leaves, &edges, &count));
    EXPECT(count == 1 && leaves[0] == added && edges[0].type == 0);
    added = add(growing, {word, 3}, {added});
    CHECK(cuStreamUpdateCaptureDependencies_v2(stream, &added, nullptr, 1,
                                               CU_STREAM_ADD_CAPTURE_DEPENDENCIES));
    CHECK(cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, nullptr, &count));
    CHECK(call_version("cuStreamGetCaptureInfo", 10010, stream, &status, &same_id));
    EXPECT(count == 2 && same_id == id);
    append(stream, address_of(word), 4);
    CHECK(cuStreamEndCapture(stream, &graph));
    EXPECT(graph == growing && result_of(instantiate(graph), word) == 1234);
}

CASE(a_capture_continues_an_existing_graph) {
    start();
    CUstream stream = new_stream();
    uint32_t *word = pinned();
    CUgraph graph = new_graph(), ended;
    CUgraphNode first = add(graph, {word, 1});
    CHECK(cuStreamBeginCaptureToGraph(stream, graph, &first, nullptr, 1,
                                      CU_STREAM_CAPTURE_MODE_RELAXED));
    append(stream, address_of(word), 2);
    CHECK(cuStreamEndCapture(stream, &ended));
    EXPECT(ended == graph && result_of(instantiate(graph), word) == 12);
}

// The misdeed must fail with `error`, spoil the capture, and leave the stream usable.
template <class Misdeed> static void check_spoils(CUresult error, Misdeed misdeed) {
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUdeviceptr word = new_word(1);
    CUgraph graph = (CUgraph)&graph;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    append(stream, word, 9);
    EXPECT_ERROR(error, misdeed(stream, word));
    EXPECT_EQ(status_of(stream), CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    EXPECT_ERROR(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, Affine{word, word, 1, 1, 1}.launch(stream));
    EXPECT_ERROR(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(stream, &graph));
    EXPECT(!graph);
    append(stream, word, 2);
    EXPECT_EQ(word_after(stream, word), 12);
}

CASE(what_cannot_be_captured_spoils_the_capture_and_nothing_else) {
    start();
    const CUresult unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    check_spoils(unsupported, [](CUstream in, CUdeviceptr) { return cuStreamSynchronize(in); });
    check_spoils(unsupported, [](CUstream in, CUdeviceptr) { return cuStreamQuery(in); });
    check_spoils(unsupported, [](CUstream, CUdeviceptr) { return cuCtxSynchronize(); });
    check_spoils(unsupported, [](CUstream, CUdeviceptr word) { return cuMemAlloc(&word, 4); });
    check_spoils(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, [](CUstream, CUdeviceptr word) {
        return Affine{word, word, 1, 1, 1}.launch(nullptr);
    });
}

CASE(a_capture_must_be_begun_once_and_joined) {
    start();
    const auto mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    CUstream stream = new_stream(), side = new_stream();
    CUevent event = new_event();
    CUdeviceptr word = new_word(0);
    CUgraph graph;
    EXPECT_ERROR(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 cuStreamBeginCapture(CU_STREAM_LEGACY, mode));
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_STATE, cuStreamEndCapture(stream, &graph));
    CHECK(cuStreamBeginCapture(stream, mode));
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_STATE, cuStreamBeginCapture(stream, mode));
    CHECK(cuEventRecord(event, stream));
    CHECK(cuStreamWaitEvent(side, event, 0));
    append(side, word, 1);
    EXPECT_ERROR(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, cuStreamEndCapture(stream, &graph));
}

CASE(the_capture_mode_belongs_to_the_thread) {
    start();
    CUstream stream = new_stream();
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    uint32_t *word = pinned();
    CUgraph graph = capture(
        stream,
        [&] {
            Thread([&] {
                CHECK(cuCtxSetCurrent(context));
                allocate(4);
                append(stream, address_of(word), 1);
            });
            CHECK(cuThreadExchangeStreamCaptureMode(&mode));
            EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
            allocate(4);
            CHECK(cuThreadExchangeStreamCaptureMode(&mode));
            EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_RELAXED);
            append(stream, address_of(word), 2);
        },
        CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    EXPECT_EQ(result_of(instantiate(graph), word), 12);

    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    Thread([&] {
        CHECK(cuCtxSetCurrent(context));
        EXPECT_ERROR(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, cuStreamEndCapture(stream, &graph));
    });
}
