// Linear copies and memsets, between all kinds of memory, and when they read, write and return.
#include "buffer.h"

// Copies all but the edges of one buffer into another, at odd offsets, and checks every byte.
template <class Copy>
static void check_copy(Kind to_kind, Kind from_kind, size_t size, const char *name, Copy copy) {
    Buffer to(to_kind, size + 8), from(from_kind, size + 8);
    Bytes source(from.size, size), expected(to.size);
    char after[96];
    from.write(source.data);
    to.write(expected.data);
    copy(to.address + 3, from.address + 5, size);
    memcpy(expected.data + 3, source.data + 5, size);
    snprintf(after, sizeof after, "%s from %s memory", name, KIND_NAMES[from_kind]);
    to.expect(expected.data, after);
}

static void check_every_pair(size_t size) {
    CUstream stream = new_stream();
    for (Kind to : KINDS)
        for (Kind from : KINDS) {
            check_copy(to, from, size, "cuMemcpy", [](auto a, auto b, size_t n) {
                CHECK(cuMemcpy(a, b, n));
                CHECK(cuStreamSynchronize(nullptr));
            });
            check_copy(to, from, size, "cuMemcpyAsync", [&](auto a, auto b, size_t n) {
                CHECK(cuMemcpyAsync(a, b, n, stream));
                CHECK(cuStreamSynchronize(stream));
            });
        }
}

CASE(the_direction_follows_from_the_addresses) {
    start();
    check_every_pair(1);
    check_every_pair(70001);
}

static void check_directed_copies(size_t size) {
    CUstream stream = new_stream();
    for (Kind host : HOST_KINDS) {
        check_copy(DEVICE, host, size, "cuMemcpyHtoD",
                   [](auto a, auto b, size_t n) { CHECK(cuMemcpyHtoD(a, (void *)b, n)); });
        check_copy(host, DEVICE, size, "cuMemcpyDtoH",
                   [](auto a, auto b, size_t n) { CHECK(cuMemcpyDtoH((void *)a, b, n)); });
        check_copy(DEVICE, host, size, "cuMemcpyHtoDAsync", [&](auto a, auto b, size_t n) {
            CHECK(cuMemcpyHtoDAsync(a, (void *)b, n, stream));
            CHECK(cuStreamSynchronize(stream));
        });
        check_copy(host, DEVICE, size, "cuMemcpyDtoHAsync", [&](auto a, auto b, size_t n) {
            CHECK(cuMemcpyDtoHAsync((void *)a, b, n, stream));
            CHECK(cuStreamSynchronize(stream));
        });
    }
    check_copy(DEVICE, DEVICE, size, "cuMemcpyDtoD",
               [](auto a, auto b, size_t n) { CHECK(cuMemcpyDtoD(a, b, n)); });
    check_copy(DEVICE, DEVICE, size, "cuMemcpyDtoDAsync", [&](auto a, auto b, size_t n) {
        CHECK(cuMemcpyDtoDAsync(a, b, n, stream));
        CHECK(cuStreamSynchronize(stream));
    });
}

CASE(each_directed_copy_takes_each_kind_of_host_memory) {
    start();
    for (size_t size : {0, 7, 4096, 600001}) check_directed_copies(size);
}

CASE(copies_of_many_megabytes_arrive) {
    start();
    Bytes source(12 * MiB + 11, 1);
    CUstream stream = new_stream();
    Buffer middle(DEVICE, source.size);
    for (Kind kind : HOST_KINDS) {
        Buffer host(kind, source.size);
        source.data[0] = source.data[source.size - 1] = kind;
        host.write(source.data);
        CHECK(cuMemcpyHtoDAsync(middle.address, host.host(), host.size, stream));
        CHECK(cuStreamSynchronize(stream));
        memset(host.host(), 0, host.size);
        CHECK(cuMemcpyDtoH(host.host(), middle.address, host.size));
        EXPECT_BYTES(host.host(), source.data, host.size);
    }
}

CASE(every_size_near_a_power_of_two_arrives) {
    start();
    Bytes source(4 * MiB + 1, 1);
    CUdeviceptr memory = allocate(source.size);
    for (size_t power = 64; power < source.size; power *= 2)
        for (size_t size : {power - 1, power, power + 1}) {
            const uint8_t *part = source.data + source.size - size;
            CHECK(cuMemcpyHtoD(memory, part, size));
            EXPECT_ON_DEVICE(memory, part, size);
        }
}

