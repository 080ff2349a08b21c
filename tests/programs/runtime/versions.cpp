// The functions and structures that differ between CUDA 12 and 13. It builds with either.

#include "common.h"

#include <cuda.h>

#include "library.ptx.h"

// CUDA 13 gives the plain names to what CUDA 12 calls _v2 and _v3.
#if CUDART_VERSION >= 13000
#define V2(name) name
#define V3(name) name
#else
#define V2(name) name##_v2
#define V3(name) name##_v3
#endif

// A structure between guards, to show that a call writes all of it and no more.
template <class T> struct Guarded {
    T value;
    unsigned char guard[256];

    Guarded() { memset((void *)this, 0xa5, sizeof *this); }
    ~Guarded() { EXPECT_BYTES(guard, Bytes(sizeof guard, 0xa5).data(), sizeof guard); }
};

CASE(properties_agree_with_attributes) {
    int last = device_count() - 1;
    Guarded<cudaDeviceProp> guarded;
    const cudaDeviceProp &found = guarded.value;
    CHECK(cudaGetDeviceProperties(&guarded.value, last));
    char name[256];
    size_t memory;
    CUuuid uuid;
    CHECK(cuDeviceGetName(name, sizeof name, last));
    CHECK(cuDeviceTotalMem(&memory, last));
    CHECK(cuDeviceGetUuid_v2(&uuid, last));
    EXPECT(!strcmp(found.name, name) && found.totalGlobalMem == memory);
    EXPECT_BYTES(&found.uuid, &uuid, sizeof uuid);
    EXPECT_EQ(found.warpSize, 32);
    EXPECT_EQ(found.major, attribute(cudaDevAttrComputeCapabilityMajor, last));
    EXPECT_EQ(found.maxGridSize[1], attribute(cudaDevAttrMaxGridDimY, last));
    EXPECT_EQ(found.maxTexture3D[2], attribute(cudaDevAttrMaxTexture3DDepth, last));
    EXPECT_EQ(found.multiProcessorCount, attribute(cudaDevAttrMultiProcessorCount, last));
    EXPECT_EQ(found.pciBusID, attribute(cudaDevAttrPciBusId, last));
    EXPECT_EQ(found.sharedMemPerBlockOptin,
              attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, last));
    EXPECT_EQ(found.memoryPoolsSupported, attribute(cudaDevAttrMemoryPoolsSupported, last));
    EXPECT_ERROR(cudaErrorInvalidDevice, cudaGetDeviceProperties(&guarded.value, last + 1));
}

CASE(a_device_is_chosen_by_its_properties) {
    cudaDeviceProp wanted = {};
    wanted.major = attribute(cudaDevAttrComputeCapabilityMajor);
    int chosen = -1;
    CHECK(cudaChooseDevice(&chosen, &wanted));
    EXPECT(attribute(cudaDevAttrComputeCapabilityMajor, chosen) >= wanted.major);
    EXPECT_ERROR(cudaErrorInvalidValue, cudaChooseDevice(&chosen, nullptr));
}

CASE(results_stay_within_their_structures) {
    Guarded<cudaPointerAttributes> pointer;
    CHECK(cudaPointerGetAttributes(&pointer.value, on_device()));
    EXPECT_EQ(pointer.value.type, cudaMemoryTypeDevice);

    cudaResourceDesc resource = {};
    cudaChannelFormatDesc format = cudaCreateChannelDesc<float>();
    CHECK(cudaMallocArray(&resource.res.array.array, &format, 8, 4, cudaArraySurfaceLoadStore));
    cudaTextureDesc sampling = {};
    cudaResourceViewDesc view = {};
    view.format = cudaResViewFormatFloat1;
    view.width = 8;
    view.height = 4;
    cudaTextureObject_t texture;
    cudaSurfaceObject_t surface;
    CHECK(cudaCreateTextureObject(&texture, &resource, &sampling, &view));
    CHECK(cudaCreateSurfaceObject(&surface, &resource));
    Guarded<cudaResourceDesc> of_texture, of_surface;
    Guarded<cudaResourceViewDesc> found_view;
    CHECK(cudaGetTextureObjectResourceDesc(&of_texture.value, texture));
    CHECK(cudaGetSurfaceObjectResourceDesc(&of_surface.value, surface));
    CHECK(cudaGetTextureObjectResourceViewDesc(&found_view.value, texture));
    EXPECT_EQ(of_texture.value.res.array.array, resource.res.array.array);
    EXPECT_EQ(of_surface.value.res.array.array, resource.res.array.array);
    EXPECT_EQ(found_view.value.height, 4);
}

