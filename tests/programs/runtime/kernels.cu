// Launches, kernels' properties, variables, libraries, and what kernels print.

#include "common.h"

#include <cooperative_groups.h>
#include <cuda.h>

#undef NDEBUG
#include <cassert>
#include <string>

#include "library.ptx.h"

__constant__ int table[4] = {1, 2, 3, 4};
__device__ int total;
__managed__ int shared_count = 5;

struct Big {
    char tag;
    double values[100];
};

__global__ void mixed(char small, Big big, short middle, double *sum) {
    *sum = small + big.tag + big.values[99] + middle;
}

__global__ void count_threads(int *count) { atomicAdd(count, 1); }

__global__ void sum_table() { total = table[0] + table[1] + table[2] + table[3]; }

__global__ void bump_shared_count() { atomicAdd(&shared_count, 1); }

__global__ void reverse(int *values, int last) {
    extern __shared__ int staged[];
    staged[last - threadIdx.x] = values[threadIdx.x];
    __syncthreads();
    values[threadIdx.x] = staged[last - (blockDim.x - 1 - threadIdx.x)];
}

__global__ void __launch_bounds__(128) with_static_shared(int *values) {
    __shared__ int staged[256];
    staged[threadIdx.x] = values[threadIdx.x];
    __syncthreads();
    values[threadIdx.x] = staged[255 - threadIdx.x];
}

__global__ void count_then_read(int *count, int *seen) {
    atomicAdd(count, 1);
    cooperative_groups::this_grid().sync();
    atomicAdd(seen, *count);
}

__global__ void say(int number) { printf("kernel %d %s\n", number, "speaks"); }

__global__ void insist(int number) { assert(number == 42); }

static void not_a_kernel() {}

CASE(arguments_arrive_whatever_their_size_and_alignment) {
    Big big = {};
    big.tag = 20;
    big.values[99] = 0.5;
    double *sum = on_device<double>();
    mixed<<<1, 1>>>(1, big, 300, sum);
    EXPECT(fetch(sum) == 321.5);

    size_t offset, size;
    CHECK(cudaFuncGetParamInfo((const void *)mixed, 1, &offset, &size));
    EXPECT(offset == alignof(Big) && size == sizeof(Big));
    EXPECT_ERROR(cudaErrorInvalidValue,
                 cudaFuncGetParamInfo((const void *)mixed, 4, &offset, &size));
}

CASE(every_form_of_launch_runs_its_whole_grid) {
    int *count = on_device();
    void *args[] = {&count};
    count_threads<<<dim3(2, 3, 2), dim3(4, 2, 3)>>>(count);
    EXPECT_EQ(fetch(count), 288);
    CHECK(cudaLaunchKernel((const void *)count_threads, 2, 6, args, 0, 0));
    EXPECT_EQ(fetch(count), 300);

    cudaLaunchAttribute priority = {};
    priority.id = cudaLaunchAttributePriority;
    cudaLaunchConfig_t config = {dim3(5, 2), dim3(10), 0, new_stream(), &priority, 1};
    CHECK(cudaLaunchKernelExC(&config, (const void *)count_threads, args));
    EXPECT_EQ(fetch(count), 400);
}

CASE(a_launch_may_be_nested_in_anothers_arguments) {
    int *count = on_device();
    auto inner = [=] {
        count_threads<<<1, 2>>>(count);
        return count;
    };
    count_threads<<<1, 30>>>(inner());
    EXPECT_EQ(fetch(count), 32);
}

CASE(a_bad_launch_fails_at_once_and_spoils_nothing) {
    int *count = on_device();
    void *args[] = {&count};
    const dim3 shapes[][2] = {{0, 1}, {1, 0}, {1, 1025}, {1, {32, 32, 2}}, {{1, 65536}, 1}};
    for (const dim3 *shape : shapes) {
        count_threads<<<shape[0], shape[1]>>>(count);
        cudaError_t error = cudaGetLastError();
        EXPECT(error == cudaErrorInvalidConfiguration ||
               (CUDART_VERSION >= 13000 && error == cudaErrorInvalidValue));
    }
    count_threads<<<1, 1, 1 << 20>>>(count);
    EXPECT_ERROR(cudaErrorInvalidValue, cudaGetLastError());
    EXPECT_ERROR(cudaErrorInvalidDeviceFunction, cudaLaunchKernel(nullptr, 1, 1, args, 0, 0));
    cudaError_t error = cudaLaunchKernel((const void *)not_a_kernel, 1, 1, args, 0, 0);
    EXPECT(error == cudaErrorInvalidDeviceFunction || error == cudaErrorInvalidResourceHandle);
    count_threads<<<1, 1>>>(count);
    EXPECT_EQ(fetch(count), 1);
}

