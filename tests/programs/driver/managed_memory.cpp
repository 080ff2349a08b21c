// Managed memory: sharing, system calls, advice and prefetching.
#include <sys/mman.h>

#include "support.h"

constexpr size_t SIZE = 256 * KiB;

static int range_attribute(CUmem_range_attribute which, CUdeviceptr address, size_t size) {
    int value = 99;
    CHECK(cuMemRangeGetAttribute(&value, sizeof value, which, address, size));
    return value;
}

static int last_prefetch(CUdeviceptr address, size_t size) {
    return range_attribute(CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION, address, size);
}

CASE(host_and_kernels_take_turns) {
    start();
    const uint32_t count = 100001;
    uint32_t *words = managed(count);
    for (uint32_t i = 0; i < count; i++) words[i] = i;
    for (int round = 0; round < 2; round++) {
        CHECK(Affine{address_of(words), address_of(words), count, 2, 0}.launch(nullptr));
        CHECK(cuCtxSynchronize());
        for (uint32_t i = 0; i < count; i++) words[i] += 1;
    }
    for (uint32_t i = 0; i < count; i++) EXPECT_EQ(words[i], 4 * i + 3);
    CHECK(cuMemFree(address_of(words)));
}

CASE(system_calls_read_and_write_managed_buffers) {
    start();
    const uint32_t count = SIZE / 4;
    Bytes source(SIZE, 1), result(SIZE);
    uint32_t *words = managed(count);
    int file = memfd_create("managed", 0);
    EXPECT_EQ(pwrite(file, source.data, SIZE, 0), SIZE);
    // The pages are last touched by the device before each system call.
    CHECK(Affine{address_of(words), address_of(words), count, 0, 0}.launch(nullptr));
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(pread(file, words, SIZE, 0), SIZE);
    CHECK(Affine{address_of(words), address_of(words), count, 1, 5}.launch(nullptr));
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(pwrite(file, words, SIZE, 0), SIZE);
    EXPECT_EQ(pread(file, result.data, SIZE, 0), SIZE);
    for (uint32_t i = 0; i < count; i++) ((uint32_t *)source.data)[i] += 5;
    EXPECT_BYTES(result.data, source.data, SIZE);
}

CASE(memory_attached_to_a_stream_serves_that_stream) {
    start();
    REQUIRE(MANAGED_MEMORY);
    CUstream stream = new_stream();
    CUdeviceptr word;
    CHECK(cuMemAllocManaged(&word, 4, CU_MEM_ATTACH_HOST));
    *(uint32_t *)word = 1;
    CHECK(cuStreamAttachMemAsync(stream, word, 0, CU_MEM_ATTACH_SINGLE));
    append(stream, word, 2);
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(*(uint32_t *)word, 12);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuStreamAttachMemAsync(stream, allocate(4), 0, CU_MEM_ATTACH_SINGLE));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemAllocManaged(&word, 0, CU_MEM_ATTACH_GLOBAL));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemAllocManaged(&word, 4, 0));
}