CASE(pinned_memory_is_read_and_written_in_stream_order) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(0);
    uint32_t *from = pinned(), *to = pinned();
    *from = 1;
    Gate gate(stream);
    CHECK(cuMemcpyHtoDAsync(word, from, 4, stream));
    append(stream, word, 3);
    CHECK(cuMemcpyDtoHAsync(to, word, 4, stream));
    linger();
    EXPECT_EQ(*to, 0);
    *from = 2;
    gate.open();
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(*to, 23);
}

CASE(a_download_feeds_the_next_upload) {
    start();
    CUstream stream = new_stream();
    for (Kind kind : {PINNED, REGISTERED, MANAGED}) {
        Buffer relay(kind, 4);
        CUdeviceptr first = new_word(1), second = new_word(0);
        append(stream, first, 2);
        CHECK(cuMemcpyDtoHAsync(relay.host(), first, 4, stream));
        CHECK(cuMemcpyHtoDAsync(second, relay.host(), 4, stream));
        append(stream, second, 3);
        EXPECT_EQ(word_after(stream, second), 123);
    }
}

CASE(a_pageable_source_is_free_on_return) {
    start();
    CUstream stream = new_stream();
    const int parts = 12;
    for (size_t size : {size_t{4}, 100 * KiB, MiB + 4}) {
        Bytes all(parts * size, 2), scratch(size);
        CUdeviceptr memory = allocate(all.size);
        for (size_t at = 0; at < all.size; at += size) {
            memcpy(scratch.data, all.data + at, size);
            if (at / size % 2) CHECK(cuMemcpyHtoD(memory + at, scratch.data, size));
            else CHECK(cuMemcpyHtoDAsync(memory + at, scratch.data, size, stream));
            memset(scratch.data, 0, size);
        }
        CHECK(cuCtxSynchronize());
        EXPECT_ON_DEVICE(memory, all.data, all.size);
    }
}

CASE(plain_copies_of_pinned_memory_have_finished_on_return) {
    start();
    CUdeviceptr word = new_word(0);
    uint32_t *host = pinned();
    for (uint32_t round = 1; round <= 200; round++) {
        *host = round;
        CHECK(cuMemcpyHtoD(word, host, 4));
        *host = 0;
        append(nullptr, word, 1);
        CHECK(cuMemcpyDtoH(host, word, 4));
        EXPECT_EQ(*host, round * 10 + 1);
        CHECK(cuMemsetD32(address_of(host), round, 1));
        EXPECT_EQ(*host, round);
    }
}

CASE(a_batch_copies_each_range) {
    start();
    CUstream stream = new_stream();
    Bytes source(3000, 3), zeros(3000);
    Buffer locked(PINNED, 3000), resident(DEVICE, 3000), result(DEVICE, 3000);
    locked.write(source.data);
    resident.write(source.data);
    CUdeviceptr to[] = {result.address, result.address + 1000, result.address + 1500};
    CUdeviceptr from[] = {locked.address, resident.address + 1000, address_of(source.data + 1500)};
    size_t sizes[] = {1000, 500, 1500}, starts[] = {0, 2}, failed;
    CUmemcpyAttributes order[2] = {};
    order[0].srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    order[1].srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL;

    result.write(zeros.data);
    CHECK(cuMemcpyBatchAsync(to, from, sizes, 3, order, starts, 2, &failed, stream));
    CHECK(cuStreamSynchronize(stream));
    result.expect(source.data, "a batch");

    result.write(zeros.data);
    CHECK(call_version("cuMemcpyBatchAsync", 13000, to, from, sizes, size_t{3}, order, starts,
                       size_t{2}, stream));
    CHECK(cuStreamSynchronize(stream));
    result.expect(source.data, "CUDA 13's batch");

    order[0].srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_INVALID;
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuMemcpyBatchAsync(to, from, sizes, 3, order, starts, 2, &failed, stream));
}

// The memset must write `rows` runs of `width` elements, and nothing around them.
template <class T, class Fill> static void check_fill(const char *name, size_t rows, Fill fill) {
    const size_t pitch = 512, width = 37, offset = 8;
    const T value = (T)0x89abcdef;
    for (Kind kind : {DEVICE, PINNED, REGISTERED, MANAGED}) {
        Buffer memory(kind, 4 * pitch);
        Bytes expected(memory.size, 4);
        memory.write(expected.data);
        CHECK(fill(memory.for_kernels() + offset, pitch, value, width, rows));
        CHECK(cuCtxSynchronize());
        for (size_t row = 0; row < rows; row++)
            for (size_t i = 0; i < width; i++)
                ((T *)(expected.data + offset + row * pitch))[i] = value;
        memory.expect(expected.data, name);
    }
}