CASE(entry_points_match_the_runtimes_version) {
    int version, driver_version;
    void *implied, *named;
    CHECK(cudaRuntimeGetVersion(&version));
    CHECK(cudaDriverGetVersion(&driver_version));
    EXPECT_EQ(version / 1000, CUDART_VERSION / 1000);
    if (driver_version < version) SKIP("the driver is older than the runtime");
    CHECK(cudaGetDriverEntryPoint("cuCtxSynchronize", &implied, 0));
    CHECK(cudaGetDriverEntryPointByVersion("cuCtxSynchronize", &named, version, 0));
    EXPECT(implied && implied == named);
}

static int range_attribute(cudaMemRangeAttribute which, void *start, size_t size) {
    int value;
    CHECK(cudaMemRangeGetAttribute(&value, sizeof value, which, start, size));
    return value;
}

static int *managed_page() {
    if (!attribute(cudaDevAttrConcurrentManagedAccess)) SKIP("managed memory takes no hints");
    int *page;
    CHECK(cudaMallocManaged(&page, 4096));
    return page;
}

CASE(advice_and_prefetches_are_remembered) {
    int *page = managed_page();
    *page = 11;
    CHECK(V2(cudaMemAdvise)(page, 4096, cudaMemAdviseSetPreferredLocation, device_location()));
    CHECK(V2(cudaMemPrefetchAsync)(page, 4096, device_location(), 0, 0));
    CHECK(cudaDeviceSynchronize());
    int preferred = -9, mostly_read = -9;
    void *values[] = {&preferred, &mostly_read};
    size_t sizes[] = {4, 4};
    cudaMemRangeAttribute which[] = {cudaMemRangeAttributePreferredLocation,
                                     cudaMemRangeAttributeReadMostly};
    CHECK(cudaMemRangeGetAttributes(values, sizes, which, 2, page, 4096));
    EXPECT(preferred == 0 && mostly_read == 0 && *page == 11);
    EXPECT_EQ(range_attribute(cudaMemRangeAttributeLastPrefetchLocation, page, 4096), 0);
}

CASE(a_batch_does_each_of_its_copies) {
    Bytes first = pattern(100, 1), second = pattern(60, 2);
    unsigned char *target = on_device<unsigned char>(160), *rows = on_device<unsigned char>(160);
    void *destinations[] = {target, target + 100}, *sources[] = {first.data(), upload(second)};
    size_t sizes[] = {100, 60}, from_the_start = 0;
    cudaMemcpyAttributes attributes = {};
    attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;

    cudaMemcpy3DBatchOp box = {};
    box.src.type = box.dst.type = cudaMemcpyOperandTypePointer;
    box.src.op.ptr = {target, 80, 0, {}};
    box.dst.op.ptr = {rows, 0, 0, {}};
    box.extent = {30, 2, 1};
    box.srcAccessOrder = cudaMemcpySrcAccessOrderStream;

    cudaStream_t stream = new_stream();
#if CUDART_VERSION >= 13000
    CHECK(cudaMemcpyBatchAsync(destinations, sources, sizes, 2, &attributes, &from_the_start, 1,
                               stream));
    CHECK(cudaMemcpy3DBatchAsync(1, &box, 0, stream));
#else
    size_t failed;
    CHECK(cudaMemcpyBatchAsync(destinations, sources, sizes, 2, &attributes, &from_the_start, 1,
                               &failed, stream));
    CHECK(cudaMemcpy3DBatchAsync(1, &box, &failed, 0, stream));
#endif
    CHECK(cudaStreamSynchronize(stream));
    first.insert(first.end(), second.begin(), second.end());
    EXPECT(fetch_bytes(target, 160) == first);
    EXPECT_BYTES(fetch_bytes(rows, 30).data(), &first[0], 30);
    EXPECT_BYTES(fetch_bytes(rows + 30, 30).data(), &first[80], 30);
}

