// A tenant in the tests of the node. Its cases need a quota of 64 MiB unless they say otherwise.
#include "driver/graphs.h"
#include "driver/physical_memory.h"

constexpr size_t QUOTA = 64 * MiB, MOST = 40 * MiB, ROW = 8 * KiB;

// One way to get device memory. `take` leaves what it got in the variables below.
struct Route {
    const char *name;
    CUresult (*take)(size_t size);
    void (*give_back)();
};

struct Taken {
    CUdeviceptr address;
    size_t size;
    CUarray array;
    CUmipmappedArray mipmap;
};
static Taken taken;

static CUDA_ARRAY3D_DESCRIPTOR shape_of(size_t size) {
    return {ROW / 4, size / ROW, 0, CU_AD_FORMAT_FLOAT, 1, 0};
}

static void free_plainly() { CHECK(cuMemFree(taken.address)); }

static void free_in_stream() { CHECK(cuMemFreeAsync(taken.address, nullptr)); }

// The pool keeps all that is freed, which must not stand in the way of another route.
static CUresult take_from_hoarding_pool(size_t size) {
    static CUmemoryPool pool;
    if (!pool) {
        CUmemPoolProps properties = {};
        cuuint64_t everything = UINT64_MAX;
        properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = on_device();
        CHECK(cuMemPoolCreate(&pool, &properties));
        CHECK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &everything));
    }
    return cuMemAllocFromPoolAsync(&taken.address, size, pool, nullptr);
}

// The handle is released at once, so only the mapping keeps the memory.
static CUresult take_mapped(size_t size) {
    CUmemGenericAllocationHandle allocation;
    CUmemAllocationProp properties = on_device_memory();
    CUmemAccessDesc access = {on_device(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (CUresult status = cuMemCreate(&allocation, size, &properties, 0)) return status;
    taken.address = reserve(size / granule());
    taken.size = size;
    CHECK(cuMemMap(taken.address, size, 0, allocation, 0));
    CHECK(cuMemSetAccess(taken.address, size, &access, 1));
    return cuMemRelease(allocation);
}

// The executable graph is destroyed at once, and leaves its allocation behind.
static CUresult take_by_graph(size_t size) {
    CUstream stream = new_stream();
    CUgraphExec executable;
    CUdeviceptr address;
    CUgraph graph = capture(stream, [&] { CHECK(cuMemAllocAsync(&address, size, stream)); });
    CUresult status = cuGraphInstantiate(&executable, graph, 0);
    if (status == CUDA_SUCCESS) {
        run(executable);
        CHECK(cuGraphExecDestroy(executable));
        taken.address = address;
    }
    CHECK(cuGraphDestroy(graph));
    return status;
}

static const Route routes[] = {
    {"plain", [](size_t size) { return cuMemAlloc(&taken.address, size); }, free_plainly},
    {"pitched",
     [](size_t size) { return cuMemAllocPitch(&taken.address, &taken.size, ROW, size / ROW, 4); },
     free_plainly},
    {"array",
     [](size_t size) {
         CUDA_ARRAY3D_DESCRIPTOR shape = shape_of(size);
         return cuArray3DCreate(&taken.array, &shape);
     },
     [] { CHECK(cuArrayDestroy(taken.array)); }},
    {"mipmap",
     [](size_t size) {
         CUDA_ARRAY3D_DESCRIPTOR shape = shape_of(size);
         CUresult status = cuMipmappedArrayCreate(&taken.mipmap, &shape, 2);
         return status ? status : cuMipmappedArrayGetLevel(&taken.array, taken.mipmap, 0);
     },
     [] { CHECK(cuMipmappedArrayDestroy(taken.mipmap)); }},
    {"stream", [](size_t size) { return cuMemAllocAsync(&taken.address, size, nullptr); },
     free_in_stream},
    {"pool", take_from_hoarding_pool, free_in_stream},
    {"virtual", take_mapped, [] { CHECK(cuMemUnmap(taken.address, taken.size)); }},
    {"graph", take_by_graph, free_plainly},
    {"managed",
     [](size_t size) { return cuMemAllocManaged(&taken.address, size, CU_MEM_ATTACH_GLOBAL); },
     free_plainly},
};

static void expect_all_refused(const char *holder) {
    for (const Route &route : routes)
        if (CUresult status = route.take(MOST); status != CUDA_ERROR_OUT_OF_MEMORY)
            FAIL("beside %s memory, the %s route returned %d", holder, route.name, status);
}

static size_t free_memory() {
    size_t room, total;
    CHECK(cuMemGetInfo(&room, &total));
    return room;
}

CASE(every_route_is_charged_and_refunded) {
    start();
    for (const Route &route : routes) {
        if (CUresult status = route.take(MOST)) FAIL("%s returned %d", route.name, status);
        Taken held = taken;
        expect_all_refused(route.name);
        EXPECT(free_memory() <= QUOTA - MOST);
        taken = held;
        route.give_back();
        CHECK(cuCtxSynchronize());
    }
    EXPECT_EQ(free_memory(), QUOTA);
}

CASE(a_stream_reuses_what_it_has_just_freed) {
    start();
    for (int round = 0; round < 20; round++) {
        CHECK(take_from_hoarding_pool(MOST));
        CHECK(cuMemsetD8Async(taken.address, 1, MOST, nullptr));
        free_in_stream();
    }
}

CASE(the_quota_is_the_total) {
    size_t room, total, of_device;
    start();
    allocate(MOST);
    CHECK(cuMemGetInfo(&room, &total));
    CHECK(cuDeviceTotalMem(&of_device, device));
    EXPECT_EQ(total, QUOTA);
    EXPECT_EQ(of_device, QUOTA);
    EXPECT_EQ(room, QUOTA - MOST);
    allocate(room);
    EXPECT_ERROR(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&taken.address, 1));
    EXPECT_ERROR(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&taken.address, SIZE_MAX));
}

