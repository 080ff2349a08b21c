// Streams, events, callbacks, threads and capture.

#include "common.h"

#include <thread>

static cudaStreamCaptureStatus capture_status(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    CHECK(cudaStreamIsCapturing(stream, &status));
    return status;
}

CASE(a_stream_remembers_how_it_was_made) {
    int least, greatest, priority, device, last = device_count() - 1;
    unsigned flags;
    unsigned long long id, other_id;
    cudaStream_t urgent, plain;
    CHECK(cudaSetDevice(last));
    CHECK(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    CHECK(cudaStreamCreateWithPriority(&urgent, cudaStreamNonBlocking, greatest - 100));
    CHECK(cudaStreamCreate(&plain));
    CHECK(cudaSetDevice(0));
    CHECK(cudaStreamGetPriority(urgent, &priority));
    CHECK(cudaStreamGetFlags(urgent, &flags));
    CHECK(cudaStreamGetDevice(urgent, &device));
    EXPECT(greatest <= least && priority == greatest);
    EXPECT(flags == cudaStreamNonBlocking && device == last);
    CHECK(cudaStreamGetId(urgent, &id));
    CHECK(cudaStreamGetId(plain, &other_id));
    EXPECT(id != other_id);
    CHECK(cudaStreamDestroy(plain));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaStreamCreateWithFlags(&plain, 0x100));
    EXPECT_ERROR(cudaErrorInvalidResourceHandle, cudaStreamDestroy(0));
}

CASE(stream_attributes_are_kept_and_copied) {
    cudaStream_t first = new_stream(), second = new_stream();
    cudaStreamAttrValue value = {}, found = {};
    value.syncPolicy = cudaSyncPolicyYield;
    CHECK(cudaStreamSetAttribute(first, cudaStreamAttributeSynchronizationPolicy, &value));
    CHECK(cudaStreamCopyAttributes(second, first));
    CHECK(cudaStreamGetAttribute(second, cudaStreamAttributeSynchronizationPolicy, &found));
    EXPECT_EQ(found.syncPolicy, cudaSyncPolicyYield);
}

CASE(the_legacy_stream_orders_against_blocking_streams_alone) {
    load_append();
    int *ordered = on_device(), *apart = pinned();
    cudaStream_t before = new_stream(), after = new_stream();
    cudaStream_t independent = new_stream(cudaStreamNonBlocking);
    Gate gate(before);
    append<<<1, 1, 0, before>>>(ordered, 1);
    append<<<1, 1>>>(ordered, 2);
    append<<<1, 1, 0, after>>>(ordered, 3);
    append<<<1, 1, 0, independent>>>(apart, 4);
    CHECK(cudaStreamSynchronize(independent));
    EXPECT_EQ(*apart, 4);
    EXPECT_ERROR(cudaErrorNotReady, cudaStreamQuery(after));
    CHECK(cudaGetLastError());
    gate.open();
    EXPECT_EQ(fetch(ordered), 123);
    CHECK(cudaStreamQuery(after));
}

CASE(an_event_joins_two_streams) {
    load_append();
    int *number = on_device();
    cudaStream_t first = new_stream(), second = new_stream();
    cudaEvent_t event = new_event(cudaEventDisableTiming);
    CHECK(cudaEventQuery(event));
    Gate gate(first);
    append<<<1, 1, 0, first>>>(number, 1);
    CHECK(cudaEventRecordWithFlags(event, first, cudaEventRecordDefault));
    CHECK(cudaStreamWaitEvent(second, event));
    append<<<1, 1, 0, second>>>(number, 2);
    EXPECT_ERROR(cudaErrorNotReady, cudaEventQuery(event));
    // Work that is queued outlives the handles that it was queued with.
    CHECK(cudaEventDestroy(event));
    CHECK(cudaStreamDestroy(second));
    gate.open();
    CHECK(cudaDeviceSynchronize());
    EXPECT_EQ(fetch(number), 12);
}

CASE(events_time_what_lies_between_them) {
    cudaEvent_t start, end = new_event(cudaEventBlockingSync);
    cudaEvent_t untimed = new_event(cudaEventDisableTiming);
    float milliseconds;
    CHECK(cudaEventCreate(&start));
    EXPECT_ERROR(cudaErrorInvalidResourceHandle, cudaEventElapsedTime(&milliseconds, start, end));
    CHECK(cudaEventRecord(start));
    CHECK(cudaEventSynchronize(start));
    Gate gate(0);
    CHECK(cudaEventRecord(untimed));
    CHECK(cudaEventRecord(end));
    EXPECT_ERROR(cudaErrorNotReady, cudaEventElapsedTime(&milliseconds, start, end));
    usleep(20000);
    gate.open();
    CHECK(cudaEventSynchronize(end));
    CHECK(cudaEventElapsedTime(&milliseconds, start, end));
    EXPECT(milliseconds >= 19);
    EXPECT_ERROR(cudaErrorInvalidResourceHandle,
                 cudaEventElapsedTime(&milliseconds, start, untimed));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaEventCreateWithFlags(&end, cudaEventInterprocess));
}

struct Report {
    cudaStream_t stream;
    cudaError_t error;
    int calls;
};

static void report(cudaStream_t stream, cudaError_t error, void *place) {
    Report *last = static_cast<Report *>(place);
    *last = {stream, error, last->calls + 1};
}

