// The stream-ordered allocator and its pools.
#include "support.h"

static CUmemoryPool new_pool(size_t max_size = 0) {
    CUmemoryPool pool;
    CUmemPoolProps properties = {};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = on_device();
    properties.maxSize = max_size;
    CHECK(cuMemPoolCreate(&pool, &properties));
    return pool;
}

static uint64_t amount(CUmemoryPool pool, CUmemPool_attribute which) {
    uint64_t bytes = ~0ull;
    CHECK(cuMemPoolGetAttribute(pool, which, &bytes));
    return bytes;
}

static CUmemoryPool pool_of(CUdeviceptr address) {
    CUmemoryPool pool;
    CHECK(cuPointerGetAttribute(&pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, address));
    return pool;
}

static void start_with_pools() {
    start();
    REQUIRE(MEMORY_POOLS_SUPPORTED);
}

CASE(memory_lives_between_its_allocation_and_its_free_in_stream_order) {
    start_with_pools();
    CUstream stream = new_stream();
    uint32_t *results = pinned(50);
    for (uint32_t i = 0; i < 50; i++) {
        CUdeviceptr word;
        CHECK(cuMemAllocAsync(&word, 4 + i * 1000, stream));
        CHECK(cuMemsetD32Async(word, i, 1, stream));
        append(stream, word, 7);
        CHECK(cuMemcpyDtoHAsync(results + i, word, 4, stream));
        CHECK(cuMemFreeAsync(word, stream));
    }
    CHECK(cuStreamSynchronize(stream));
    for (uint32_t i = 0; i < 50; i++) EXPECT_EQ(results[i], i * 10 + 7);
}

CASE(a_pending_free_is_not_reused_by_another_stream) {
    start_with_pools();
    CUstream held = new_stream(), other = new_stream();
    CUdeviceptr first, second;
    uint32_t *result = pinned();
    CHECK(cuMemAllocAsync(&first, 4096, held));
    CHECK(cuMemsetD32Async(first, 1, 1, held));
    Gate gate(held);
    CHECK(cuMemcpyDtoHAsync(result, first, 4, held));
    CHECK(cuMemFreeAsync(first, held));
    CHECK(cuMemAllocAsync(&second, 4096, other));
    CHECK(cuMemsetD32Async(second, 2, 1, other));
    linger();
    gate.open();
    CHECK(cuCtxSynchronize());
    EXPECT(*result == 1 && value_at(second) == 2);
    CHECK(cuMemFree(second));
}

CASE(a_pool_counts_keeps_and_gives_back_memory) {
    start_with_pools();
    CUstream stream = new_stream();
    CUmemoryPool pool = new_pool();
    CUdeviceptr memory;
    uint64_t everything = ~0ull, zero = 0;
    CHECK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &everything));
    EXPECT_EQ(amount(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD), everything);
    CHECK(cuMemAllocFromPoolAsync(&memory, 4 * MiB, pool, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(pool_of(memory), pool);
    EXPECT_EQ(amount(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 4 * MiB);
    CHECK(cuMemFreeAsync(memory, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(amount(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 0);
    EXPECT_EQ(amount(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 4 * MiB);
    EXPECT(amount(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) >= 4 * MiB);
    CHECK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero));
    EXPECT_EQ(amount(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH), 0);
    CHECK(cuMemPoolTrimTo(pool, 0));
    EXPECT_EQ(amount(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT), 0);
    CHECK(cuMemPoolDestroy(pool));
}

CASE(a_pools_switches_are_four_bytes_wide) {
    start_with_pools();
    CUmemoryPool pool = new_pool();
    int off[] = {0, -1}, seen[] = {-1, -1};
    CHECK(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, seen));
    EXPECT(seen[0] == 1 && seen[1] == -1);
    CHECK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, off));
    CHECK(cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, seen));
    EXPECT(seen[0] == 0 && seen[1] == -1);
}

CASE(a_devices_current_pool_serves_plain_allocations) {
    start_with_pools();
    CUmemoryPool pool = new_pool(), standard, current;
    CUdeviceptr memory;
    CHECK(cuDeviceGetDefaultMemPool(&standard, device));
    CHECK(cuDeviceGetMemPool(&current, device));
    EXPECT(current == standard && standard != pool);
    CHECK(cuDeviceSetMemPool(device, pool));
    CHECK(cuMemAllocAsync(&memory, 64, nullptr));
    EXPECT_EQ(pool_of(memory), pool);

    // The memory outlives its pool's handle, and the default pool takes over.
    CHECK(cuMemPoolDestroy(pool));
    CHECK(cuMemsetD32(memory, 5, 1));
    EXPECT_EQ(value_at(memory), 5);
    CHECK(cuMemFreeAsync(memory, nullptr));
    CHECK(cuDeviceGetMemPool(&current, device));
    EXPECT_EQ(current, standard);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemPoolDestroy(standard));
}

CASE(cuda_13_finds_pools_by_location) {
    start_with_pools();
    const auto type = CU_MEM_ALLOCATION_TYPE_PINNED;
    CUmemoryPool pool = new_pool(), standard, found;
    CUmemLocation location = on_device();
    CHECK(cuDeviceGetDefaultMemPool(&standard, device));
    CHECK(call_version("cuMemSetMemPool", 13000, &location, type, pool));
    CHECK(call_version("cuMemGetMemPool", 13000, &found, &location, type));
    EXPECT_EQ(found, pool);
    CHECK(call_version("cuMemGetDefaultMemPool", 13000, &found, &location, type));
    EXPECT_EQ(found, standard);
}

CASE(a_pool_keeps_to_its_maximum_size) {
    start_with_pools();
    CUmemoryPool pool = new_pool(64 * MiB);
    CUdeviceptr memory;
    EXPECT_ERROR(CUDA_ERROR_OUT_OF_MEMORY,
                 cuMemAllocFromPoolAsync(&memory, 256 * MiB, pool, nullptr));
    CHECK(cuMemAllocFromPoolAsync(&memory, MiB, pool, nullptr));
}

CASE(a_pool_is_open_to_its_own_device) {
    start_with_pools();
    CUmemoryPool pool = new_pool();
    CUmemAccessDesc own = {on_device(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemAccess_flags access;
    CHECK(cuMemPoolSetAccess(pool, &own, 1));
    CHECK(cuMemPoolGetAccess(&access, pool, &own.location));
    EXPECT_EQ(access, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
}