CASE(a_context_takes_its_charges_with_it) {
    start();
    allocate(MOST);
    CHECK(cuDevicePrimaryCtxReset(device));
    start();
    allocate(QUOTA);
}

CASE(the_quota_spans_processes_and_a_killed_one_is_refunded) {
    int ready[2];
    char byte = 0;
    EXPECT_EQ(pipe(ready), 0);
    pid_t holder = spawn([&] {
        start();
        allocate(MOST);
        EXPECT_EQ(write(ready[1], &byte, 1), 1);
        pause();
    });
    close(ready[1]);
    EXPECT_EQ(read(ready[0], &byte, 1), 1);
    start();
    expect_all_refused("another process's");
    kill(holder, SIGKILL);
    while (free_memory() < QUOTA) linger();
    allocate(QUOTA);
}

CASE(racing_threads_never_get_more_than_the_quota) {
    size_t held = 0;
    start();
    in_parallel(4, [&](int) {
        CHECK(cuCtxSetCurrent(context));
        for (int round = 0; round < 100; round++) {
            CUdeviceptr address;
            if (cuMemAlloc(&address, 24 * MiB) != CUDA_SUCCESS) continue;
            EXPECT(__atomic_add_fetch(&held, 24 * MiB, __ATOMIC_SEQ_CST) <= QUOTA);
            usleep(100);
            __atomic_sub_fetch(&held, 24 * MiB, __ATOMIC_SEQ_CST);
            CHECK(cuMemFree(address));
        }
    });
    EXPECT_EQ(free_memory(), QUOTA);
}

// This one needs a quota of 8 MiB of pinned memory.
CASE(pinned_memory_has_a_quota) {
    void *first, *second;
    Bytes pageable(6 * MiB, 1);
    start();
    CHECK(cuMemHostAlloc(&first, 6 * MiB, 0));
    EXPECT_ERROR(CUDA_ERROR_OUT_OF_MEMORY, cuMemHostAlloc(&second, 4 * MiB, 0));
    EXPECT_ERROR(CUDA_ERROR_OUT_OF_MEMORY, cuMemHostRegister(pageable.data, pageable.size, 0));
    CUdeviceptr copy = allocate(pageable.size);
    upload(copy, pageable.data, pageable.size);
    EXPECT_ON_DEVICE(copy, pageable.data, pageable.size);
    CHECK(cuMemFreeHost(first));
    CHECK(cuMemHostAlloc(&second, 8 * MiB, 0));
}

// Prints the routes whose new memory is not all zeros. It needs no quota.
CASE(look_into_new_memory) {
    const size_t size = 2 * MiB;
    Bytes zeros(size), found(size);
    start();
    for (const Route &route : routes) {
        taken = {};
        CHECK(route.take(size));
        CUDA_MEMCPY2D copy = {};
        copy.srcMemoryType = taken.array ? CU_MEMORYTYPE_ARRAY : CU_MEMORYTYPE_UNIFIED;
        copy.srcArray = taken.array;
        copy.srcDevice = taken.address;
        copy.dstMemoryType = CU_MEMORYTYPE_HOST;
        copy.dstHost = found.data;
        copy.srcPitch = copy.dstPitch = copy.WidthInBytes = ROW;
        copy.Height = size / ROW;
        CHECK(cuMemcpy2D(&copy));
        if (memcmp(found.data, zeros.data, size) != 0) printf("dirty: %s\n", route.name);
        route.give_back();
    }
}