CASE(host_functions_run_in_stream_order) {
    int *number = pinned();
    cudaStream_t stream = new_stream();
    Report seen = {};
    append<<<1, 1, 0, stream>>>(number, 1);
    CHECK(cudaLaunchHostFunc(stream, [](void *at) { *(int *)at = *(int *)at * 10 + 2; }, number));
    append<<<1, 1, 0, stream>>>(number, 3);
    CHECK(cudaStreamAddCallback(stream, report, &seen, 0));
    CHECK(cudaStreamSynchronize(stream));
    EXPECT_EQ(*number, 123);
    EXPECT(seen.stream == stream && seen.error == cudaSuccess && seen.calls == 1);
    EXPECT_ERROR(cudaErrorInvalidValue, cudaStreamAddCallback(stream, report, &seen, 1));
}

CASE(a_callback_learns_of_a_fault) {
    static Report seen;
    load_append();
    cudaStream_t stream = new_stream();
    Gate gate(stream);
    append<<<1, 1, 0, stream>>>(nullptr, 1);
    CHECK(cudaStreamAddCallback(stream, report, &seen, 0));
    gate.open();
    EXPECT_ERROR(cudaErrorIllegalAddress, cudaStreamSynchronize(stream));
    while (!*(volatile int *)&seen.calls) usleep(200);
    EXPECT_ERROR(cudaErrorIllegalAddress, *(volatile cudaError_t *)&seen.error);
}

CASE(many_threads_start_and_work_at_once) {
    std::vector<std::thread> threads;
    for (int digit = 1; digit <= 8; digit++)
        threads.emplace_back([=] {
            CHECK(cudaSetDevice(digit % device_count()));
            int *result = pinned();
            for (int round = 0; round < 20; round++) {
                cudaStream_t stream = new_stream(cudaStreamNonBlocking);
                int *number;
                CHECK(cudaMalloc(&number, sizeof(int)));
                CHECK(cudaMemsetAsync(number, 0, sizeof(int), stream));
                for (int i = 0; i < 3; i++) append<<<1, 1, 0, stream>>>(number, digit);
                CHECK(cudaMemcpyAsync(result, number, sizeof(int), cudaMemcpyDefault, stream));
                CHECK(cudaStreamSynchronize(stream));
                EXPECT_EQ(*result, 111 * digit);
                *result = 0;
                CHECK(cudaFree(number));
                CHECK(cudaStreamDestroy(stream));
            }
        });
    for (std::thread &thread : threads) thread.join();
}

CASE(captured_work_runs_only_when_its_graph_does) {
    int *number = on_device(), *result = pinned();
    cudaStream_t origin = new_stream(), side = new_stream();
    cudaEvent_t event = new_event();
    CHECK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeGlobal));
    append<<<1, 1, 0, origin>>>(number, 1);
    CHECK(cudaEventRecord(event, origin));
    CHECK(cudaStreamWaitEvent(side, event));
    EXPECT_EQ(capture_status(side), cudaStreamCaptureStatusActive);
    append<<<1, 1, 0, side>>>(number, 2);
    CHECK(cudaEventRecord(event, side));
    CHECK(cudaStreamWaitEvent(origin, event));
    CHECK(cudaMemcpyAsync(result, number, sizeof(int), cudaMemcpyDeviceToHost, origin));
    cudaGraph_t graph;
    CHECK(cudaStreamEndCapture(origin, &graph));
    EXPECT_EQ(capture_status(side), cudaStreamCaptureStatusNone);
    EXPECT_EQ(fetch(number), 0);

    cudaGraphExec_t exec = instantiate(graph);
    run(exec);
    run(exec);
    EXPECT_EQ(*result, 1212);

    cudaGraphNode_t root;
    size_t roots = 1;
    cudaKernelNodeParams params;
    CHECK(cudaGraphGetRootNodes(graph, &root, &roots));
    CHECK(cudaGraphKernelNodeGetParams(root, &params));
    EXPECT(params.func == (void *)append);
}

CASE(capture_can_extend_a_graph) {
    int *number = on_device();
    cudaStream_t stream = new_stream();
    cudaGraph_t graph = new_graph(), ended;
    cudaGraphNode_t first;
    cudaMemsetParams seven = {number, 0, 7, 4, 1, 1};
    CHECK(cudaGraphAddMemsetNode(&first, graph, nullptr, 0, &seven));
    CHECK(cudaStreamBeginCaptureToGraph(stream, graph, &first, nullptr, 1,
                                        cudaStreamCaptureModeGlobal));
    append<<<1, 1, 0, stream>>>(number, 8);
    CHECK(cudaStreamEndCapture(stream, &ended));
    EXPECT_EQ(ended, graph);
    run(graph);
    EXPECT_EQ(fetch(number), 78);
}

CASE(an_unsafe_call_ends_a_capture_unless_the_thread_is_relaxed) {
    cudaStream_t stream = new_stream();
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    void *pointer;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
    EXPECT_EQ(mode, cudaStreamCaptureModeGlobal);
    CHECK(cudaMalloc(&pointer, 16));
    CHECK(cudaThreadExchangeStreamCaptureMode(&mode));
    EXPECT_ERROR(cudaErrorStreamCaptureUnsupported, cudaMalloc(&pointer, 16));
    EXPECT_EQ(capture_status(stream), cudaStreamCaptureStatusInvalidated);
    cudaGraph_t graph;
    EXPECT_ERROR(cudaErrorStreamCaptureInvalidated, cudaStreamEndCapture(stream, &graph));
    CHECK(cudaStreamSynchronize(stream));
}
