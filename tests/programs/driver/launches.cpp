// Launches: their arguments, shapes and attributes, and the occupancy of kernels.
#include <stddef.h>

#include "kernels/arguments.h"
#include "launches.ptx.h"
#include "support.h"

static CUmodule kernels;

static CUfunction kernel(const char *name) {
    if (!kernels) kernels = load(launches_ptx);
    return function_in(kernels, name);
}

static int function_attribute(CUfunction function, CUfunction_attribute which) {
    int value = -99;
    CHECK(cuFuncGetAttribute(&value, which, function));
    return value;
}

static CUlaunchConfig config_of(unsigned grid, unsigned block,
                                CUlaunchAttribute *attributes = nullptr, unsigned count = 0) {
    return {grid, 1, 1, block, 1, 1, 0, nullptr, attributes, count};
}

CASE(a_kernel_may_have_no_arguments) {
    start();
    CUfunction function = kernel("no_arguments");
    CUdeviceptr count;
    CHECK(cuModuleGetGlobal(&count, nullptr, kernels, "launches_without_arguments"));
    for (int i = 0; i < 5000; i++) CHECK(launch_one(function, nullptr));
    EXPECT_EQ(value_at(count), 5000);
}

static Mixed mixed_arguments() {
    return {'a', 2.5, -3, pinned<Mixed>(), {{4, 5, 6}}, {{7, 8, 9, 10}}, 11.5f};
}

static void expect_arrived(const Mixed &sent) {
    CHECK(cuCtxSynchronize());
    const Mixed &seen = *sent.seen;
    EXPECT(seen.a == sent.a && seen.b == sent.b && seen.c == sent.c && seen.f == sent.f);
    EXPECT_BYTES(&seen.d, &sent.d, sizeof sent.d);
    EXPECT_BYTES(&seen.e, &sent.e, sizeof sent.e);
}

CASE(arguments_of_mixed_alignments_are_read_during_the_call) {
    start();
    Mixed sent = mixed_arguments(), scratch = sent;
    void *arguments[] = {&scratch.a, &scratch.b, &scratch.c, &scratch.seen,
                         &scratch.d, &scratch.e, &scratch.f};
    CUfunction mixed = kernel("mixed");
    Gate gate(nullptr);
    CHECK(launch_one(mixed, nullptr, arguments));
    scratch = {};
    gate.open();
    expect_arrived(sent);

    size_t offset, size;
    CHECK(cuFuncGetParamInfo(mixed, 4, &offset, &size));
    EXPECT(offset == offsetof(Mixed, d) && size == sizeof(Odd));
    CHECK(cuFuncGetParamInfo(mixed, 5, &offset, nullptr));
    EXPECT_EQ(offset, offsetof(Mixed, e));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuFuncGetParamInfo(mixed, 7, &offset, &size));
}

CASE(arguments_may_come_packed) {
    start();
    Mixed sent = mixed_arguments();
    size_t size = offsetof(Mixed, f) + sizeof sent.f;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_BUFFER_POINTER, &sent,
                     CU_LAUNCH_PARAM_END};
    CUfunction mixed = kernel("mixed");
    CHECK(cuLaunchKernel(mixed, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra));
    expect_arrived(sent);
    sent.b = -1;
    CUlaunchConfig config = config_of(1, 1);
    CHECK(cuLaunchKernelEx(&config, mixed, nullptr, extra));
    expect_arrived(sent);
    void *arguments[] = {&sent.a, &sent.b, &sent.c, &sent.seen, &sent.d, &sent.e, &sent.f};
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuLaunchKernelEx(&config, mixed, arguments, extra));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, launch_one(mixed, nullptr));
}

CASE(large_structures_arrive_by_value) {
    start();
    const int launches = 300;
    Bytes values(launches * sizeof(Large), 1);
    CUdeviceptr seen = allocate(values.size);
    CUfunction large = kernel("large");
    for (size_t at = 0; at < values.size; at += sizeof(Large)) {
        CUdeviceptr to = seen + at;
        void *arguments[] = {&to, values.data + at};
        CHECK(cuLaunchKernel(large, 1, 1, 1, 128, 1, 1, 0, nullptr, arguments, nullptr));
    }
    EXPECT_ON_DEVICE(seen, values.data, values.size);
}

