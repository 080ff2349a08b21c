// A program built for the per-thread default stream, whose calls go to the functions' twins.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include "support.h"

// While this lives the legacy stream is held back, so a call that wrongly used it would hang.
struct LegacyHeld {
    CUstream blocking = new_stream(CU_STREAM_DEFAULT);
    uint32_t *flag = pinned();

    LegacyHeld() {
        CHECK(cuStreamWaitValue32(blocking, address_of(flag), 1, CU_STREAM_WAIT_VALUE_EQ));
    }
    ~LegacyHeld() {
        EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuStreamQuery(blocking));
        __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
    }
};

template <class Copy> static Copy word_box(CUdeviceptr to, CUdeviceptr from) {
    Copy copy = {};
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    copy.srcDevice = from, copy.dstDevice = to;
    copy.WidthInBytes = copy.srcPitch = copy.dstPitch = 4, copy.Height = 1;
    return copy;
}

CASE(copies_and_memsets_use_the_threads_stream) {
    start();
    CUdeviceptr a = allocate(4096), b = allocate(4096);
    CUarray array;
    CUDA_ARRAY_DESCRIPTOR shape = {16, 0, CU_AD_FORMAT_UNSIGNED_INT32, 1};
    CHECK(cuArrayCreate(&array, &shape));
    uint32_t pageable = 1, *locked = pinned();
    auto flat = word_box<CUDA_MEMCPY2D>(b, a);
    LegacyHeld held;

    CHECK(cuMemcpyHtoD(a, &pageable, 4));
    CHECK(cuMemcpyDtoD(b, a, 4));
    append(nullptr, b, 2);
    CHECK(cuMemcpyDtoA(array, 0, b, 4));
    CHECK(cuMemcpyAtoD(a, array, 0, 4));
    append(nullptr, a, 3);
    CHECK(cuMemcpy2D(&flat));
    CHECK(cuMemcpyDtoHAsync(locked, b, 4, nullptr));
    CHECK(cuMemcpyHtoDAsync(a, locked, 4, nullptr));
    append(nullptr, a, 4);
    CHECK(cuMemcpy2DAsync(&flat, nullptr));
    CHECK(cuMemcpyAsync(a + 4, b, 4, nullptr));
    CHECK(cuMemcpy(address_of(&pageable), a + 4, 4));
    EXPECT_EQ(pageable, 1234);

    CHECK(cuMemsetD32(a, 0x04040404, 1));
    CHECK(cuMemsetD2D8(a, 512, 3, 3, 1));
    CHECK(cuMemsetD16Async(a, 0x0202, 1, nullptr));
    CHECK(cuMemsetD8(a, 1, 1));
    EXPECT_EQ(value_at(a), 0x04030201);
}

CASE(the_rarer_calls_that_name_no_stream_use_the_threads) {
    start();
    CUdeviceptr words = allocate(4096);
    CUarray first, second;
    CUDA_ARRAY_DESCRIPTOR shape = {16, 0, CU_AD_FORMAT_UNSIGNED_INT32, 1};
    CHECK(cuArrayCreate(&first, &shape));
    CHECK(cuArrayCreate(&second, &shape));
    auto flat = word_box<CUDA_MEMCPY2D>(words + 4, words);
    auto box = word_box<CUDA_MEMCPY3D>(words + 8, words + 4);
    box.Depth = box.srcHeight = box.dstHeight = 1;
    Affine arguments{words + 8, words + 8, 1, 1, 0x100};
    CUlaunchConfig config = {1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, 0};
    LegacyHeld held;

    CHECK(cuMemsetD2D32(words, 512, 0x03030303, 1, 1));
    CHECK(cuMemsetD2D16(words, 512, 0x0202, 1, 1));
    CHECK(cuMemsetD16(words + 2, 0x0404, 1));
    CHECK(cuMemcpy2DUnaligned(&flat));
    CHECK(cuMemcpy3D(&box));
    CHECK(cuLaunchKernelEx(&config, affine, arguments.pointers, nullptr));
    uint32_t sent = value_at(words + 8), received = 0;
    CHECK(cuMemcpyHtoA(first, 0, &sent, 4));
    CHECK(cuMemcpyAtoA(second, 4, first, 0, 4));
    CHECK(cuMemcpyAtoH(&received, second, 4, 4));
    EXPECT_EQ(received, 0x04040302);
}

CASE(launches_events_callbacks_and_graphs_use_the_threads_stream) {
    start();
    uint32_t *word = pinned();
    CUdeviceptr address = address_of(word), scratch;
    CUevent event = new_event();
    CUgraph graph;
    CUgraphExec executable;
    CUstreamCaptureStatus status;
    CHECK(cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(cuStreamIsCapturing(CU_STREAM_PER_THREAD, &status));
    EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    append(nullptr, address, 3);
    CHECK(cuStreamEndCapture(nullptr, &graph));
    CHECK(cuGraphInstantiate(&executable, graph, 0));
    CHECK(cuGraphUpload(executable, nullptr));
    CHECK(cuMemAllocAsync(&scratch, 4, nullptr));
    LegacyHeld held;

    CHECK(cuStreamWriteValue32(nullptr, address, 1, 0));
    append(nullptr, address, 2);
    CHECK(cuGraphLaunch(executable, nullptr));
    CHECK(cuLaunchHostFunc(nullptr, [](void *at) { *(uint32_t *)at *= 10; }, word));
    CHECK(cuMemFreeAsync(scratch, nullptr));
    CHECK(cuEventRecord(event, nullptr));
    CHECK(cuStreamWaitEvent(nullptr, event, 0));
    CHECK(cuEventSynchronize(event));
    EXPECT_EQ(*word, 1230);
    CHECK(cuStreamSynchronize(nullptr));
    CHECK(cuStreamQuery(nullptr));
}

CASE(each_thread_has_a_stream_of_its_own) {
    start();
    CUdeviceptr word = new_word(0);
    unsigned long long own_id, same_id, others_id;
    CHECK(cuStreamGetId(nullptr, &own_id));
    CHECK(cuStreamGetId(CU_STREAM_PER_THREAD, &same_id));
    Gate gate(nullptr);
    append(nullptr, word, 2);
    Thread([&] {
        CHECK(cuCtxSetCurrent(context));
        CHECK(cuStreamGetId(nullptr, &others_id));
        append(nullptr, word, 1);
        CHECK(cuStreamSynchronize(nullptr));
    });
    EXPECT(own_id == same_id && own_id != others_id);
    append(CU_STREAM_LEGACY, word, 3);
    append(nullptr, word, 4);
    linger();
    gate.open();
    EXPECT_EQ(value_at(word), 1234);
}

CASE(work_outlives_the_thread_whose_stream_it_is_in) {
    start();
    CUdeviceptr word = new_word(0);
    for (int round = 0; round < 20; round++) {
        Thread([&] {
            CHECK(cuCtxSetCurrent(context));
            CHECK(Affine{word, word, 1, 1, 1}.launch(nullptr));
        });
        CHECK(cuCtxSynchronize());
    }
    EXPECT_EQ(value_at(word), 20);
}
