// Work that goes back and forth between two devices which need not be peers, or even on one host.
#include "support.h"

// One device, with a kernel and a stream.
struct Side {
    CUcontext context;
    CUfunction affine;
    CUstream stream;
    CUdeviceptr word;

    explicit Side(CUcontext own) : context(own) {
        enter();
        affine = function_in(load(common_ptx), "affine");
        stream = new_stream();
        word = new_word(0);
    }
    void enter() const { CHECK(cuCtxSetCurrent(context)); }
    void append(CUdeviceptr to, uint32_t digit) const {
        enter();
        ::append(stream, to, digit, affine);
    }
    // Makes this side's stream wait for what the other's holds now.
    void follow(const Side &other) const {
        other.enter();
        CUevent event = new_event(CU_EVENT_DISABLE_TIMING);
        CHECK(cuEventRecord(event, other.stream));
        enter();
        CHECK(cuStreamWaitEvent(stream, event, 0));
        CHECK(cuEventDestroy(event));
    }
};

static uint32_t *portable_word(unsigned flags) {
    void *memory;
    CHECK(cuMemHostAlloc(&memory, 4, CU_MEMHOSTALLOC_PORTABLE | flags));
    return (uint32_t *)memset(memory, 0, 4);
}

CASE(events_order_copies_through_pinned_memory) {
    start();
    Side sides[] = {Side(context), Side(second_context())};
    uint32_t *between = portable_word(0);
    for (uint32_t turn = 1; turn <= 6; turn++) {
        const Side &side = sides[turn % 2];
        side.follow(sides[1 - turn % 2]);
        CHECK(cuMemcpyHtoDAsync(side.word, between, 4, side.stream));
        side.append(side.word, turn);
        CHECK(cuMemcpyDtoHAsync(between, side.word, 4, side.stream));
    }
    CHECK(cuStreamSynchronize(sides[0].stream));
    EXPECT_EQ(*between, 123456);
}

CASE(events_order_kernels_on_mapped_and_managed_memory) {
    start();
    // Allocated before the second context exists.
    uint32_t *words[] = {portable_word(CU_MEMHOSTALLOC_DEVICEMAP), managed()};
    Side sides[] = {Side(context), Side(second_context())};
    for (uint32_t *word : words) {
        *word = 9;
        for (uint32_t turn = 1; turn <= 4; turn++) {
            sides[turn % 2].follow(sides[1 - turn % 2]);
            sides[turn % 2].append(address_of(word), turn);
        }
        CHECK(cuStreamSynchronize(sides[0].stream));
        EXPECT_EQ(*word, 91234);
    }
}

CASE(waiting_for_the_other_devices_event_does_not_hold_the_program) {
    start();
    Side sides[] = {Side(context), Side(second_context())};
    for (int leader : {0, 1}) {
        const Side &first = sides[leader], &second = sides[1 - leader];
        first.enter();
        Gate gate(first.stream);
        second.follow(first);
        linger();
        EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuStreamQuery(second.stream));
        gate.open();
        CHECK(cuStreamSynchronize(second.stream));
    }
}

CASE(memory_is_reached_whichever_device_is_current) {
    start();
    Side near(context), far(second_context());
    Bytes source(3 * MiB, 1), back(3 * MiB);
    CUdeviceptr memory = allocate(source.size);
    near.enter();
    upload(memory, source.data, source.size);
    CHECK(cuMemcpyDtoH(back.data, memory, back.size));
    EXPECT_BYTES(back.data, source.data, back.size);

    int ordinal = -1;
    CHECK(cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, memory));
    EXPECT_EQ(ordinal, 1);
    CHECK(cuMemFree(memory));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemFree(memory));
}

