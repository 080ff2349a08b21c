// A program whose stream 0 is each thread's own.
// build: --default-stream per-thread

#include "common.h"

#include <thread>

__device__ int variable;

CASE(one_threads_default_stream_does_not_hold_up_anothers) {
    load_append();
    int *held = on_device(), *other = on_device();
    CHECK(cudaMemcpyToSymbol(variable, other, sizeof(int), 0, cudaMemcpyDeviceToDevice));
    Gate gate(0);
    append<<<1, 1>>>(held, 1);
    std::thread([=] {
        int value = 5;
        void *args[] = {(void *)&other, &value};
        cudaLaunchConfig_t config = {1, 1, 0, 0, nullptr, 0};
        cudaEvent_t done = new_event();
        CHECK(cudaMemset(other, 0, sizeof(int)));
        CHECK(cudaMemcpy2D(other, 4, &value, 4, 4, 1, cudaMemcpyHostToDevice));
        append<<<1, 1>>>(other, 6);
        CHECK(cudaLaunchKernelExC(&config, (const void *)append, args));
        CHECK(cudaMemcpyToSymbolAsync(variable, other, sizeof(int), 0, cudaMemcpyDeviceToDevice));
        CHECK(cudaEventRecord(done));
        CHECK(cudaEventSynchronize(done));
        CHECK(cudaStreamSynchronize(0));
        CHECK(cudaMemcpyFromSymbol(&value, variable, sizeof value));
        EXPECT(value == 565 && fetch(other) == 565);
    }).join();
    EXPECT_ERROR(cudaErrorNotReady, cudaStreamQuery(0));
    EXPECT_ERROR(cudaErrorNotReady, cudaStreamQuery(cudaStreamPerThread));
    gate.open();
    EXPECT_EQ(fetch(held), 1);
}

CASE(it_still_orders_against_the_legacy_stream) {
    load_append();
    int *number = on_device();
    Gate gate(cudaStreamLegacy);
    append<<<1, 1, 0, cudaStreamLegacy>>>(number, 1);
    append<<<1, 1>>>(number, 2);
    EXPECT_ERROR(cudaErrorNotReady, cudaStreamQuery(0));
    gate.open();
    EXPECT_EQ(fetch(number), 12);
}

CASE(it_can_be_captured) {
    int *number = on_device();
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(0, cudaStreamCaptureModeGlobal));
    append<<<1, 1>>>(number, 3);
    CHECK(cudaStreamEndCapture(0, &graph));
    EXPECT_EQ(fetch(number), 0);
    run(graph);
    EXPECT_EQ(fetch(number), 3);
}

CASE(driver_functions_are_found_in_their_per_thread_form) {
    void *by_default, *per_thread, *legacy;
    const char *name = "cuStreamSynchronize";
    CHECK(cudaGetDriverEntryPointByVersion(name, &by_default, 12000, cudaEnableDefault));
    CHECK(cudaGetDriverEntryPoint(name, &per_thread, cudaEnablePerThreadDefaultStream));
    CHECK(cudaGetDriverEntryPoint(name, &legacy, cudaEnableLegacyStream));
    EXPECT(by_default == per_thread && by_default != legacy);
}