static cudaGraphNode_t add_any(cudaGraph_t graph, cudaGraphNode_t after,
                               cudaGraphNodeParams &params) {
    cudaGraphNode_t node;
    CHECK(V2(cudaGraphAddNode)(&node, graph, after ? &after : nullptr, nullptr, after ? 1 : 0,
                               &params));
    return node;
}

static cudaGraphNode_t add_empty(cudaGraph_t graph) {
    cudaGraphNode_t node;
    CHECK(cudaGraphAddEmptyNode(&node, graph, nullptr, 0));
    return node;
}

CASE(nodes_of_any_kind_are_added_through_one_structure) {
    cudaLibrary_t library;
    cudaKernel_t scale;
    CHECK(cudaLibraryLoadData(&library, library_ptx, nullptr, nullptr, 0, nullptr, nullptr, 0));
    CHECK(cudaLibraryGetKernel(&scale, library, "scale"));
    int *result = pinned();
    cudaGraph_t graph = new_graph();
    cudaGraphNodeParams alloc = {}, fill = {}, kernel = {}, copy = {};

    alloc.type = cudaGraphNodeTypeMemAlloc;
    alloc.alloc.poolProps.allocType = cudaMemAllocationTypePinned;
    alloc.alloc.poolProps.location = device_location();
    alloc.alloc.bytesize = 4;
    cudaGraphNode_t last = add_any(graph, nullptr, alloc);
    void *number = alloc.alloc.dptr, *args[] = {&number};

    fill.type = cudaGraphNodeTypeMemset;
    fill.memset = {number, 0, 14, 4, 1, 1};
    last = add_any(graph, last, fill);
    kernel.type = cudaGraphNodeTypeKernel;
    kernel.kernel = {scale, 1, 1, 0, args, nullptr};
    last = add_any(graph, last, kernel);
    copy.type = cudaGraphNodeTypeMemcpy;
    copy.memcpy.copyParams = {nullptr, {}, {number, 4, 4, 1}, nullptr,
                              {}, {result, 4, 4, 1}, {4, 1, 1}, cudaMemcpyDeviceToHost};
    add_any(graph, last, copy);
    run(graph);
    EXPECT_EQ(*result, 42);
}

CASE(edges_are_added_listed_and_removed_with_their_data) {
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t first = add_empty(graph), second = add_empty(graph), from, to;
    cudaGraphEdgeData plain = {}, found;
    size_t count = 1;
    CHECK(V2(cudaGraphAddDependencies)(graph, &first, &second, &plain, 1));
    EXPECT_ERROR(cudaErrorInvalidValue,
                 V2(cudaGraphAddDependencies)(graph, &first, &second, &plain, 1));
    CHECK(V2(cudaGraphGetEdges)(graph, &from, &to, &found, &count));
    EXPECT(count == 1 && from == first && to == second && found.type == plain.type);
    CHECK(V2(cudaGraphNodeGetDependencies)(second, &to, &found, &count));
    CHECK(V2(cudaGraphNodeGetDependentNodes)(first, &from, &found, &count));
    EXPECT(to == first && from == second);
    CHECK(V2(cudaGraphRemoveDependencies)(graph, &first, &second, &plain, 1));
    CHECK(V2(cudaGraphGetEdges)(graph, nullptr, nullptr, nullptr, &count));
    EXPECT_EQ(count, 0);
}