CASE(every_thread_of_the_shape_runs_once) {
    start();
    const unsigned expected[] = {2, 3, 4, 5, 6, 7, 48}, count = 2 * 3 * 4 * 5 * 6 * 7;
    uint32_t *shape = pinned(7), *threads = pinned(count + 1);
    void *arguments[] = {&shape, &threads};
    CUlaunchConfig config = {2, 3, 4, 5, 6, 7, 48, nullptr, nullptr, 0};
    for (unsigned launches = 1; launches <= 2; launches++) {
        if (launches == 1) CHECK(cuLaunchKernelEx(&config, kernel("census"), arguments, nullptr));
        else
            CHECK(cuLaunchKernel(kernel("census"), 2, 3, 4, 5, 6, 7, 48, nullptr, arguments,
                                 nullptr));
        CHECK(cuCtxSynchronize());
        EXPECT_BYTES(shape, expected, sizeof expected);
        for (unsigned i = 0; i <= count; i++) EXPECT_EQ(threads[i], i < count ? launches : 0);
    }
}

CASE(an_impossible_shape_fails_in_its_own_call_and_is_not_sticky) {
    start();
    CUdeviceptr word = new_word(1);
    Affine arguments{word, word, 1, 10, 9};
    const unsigned shapes[][7] = {{0, 1, 1, 1, 1, 1, 0},        {1, 1, 1, 1, 0, 1, 0},
                                  {1, 1, 1, 1025, 1, 1, 0},     {1, 1, 1, 32, 32, 2, 0},
                                  {1, 1, 1, 1, 1, 65, 0},       {1, 65536, 1, 1, 1, 1, 0},
                                  {1u << 31, 1, 1, 1, 1, 1, 0}, {1, 1, 1, 1, 1, 1, 48 * 1024 + 1}};
    append(nullptr, word, 2);
    for (auto &s : shapes)
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                     cuLaunchKernel(affine, s[0], s[1], s[2], s[3], s[4], s[5], s[6], nullptr,
                                    arguments.pointers, nullptr));
    CUresult error = cuLaunchKernel(kernel("bounded"), 1, 1, 1, 256, 1, 1, 0, nullptr,
                                    arguments.pointers, nullptr);
    EXPECT(error == CUDA_ERROR_INVALID_VALUE || error == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    append(nullptr, word, 3);
    EXPECT_EQ(value_at(word), 123);
}

CASE(a_function_describes_itself) {
    start();
    CUfunction bounded = kernel("bounded");
    EXPECT_EQ(function_attribute(bounded, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK), 128);
    EXPECT_EQ(function_attribute(bounded, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES), 512);
    EXPECT(function_attribute(bounded, CU_FUNC_ATTRIBUTE_NUM_REGS) > 0);
    EXPECT_EQ(function_attribute(affine, CU_FUNC_ATTRIBUTE_PTX_VERSION), 70);
    CHECK(cuFuncSetAttribute(bounded, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 50));
    EXPECT_EQ(function_attribute(bounded, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT), 50);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuFuncSetAttribute(bounded, CU_FUNC_ATTRIBUTE_NUM_REGS, 8));

    // Preferences change no result.
    CUdeviceptr word = new_word(1);
    CHECK(cuFuncSetCacheConfig(affine, CU_FUNC_CACHE_PREFER_SHARED));
    CHECK(cuFuncSetSharedMemConfig(affine, CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE));
    append(nullptr, word, 2);
    EXPECT_EQ(value_at(word), 12);
}

CASE(more_shared_memory_must_be_asked_for) {
    start();
    const auto limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    unsigned size = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
             count = size / 4;
    if (size <= 48 * KiB) SKIP("the device has no more shared memory");
    uint32_t *words = pinned(count);
    void *arguments[] = {&words, &count};
    CUfunction reverse = kernel("reverse");
    auto launch = [&] {
        return cuLaunchKernel(reverse, 1, 1, 1, 256, 1, 1, size, nullptr, arguments, nullptr);
    };
    for (int round = 0; round < 3; round++) {
        words[0] = 7, words[count - 1] = 0;
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, launch());
        CHECK(cuFuncSetAttribute(reverse, limit, size));
        CHECK(launch());
        CHECK(cuFuncSetAttribute(reverse, limit, 1024));
        CHECK(cuCtxSynchronize());
        EXPECT(words[0] == 0 && words[count - 1] == 7);
    }
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuFuncSetAttribute(reverse, limit, size + 1));
}

static int resident_blocks(CUfunction function, int block, size_t shared = 0) {
    int blocks = -1, with_flags = -2;
    CHECK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, block, shared));
    CHECK(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(&with_flags, function, block, shared,
                                                               0));
    EXPECT_EQ(blocks, with_flags);
    return blocks;
}