// What a graph's nodes write to its allocation must come after the clearing.
CASE(a_graph_keeps_what_it_writes_to_new_memory) {
    start();
    CUstream stream = new_stream();
    uint32_t *result = pinned();
    auto record = [&](uint32_t digit) {
        return capture(stream, [&] {
            CUdeviceptr word;
            CHECK(cuMemAllocAsync(&word, 4, stream));
            append(stream, word, digit);
            CHECK(cuMemcpyDtoHAsync(result, word, 4, stream));
            CHECK(cuMemFreeAsync(word, stream));
        });
    };
    CUgraph graph = record(7);
    CUgraphExec executable = instantiate(graph);
    EXPECT_EQ(result_of(executable, result), 7);
    EXPECT_EQ(result_of(executable, result), 7);
    size_t nodes = node_count(graph);
    CHECK(cuGraphExecDestroy(executable));
    EXPECT_EQ(result_of(instantiate(graph), result), 7);
    EXPECT_EQ(node_count(graph), nodes);
}

// A module's variables are memory that no allocation call asks for.
static CUresult load_variable(size_t mebibytes) {
    char ptx[200];
    CUmodule loaded;
    snprintf(ptx, sizeof ptx,
             ".version 7.0\n.target sm_70\n.address_size 64\n.visible .global .b8 big[%zu];",
             mebibytes * MiB);
    return cuModuleLoadData(&loaded, ptx);
}

// Adds one to each of many words `count` times, by kernels and by a graph, and checks one.
static CUresult work(size_t count) {
    const uint32_t words = 1 << 16;
    CUdeviceptr address;
    uint32_t sum;
    if (CUresult status = cuMemAlloc(&address, 4 * words)) return status;
    CUstream stream = new_stream();
    auto step = [&] { CHECK(Affine{address, address, words, 1, 1}.launch(stream)); };
    CUgraphExec executable = instantiate(capture(stream, step));
    CHECK(cuMemsetD32Async(address, 0, words, stream));
    for (size_t i = 0; i < count; i++) i % 2 ? step() : CHECK(cuGraphLaunch(executable, stream));
    sum = word_after(stream, address + 4 * (words - 1));
    EXPECT_EQ(sum, count);
    return cuMemFree(address);
}

// Queues launches behind a wait that it ends only afterwards.
static CUresult work_behind_a_wait(size_t count) {
    uint32_t *flag = pinned();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(0);
    CHECK(cuStreamWaitValue32(stream, address_of(flag), 1, CU_STREAM_WAIT_VALUE_EQ));
    for (size_t i = 0; i < count; i++) CHECK(Affine{word, word, 1, 1, 1}.launch(stream));
    EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuStreamQuery(stream));
    __atomic_store_n(flag, 1, __ATOMIC_SEQ_CST);
    EXPECT_EQ(word_after(stream, word), count);
    return CUDA_SUCCESS;
}

// Answers each line of a verb and a number with one number. Sizes are in MiB.
CASE(obey) {
    char verb[16];
    size_t number, room, total;
    CUresult started = cuInit(0);
    printf("%d\n", started);
    if (started != CUDA_SUCCESS) return;
    start();
    while (fflush(stdout), scanf("%15s %zu", verb, &number) == 2) {
        auto is = [&](const char *word) { return strcmp(verb, word) == 0; };
        long answer = -1;
        if (is("allocate")) answer = cuMemAlloc(&taken.address, number * MiB);
        if (is("free")) answer = cuMemFree(taken.address);
        if (is("load")) answer = load_variable(number);
        if (is("work")) answer = work(number);
        if (is("hold")) answer = work_behind_a_wait(number);
        if (is("reset")) answer = cuDevicePrimaryCtxReset(device), start();
        if (is("devices")) answer = device_count();
        if (is("room") && cuMemGetInfo(&room, &total) == CUDA_SUCCESS) answer = room / MiB;
        if (is("total") && cuMemGetInfo(&room, &total) == CUDA_SUCCESS) answer = total / MiB;
        printf("%ld\n", answer);
    }
}
