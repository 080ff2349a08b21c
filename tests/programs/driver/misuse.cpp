// Null, stale, wrong-type and foreign handles, null results, and absurd counts.
// NVIDIA's driver may answer these with a crash.
//
// only through Margay
#include "graphs.h"

// The documented code depends on the call, and is always one of these.
#define EXPECT_REFUSED(...) expect_refused(__LINE__, #__VA_ARGS__, __VA_ARGS__)

static void expect_refused(int line, const char *call, CUresult result) {
    if (result != CUDA_ERROR_INVALID_VALUE && result != CUDA_ERROR_INVALID_HANDLE)
        check_fail(__FILE__, line, "%s returned %d", call, result);
}

static void expect_unharmed() {
    CUdeviceptr word = new_word(1);
    append(nullptr, word, 2);
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(value_at(word), 12);
}

// Values that are no live handle of the kind: a stale one, another kind's, and other numbers.
template <class Handle, class Check>
static void with_bad(Handle stale, void *other_kind, Check check) {
    static char host_memory[4096];
    for (void *bad : {(void *)stale, other_kind, (void *)host_memory, (void *)allocate(64),
                      (void *)0x1234, (void *)-1})
        check((Handle)bad);
    expect_unharmed();
}

CASE(bad_streams) {
    start();
    CUstream stale = new_stream();
    CUevent event = new_event();
    CUdeviceptr word = new_word(0);
    uint32_t *host = pinned(), pageable = 0;
    CHECK(cuStreamWriteValue32(stale, word, 0, 0));
    CHECK(cuStreamDestroy(stale));
    new_stream();
    with_bad(stale, event, [&](CUstream bad) {
        const CUresult error = CUDA_ERROR_INVALID_HANDLE;
        EXPECT_ERROR(error, cuStreamQuery(bad));
        EXPECT_ERROR(error, cuStreamSynchronize(bad));
        EXPECT_ERROR(error, cuStreamWaitEvent(bad, event, 0));
        EXPECT_ERROR(error, cuEventRecord(event, bad));
        EXPECT_ERROR(error, Affine{word, word, 1, 1, 1}.launch(bad));
        EXPECT_ERROR(error, cuMemcpyHtoDAsync(word, host, 4, bad));
        EXPECT_ERROR(error, cuMemcpyHtoDAsync(word, &pageable, 4, bad));
        EXPECT_ERROR(error, cuMemsetD32Async(word, 1, 1, bad));
        EXPECT_ERROR(error, cuStreamWriteValue32(bad, word, 0, 0));
        EXPECT_ERROR(error, cuLaunchHostFunc(bad, [](void *) { FAIL("it ran"); }, nullptr));
        EXPECT_ERROR(error, cuStreamBeginCapture(bad, CU_STREAM_CAPTURE_MODE_GLOBAL));
        EXPECT_ERROR(error, cuStreamDestroy(bad));
    });
    for (CUstream builtin : {CUstream{}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD})
        EXPECT_REFUSED(cuStreamDestroy(builtin));
    expect_unharmed();
}

CASE(bad_events) {
    start();
    CUevent stale = new_event(), good = new_event();
    CHECK(cuEventRecord(good, nullptr));
    CHECK(cuEventDestroy(stale));
    new_event();
    auto check = [&](CUevent bad) {
        float elapsed;
        EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuEventRecord(bad, nullptr));
        EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuEventQuery(bad));
        EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuEventSynchronize(bad));
        EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuEventElapsedTime(&elapsed, good, bad));
        EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuStreamWaitEvent(nullptr, bad, 0));
        EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuEventDestroy(bad));
    };
    check(nullptr);
    with_bad(stale, new_stream(), check);
}

CASE(bad_modules_and_functions) {
    start();
    CUmodule unloaded = load(common_ptx);
    CUfunction stale = function_in(unloaded, "nothing"), found;
    CHECK(launch_one(stale, nullptr));
    CHECK(cuFuncSetCacheConfig(stale, CU_FUNC_CACHE_PREFER_L1));
    CHECK(cuModuleUnload(unloaded));
    auto check_function = [](CUfunction bad) {
        int value;
        EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, launch_one(bad, nullptr));
        EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE,
                     cuFuncGetAttribute(&value, CU_FUNC_ATTRIBUTE_NUM_REGS, bad));
        EXPECT_REFUSED(cuFuncSetCacheConfig(bad, CU_FUNC_CACHE_PREFER_L1));
    };
    check_function(nullptr);
    with_bad(stale, module, check_function);
    with_bad(unloaded, affine, [&](CUmodule bad) {
        EXPECT_REFUSED(cuModuleGetFunction(&found, bad, "nothing"));
        EXPECT_REFUSED(cuModuleUnload(bad));
    });
}

