// Pinned, registered and mapped host memory.
#include <sys/mman.h>

#include "graphs.h"

static CUdeviceptr mapped_address(void *host) {
    CUdeviceptr address;
    CHECK(cuMemHostGetDevicePointer(&address, host, 0));
    return address;
}

static uint8_t *new_pages(size_t count) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    return (uint8_t *)mmap(nullptr, count * 4096, PROT_READ | PROT_WRITE, flags, -1, 0);
}

// A kernel must see what the host wrote, and the host what the kernel wrote.
static void expect_shared_with_kernels(uint32_t *words, uint32_t count) {
    CUdeviceptr address = mapped_address(words);
    for (uint32_t round = 0; round < 3; round++) {
        for (uint32_t i = 0; i < count; i++) words[i] = i + round;
        CHECK(Affine{address, address, count, 3, 1}.launch(nullptr));
        CHECK(cuStreamSynchronize(nullptr));
        for (uint32_t i = 0; i < count; i++) EXPECT_EQ(words[i], (i + round) * 3 + 1);
    }
}

CASE(pinned_memory_keeps_its_flags_and_its_address) {
    start();
    for (unsigned flags = 0; flags < 8; flags++) {
        uint32_t *words;
        unsigned kept;
        CHECK(cuMemHostAlloc((void **)&words, 4000, flags));
        CHECK(cuMemHostGetFlags(&kept, words));
        EXPECT_EQ(kept | CU_MEMHOSTALLOC_DEVICEMAP, flags | CU_MEMHOSTALLOC_DEVICEMAP);
        EXPECT_EQ(mapped_address(words + 10), mapped_address(words) + 40);
        if (!(flags & CU_MEMHOSTALLOC_WRITECOMBINED)) EXPECT_EQ(mapped_address(words), words);
        expect_shared_with_kernels(words, 1000);
        CHECK(cuMemFreeHost(words));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemHostGetFlags(&kept, words));
    }
}

CASE(many_pinned_buffers_do_not_overlap) {
    start();
    uint32_t *buffers[300];
    for (int round = 0; round < 2; round++) {
        for (uint32_t i = 0; i < 300; i++) {
            CHECK(cuMemAllocHost((void **)&buffers[i], 4 * (i * 37 + 1)));
            CHECK(cuMemsetD32Async(address_of(buffers[i]), i, i * 37 + 1, nullptr));
        }
        CHECK(cuCtxSynchronize());
        for (uint32_t i = 0; i < 300; i++) {
            EXPECT(buffers[i][0] == i && buffers[i][i * 37] == i);
            CHECK(cuMemFreeHost(buffers[i]));
        }
    }
}

CASE(a_running_kernel_and_the_host_share_pinned_memory) {
    start();
    REQUIRE_LIVE_HOST_MEMORY();
    CUstream stream = new_stream();
    CUfunction wait_for = function_in(module, "wait_for");
    volatile uint32_t *flag = pinned(), *progress = pinned();
    void *arguments[] = {&flag};
    append(stream, address_of(progress), 1);
    CHECK(launch_one(wait_for, stream, arguments));
    append(stream, address_of(progress), 2);
    while (*progress == 0) usleep(100);
    linger();
    EXPECT_EQ(*progress, 1);
    *flag = 1;
    while (*progress != 12) usleep(100);
}

CASE(any_byte_range_can_be_registered) {
    start();
    uint8_t *pages = new_pages(40), on_stack[300];
    static uint8_t in_data[300];
    const struct {
        uint8_t *start;
        size_t size;
    } ranges[] = {{pages, 4096},        {pages + 1, 1},      {pages + 4090, 13},
                  {pages + 77, 150001}, {on_stack + 1, 299}, {in_data + 3, 200}};
    CUdeviceptr memory = allocate(MiB);
    for (auto range : ranges) {
        Bytes first(range.size, 1), second(range.size, 2);
        memcpy(range.start, first.data, range.size);
        CHECK(cuMemHostRegister(range.start, range.size, 0));
        EXPECT_BYTES(range.start, first.data, range.size);
        CHECK(cuMemcpyHtoDAsync(memory, range.start, range.size, nullptr));
        EXPECT_ON_DEVICE(memory, first.data, range.size);
        upload(memory, second.data, range.size);
        CHECK(cuMemcpyDtoHAsync(range.start, memory, range.size, nullptr));
        CHECK(cuStreamSynchronize(nullptr));
        EXPECT_BYTES(range.start, second.data, range.size);
        CHECK(cuMemHostUnregister(range.start));
        EXPECT_BYTES(range.start, second.data, range.size);
    }
}

