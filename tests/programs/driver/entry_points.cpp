// Finding functions by name, version and flags; error names; and what works before cuInit.
#include <dlfcn.h>

#include "support.h"

static void *exported(const char *symbol) {
    void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol);
    if (!found) FAIL("%s is not exported", symbol);
    return found;
}

CASE(a_name_and_a_version_select_a_symbol) {
    static const struct {
        const char *name;
        int version;
        const char *symbol;
    } choices[] = {
        {"cuInit", 2000, "cuInit"},
        {"cuMemAlloc", 3020, "cuMemAlloc_v2"},
        {"cuMemAlloc", 12000, "cuMemAlloc_v2"},
        {"cuCtxCreate", 11030, "cuCtxCreate_v2"},
        {"cuCtxCreate", 11040, "cuCtxCreate_v3"},
        {"cuCtxCreate", 12050, "cuCtxCreate_v4"},
        {"cuGetProcAddress", 11030, "cuGetProcAddress"},
        {"cuGetProcAddress", 12000, "cuGetProcAddress_v2"},
        {"cuGraphAddKernelNode", 11080, "cuGraphAddKernelNode"},
        {"cuGraphAddKernelNode", 12000, "cuGraphAddKernelNode_v2"},
        {"cuStreamGetCaptureInfo", 11030, "cuStreamGetCaptureInfo_v2"},
        {"cuStreamGetCaptureInfo", 12030, "cuStreamGetCaptureInfo_v3"},
        {"cuCtxSynchronize", 12090, "cuCtxSynchronize"},
        {"cuCtxSynchronize", 13000, "cuCtxSynchronize_v2"},
        {"cuCtxGetDevice", 13000, "cuCtxGetDevice_v2"},
    };
    for (auto &choice : choices)
        if (find_function(choice.name, choice.version) != exported(choice.symbol))
            FAIL("%s in %d is not %s", choice.name, choice.version, choice.symbol);
}

CASE(flags_select_the_default_stream) {
    const auto legacy = CU_GET_PROC_ADDRESS_LEGACY_STREAM;
    const auto per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    EXPECT_EQ(find_function("cuLaunchKernel", 12000), exported("cuLaunchKernel"));
    EXPECT_EQ(find_function("cuLaunchKernel", 12000, legacy), exported("cuLaunchKernel"));
    EXPECT_EQ(find_function("cuLaunchKernel", 12000, per_thread), exported("cuLaunchKernel_ptsz"));
    EXPECT_EQ(find_function("cuMemcpyHtoD", 12000, per_thread), exported("cuMemcpyHtoD_v2_ptds"));
    EXPECT_EQ(find_function("cuMemAlloc", 12000, per_thread), exported("cuMemAlloc_v2"));
}

CASE(a_failed_search_succeeds_with_null_and_says_why) {
    void *found = &found;
    CUdriverProcAddressQueryResult why;
    CHECK(cuGetProcAddress("cuNoSuchFunction", &found, 12000, 0, &why));
    EXPECT(!found && why == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    found = &found;
    CHECK(cuGetProcAddress("cuMemAllocAsync", &found, 11000, 0, &why));
    EXPECT(!found && why == CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
    CHECK(cuGetProcAddress("cuMemAllocAsync", &found, 11020, 0, &why));
    EXPECT(found && why == CU_GET_PROC_ADDRESS_SUCCESS);
}

CASE(a_version_above_the_drivers_is_refused) {
    int version;
    void *found;
    CHECK(cuDriverGetVersion(&version));
    EXPECT(version >= 12000);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuGetProcAddress("cuInit", &found, version + 1000, 0, nullptr));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuDriverGetVersion(nullptr));
}

CASE(the_search_has_a_form_with_four_arguments) {
    void *found = nullptr;
    CHECK(call_version("cuGetProcAddress", 11030, "cuInit", &found, 11030, cuuint64_t{0}));
    EXPECT_EQ(found, exported("cuInit"));
}

CASE(errors_have_names_and_descriptions) {
    const char *text;
    CHECK(cuGetErrorName(CUDA_SUCCESS, &text));
    EXPECT(strcmp(text, "CUDA_SUCCESS") == 0);
    CHECK(cuGetErrorName(CUDA_ERROR_ILLEGAL_ADDRESS, &text));
    EXPECT(strcmp(text, "CUDA_ERROR_ILLEGAL_ADDRESS") == 0);
    CHECK(cuGetErrorString(CUDA_ERROR_OUT_OF_MEMORY, &text));
    EXPECT(strstr(text, "memory"));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuGetErrorName((CUresult)998, &text));
    EXPECT(!text);
    text = "";
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuGetErrorString((CUresult)998, &text));
    EXPECT(!text);
}

CASE(calls_fail_until_initialization) {
    int count;
    CUdeviceptr address;
    CUstream stream;
    EXPECT_ERROR(CUDA_ERROR_NOT_INITIALIZED, cuDeviceGetCount(&count));
    EXPECT_ERROR(CUDA_ERROR_NOT_INITIALIZED, cuDeviceGet(&device, 0));
    EXPECT_ERROR(CUDA_ERROR_NOT_INITIALIZED, cuMemAlloc(&address, 16));
    EXPECT_ERROR(CUDA_ERROR_NOT_INITIALIZED, cuStreamCreate(&stream, 0));
    EXPECT_ERROR(CUDA_ERROR_NOT_INITIALIZED, cuCtxSynchronize());
    in_parallel(4, [](int) {
        CHECK(cuInit(0));
        EXPECT(device_count() > 0);
    });
    CHECK(cuInit(0));
}

CASE(initialization_takes_no_flags) { EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuInit(0x1000)); }

CASE(failed_calls_are_logged) {
    static int messages;
    CUlogsCallbackHandle handle;
    CUlogIterator position, for_file;
    CUdeviceptr memory;
    char text[25600], filed[25600] = {}, path[] = "log-XXXXXX";
    size_t size = sizeof text;
    auto count = [](void *counter, CUlogLevel, char *message, size_t length) {
        EXPECT(length > 0 && message[0]);
        ++*(int *)counter;
    };
    start();
    CHECK(cuLogsCurrent(&position, 0));
    CHECK(cuLogsRegisterCallback(count, &messages, &handle));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemAlloc(&memory, 0));
    CHECK(cuLogsUnregisterCallback(handle));
    int heard = messages, file = mkstemp(path);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemAlloc(&memory, 0));
    EXPECT(heard > 0 && messages == heard);

    for_file = position;
    CHECK(cuLogsDumpToFile(&for_file, path, 0));
    unlink(path);
    CHECK(cuLogsDumpToMemory(&position, text, &size, 0));
    EXPECT(size == strlen(text) && strstr(text, "cuMemAlloc"));
    EXPECT(read(file, filed, sizeof filed - 1) > 0 && strstr(filed, "cuMemAlloc"));
    CHECK(cuLogsDumpToMemory(&position, text, &size, 0));
    EXPECT_EQ(size, 0);
}
