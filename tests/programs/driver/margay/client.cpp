// The client in the tests of Margay's own behaviour, which look at what it prints.
#include "driver/support.h"

CASE(initialize) { printf("cuInit: %d\n", cuInit(0)); }

CASE(first_kernel) {
    uint32_t value = 1;
    start();
    CUdeviceptr word = allocate(sizeof value);
    CHECK(cuMemcpyHtoD(word, &value, sizeof value));
    append(nullptr, word, 2);
    EXPECT_EQ(value_at(word), 12);
}

// The first round may wait. The marks show where the others begin and end.
CASE(steady_loop) {
    start();
    CUstream stream = new_stream(), other = new_stream();
    CUevent event = new_event();
    CUdeviceptr words = allocate(4000), copies = allocate(4000);
    uint32_t *results = pinned(1000), *ones = pinned(1000);
    for (uint32_t i = 0; i < 1000; i++) {
        if (i == 1) fputs("loop\n", stderr);
        ones[i] = 1;
        unsigned flags;
        int is_active;
        CHECK(cuDevicePrimaryCtxGetState(device, &flags, &is_active));
        CHECK(cuMemcpyHtoDAsync(words + 4 * i, ones + i, 4, stream));
        CHECK(Affine{words + 4 * i, words + 4 * i, 1, 10, i}.launch(stream));
        CHECK(cuEventRecord(event, stream));
        CHECK(cuStreamWaitEvent(other, event, 0));
        CHECK(cuMemsetD32Async(copies + 4 * i, 0, 1, other));
        CHECK(cuMemcpyDtoDAsync(copies + 4 * i, words + 4 * i, 4, other));
        CHECK(cuMemcpyDtoHAsync(results + i, copies + 4 * i, 4, other));
    }
    fputs("loop\n", stderr);
    CHECK(cuStreamSynchronize(other));
    for (uint32_t i = 0; i < 1000; i++) EXPECT_EQ(results[i], 10 + i);
}

CASE(retain_between_queries) {
    start();
    for (int i = 0; i < 3; i++) {
        unsigned flags;
        int is_active;
        CHECK(cuDevicePrimaryCtxGetState(device, &flags, &is_active));
        CHECK(cuDevicePrimaryCtxRetain(&context, device));
        CHECK(cuDevicePrimaryCtxRelease(device));
    }
}

// A remote device mirrors the pinned side of a 2D copy.
CASE(events_behind_mirrored_copies) {
    start();
    CUevent event = new_event();
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUDA_MEMCPY2D copy = {};
    copy.srcMemoryType = CU_MEMORYTYPE_DEVICE, copy.dstMemoryType = CU_MEMORYTYPE_HOST;
    copy.WidthInBytes = copy.srcPitch = copy.dstPitch = 4, copy.Height = 1;
    CHECK(cuMemAllocHost(&copy.dstHost, 4));
    uint32_t value = 0;
    for (CUstream recorded : {stream, (CUstream) nullptr}) {
        copy.srcDevice = new_word(++value);
        CHECK(cuMemcpy2DAsync(&copy, stream));
        CHECK(cuEventRecord(event, recorded));
        for (int i = 0; i < 2; i++) CHECK(cuEventSynchronize(event));
        EXPECT_EQ(*(uint32_t *)copy.dstHost, value);
    }
}

CASE(the_driver_dies_in_a_call) {
    start();
    CUstream held = new_stream();
    CUdeviceptr word = new_word(0);
    CHECK(cuStreamWaitValue32(held, word, 1, CU_STREAM_WAIT_VALUE_EQ));
    Thread waiter([&] { EXPECT_ERROR(CUDA_ERROR_DEVICE_UNAVAILABLE, cuStreamSynchronize(held)); });
    linger();
    EXPECT_ERROR(CUDA_ERROR_DEVICE_UNAVAILABLE, cuCtxResetPersistingL2Cache());
    EXPECT_ERROR(CUDA_ERROR_DEVICE_UNAVAILABLE, cuMemsetD32Async(word, 1, 1, held));
}

CASE(the_driver_stalls_in_a_call) {
    int ready[2];
    char byte = 0;
    EXPECT_EQ(pipe(ready), 0);
    pid_t stalled = spawn([&] {
        start();
        EXPECT_EQ(write(ready[1], &byte, 1), 1);
        FAIL("the call returned %d", cuCtxResetPersistingL2Cache());
    });
    close(ready[1]);
    EXPECT_EQ(read(ready[0], &byte, 1), 1);
    linger();
    case_first_kernel();
    kill(stalled, SIGTERM);
    EXPECT_EQ(ending_of(stalled), -SIGTERM);
    EXPECT_EQ(value_at(new_word(3)), 3);
}
