// Errors that a kernel causes, and that stay with the process.
#include "support.h"

constexpr CUdeviceptr NOWHERE = 0x100;

static void expect_poisoned(CUresult error, CUstream stream) {
    CUdeviceptr memory;
    EXPECT_ERROR(error, cuStreamSynchronize(stream));
    EXPECT_ERROR(error, cuStreamQuery(stream));
    EXPECT_ERROR(error, cuCtxSynchronize());
    EXPECT_ERROR(error, cuMemAlloc(&memory, 4));
    EXPECT_ERROR(error, Affine{NOWHERE, NOWHERE, 1, 1, 1}.launch(stream));
}

CASE(a_stray_access_is_sticky_on_every_thread) {
    start();
    CUstream stream = new_stream(), other = new_stream();
    CUdeviceptr word = new_word(1);
    CUevent event = new_event();
    uint32_t *locked = pinned(), pageable;
    append(stream, NOWHERE, 1);
    expect_poisoned(CUDA_ERROR_ILLEGAL_ADDRESS, stream);
    Thread([&] {
        CHECK(cuCtxSetCurrent(context));
        expect_poisoned(CUDA_ERROR_ILLEGAL_ADDRESS, other);
    });
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuMemcpyDtoH(&pageable, word, 4));
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuMemcpyDtoHAsync(locked, word, 4, other));
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuEventRecord(event, other));
    EXPECT(device_count() > 0 && current_context() == context);
    EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE), 32);
}

CASE(a_misaligned_access_has_its_own_code) {
    start();
    append(nullptr, allocate(8) + 1, 1);
    expect_poisoned(CUDA_ERROR_MISALIGNED_ADDRESS, nullptr);
}

CASE(a_trap_fails_the_launch) {
    start();
    CHECK(launch_one(function_in(module, "halt"), nullptr));
    CUresult error = cuCtxSynchronize();
    EXPECT(error == CUDA_ERROR_LAUNCH_FAILED || error == CUDA_ERROR_ILLEGAL_INSTRUCTION);
    expect_poisoned(error, nullptr);
}

CASE(a_download_after_a_fault_does_not_succeed) {
    start();
    CUdeviceptr word = new_word(1);
    uint32_t seen;
    append(nullptr, NOWHERE, 1);
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuMemcpyDtoH(&seen, word, 4));
}

CASE(a_kernel_cannot_reach_pageable_memory) {
    start();
    if (attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS)) SKIP("on this device it can");
    Bytes pageable(4);
    append(nullptr, address_of(pageable.data), 1);
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuCtxSynchronize());
}

CASE(a_kernel_cannot_reach_freed_memory) {
    start();
    CUdeviceptr memory = allocate(16 * MiB);
    CHECK(cuMemFree(memory));
    append(nullptr, memory + 8 * MiB, 1);
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuCtxSynchronize());
}

CASE(after_a_fault_callbacks_get_the_error_and_host_functions_never_run) {
    static Signal called;
    static CUresult reported;
    start();
    CUstream stream = new_stream();
    uint32_t *flag = pinned();
    CHECK(cuStreamWaitValue32(stream, address_of(flag), 1, CU_STREAM_WAIT_VALUE_EQ));
    append(stream, NOWHERE, 1);
    CHECK(cuLaunchHostFunc(stream, [](void *) { FAIL("the host function ran"); }, nullptr));
    CHECK(cuStreamAddCallback(
        stream,
        [](CUstream, CUresult status, void *) {
            reported = status;
            called.raise();
        },
        nullptr, 0));
    EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuStreamQuery(stream));
    __atomic_store_n(flag, 1, __ATOMIC_RELEASE);
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
    called.wait();
    linger();
    EXPECT(reported == CUDA_ERROR_ILLEGAL_ADDRESS && !called.take());
}

CASE(a_fault_releases_threads_that_wait) {
    start();
    CUstream held = new_stream(), faulty = new_stream();
    CHECK(cuStreamWaitValue32(held, new_word(0), 1, CU_STREAM_WAIT_VALUE_EQ));
    Thread waiter([&] {
        CHECK(cuCtxSetCurrent(context));
        EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamSynchronize(held));
    });
    linger();
    append(faulty, NOWHERE, 1);
}

CASE(a_fault_stays_in_its_process) {
    int go[2];
    char byte = 0;
    EXPECT_EQ(pipe(go), 0);
    pid_t child = spawn([&] {
        start();
        EXPECT_EQ(read(go[0], &byte, 1), 1);
        append(nullptr, NOWHERE, 1);
        expect_poisoned(CUDA_ERROR_ILLEGAL_ADDRESS, nullptr);
    });
    start();
    CUdeviceptr word = new_word(1);
    EXPECT_EQ(write(go[1], &byte, 1), 1);
    EXPECT_EQ(ending_of(child), 0);
    append(nullptr, word, 2);
    EXPECT_EQ(value_at(word), 12);
}