CASE(a_captures_dependencies_are_set_and_read_with_their_data) {
    cudaStream_t stream = new_stream();
    cudaStreamCaptureStatus status;
    cudaGraph_t graph, ended;
    const cudaGraphNode_t *nodes;
    const cudaGraphEdgeData *edges;
    size_t count;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(V3(cudaStreamGetCaptureInfo)(stream, &status, nullptr, &graph, &nodes, &edges, &count));
    EXPECT(status == cudaStreamCaptureStatusActive && count == 0);
    cudaGraphNode_t node = add_empty(graph);
    CHECK(V2(cudaStreamUpdateCaptureDependencies)(stream, &node, nullptr, 1,
                                                  cudaStreamSetCaptureDependencies));
    CHECK(V3(cudaStreamGetCaptureInfo)(stream, &status, nullptr, &graph, &nodes, &edges, &count));
    EXPECT(count == 1 && nodes[0] == node && edges[0].type == cudaGraphDependencyTypeDefault);
    CHECK(cudaStreamEndCapture(stream, &ended));
    EXPECT_EQ(ended, graph);
}

#if CUDART_VERSION >= 13000

CASE(pools_are_named_by_location) {
    cudaMemLocation location = device_location();
    const cudaMemAllocationType kind = cudaMemAllocationTypePinned;
    cudaMemPoolProps properties = {};
    properties.allocType = kind;
    properties.location = location;
    cudaMemPool_t initial, found, own;
    CHECK(cudaDeviceGetDefaultMemPool(&initial, 0));
    CHECK(cudaMemGetDefaultMemPool(&found, &location, kind));
    EXPECT_EQ(found, initial);
    CHECK(cudaMemPoolCreate(&own, &properties));
    CHECK(cudaMemSetMemPool(&location, kind, own));
    CHECK(cudaMemGetMemPool(&found, &location, kind));
    EXPECT_EQ(found, own);
}

CASE(managed_ranges_are_prefetched_and_discarded_in_batches) {
    int *page = managed_page();
    void *starts[] = {page};
    size_t size = 4096, from_the_start = 0;
    cudaMemLocation device = device_location(), host = {cudaMemLocationTypeHost, 0};
    cudaStream_t stream = new_stream();
    auto last_place = [&] {
        CHECK(cudaStreamSynchronize(stream));
        return range_attribute(cudaMemRangeAttributeLastPrefetchLocation, page, size);
    };
    *page = 5;
    CHECK(cudaMemPrefetchBatchAsync(starts, &size, 1, &device, &from_the_start, 1, 0, stream));
    EXPECT(last_place() == 0 && *page == 5);
    CHECK(cudaMemDiscardBatchAsync(starts, &size, 1, 0, stream));
    CHECK(cudaMemDiscardAndPrefetchBatchAsync(starts, &size, 1, &host, &from_the_start, 1, 0,
                                              stream));
    EXPECT_EQ(last_place(), cudaCpuDeviceId);
}

CASE(atomic_capabilities_agree_with_attributes) {
    const cudaAtomicOperation add = cudaAtomicOperationIntegerAdd;
    unsigned capabilities = ~0u;
    CHECK(cudaDeviceGetHostAtomicCapabilities(&capabilities, &add, 1, 0));
    EXPECT(capabilities != ~0u &&
           (capabilities || !attribute(cudaDevAttrHostNativeAtomicSupported)));
    EXPECT_ERROR(cudaErrorInvalidDevice,
                 cudaDeviceGetP2PAtomicCapabilities(&capabilities, &add, 1, 0, 0));
    if (device_count() < 2) return;
    int native;
    capabilities = ~0u;
    CHECK(cudaDeviceGetP2PAttribute(&native, cudaDevP2PAttrNativeAtomicSupported, 0, 1));
    CHECK(cudaDeviceGetP2PAtomicCapabilities(&capabilities, &add, 1, 0, 1));
    EXPECT(capabilities != ~0u && (capabilities || !native));
}

CASE(the_drivers_failed_calls_are_logged) {
    static int messages;
    cudaLogsCallbackHandle handle;
    cudaLogIterator position;
    void *memory;
    char text[25600], path[] = "log-XXXXXX";
    size_t size = sizeof text;
    int file = mkstemp(path);
    CHECK(cudaLogsCurrent(&position, 0));
    CHECK(cudaLogsRegisterCallback([](void *, cudaLogLevel, char *, size_t) { messages++; },
                                   nullptr, &handle));
    EXPECT_ERROR(cudaErrorMemoryAllocation, cudaMalloc(&memory, size_t{1} << 45));
    CHECK(cudaLogsUnregisterCallback(handle));
    CHECK(cudaLogsDumpToFile(nullptr, path, 0));
    unlink(path);
    CHECK(cudaLogsDumpToMemory(&position, text, &size, 0));
    EXPECT(messages > 0 && size > 0 && size == strlen(text) && read(file, text, 1) == 1);
}