CASE(a_box_crosses_between_devices) {
    start();
    Side near(context), far(second_context());
    Bytes source(4096, 1), expected(4096);
    CUdeviceptr to = allocate(4096);
    upload(to, expected.data, 4096);
    near.enter();
    CUdeviceptr from = allocate(4096);
    upload(from, source.data, 4096);

    CUDA_MEMCPY3D_PEER copy = {};
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    copy.srcDevice = from, copy.srcContext = near.context, copy.srcPitch = 16, copy.srcHeight = 16;
    copy.dstDevice = to, copy.dstContext = far.context, copy.dstPitch = 32, copy.dstHeight = 8;
    copy.srcXInBytes = 3, copy.dstY = 2, copy.WidthInBytes = 5, copy.Height = 4, copy.Depth = 3;
    CHECK(cuMemcpy3DPeerAsync(&copy, near.stream));
    CHECK(cuStreamSynchronize(near.stream));
    for (size_t z = 0; z < 3; z++)
        for (size_t y = 0; y < 4; y++)
            memcpy(expected.data + (z * 8 + y + 2) * 32, source.data + (z * 16 + y) * 16 + 3, 5);
    EXPECT_ON_DEVICE(to, expected.data, 4096);
}

CASE(a_librarys_kernel_runs_on_both) {
    start();
    Side sides[] = {Side(context), Side(second_context())};
    CUlibrary library, owner;
    CUkernel kernel, listed[4];
    CHECK(cuLibraryLoadData(&library, common_ptx, nullptr, nullptr, 0, nullptr, nullptr, 0));
    CHECK(cuLibraryGetKernel(&kernel, library, "affine"));
    for (const Side &side : sides) {
        CUfunction function;
        side.enter();
        CHECK(cuKernelGetFunction(&function, kernel));
        append(side.stream, side.word, 1, (CUfunction)kernel);
        append(side.stream, side.word, 2, function);
        EXPECT_EQ(word_after(side.stream, side.word), 12);
        CHECK(cuKernelGetLibrary(&owner, kernel));
        CHECK(cuLibraryEnumerateKernels(listed, 4, library));
        EXPECT_EQ(owner, library);
        EXPECT(listed[0] == kernel || listed[1] == kernel || listed[2] == kernel ||
               listed[3] == kernel);
    }
    CHECK(cuLibraryUnload(library));
}

CASE(pinned_memory_outlives_the_other_context_and_serves_its_successor) {
    start();
    second_context();
    CHECK(cuDevicePrimaryCtxRelease(1));
    uint32_t *word = portable_word(CU_MEMHOSTALLOC_DEVICEMAP);
    for (uint32_t round = 1; round <= 2; round++) {
        Side far(second_context());
        far.append(address_of(word), round);
        CHECK(cuStreamSynchronize(far.stream));
        CHECK(cuCtxSetCurrent(context));
        CHECK(cuDevicePrimaryCtxRelease(1));
    }
    EXPECT_EQ(*word, 12);
    CHECK(cuMemFreeHost(word));
}

CASE(pools_and_allocations_name_the_second_device_as_the_program_does) {
    start();
    Side far(second_context());
    REQUIRE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
    CHECK(cuCtxSetCurrent(context));
    CUmemAllocationProp asked = {}, told = {};
    asked.type = CU_MEM_ALLOCATION_TYPE_PINNED, asked.location = on_device(1);
    size_t size;
    CUmemGenericAllocationHandle allocation;
    CHECK(cuMemGetAllocationGranularity(&size, &asked, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    CHECK(cuMemCreate(&allocation, size, &asked, 0));
    CHECK(cuMemGetAllocationPropertiesFromHandle(&told, allocation));
    EXPECT_EQ(told.location.id, 1);
    CHECK(cuMemRelease(allocation));

    CUmemoryPool pool;
    CUdeviceptr memory;
    int ordinal = -1;
    CHECK(cuDeviceGetDefaultMemPool(&pool, 1));
    CHECK(cuMemAllocFromPoolAsync(&memory, 4, pool, far.stream));
    CHECK(cuStreamSynchronize(far.stream));
    CHECK(cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, memory));
    EXPECT_EQ(ordinal, 1);
}