CASE(advice_is_remembered_for_its_range) {
    start();
    REQUIRE(CONCURRENT_MANAGED_ACCESS);
    const size_t half = SIZE / 2;
    CUdeviceptr memory = address_of(managed<char>(SIZE));
    const auto read_mostly = CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY;
    const auto preferred = CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION;
    EXPECT_EQ(range_attribute(preferred, memory, SIZE), CU_DEVICE_INVALID);

    CHECK(cuMemAdvise(memory, half, CU_MEM_ADVISE_SET_READ_MOSTLY, device));
    EXPECT_EQ(range_attribute(read_mostly, memory, half), 1);
    EXPECT_EQ(range_attribute(read_mostly, memory, SIZE), 0);
    CHECK(cuMemAdvise(memory, SIZE, CU_MEM_ADVISE_UNSET_READ_MOSTLY, device));
    EXPECT_EQ(range_attribute(read_mostly, memory, half), 0);

    CHECK(cuMemAdvise(memory, half, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, CU_DEVICE_CPU));
    CHECK(cuMemAdvise_v2(memory + half, half, CU_MEM_ADVISE_SET_PREFERRED_LOCATION, on_device()));
    CHECK(cuMemAdvise_v2(memory, SIZE, CU_MEM_ADVISE_SET_ACCESSED_BY, on_device()));
    EXPECT_EQ(range_attribute(preferred, memory, half), CU_DEVICE_CPU);
    EXPECT_EQ(range_attribute(preferred, memory, SIZE), CU_DEVICE_INVALID);

    int location = 99, type = 99, users[2] = {99, 99};
    void *results[] = {&location, &type, users};
    size_t sizes[] = {4, 4, 8};
    CUmem_range_attribute asked[] = {preferred, CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION_TYPE,
                                     CU_MEM_RANGE_ATTRIBUTE_ACCESSED_BY};
    CHECK(cuMemRangeGetAttributes(results, sizes, asked, 3, memory + half, half));
    EXPECT(location == device && type == CU_MEM_LOCATION_TYPE_DEVICE);
    EXPECT(users[0] == device && users[1] == CU_DEVICE_INVALID);

    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuMemRangeGetAttribute(users, 8, read_mostly, memory, 4));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuMemAdvise(allocate(SIZE), SIZE, CU_MEM_ADVISE_SET_READ_MOSTLY, device));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuMemAdvise_v2(memory, SIZE, CU_MEM_ADVISE_SET_ACCESSED_BY,
                                {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0}));
}

CASE(prefetching_keeps_the_contents_and_is_remembered) {
    start();
    REQUIRE(CONCURRENT_MANAGED_ACCESS);
    CUstream stream = new_stream();
    uint32_t *words = managed(SIZE / 4);
    CUdeviceptr memory = address_of(words);
    words[0] = 1;
    EXPECT_EQ(last_prefetch(memory, SIZE), CU_DEVICE_INVALID);
    CHECK(cuMemPrefetchAsync(memory, SIZE, device, stream));
    append(stream, memory, 2);
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(last_prefetch(memory, SIZE), device);
    CHECK(cuMemPrefetchAsync_v2(memory, SIZE, {CU_MEM_LOCATION_TYPE_HOST, 0}, 0, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(last_prefetch(memory, SIZE), CU_DEVICE_CPU);
    EXPECT_EQ(words[0], 12);
}

CASE(batches_prefetch_and_discard) {
    start();
    REQUIRE(CONCURRENT_MANAGED_ACCESS);
    CUstream stream = new_stream();
    CUdeviceptr ranges[] = {address_of(managed<char>(SIZE)), address_of(managed<char>(SIZE))};
    CUmemLocation places[] = {on_device(), {CU_MEM_LOCATION_TYPE_HOST, 0}};
    size_t sizes[] = {SIZE, SIZE}, starts[] = {0, 1}, one = 1, two = 2;
    *(uint32_t *)ranges[1] = 7;
    CHECK(call_version("cuMemPrefetchBatchAsync", 13000, ranges, sizes, two, places, starts, two,
                       0ull, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT(last_prefetch(ranges[0], SIZE) == device &&
           last_prefetch(ranges[1], SIZE) == CU_DEVICE_CPU);

    // Only the first range is discarded, and writing to it makes it good again.
    CHECK(call_version("cuMemDiscardBatchAsync", 13000, ranges, sizes, one, 0ull, stream));
    CHECK(call_version("cuMemDiscardAndPrefetchBatchAsync", 13000, ranges, sizes, one, places + 1,
                       starts, one, 0ull, stream));
    CHECK(Affine{ranges[0], ranges[1], 1, 10, 8}.launch(stream));
    EXPECT_EQ(word_after(stream, ranges[0]), 78);
    EXPECT_EQ(last_prefetch(ranges[0], SIZE), CU_DEVICE_CPU);
}