#define CHECK_FILL(T, rows, call)                                                                  \
    check_fill<T>(#call, rows,                                                                     \
                  [&](CUdeviceptr at, [[maybe_unused]] size_t pitch, T value, size_t width,        \
                      [[maybe_unused]] size_t height) { return call; })

CASE(memsets_fill_exactly_their_elements) {
    start();
    CUstream stream = new_stream();
    CHECK_FILL(uint8_t, 1, cuMemsetD8(at, value, width));
    CHECK_FILL(uint16_t, 1, cuMemsetD16(at, value, width));
    CHECK_FILL(uint32_t, 1, cuMemsetD32(at, value, width));
    CHECK_FILL(uint8_t, 1, cuMemsetD8Async(at, value, width, stream));
    CHECK_FILL(uint16_t, 1, cuMemsetD16Async(at, value, width, stream));
    CHECK_FILL(uint32_t, 1, cuMemsetD32Async(at, value, width, stream));
    CHECK_FILL(uint8_t, 3, cuMemsetD2D8(at, pitch, value, width, height));
    CHECK_FILL(uint16_t, 3, cuMemsetD2D16(at, pitch, value, width, height));
    CHECK_FILL(uint32_t, 3, cuMemsetD2D32(at, pitch, value, width, height));
    CHECK_FILL(uint8_t, 3, cuMemsetD2D8Async(at, pitch, value, width, height, stream));
    CHECK_FILL(uint16_t, 3, cuMemsetD2D16Async(at, pitch, value, width, height, stream));
    CHECK_FILL(uint32_t, 3, cuMemsetD2D32Async(at, pitch, value, width, height, stream));
}

CASE(a_copy_past_the_end_fails_at_once_and_harms_nothing) {
    start();
    const size_t size = 2 * MiB;
    CUstream stream = new_stream();
    Bytes contents(size, 5), large(4 * size);
    CUdeviceptr memory = allocate(size);
    uint8_t *locked = pinned<uint8_t>(4 * size);
    upload(memory, contents.data, size);
    for (uint8_t *host : {large.data, locked}) {
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoD(memory, host, 4 * size));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoH(host, memory + size - 4, 8));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoDAsync(memory + 1, host, size, stream));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoHAsync(host, memory, size + 1, stream));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoD(0, host, 4));
    }
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoDAsync(memory + size - 4, memory, 8, stream));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemsetD8(memory, 0, size + 1));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemsetD32Async(memory, 0, size / 4 + 1, stream));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemsetD32(memory + 1, 0, 4));
    CHECK(cuCtxSynchronize());
    EXPECT_ON_DEVICE(memory, contents.data, size);
}

CASE(a_copy_does_not_run_on_into_the_next_allocation) {
    start();
    const size_t size = 2 * MiB;
    Bytes host(2 * size);
    for (int i = 0; i < 4; i++) {
        CUdeviceptr memory = allocate(size);
        allocate(size);
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoD(memory, host.data, 2 * size));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoH(host.data, memory, 2 * size));
    }
}

CASE(freeing_host_memory_waits_for_the_copy_that_reads_it) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr memory = allocate(MiB);
    for (Kind kind : {PINNED, REGISTERED, MANAGED}) {
        Bytes source(MiB, kind);
        {
            Buffer from(kind, MiB);
            from.write(source.data);
            CHECK(cuLaunchHostFunc(stream, [](void *) { linger(); }, nullptr));
            CHECK(cuMemcpyAsync(memory, from.address, MiB, stream));
        }
        CHECK(cuStreamSynchronize(stream));
        EXPECT_ON_DEVICE(memory, source.data, MiB);
    }
}

// Long enough to be staged differently from short ones, where they are staged.
CASE(long_pageable_copies_keep_their_place_in_any_stream_and_outlast_a_context) {
    const size_t count = 3 * MiB + 1, size = count * sizeof(uint32_t);
    uint32_t *sent = (uint32_t *)malloc(size), *seen = (uint32_t *)malloc(size);
    start();
    for (uint32_t round = 1; round <= 2; round++) {
        CUcontext own;
        CUstream stream;
        CHECK(cuCtxCreate(&own, 0, device));
        CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
        CUdeviceptr words = allocate(size);
        for (size_t index = 0; index < count; index++) sent[index] = index * round;
        CHECK(cuMemsetD32Async(words, 7, count, stream));
        CHECK(cuMemcpyHtoDAsync(words, sent, size, stream));
        CHECK(cuMemsetD32Async(words, sent[0] = 9, 1, stream));
        CHECK(cuMemcpyDtoHAsync(seen, words, size, stream));
        CHECK(cuStreamSynchronize(stream));
        EXPECT_BYTES(seen, sent, size);
        CHECK(cuCtxDestroy(own));
    }
}