CASE(kernels_reach_registered_memory_and_leave_its_neighbours_alone) {
    start();
    uint32_t *page = (uint32_t *)new_pages(1), on_stack[50];
    CHECK(cuMemHostRegister(page + 1, 400, CU_MEMHOSTREGISTER_DEVICEMAP));
    CHECK(call_version("cuMemHostRegister", 4000, page + 102, size_t{400}, 0u));
    CHECK(cuMemHostRegister(on_stack, sizeof on_stack, CU_MEMHOSTREGISTER_DEVICEMAP));
    page[0] = page[101] = page[202] = 7;
    expect_shared_with_kernels(page + 1, 100);
    expect_shared_with_kernels(page + 102, 100);
    expect_shared_with_kernels(on_stack, 50);
    CHECK(cuMemHostUnregister(page + 1));
    expect_shared_with_kernels(page + 102, 100);
    EXPECT(page[0] == 7 && page[101] == 7 && page[202] == 7);
    CHECK(cuMemHostUnregister(on_stack));
}

CASE(host_and_device_write_different_words_of_one_registration_at_once) {
    start();
    CUstream stream = new_stream();
    uint32_t *words = (uint32_t *)new_pages(1);
    CHECK(cuMemHostRegister(words, 4096, CU_MEMHOSTREGISTER_DEVICEMAP));
    Gate gate(stream);
    append(stream, mapped_address(words), 1);
    words[1] = 2;
    gate.open();
    linger();
    words[2] = 3;
    append(stream, mapped_address(words + 1), 4);
    CHECK(cuStreamSynchronize(stream));
    EXPECT(words[0] == 1 && words[1] == 24 && words[2] == 3);
}

CASE(a_kernels_write_shows_however_the_host_learns_that_it_has_finished) {
    start();
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUevent event = new_event();
    CUdeviceptr other = new_word(0);
    uint32_t *word = (uint32_t *)new_pages(1);
    CHECK(cuMemHostRegister(word, 4, CU_MEMHOSTREGISTER_DEVICEMAP));
    for (uint32_t way = 1; way <= 6; way++) {
        *word = way;
        append(stream, mapped_address(word), way);
        CHECK(cuEventRecord(event, stream));
        if (way == 1) CHECK(cuCtxSynchronize());
        if (way == 2) CHECK(cuEventSynchronize(event));
        if (way == 3)
            while (cuEventQuery(event) == CUDA_ERROR_NOT_READY) usleep(100);
        if (way == 4)
            while (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY) usleep(100);
        if (way == 5) value_at(other);
        if (way == 6) CHECK(cuMemcpyDtoH(pinned(), other, 4));
        EXPECT_EQ(*word, way * 11);
    }
}

CASE(a_callback_reads_and_writes_registered_memory_in_stream_order) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr copy = new_word(0);
    uint32_t *word = (uint32_t *)new_pages(1);
    CHECK(cuMemHostRegister(word, 4, CU_MEMHOSTREGISTER_DEVICEMAP));
    auto append_two = [](void *at) { *(uint32_t *)at = *(uint32_t *)at * 10 + 2; };
    append(stream, mapped_address(word), 1);
    CHECK(cuLaunchHostFunc(stream, append_two, word));
    append(stream, mapped_address(word), 3);
    CHECK(cuLaunchHostFunc(stream, append_two, word));
    CHECK(cuMemcpyHtoDAsync(copy, word, 4, stream));
    EXPECT_EQ(word_after(stream, copy), 1232);
}

CASE(registered_memory_is_copied_in_stream_order) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(0);
    uint32_t *words = (uint32_t *)new_pages(1);
    CHECK(cuMemHostRegister(words, 8, 0));
    Gate gate(stream);
    CHECK(cuMemcpyHtoDAsync(word, words, 4, stream));
    CHECK(cuMemcpyDtoHAsync(words + 1, word, 4, stream));
    words[0] = 5;
    gate.open();
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(words[1], 5);
}

CASE(a_download_overwrites_what_the_host_wrote_even_with_unchanged_data) {
    start();
    CUdeviceptr word = new_word(9);
    uint32_t *host = (uint32_t *)new_pages(1);
    CHECK(cuMemHostRegister(host, 4, 0));
    for (uint32_t round = 0; round < 3; round++) {
        *host = round;
        CHECK(cuMemcpyDtoHAsync(host, word, 4, nullptr));
        CHECK(cuStreamSynchronize(nullptr));
        EXPECT_EQ(*host, 9);
    }
}

