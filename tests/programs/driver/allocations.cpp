// Device allocations, and what can be learnt from a pointer.
#include "buffer.h"

// Booleans are documented without a size, so the value starts as zero.
template <class T> static T pointer_attribute(CUpointer_attribute which, CUdeviceptr address) {
    union {
        T value;
        uint64_t room;
    } result = {};
    CHECK(cuPointerGetAttribute(&result, which, address));
    return result.value;
}

#define ATTRIBUTE(T, name, address) pointer_attribute<T>(CU_POINTER_ATTRIBUTE_##name, address)

CASE(allocations_are_aligned_and_know_their_range) {
    start();
    for (size_t size : {size_t{1}, size_t{1000}, 3 * MiB + 1}) {
        CUdeviceptr memory = allocate(size), base;
        size_t length;
        EXPECT_EQ(memory % 256, 0);
        CHECK(cuMemGetAddressRange(&base, &length, memory + size - 1));
        EXPECT(base == memory && length == size);
        CHECK(cuMemGetAddressRange(nullptr, &length, memory));
        if (size > 1) EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemFree(memory + 1));
        CHECK(cuMemFree(memory));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemFree(memory));
    }
}

CASE(impossible_sizes_are_refused_and_forgotten) {
    start();
    CUdeviceptr memory;
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemAlloc(&memory, 0));
    EXPECT_ERROR(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&memory, size_t{1} << 45));
    EXPECT_EQ(value_at(new_word(3)), 3);
}

CASE(free_memory_falls_and_comes_back) {
    start();
    size_t before, during, after, total;
    CHECK(cuMemGetInfo(&before, &total));
    CUdeviceptr memory = allocate(64 * MiB);
    CHECK(cuMemGetInfo(&during, &total));
    CHECK(cuMemFree(memory));
    CHECK(cuMemGetInfo(&after, &total));
    EXPECT(during + 64 * MiB <= before && during + 64 * MiB <= after);
}

CASE(freed_memory_cannot_be_copied) {
    start();
    uint32_t *host = pinned();
    CUdeviceptr memory = allocate(4 * MiB);
    CHECK(cuMemcpyHtoDAsync(memory, host, 4, nullptr));
    CHECK(cuMemsetD32Async(memory, 0, 1, nullptr));
    CHECK(cuMemFree(memory));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoDAsync(memory, host, 4, nullptr));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemsetD32Async(memory, 0, 1, nullptr));
    CHECK(cuCtxSynchronize());
}

CASE(each_kind_of_pointer_describes_itself) {
    start();
    uint64_t previous_id = 0;
    for (Kind kind : {DEVICE, PINNED, REGISTERED, MANAGED}) {
        Buffer buffer(kind, 8192);
        CUdeviceptr inside = buffer.address + 100;
        bool on_host = kind == PINNED || kind == REGISTERED;
        EXPECT_EQ(ATTRIBUTE(CUcontext, CONTEXT, inside), context);
        EXPECT_EQ(ATTRIBUTE(int, DEVICE_ORDINAL, inside), device);
        EXPECT_EQ(ATTRIBUTE(unsigned, MEMORY_TYPE, inside),
                  on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
        EXPECT_EQ(ATTRIBUTE(bool, IS_MANAGED, inside), kind == MANAGED);
        EXPECT_EQ(ATTRIBUTE(CUdeviceptr, DEVICE_POINTER, inside), buffer.for_kernels() + 100);
        EXPECT(ATTRIBUTE(bool, MAPPED, inside));
        if (kind != DEVICE)
            EXPECT_EQ(ATTRIBUTE(void *, HOST_POINTER, buffer.for_kernels() + 100), inside);
        if (kind == REGISTERED) continue;
        EXPECT_EQ(ATTRIBUTE(CUdeviceptr, RANGE_START_ADDR, inside), buffer.address);
        EXPECT_EQ(ATTRIBUTE(size_t, RANGE_SIZE, inside), 8192);
        EXPECT_EQ(ATTRIBUTE(bool, IS_LEGACY_CUDA_IPC_CAPABLE, inside), kind == DEVICE);
        uint64_t id = ATTRIBUTE(uint64_t, BUFFER_ID, inside);
        EXPECT(id != previous_id && id == ATTRIBUTE(uint64_t, BUFFER_ID, buffer.address));
        previous_id = id;
    }
    void *host;
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuPointerGetAttribute(&host, CU_POINTER_ATTRIBUTE_HOST_POINTER, allocate(4)));
}

CASE(asking_for_several_attributes_tolerates_any_pointer) {
    start();
    Bytes pageable(16);
    CUcontext owner;
    unsigned type;
    void *host, *results[] = {&owner, &type, &host};
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_HOST_POINTER};
    uint32_t *locked = pinned();
    CHECK(cuPointerGetAttributes(3, asked, results, address_of(locked)));
    EXPECT(owner == context && type == CU_MEMORYTYPE_HOST && host == locked);
    CHECK(cuPointerGetAttributes(3, asked, results, allocate(4)));
    EXPECT(owner == context && type == CU_MEMORYTYPE_DEVICE && !host);
    CHECK(cuPointerGetAttributes(2, asked, results, address_of(pageable.data)));
    EXPECT(!owner && type == 0);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuPointerGetAttribute(&type, asked[1], address_of(pageable.data)));
}

CASE(synchronous_memory_operations_can_be_asked_for) {
    start();
    CUdeviceptr memory = allocate(4096);
    unsigned on = 1;
    EXPECT(!ATTRIBUTE(bool, SYNC_MEMOPS, memory));
    CHECK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, memory));
    EXPECT(ATTRIBUTE(bool, SYNC_MEMOPS, memory + 8));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_IS_MANAGED, memory));
}

CASE(with_synchronous_operations_a_copy_within_the_device_has_finished_on_return) {
    start();
    CUdeviceptr from = new_word(7), to = new_word(0);
    CUstream independent = new_stream();
    unsigned on = 1;
    CHECK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, from));
    CHECK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, to));
    CHECK(cuLaunchHostFunc(nullptr, [](void *) { linger(); }, nullptr));
    CHECK(cuMemcpyDtoD(to, from, 4));
    EXPECT_EQ(word_after(independent, to), 7);
}