CASE(large_shared_memory_needs_asking_for) {
    const int size = 60 << 10, last = size / sizeof(int) - 1, pair[] = {1, 2};
    if (attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) < size) SKIP("too little shared memory");
    int *values = on_device(2);
    CHECK(cudaMemcpy(values, pair, sizeof pair, cudaMemcpyHostToDevice));
    reverse<<<1, 2, size>>>(values, last);
    EXPECT_ERROR(cudaErrorInvalidValue, cudaGetLastError());
    CHECK(cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize, size));
    CHECK(cudaFuncSetCacheConfig(reverse, cudaFuncCachePreferShared));
    CHECK(cudaFuncSetSharedMemConfig(reverse, cudaSharedMemBankSizeFourByte));
    reverse<<<1, 2, size>>>(values, last);
    CHECK(cudaGetLastError());
    EXPECT_EQ(fetch(values), 2);

    cudaFuncAttributes attributes;
    CHECK(cudaFuncGetAttributes(&attributes, reverse));
    EXPECT_EQ(attributes.maxDynamicSharedSizeBytes, size);
}

CASE(a_kernel_describes_itself) {
    cudaFuncAttributes attributes;
    CHECK(cudaFuncGetAttributes(&attributes, with_static_shared));
    EXPECT_EQ(attributes.sharedSizeBytes, 1024);
    EXPECT_EQ(attributes.maxThreadsPerBlock, 128);
    EXPECT(attributes.numRegs > 0 && attributes.ptxVersion >= 50);
    const char *name;
    CHECK(cudaFuncGetName(&name, with_static_shared));
    EXPECT(strstr(name, "with_static_shared"));
}

CASE(occupancy_falls_as_blocks_need_more) {
    int light, heavy, flagged, grid, block;
    CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&light, (const void *)reverse, 64, 0));
    CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&heavy, reverse, 64, 48 << 10));
    CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(&flagged, reverse, 64, 0, 0));
    EXPECT(1 <= heavy && heavy < light && flagged == light);
    EXPECT(light * 64 <= attribute(cudaDevAttrMaxThreadsPerMultiProcessor));

    size_t for_few, for_many;
    CHECK(cudaOccupancyAvailableDynamicSMemPerBlock(&for_few, reverse, 2, 64));
    CHECK(cudaOccupancyAvailableDynamicSMemPerBlock(&for_many, reverse, 8, 64));
    EXPECT(0 < for_many && for_many < for_few);
    CHECK(cudaOccupancyMaxPotentialBlockSize(&grid, &block, with_static_shared));
    EXPECT(grid >= 1 && block >= 32 && block <= 128);
}

CASE(cluster_occupancy_follows_the_devices_support) {
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t config = {dim3(8), dim3(32), 0, 0, &cluster, 1};
    int size = 0, clusters = 0;
    cudaError_t sized = cudaOccupancyMaxPotentialClusterSize(&size, count_threads, &config);
    cudaError_t counted = cudaOccupancyMaxActiveClusters(&clusters, count_threads, &config);
    bool has_clusters = attribute(cudaDevAttrClusterLaunch);
    EXPECT_EQ(sized == cudaSuccess && size >= 2, has_clusters);
    EXPECT_EQ(counted == cudaSuccess && clusters >= 1, has_clusters);
}