CASE(blocking_and_queued_copies_of_registered_memory_take_turns) {
    start();
    const size_t size = 300 * KiB;
    CUstream stream = new_stream();
    CUdeviceptr first = allocate(size), second = allocate(size);
    Bytes one(size, 1), two(size, 2);
    static uint8_t *host = new_pages(size / 4096);
    CHECK(cuMemHostRegister(host, size, 0));
    upload(second, two.data, size);

    memcpy(host, one.data, size);
    CHECK(cuMemcpyHtoD(first, host, size));
    CHECK(cuMemcpyDtoH(host, second, size));
    EXPECT_BYTES(host, two.data, size);
    CHECK(cuMemcpyDtoHAsync(host, first, size, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT_BYTES(host, one.data, size);

    CHECK(cuMemcpyDtoH(host, second, size));
    CHECK(cuMemcpyHtoDAsync(first, host, size, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT_ON_DEVICE(first, two.data, size);

    // A blocking upload reads what the work before it writes: a download, and a host function.
    upload(second, one.data, size);
    CHECK(cuMemcpyDtoHAsync(host, second, size, nullptr));
    CHECK(cuMemcpyHtoD(first, host, size));
    EXPECT_ON_DEVICE(first, one.data, size);
    auto write_late = [](void *bytes) { linger(), memcpy(host, bytes, size); };
    CHECK(cuLaunchHostFunc(nullptr, write_late, two.data));
    CHECK(cuMemcpyHtoD(first, host, size));
    EXPECT_ON_DEVICE(first, two.data, size);
}

// Holds a download back while `meanwhile` waits for other work. `owner`'s stream carries it.
template <class Body> static void expect_download_after(CUcontext owner, Body meanwhile) {
    uint32_t *host = (uint32_t *)new_pages(1);
    CHECK(cuMemHostRegister(host, 4, CU_MEMHOSTREGISTER_PORTABLE));
    CHECK(cuCtxPushCurrent(owner));
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(7);
    Gate gate(stream);
    CHECK(cuCtxPopCurrent(&owner));
    CHECK(cuMemcpyDtoHAsync(host, word, 4, stream));
    meanwhile(stream);
    gate.open();
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(*host, 7);
}

CASE(a_download_arrives_after_a_wait_for_another_context) {
    start();
    CUcontext other;
    CHECK(cuCtxCreate(&other, 0, device));
    CHECK(cuCtxPopCurrent(&other));
    expect_download_after(other, [](CUstream) { CHECK(cuCtxSynchronize()); });
}

CASE(a_download_arrives_after_a_wait_for_an_event_elsewhere) {
    start();
    CUevent event = new_event();
    for (CUstream elsewhere : {new_stream(), (CUstream) nullptr})
        expect_download_after(context, [&](CUstream held) {
            CHECK(cuEventRecord(event, held));
            CHECK(cuEventRecord(event, elsewhere));
            CHECK(cuEventSynchronize(event));
        });
}

CASE(a_download_arrives_after_a_wait_for_an_event_that_a_graph_has_recorded) {
    start();
    CUevent event = new_event();
    CUstream elsewhere = new_stream();
    CUgraph graph = new_graph();
    CUgraphNode node;
    CHECK(cuGraphAddEventRecordNode(&node, graph, nullptr, 0, event));
    CUgraphExec record = instantiate(graph);
    expect_download_after(context, [&](CUstream held) {
        CHECK(cuEventRecord(event, held));
        CHECK(cuGraphLaunch(record, elsewhere));
        CHECK(cuEventSynchronize(event));
    });
}

CASE(registrations_may_not_overlap) {
    start();
    const CUresult overlap = CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    uint8_t *pages = new_pages(4);
    CUdeviceptr address, memory = allocate(16 * KiB);
    CHECK(cuMemHostRegister(pages + 4096, 4096, 0));
    EXPECT_ERROR(overlap, cuMemHostRegister(pages + 4096, 4096, 0));
    EXPECT_ERROR(overlap, cuMemHostRegister(pages + 8191, 2, 0));
    EXPECT_ERROR(overlap, cuMemHostRegister(pages, 4097, 0));
    EXPECT_ERROR(overlap, cuMemHostRegister(pages, 4 * 4096, 0));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoD(memory, pages + 4096, 8192));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemHostGetDevicePointer(&address, pages, 0));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemHostRegister(pages, 0, 0));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemHostRegister(nullptr, 4096, 0));
    EXPECT_ERROR(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister(pages));
    CHECK(cuMemHostUnregister(pages + 4096));
    CHECK(cuMemHostRegister(pages, 4 * 4096, 0));
}

CASE(read_only_memory_can_be_registered_as_such) {
    start();
    REQUIRE(READ_ONLY_HOST_REGISTER_SUPPORTED);
    uint32_t *words = (uint32_t *)new_pages(1);
    CUdeviceptr result = new_word(0);
    words[0] = 4;
    EXPECT_EQ(mprotect(words, 4096, PROT_READ), 0);
    CHECK(cuMemHostRegister(words, 4096,
                            CU_MEMHOSTREGISTER_READ_ONLY | CU_MEMHOSTREGISTER_DEVICEMAP));
    CHECK(Affine{result, mapped_address(words), 1, 10, 2}.launch(nullptr));
    EXPECT_EQ(value_at(result), 42);
    CHECK(cuMemHostUnregister(words));
}

CASE(only_pinned_memory_is_freed_as_such) {
    start();
    void *host;
    Bytes pageable(64);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemFreeHost(pageable.data));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemFreeHost((void *)allocate(64)));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemFree(address_of(pageable.data)));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemHostAlloc(&host, 64, 0x100));
}