#else

CASE(advice_and_prefetches_name_a_device_by_its_ordinal) {
    int *page = managed_page();
    CHECK(cudaMemAdvise(page, 4096, cudaMemAdviseSetReadMostly, 0));
    CHECK(cudaMemPrefetchAsync(page, 4096, cudaCpuDeviceId, 0));
    CHECK(cudaDeviceSynchronize());
    EXPECT_EQ(range_attribute(cudaMemRangeAttributeReadMostly, page, 4096), 1);
    EXPECT_EQ(range_attribute(cudaMemRangeAttributeLastPrefetchLocation, page, 4096),
              cudaCpuDeviceId);
}

CASE(edges_need_no_data) {
    cudaGraph_t graph = new_graph();
    cudaGraphNode_t first = add_empty(graph), second, from, to;
    cudaGraphNodeParams empty = {};
    empty.type = cudaGraphNodeTypeEmpty;
    size_t count = 1;
    CHECK(cudaGraphAddNode(&second, graph, &first, 1, &empty));
    CHECK(cudaGraphNodeGetDependencies(second, &from, &count));
    CHECK(cudaGraphNodeGetDependentNodes(first, &to, &count));
    EXPECT(from == first && to == second);
    CHECK(cudaGraphRemoveDependencies(graph, &first, &second, 1));
    CHECK(cudaGraphAddDependencies(graph, &second, &first, 1));
    CHECK(cudaGraphGetEdges(graph, &from, &to, &count));
    EXPECT(count == 1 && from == second && to == first);

    cudaStream_t stream = new_stream();
    cudaStreamCaptureStatus status;
    const cudaGraphNode_t *nodes;
    CHECK(cudaStreamBeginCaptureToGraph(stream, graph, nullptr, nullptr, 0,
                                        cudaStreamCaptureModeGlobal));
    CHECK(cudaStreamUpdateCaptureDependencies(stream, &first, 1, cudaStreamAddCaptureDependencies));
    CHECK(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &count));
    EXPECT(count == 1 && nodes[0] == first);
    CHECK(cudaStreamEndCapture(stream, &graph));
}

CASE(the_thread_functions_act_on_the_device) {
    size_t heap;
    cudaFuncCache cache;
    CHECK(cudaThreadSetLimit(cudaLimitMallocHeapSize, 32 << 20));
    CHECK(cudaThreadSetCacheConfig(cudaFuncCachePreferL1));
    CHECK(cudaThreadGetLimit(&heap, cudaLimitMallocHeapSize));
    CHECK(cudaThreadGetCacheConfig(&cache));
    EXPECT(heap == 32 << 20 && cache == cudaFuncCachePreferL1);

    int *done = pinned();
    CHECK(
        cudaLaunchHostFunc(new_stream(), [](void *done) { usleep(5000), *(int *)done = 1; }, done));
    CHECK(cudaThreadSynchronize());
    EXPECT_EQ(*done, 1);
    CHECK(cudaThreadExit());
    CHECK(cudaDeviceGetLimit(&heap, cudaLimitMallocHeapSize));
    EXPECT(heap != 32 << 20);
}

CASE(doubles_need_no_converting) {
    double value = 0.1;
    CHECK(cudaSetDoubleForDevice(&value));
    CHECK(cudaSetDoubleForHost(&value));
    EXPECT(value == 0.1);
}

CASE(both_forms_of_elapsed_time_agree) {
    cudaEvent_t start = new_event(), end = new_event();
    float first, second;
    CHECK(cudaEventRecord(start));
    usleep(2000);
    CHECK(cudaEventRecord(end));
    CHECK(cudaEventSynchronize(end));
    CHECK(cudaEventElapsedTime(&first, start, end));
    CHECK(cudaEventElapsedTime_v2(&second, start, end));
    EXPECT(first >= 0 && first == second);
}

#endif