CASE(a_cooperative_grid_meets_at_its_barrier) {
    int *count = on_device(), *seen = on_device();
    void *args[] = {&count, &seen};
    CHECK(cudaLaunchCooperativeKernel((const void *)count_then_read, 2, 32, args, 0, 0));
    EXPECT_EQ(fetch(seen), 64 * 64);

    cudaLaunchAttribute cooperative = {};
    cooperative.id = cudaLaunchAttributeCooperative;
    cooperative.val.cooperative = 1;
    cudaLaunchConfig_t config = {dim3(2), dim3(32), 0, 0, &cooperative, 1};
    CHECK(cudaLaunchKernelEx(&config, count_then_read, count, seen));
    EXPECT_EQ(fetch(seen), 64 * 64 + 64 * 128);
    EXPECT_ERROR(
        cudaErrorCooperativeLaunchTooLarge,
        cudaLaunchCooperativeKernel((const void *)count_then_read, 1 << 20, 32, args, 0, 0));
}

CASE(variables_are_read_and_written_by_symbol) {
    int *value = pinned(), *address;
    cudaStream_t stream = new_stream();
    *value = 30;
    CHECK(cudaMemcpyToSymbol(table, value, sizeof(int), 2 * sizeof(int)));
    CHECK(cudaMemcpyToSymbolAsync(table, value, sizeof(int), 0, cudaMemcpyDefault, stream));
    sum_table<<<1, 1, 0, stream>>>();
    CHECK(cudaMemcpyFromSymbolAsync(value, total, sizeof(int), 0, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));
    EXPECT_EQ(*value, 66);

    size_t size;
    CHECK(cudaGetSymbolAddress((void **)&address, total));
    CHECK(cudaGetSymbolSize(&size, table));
    EXPECT(fetch(address) == 66 && size == sizeof table);
    CHECK(cudaMemcpyFromSymbol(address, table, 4, 12, cudaMemcpyDeviceToDevice));
    EXPECT_EQ(fetch(address), 4);
}

CASE(symbols_are_checked) {
    int values[5] = {};
    size_t size;
    EXPECT_ERROR(cudaErrorInvalidSymbol, cudaGetSymbolSize(&size, values));
    EXPECT_ERROR(cudaErrorInvalidSymbol, cudaMemcpyToSymbol("table", values, 4));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemcpyToSymbol(table, values, sizeof values));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaMemcpyFromSymbol(values, table, 8, 12));
    EXPECT_ERROR(cudaErrorInvalidMemcpyDirection,
                 cudaMemcpyToSymbol(table, values, 4, 0, cudaMemcpyDeviceToHost));
}

CASE(a_managed_variable_is_one_for_the_host_and_all_devices) {
    EXPECT_EQ(shared_count, 5);
    shared_count = 10;
    int devices = device_count(), value;
    for (int device = 0; device < devices; device++) {
        CHECK(cudaSetDevice(device));
        bump_shared_count<<<1, 3>>>();
        CHECK(cudaDeviceSynchronize());
    }
    EXPECT_EQ(shared_count, 10 + 3 * devices);
    CHECK(cudaMemcpyFromSymbol(&value, shared_count, sizeof value));
    EXPECT_EQ(value, shared_count);
}

CASE(kernels_pass_between_the_runtime_and_the_driver) {
    int *number = on_device(), digit = 1;
    void *args[] = {&number, &digit};
    cudaKernel_t kernel;
    cudaFunction_t function;
    CHECK(cudaGetKernel(&kernel, append));
    CHECK(cudaGetFuncBySymbol(&function, (const void *)append));
    CHECK(cudaLaunchKernel((const void *)kernel, 1, 1, args, 0, 0));
    digit = 2;
    CHECK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, args, nullptr));
    digit = 3;
    CHECK(cuLaunchKernel((CUfunction)kernel, 1, 1, 1, 1, 1, 1, 0, 0, args, nullptr));
    EXPECT_EQ(fetch(number), 123);
}

