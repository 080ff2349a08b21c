// Pinned memory that is not flagged as mapped, which is how most programs feed a GPU. A remote GPU
// gets its bytes copy by copy, so these cases check that each is read and written in stream order.
#include "support.h"

static uint8_t *plain_pinned(size_t size, uint64_t seed = 0) {
    void *memory;
    Bytes noise(size, seed);
    CHECK(cuMemAllocHost(&memory, size));
    return (uint8_t *)memcpy(memory, noise.data, size);
}

static uint32_t *plain_word(uint32_t value) {
    return (uint32_t *)memcpy(plain_pinned(sizeof value), &value, sizeof value);
}

CASE(every_length_arrives_whole_and_touches_nothing_else) {
    start();
    CUstream stream = new_stream();
    for (size_t size : {size_t{1}, 4 * KiB + 1, MiB - 1, MiB, MiB + 1, 4 * MiB, 13 * MiB + 5}) {
        uint8_t *source = plain_pinned(size + 3, size), *back = plain_pinned(size + 2, 1);
        Bytes expected(size + 2, 1);
        memcpy(expected.data + 1, source + 3, size);
        CUdeviceptr memory = allocate(size);
        CHECK(cuMemcpyHtoDAsync(memory, source + 3, size, stream));
        CHECK(cuMemcpyDtoHAsync(back + 1, memory, size, stream));
        CHECK(cuStreamSynchronize(stream));
        EXPECT_BYTES(back, expected.data, size + 2);

        CHECK(cuMemcpyHtoD(memory, source, size));
        CHECK(cuMemcpyDtoH(back, memory, size));
        EXPECT_BYTES(back, source, size);
        CHECK(cuMemFreeHost(source));
        CHECK(cuMemFreeHost(back));
        CHECK(cuMemFree(memory));
    }
}

CASE(a_source_is_read_and_a_destination_written_only_in_its_turn) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(0);
    uint32_t *source = plain_word(1), *back = plain_word(0);
    Gate gate(stream);
    CHECK(cuMemcpyHtoDAsync(word, source, 4, stream));
    CHECK(cuMemcpyDtoHAsync(back, word, 4, stream));
    linger();
    EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuStreamQuery(stream));
    EXPECT_EQ(*back, 0);
    *source = 2;
    gate.open();
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(*back, 2);
}

CASE(a_copy_reads_what_an_earlier_copy_or_host_function_wrote) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr first = new_word(1), second = new_word(0);
    uint32_t *between = plain_word(0);
    auto append_seven = [](void *word) { *(uint32_t *)word = *(uint32_t *)word * 10 + 7; };
    CHECK(cuMemcpyDtoHAsync(between, first, 4, stream));
    CHECK(cuLaunchHostFunc(stream, append_seven, between));
    CHECK(cuMemcpyHtoDAsync(second, between, 4, stream));
    append(stream, second, 3);
    CHECK(cuMemcpyDtoHAsync(between, second, 4, stream));
    CHECK(cuMemcpyHtoDAsync(first, between, 4, stream));
    EXPECT_EQ(word_after(stream, first), 173);
}

CASE(a_held_stream_holds_no_other_streams_copies) {
    start();
    CUstream held = new_stream(), unheld = new_stream();
    CUdeviceptr word = new_word(5);
    uint32_t *early = plain_word(0), *late = plain_word(0);
    Gate gate(held);
    CHECK(cuMemcpyDtoHAsync(late, word, 4, held));
    CHECK(cuMemcpyDtoHAsync(early, word, 4, unheld));
    CHECK(cuStreamSynchronize(unheld));
    EXPECT_EQ(*early, 5);
    gate.open();
    CHECK(cuMemFreeHost(late));
}

CASE(many_streams_on_many_threads_copy_at_once) {
    constexpr size_t SIZE = MiB + MiB / 2, STREAMS = 10;
    start();
    in_parallel(4, [](int thread) {
        CHECK(cuCtxSetCurrent(context));
        uint8_t *source = plain_pinned(STREAMS * SIZE, thread), *back = plain_pinned(STREAMS * SIZE);
        CUdeviceptr memory = allocate(STREAMS * SIZE);
        for (size_t at = 0; at < STREAMS * SIZE; at += SIZE) {
            CUstream stream = at == 0 ? CU_STREAM_PER_THREAD : new_stream();
            CHECK(cuMemcpyHtoDAsync(memory + at, source + at, SIZE, stream));
            CHECK(cuMemcpyDtoHAsync(back + at, memory + at, SIZE, stream));
            if (at != 0) CHECK(cuStreamDestroy(stream));
        }
        CHECK(cuCtxSynchronize());
        EXPECT_BYTES(back, source, STREAMS * SIZE);
    });
}