CASE(bad_contexts_and_what_they_owned) {
    start();
    CUcontext stale;
    CHECK(cuCtxCreate(&stale, 0, device));
    CUstream stream = new_stream();
    CUevent event = new_event();
    CUfunction function = function_in(load(common_ptx), "nothing");
    CUdeviceptr memory = allocate(4);
    CHECK(cuCtxSetCurrent(context));
    EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, launch_one(function, nullptr));
    EXPECT_ERROR(CUDA_ERROR_INVALID_HANDLE, cuEventRecord(event, nullptr));
    CHECK(cuCtxDestroy(stale));

    EXPECT(cuStreamSynchronize(stream) != CUDA_SUCCESS &&
           cuEventRecord(event, nullptr) != CUDA_SUCCESS);
    EXPECT(launch_one(function, nullptr) != CUDA_SUCCESS);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemsetD32Async(memory, 0, 1, nullptr));
    with_bad(stale, module, [&](CUcontext bad) {
        unsigned version;
        for (CUresult result :
             {cuCtxGetApiVersion(bad, &version), cuCtxDestroy(bad), cuCtxPushCurrent(bad)})
            EXPECT(result == CUDA_ERROR_INVALID_CONTEXT ||
                   result == CUDA_ERROR_CONTEXT_IS_DESTROYED);
    });
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuCtxDestroy(nullptr));
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuCtxDestroy(context));
    expect_unharmed();
}

CASE(bad_graphs_nodes_and_executables) {
    start();
    uint32_t *word = pinned();
    CUgraph graph = new_graph(), live = new_graph();
    CUgraphNode node = add(graph, {word, 1}), added;
    CUgraphExec executable = instantiate(graph), made;
    run(executable);
    CHECK(cuGraphExecDestroy(executable));
    CHECK(cuGraphDestroy(graph));
    with_bad(graph, add(live, {word, 1}), [&](CUgraph bad) {
        EXPECT_REFUSED(cuGraphAddEmptyNode(&added, bad, nullptr, 0));
        EXPECT_REFUSED(cuGraphInstantiate(&made, bad, 0));
        EXPECT_REFUSED(cuGraphDestroy(bad));
    });
    with_bad(node, live, [&](CUgraphNode bad) {
        CUDA_KERNEL_NODE_PARAMS params;
        EXPECT_REFUSED(cuGraphKernelNodeGetParams(bad, &params));
        EXPECT_REFUSED(cuGraphAddEmptyNode(&added, live, &bad, 1));
        EXPECT_REFUSED(cuGraphDestroyNode(bad));
    });
    with_bad(executable, live, [](CUgraphExec bad) {
        EXPECT_REFUSED(cuGraphLaunch(bad, nullptr));
        EXPECT_REFUSED(cuGraphExecDestroy(bad));
    });
    EXPECT(*word == 1 && node_count(live) == 1);
}

CASE(bad_handles_inside_structures) {
    start();
    CUarray array;
    CUDA_ARRAY_DESCRIPTOR shape = {16, 0, CU_AD_FORMAT_FLOAT, 1};
    CHECK(cuArrayCreate(&array, &shape));
    CHECK(cuArrayDestroy(array));
    with_bad(array, module, [](CUarray bad) {
        CUDA_RESOURCE_DESC resource = {};
        CUDA_TEXTURE_DESC sampling = {};
        CUtexObject texture;
        CUgraphNode node;
        resource.resType = CU_RESOURCE_TYPE_ARRAY, resource.res.array.hArray = bad;
        EXPECT_REFUSED(cuTexObjectCreate(&texture, &resource, &sampling, nullptr));
        EXPECT_REFUSED(cuMemcpyHtoAAsync(bad, 0, pinned(), 4, nullptr));
        EXPECT_REFUSED(cuArrayDestroy(bad));
        Append kernel(pinned(), 1);
        kernel.params.func = (CUfunction)bad;
        EXPECT_REFUSED(cuGraphAddKernelNode(&node, new_graph(), nullptr, 0, &kernel.params));
    });
}

CASE(made_up_names_of_shared_memory) {
    start();
    CUdeviceptr address;
    CUevent event;
    CUmemGenericAllocationHandle allocation;
    for (uint64_t seed = 0; seed < 8; seed++) {
        Bytes noise(64, seed);
        EXPECT(cuIpcOpenMemHandle(&address, *(CUipcMemHandle *)noise.data, 1) != CUDA_SUCCESS);
        EXPECT(cuIpcOpenEventHandle(&event, *(CUipcEventHandle *)noise.data) != CUDA_SUCCESS);
    }
    for (intptr_t descriptor : {-1, 0, 1, 3, 4, 5, 999})
        EXPECT(cuMemImportFromShareableHandle(&allocation, (void *)descriptor,
                                              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) !=
               CUDA_SUCCESS);
    EXPECT(cuIpcCloseMemHandle(allocate(4)) != CUDA_SUCCESS);
    expect_unharmed();
}