CASE(a_library_gives_its_kernels_and_variables) {
    cudaLibrary_t library;
    cudaKernel_t scale, count_launch, all[2];
    CHECK(cudaLibraryLoadData(&library, library_ptx, nullptr, nullptr, 0, nullptr, nullptr, 0));
    CHECK(cudaLibraryGetKernel(&scale, library, "scale"));
    CHECK(cudaLibraryGetKernel(&count_launch, library, "count_launch"));
    EXPECT_ERROR(cudaErrorSymbolNotFound, cudaLibraryGetKernel(all, library, "absent"));
    unsigned count;
    CHECK(cudaLibraryGetKernelCount(&count, library));
    EXPECT_EQ(count, 2);
    CHECK(cudaLibraryEnumerateKernels(all, 2, library));
    EXPECT(all[0] != all[1] && (all[0] == scale || all[1] == scale));

    int *factor, *launches;
    size_t size;
    CHECK(cudaLibraryGetGlobal((void **)&factor, &size, library, "factor"));
    CHECK(cudaLibraryGetManaged((void **)&launches, nullptr, library, "launches"));
    void *args[] = {&factor}, *unified;
    CHECK(cudaLaunchKernel((const void *)scale, 1, 1, args, 0, 0));
    CHECK(cudaLaunchKernel((const void *)count_launch, 1, 1, nullptr, 0, 0));
    CHECK(cudaDeviceSynchronize());
    EXPECT(fetch(factor) == 9 && size == sizeof(int) && *launches == 41);
    EXPECT(cudaLibraryGetUnifiedFunction(&unified, library, "absent") != cudaSuccess);

    cudaFuncAttributes attributes;
    CHECK(cudaKernelSetAttributeForDevice(scale, cudaFuncAttributeMaxDynamicSharedMemorySize, 512,
                                          0));
    CHECK(cudaFuncGetAttributes(&attributes, (const void *)scale));
    EXPECT_EQ(attributes.maxDynamicSharedSizeBytes, 512);
    CHECK(cudaLibraryUnload(library));
}

CASE(a_library_loads_from_a_file) {
    char path[] = "/tmp/library-XXXXXX";
    int file = mkstemp(path);
    EXPECT_EQ(write(file, library_ptx, strlen(library_ptx)), strlen(library_ptx));
    cudaLibrary_t library;
    int *factor;
    CHECK(cudaLibraryLoadFromFile(&library, path, nullptr, nullptr, 0, nullptr, nullptr, 0));
    CHECK(cudaLibraryGetGlobal((void **)&factor, nullptr, library, "factor"));
    EXPECT_EQ(fetch(factor), 3);
    unlink(path);
    EXPECT_ERROR(cudaErrorFileNotFound,
                 cudaLibraryLoadFromFile(&library, path, nullptr, nullptr, 0, nullptr, nullptr, 0));
}

// What `work` writes to one of the standard streams.
template <class Work> static std::string written_to(FILE *stream, Work work) {
    FILE *file = tmpfile();
    int saved = dup(fileno(stream));
    fflush(stream);
    dup2(fileno(file), fileno(stream));
    work();
    fflush(stream);
    dup2(saved, fileno(stream));
    char text[4096];
    rewind(file);
    return std::string(text, fread(text, 1, sizeof text, file));
}

CASE(device_printf_arrives_by_the_next_synchronization) {
    int *number = on_device();
    std::string text = written_to(stdout, [=] {
        printf("before\n");
        say<<<1, 1>>>(1);
        say<<<1, 1>>>(2);
        CHECK(cudaDeviceSynchronize());
        printf("between\n");
        say<<<1, 1>>>(3);
        fetch(number);
        printf("after\n");
    });
    if (text != "before\nkernel 1 speaks\nkernel 2 speaks\nbetween\nkernel 3 speaks\nafter\n")
        FAIL("the output is:\n%s", text.c_str());
}

CASE(a_failed_assert_is_printed_and_ends_the_context) {
    insist<<<1, 1>>>(42);
    CHECK(cudaDeviceSynchronize());
    cudaError_t error;
    std::string text = written_to(stderr, [&] {
        insist<<<1, 1>>>(41);
        error = cudaDeviceSynchronize();
    });
    EXPECT_ERROR(cudaErrorAssert, error);
    EXPECT(text.find("Assertion `number == 42` failed") != std::string::npos);
    EXPECT_ERROR(cudaErrorAssert, cudaDeviceSynchronize());
}