CASE(occupancy_follows_from_the_devices_limits) {
    start();
    int grid, block, processors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    size_t shared;
    EXPECT_EQ(resident_blocks(affine, 512),
              attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR) / 512);
    EXPECT(resident_blocks(affine, 64, 40 * KiB) < resident_blocks(affine, 64));
    CHECK(cuOccupancyAvailableDynamicSMemPerBlock(&shared, affine, 8, 64));
    EXPECT(shared > 0 &&
           shared <= attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) / 8u);

    CHECK(cuOccupancyMaxPotentialBlockSize(&grid, &block, kernel("bounded"), nullptr, 0, 0));
    EXPECT(block > 0 && block <= 128 &&
           grid == processors * resident_blocks(kernel("bounded"), block));
    auto shared_for = [](int threads) { return threads * size_t{200}; };
    CHECK(cuOccupancyMaxPotentialBlockSizeWithFlags(&grid, &block, affine, shared_for, 0, 512, 0));
    EXPECT(block > 0 && shared_for(block) <= 48 * KiB);
    EXPECT_EQ(grid, processors * resident_blocks(affine, block, shared_for(block)));
}

CASE(a_cooperative_grid_runs_all_at_once_or_not_at_all) {
    start();
    REQUIRE(COOPERATIVE_LAUNCH);
    CUfunction rendezvous = kernel("rendezvous");
    unsigned most =
        resident_blocks(rendezvous, 256) * attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    CUdeviceptr arrived = new_word(0);
    void *arguments[] = {&arrived};
    CUlaunchAttribute cooperative = {};
    cooperative.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, cooperative.value.cooperative = 1;
    for (unsigned grid : {most, most + 1}) {
        CUresult expected = grid > most ? CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE : CUDA_SUCCESS;
        CUlaunchConfig config = config_of(grid, 256, &cooperative, 1);
        EXPECT_ERROR(expected, cuLaunchCooperativeKernel(rendezvous, grid, 1, 1, 256, 1, 1, 0,
                                                         nullptr, arguments));
        EXPECT_ERROR(expected, cuLaunchKernelEx(&config, rendezvous, arguments, nullptr));
    }
    EXPECT_EQ(value_at(arrived), 2 * most);
}

CASE(launch_attributes_arrive_or_the_launch_fails) {
    start();
    CUstream stream = new_stream();
    uint32_t *word = pinned();
    Affine arguments{address_of(word), address_of(word), 1, 10, 1};
    CUlaunchAttribute attributes[2] = {};
    CUlaunchConfig config = config_of(2, 1, attributes, 2);
    int least, greatest;
    CHECK(cuCtxGetStreamPriorityRange(&least, &greatest));
    attributes[0].id = CU_LAUNCH_ATTRIBUTE_IGNORE;
    attributes[1].id = CU_LAUNCH_ATTRIBUTE_PRIORITY, attributes[1].value.priority = greatest;

    // A captured launch shows what the driver received.
    CUgraph graph;
    CUgraphNode node;
    CUkernelNodeAttrValue seen;
    size_t count = 1;
    config.hStream = stream;
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(cuLaunchKernelEx(&config, affine, arguments.pointers, nullptr));
    CHECK(cuStreamEndCapture(stream, &graph));
    CHECK(cuGraphGetNodes(graph, &node, &count));
    CHECK(cuGraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_PRIORITY, &seen));
    EXPECT_EQ(seen.priority, greatest);

    attributes[0].id = (CUlaunchAttributeID)999;
    EXPECT(cuLaunchKernelEx(&config, affine, arguments.pointers, nullptr) != CUDA_SUCCESS);
    attributes[0].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
    attributes[0].value.clusterDim = {2, 1, 1};
    bool has_clusters = attribute(CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH);
    EXPECT_EQ(cuLaunchKernelEx(&config, affine, arguments.pointers, nullptr) == CUDA_SUCCESS,
              has_clusters);
    CHECK(cuStreamSynchronize(stream));
    EXPECT_EQ(*word, has_clusters);
}

CASE(clusters_have_an_occupancy) {
    start();
    REQUIRE(CLUSTER_LAUNCH);
    CUlaunchAttribute pair = {};
    pair.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, pair.value.clusterDim = {2, 1, 1};
    CUlaunchConfig config = config_of(16, 128, &pair, 1);
    int size = 0, clusters = 0;
    CHECK(cuOccupancyMaxPotentialClusterSize(&size, affine, &config));
    CHECK(cuOccupancyMaxActiveClusters(&clusters, affine, &config));
    EXPECT(size >= 2 && clusters >= 1);
}