CASE(a_kernel_that_is_given_the_address_sees_earlier_copies_and_the_program) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(1);
    uint32_t *shared = plain_word(9);
    CHECK(cuMemcpyDtoHAsync(shared, word, 4, stream));
    append(stream, address_of(shared), 2);
    CHECK(cuMemcpyHtoDAsync(word, shared, 4, stream));
    EXPECT_EQ(word_after(stream, word), 12);
    EXPECT_EQ(*shared, 12);
    *shared = 4;
    append(stream, address_of(shared), 5);
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(*shared, 45);
}

CASE(strided_copies_memsets_and_graphs_follow_a_plain_copy) {
    start();
    CUstream stream = new_stream();
    Bytes rows(64, 1);
    CUdeviceptr memory = allocate(64), column = allocate(8);
    upload(memory, rows.data, 64);
    uint8_t *host = plain_pinned(64), expected[8];
    CUDA_MEMCPY2D copy = {};
    copy.srcMemoryType = CU_MEMORYTYPE_HOST, copy.srcHost = host, copy.srcPitch = 8;
    copy.dstMemoryType = CU_MEMORYTYPE_DEVICE, copy.dstDevice = column, copy.dstPitch = 1;
    copy.WidthInBytes = 1, copy.Height = 8;
    CHECK(cuMemcpyDtoHAsync(host, memory, 64, stream));
    CHECK(cuMemcpy2DAsync(&copy, stream));
    CHECK(cuMemsetD8Async(address_of(host), 0xab, 1, stream));
    CHECK(cuStreamSynchronize(stream));
    for (int row = 0; row < 8; row++) expected[row] = rows.data[row * 8];
    EXPECT_ON_DEVICE(column, expected, 8);
    EXPECT_EQ(host[0], 0xab);

    CUgraph graph;
    CUgraphExec exec;
    CUdeviceptr word = new_word(3);
    uint32_t *captured = plain_word(0);
    CHECK(cuMemcpyDtoHAsync(captured, word, 4, stream));
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(cuMemcpyHtoDAsync(word, captured, 4, stream));
    append(stream, word, 1);
    CHECK(cuMemcpyDtoHAsync(captured, word, 4, stream));
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphInstantiate(&exec, graph, 0));
    for (int launch = 0; launch < 2; launch++) CHECK(cuGraphLaunch(exec, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(*captured, 311);
}

CASE(it_describes_itself) {
    start();
    uint8_t *memory = plain_pinned(100), *other = plain_pinned(100);
    CUmemorytype type;
    CUcontext owner;
    int ordinal = -1;
    unsigned long long ids[2];
    CHECK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address_of(memory + 7)));
    CHECK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, address_of(memory)));
    CHECK(cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address_of(memory)));
    CHECK(cuPointerGetAttribute(&ids[0], CU_POINTER_ATTRIBUTE_BUFFER_ID, address_of(memory)));
    CHECK(cuPointerGetAttribute(&ids[1], CU_POINTER_ATTRIBUTE_BUFFER_ID, address_of(other)));
    EXPECT(type == CU_MEMORYTYPE_HOST && owner == context && ordinal == 0 && ids[0] != ids[1]);
}

CASE(a_copy_past_its_end_changes_nothing) {
    start();
    Bytes before(2 * MiB, 1);
    uint8_t *host = plain_pinned(8 * MiB, 2);
    CUdeviceptr memory = allocate(before.size);
    upload(memory, before.data, before.size);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoDAsync(memory, host, 8 * MiB, nullptr));
    EXPECT_ON_DEVICE(memory, before.data, before.size);
}

CASE(a_context_can_end_with_copies_queued_and_the_next_one_copies) {
    start();
    for (int round = 0; round < 3; round++) {
        CUcontext brief;
        CHECK(cuCtxCreate(&brief, 0, device));
        uint8_t *source = plain_pinned(6 * MiB, round), *back = plain_pinned(6 * MiB);
        CUdeviceptr memory = allocate(6 * MiB);
        CHECK(cuMemcpyHtoD(memory, source, 6 * MiB));
        CHECK(cuMemcpyDtoH(back, memory, 6 * MiB));
        EXPECT_BYTES(back, source, 6 * MiB);
        CHECK(cuMemcpyDtoHAsync(back, memory, 6 * MiB, nullptr));
        CHECK(cuCtxDestroy(brief));
    }
}

CASE(a_copy_behind_a_fault_fails_and_writes_nothing) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(5);
    uint32_t *back = plain_word(0);
    CUfunction halt = function_in(module, "halt");
    Gate gate(stream);
    CHECK(launch_one(halt, stream));
    CHECK(cuMemcpyDtoHAsync(back, word, 4, stream));
    gate.open();
    EXPECT(cuStreamSynchronize(stream) != CUDA_SUCCESS);
    EXPECT_EQ(*back, 0);
}