CASE(null_results_and_inputs) {
    start();
    CUdeviceptr word = new_word(0);
    CUfunction function;
    const CUresult error = CUDA_ERROR_INVALID_VALUE;
    EXPECT_ERROR(error, cuDeviceGet(nullptr, 0));
    EXPECT_ERROR(error, cuDeviceGetCount(nullptr));
    EXPECT_ERROR(error, cuDeviceGetName(nullptr, 10, device));
    EXPECT_ERROR(error, cuDeviceGetAttribute(nullptr, CU_DEVICE_ATTRIBUTE_WARP_SIZE, device));
    EXPECT_ERROR(error, cuDevicePrimaryCtxRetain(nullptr, device));
    EXPECT_ERROR(error, cuCtxCreate(nullptr, 0, device));
    EXPECT_ERROR(error, cuMemAlloc(nullptr, 4));
    EXPECT_ERROR(error, cuMemAllocHost(nullptr, 4));
    EXPECT_ERROR(error, cuMemAllocManaged(nullptr, 4, CU_MEM_ATTACH_GLOBAL));
    EXPECT_ERROR(error, cuMemcpyHtoD(word, nullptr, 4));
    EXPECT_ERROR(error, cuMemcpyDtoH(nullptr, word, 4));
    EXPECT_ERROR(error, cuMemcpy2D(nullptr));
    EXPECT_ERROR(error, cuMemcpy3DAsync(nullptr, nullptr));
    EXPECT_ERROR(error, cuPointerGetAttribute(nullptr, CU_POINTER_ATTRIBUTE_CONTEXT, word));
    EXPECT_ERROR(error, cuStreamCreate(nullptr, 0));
    EXPECT_ERROR(error, cuEventCreate(nullptr, 0));
    EXPECT_ERROR(error, cuLaunchHostFunc(nullptr, nullptr, nullptr));
    EXPECT_ERROR(error, cuLaunchKernelEx(nullptr, affine, nullptr, nullptr));
    EXPECT_ERROR(error, cuModuleLoadData(nullptr, common_ptx));
    EXPECT_ERROR(error, cuModuleGetFunction(&function, module, nullptr));
    EXPECT_ERROR(error, cuModuleGetFunction(nullptr, module, "affine"));
    EXPECT_ERROR(error, cuGraphCreate(nullptr, 0));
    EXPECT_ERROR(error, cuGraphGetNodes(new_graph(), nullptr, nullptr));
    EXPECT_ERROR(error, cuArrayCreate(nullptr, nullptr));
    expect_unharmed();
}

CASE(absurd_sizes) {
    start();
    CUdeviceptr word = new_word(0), address;
    uint32_t *host = pinned();
    void *memory;
    size_t pitch;
    for (size_t size : {size_t{1} << 46, SIZE_MAX / 2, SIZE_MAX - 3, SIZE_MAX}) {
        for (CUresult result :
             {cuMemAlloc(&address, size), cuMemAllocHost(&memory, size),
              cuMemAllocManaged(&address, size, CU_MEM_ATTACH_GLOBAL),
              cuMemAllocAsync(&address, size, nullptr),
              cuMemAllocPitch(&address, &pitch, size, size, 4), cuMemHostRegister(&pitch, size, 0)})
            if (result != CUDA_ERROR_OUT_OF_MEMORY && result != CUDA_ERROR_INVALID_VALUE)
                FAIL("asking for %#zx bytes gave %d", size, result);
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoDAsync(word, host, size, nullptr));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoD(word, &pitch, size));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoH(&pitch, word, size));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoD(word, word, size));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemsetD32(word, 0, size));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemsetD2D8(word, size, 0, 1, size));
    }
    expect_unharmed();
}

CASE(offsets_outside_a_kernels_arguments) {
    start();
    for (int offset : {-4, INT32_MIN, INT32_MAX}) {
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuParamSeti(affine, offset, 0));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuParamSetf(affine, offset, 0));
        EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuParamSetv(affine, offset, &offset, sizeof offset));
    }
    expect_unharmed();
}

CASE(an_address_of_the_program_is_not_a_device_address) {
    start();
    uint32_t untouched = 5, *host = pinned();
    CUdeviceptr address = address_of(&untouched);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoD(address, host, 4));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoH(host, address, 4));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemsetD32(address, 0, 1));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuStreamWriteValue32(nullptr, address, 0, 0));
    expect_unharmed();
    EXPECT(untouched == 5 && *host == 0);
}

CASE(what_is_not_implemented_says_so) {
    start();
    CUgreenCtx green;
    EXPECT_ERROR(CUDA_ERROR_NOT_SUPPORTED, cuGreenCtxCreate(&green, nullptr, device, 0));
    EXPECT_ERROR(CUDA_ERROR_NOT_SUPPORTED, cuLaunchCooperativeKernelMultiDevice(nullptr, 0, 0));
    EXPECT_ERROR(CUDA_ERROR_NOT_SUPPORTED, cuGraphicsUnregisterResource(nullptr));
    expect_unharmed();
}

CASE(an_image_that_declares_an_absurd_length) {
    start();
    CUmodule loaded;
    for (uint64_t payload : {uint64_t{0}, uint64_t{1} << 60, UINT64_MAX}) {
        const uint64_t header[8] = {0x00100001ba55ed50, payload};
        EXPECT(cuModuleLoadData(&loaded, header) != CUDA_SUCCESS);
    }
    expect_unharmed();
}
