// Modules, libraries and the linker.
#include "support.h"

#define PREAMBLE ".version 7.0\n.target sm_70\n.address_size 64\n"

// step(): counter = counter * 10 + digits[1], and `shared` follows it.
static const char variables_ptx[] = PREAMBLE R"(
.visible .global .align 4 .u32 counter = 1;
.visible .const .align 4 .u32 digits[3] = {9, 2, 9};
.visible .global .attribute(.managed) .align 4 .u32 shared = 7;

.visible .entry step()
{
    .reg .b32 %r<4>;
    ld.global.u32 %r1, [counter];
    ld.const.u32 %r2, [digits+4];
    mad.lo.u32 %r1, %r1, 10, %r2;
    st.global.u32 [counter], %r1;
    ld.global.u32 %r3, [shared];
    mad.lo.u32 %r3, %r3, 10, %r2;
    st.global.u32 [shared], %r3;
    ret;
}
)";

// call(word): *word = triple(*word), where another input defines triple.
static const char caller_ptx[] = PREAMBLE R"(
.extern .func (.param .b32 result) triple(.param .b32 value);

.visible .entry call(.param .u64 word)
{
    .reg .b32 %r<2>;
    .reg .b64 %rd<2>;
    ld.param.u64 %rd1, [word];
    ld.global.u32 %r1, [%rd1];
    {
        .param .b32 argument;
        .param .b32 returned;
        st.param.b32 [argument], %r1;
        call.uni (returned), triple, (argument);
        ld.param.b32 %r1, [returned];
    }
    st.global.u32 [%rd1], %r1;
    ret;
}
)";

static const char callee_ptx[] = PREAMBLE R"(
.visible .func (.param .b32 result) triple(.param .b32 value)
{
    .reg .b32 %r<2>;
    ld.param.b32 %r1, [value];
    mul.lo.u32 %r1, %r1, 3;
    st.param.b32 [result], %r1;
    ret;
}
)";

static const char broken_ptx[] = PREAMBLE ".visible .entry broken()\n{\n    frobnicate;\n}\n";

struct TemporaryFile {
    char path[16] = "image-XXXXXX";

    explicit TemporaryFile(const char *text) {
        int file = mkstemp(path);
        EXPECT_EQ(write(file, text, strlen(text)), strlen(text));
        close(file);
    }
    ~TemporaryFile() { unlink(path); }
};

// The options that ask for a log of errors of at most `size` bytes, and for the time taken.
struct Log {
    char text[1024];
    CUjit_option options[3] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
                               CU_JIT_WALL_TIME};
    void *values[3];

    explicit Log(size_t size = sizeof text) : values{text, (void *)size, (void *)-1} {
        memset(text, '#', sizeof text);
    }
    size_t filled() const { return (unsigned)(size_t)values[1]; }
};

static CUdeviceptr global_in(CUmodule owner, const char *name, size_t expected_size = 4) {
    CUdeviceptr address;
    size_t size;
    CHECK(cuModuleGetGlobal(&address, &size, owner, name));
    EXPECT_EQ(size, expected_size);
    return address;
}

CASE(each_load_has_variables_of_its_own) {
    start();
    TemporaryFile file(variables_ptx);
    CUmodule loaded[4];
    Log log;
    char *scratch = strdup(variables_ptx);
    CHECK(cuModuleLoadData(&loaded[0], scratch));
    memset(scratch, 0, sizeof variables_ptx);
    CHECK(cuModuleLoadDataEx(&loaded[1], variables_ptx, 3, log.options, log.values));
    EXPECT(log.filled() <= 1 && log.values[2] != (void *)-1);
    CHECK(cuModuleLoad(&loaded[2], file.path));
    CHECK(cuModuleLoadFatBinary(&loaded[3], variables_ptx));
    for (uint32_t i = 0; i < 4; i++) {
        CUfunction step = function_in(loaded[i], "step");
        CHECK(launch_one(step, nullptr));
        CHECK(cuMemcpyHtoD(global_in(loaded[i], "digits", 12) + 4, &i, 4));
        CHECK(launch_one(step, nullptr));
        EXPECT_EQ(value_at(global_in(loaded[i], "counter")), 120 + i);
        CHECK(cuModuleUnload(loaded[i]));
    }
}

CASE(the_host_reaches_a_modules_managed_variable) {
    start();
    REQUIRE(MANAGED_MEMORY);
    CUmodule loaded = load(variables_ptx);
    uint32_t *shared = (uint32_t *)global_in(loaded, "shared");
    EXPECT_EQ(*shared, 7);
    *shared = 4;
    CHECK(launch_one(function_in(loaded, "step"), nullptr));
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(*shared, 42);
}

CASE(a_module_lists_its_functions) {
    start();
    CUfunction functions[4], none;
    CUmodule owner;
    CUmoduleLoadingMode mode = {};
    CUfunctionLoadingState state;
    CUdeviceptr address;
    unsigned count;
    CHECK(cuModuleGetLoadingMode(&mode));
    EXPECT(mode == CU_MODULE_EAGER_LOADING || mode == CU_MODULE_LAZY_LOADING);
    CHECK(cuModuleGetFunctionCount(&count, module));
    EXPECT_EQ(count, 4);
    CHECK(cuModuleEnumerateFunctions(functions, 4, module));
    for (CUfunction function : functions) {
        const char *name;
        CHECK(cuFuncGetName(&name, function));
        CHECK(cuFuncLoad(function));
        CHECK(cuFuncIsLoaded(&state, function));
        CHECK(cuFuncGetModule(&owner, function));
        EXPECT(state == CU_FUNCTION_LOADING_STATE_LOADED && owner == module);
        EXPECT_EQ(function_in(module, name), function);
    }
    EXPECT_ERROR(CUDA_ERROR_NOT_FOUND, cuModuleGetFunction(&none, module, "absent"));
    EXPECT_ERROR(CUDA_ERROR_NOT_FOUND, cuModuleGetGlobal(&address, nullptr, module, "absent"));
}

CASE(a_bad_image_is_refused_with_a_log) {
    start();
    CUmodule loaded;
    Log log, small(8);
    EXPECT_ERROR(CUDA_ERROR_INVALID_PTX,
                 cuModuleLoadDataEx(&loaded, broken_ptx, 3, log.options, log.values));
    EXPECT(log.filled() > 0 && log.filled() < sizeof log.text);
    EXPECT(strstr(log.text, "line 6") && strstr(log.text, "frobnicate"));
    EXPECT_ERROR(CUDA_ERROR_INVALID_PTX,
                 cuModuleLoadDataEx(&loaded, broken_ptx, 2, small.options, small.values));
    EXPECT(small.filled() <= 8 && small.text[0] != '#' && small.text[8] == '#');
    EXPECT_ERROR(CUDA_ERROR_FILE_NOT_FOUND, cuModuleLoad(&loaded, "no/such/file"));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuModuleLoadData(&loaded, nullptr));
    EXPECT(cuModuleLoadData(&loaded, "\x01 is no kind of image") != CUDA_SUCCESS);
    EXPECT(cuModuleLoadData(&loaded, caller_ptx) != CUDA_SUCCESS);
    load(common_ptx);
}

CASE(an_image_may_be_many_megabytes_long) {
    start();
    Bytes image(6 * MiB);
    size_t padding = image.size - sizeof variables_ptx;
    strcpy((char *)image.data, variables_ptx);
    memset(image.data + sizeof variables_ptx - 1, '\n', padding - 100);
    strcat((char *)image.data, ".visible .global .u32 last = 5;\n");
    EXPECT_EQ(value_at(global_in(load((char *)image.data), "last")), 5);
}

CASE(the_linker_joins_data_and_files) {
    start();
    TemporaryFile file(callee_ptx);
    CUjit_option *no_options = nullptr;
    void **no_values = nullptr;
    for (int version : {6050, 5050}) {
        CUlinkState state;
        void *image;
        size_t size = 0;
        CHECK(call_version("cuLinkCreate", version, 0u, no_options, no_values, &state));
        CHECK(call_version("cuLinkAddData", version, state, CU_JIT_INPUT_PTX, caller_ptx,
                           sizeof caller_ptx, "caller", 0u, no_options, no_values));
        CHECK(call_version("cuLinkAddFile", version, state, CU_JIT_INPUT_PTX, file.path, 0u,
                           no_options, no_values));
        CHECK(cuLinkComplete(state, &image, &size));
        Bytes copy(size);
        memcpy(copy.data, image, size);
        CHECK(cuLinkDestroy(state));

        CUdeviceptr word = new_word(14);
        void *arguments[] = {&word};
        CHECK(launch_one(function_in(load((char *)copy.data), "call"), nullptr, arguments));
        EXPECT_EQ(value_at(word), 42);
    }
}

CASE(the_linker_logs_into_the_buffer_that_it_was_created_with) {
    start();
    CUlinkState state;
    Log missing, malformed;
    void *image;
    size_t size;
    CHECK(cuLinkCreate(3, missing.options, missing.values, &state));
    CHECK(cuLinkAddData(state, CU_JIT_INPUT_PTX, (void *)caller_ptx, sizeof caller_ptx, nullptr, 0,
                        nullptr, nullptr));
    EXPECT(cuLinkComplete(state, &image, &size) != CUDA_SUCCESS);
    EXPECT(memmem(missing.text, sizeof missing.text, "triple", 6));
    CHECK(cuLinkDestroy(state));

    CHECK(cuLinkCreate(3, malformed.options, malformed.values, &state));
    EXPECT_ERROR(CUDA_ERROR_FILE_NOT_FOUND,
                 cuLinkAddFile(state, CU_JIT_INPUT_PTX, "no/such/file", 0, nullptr, nullptr));
    EXPECT_ERROR(CUDA_ERROR_INVALID_PTX,
                 cuLinkAddData(state, CU_JIT_INPUT_PTX, (void *)broken_ptx, sizeof broken_ptx,
                               "broken", 0, nullptr, nullptr));
    EXPECT(memmem(malformed.text, sizeof malformed.text, "frobnicate", 10));
    CHECK(cuLinkDestroy(state));
}

static CUlibrary load_library(const char *ptx) {
    CUlibrary library;
    CHECK(cuLibraryLoadData(&library, ptx, nullptr, nullptr, 0, nullptr, nullptr, 0));
    return library;
}

static CUkernel kernel_in(CUlibrary library, const char *name) {
    CUkernel kernel;
    CHECK(cuLibraryGetKernel(&kernel, library, name));
    return kernel;
}

CASE(a_library_needs_no_context_and_has_variables_in_each) {
    CHECK(cuInit(0));
    REQUIRE(MANAGED_MEMORY);
    CUlibrary library = load_library(variables_ptx);
    CUkernel step = kernel_in(library, "step");
    CUfunction previous = nullptr, function;
    CUdeviceptr counter, shared;
    size_t size;
    for (int round = 0; round < 2; round++) {
        CHECK(cuCtxCreate(&context, 0, device));
        CHECK(launch_one((CUfunction)step, nullptr));
        CHECK(cuKernelGetFunction(&function, step));
        CHECK(launch_one(function, nullptr));
        CHECK(cuLibraryGetGlobal(&counter, &size, library, "counter"));
        EXPECT(function != previous && size == 4 && value_at(counter) == 122);
        CHECK(cuLibraryGetModule(&module, library));
        EXPECT(function_in(module, "step") == function && global_in(module, "counter") == counter);
        CHECK(cuCtxSynchronize());
        previous = function;
    }
    // Managed variables are the library's, not a context's.
    CHECK(cuLibraryGetManaged(&shared, &size, library, "shared"));
    EXPECT(size == 4 && *(uint32_t *)shared == 72222);
    EXPECT_ERROR(CUDA_ERROR_NOT_FOUND, cuLibraryGetManaged(&shared, &size, library, "absent"));
    CHECK(cuLibraryUnload(library));
}

CASE(a_librarys_kernels_survive_a_reset) {
    start();
    CUkernel kernel = kernel_in(load_library(common_ptx), "affine");
    for (int round = 0; round < 3; round++) {
        CUdeviceptr word = new_word(1);
        CHECK(cuKernelGetFunction(&affine, kernel));
        append(nullptr, word, 2);
        append(nullptr, word, 3, (CUfunction)kernel);
        EXPECT_EQ(value_at(word), 123);
        CHECK(cuDevicePrimaryCtxReset(device));
        CHECK(cuDevicePrimaryCtxRetain(&context, device));
        CHECK(cuCtxSetCurrent(context));
    }
}

CASE(a_library_lists_and_describes_its_kernels) {
    start();
    TemporaryFile file(common_ptx);
    CUlibrary library, owner;
    CUkernel kernels[4], none;
    unsigned count;
    void *unified;
    CHECK(cuLibraryLoadFromFile(&library, file.path, nullptr, nullptr, 0, nullptr, nullptr, 0));
    CHECK(cuLibraryGetKernelCount(&count, library));
    EXPECT_EQ(count, 4);
    CHECK(cuLibraryEnumerateKernels(kernels, 4, library));
    for (CUkernel each : kernels) {
        const char *name;
        CHECK(cuKernelGetName(&name, each));
        CHECK(cuKernelGetLibrary(&owner, each));
        EXPECT(owner == library && kernel_in(library, name) == each);
    }
    EXPECT_ERROR(CUDA_ERROR_NOT_FOUND, cuLibraryGetKernel(&none, library, "absent"));
    // NVIDIA's driver gives the second for a library that has no unified function at all.
    CUresult absent = cuLibraryGetUnifiedFunction(&unified, library, "absent");
    EXPECT(absent == CUDA_ERROR_NOT_FOUND || absent == CUDA_ERROR_INVALID_VALUE);

    const auto limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    CUkernel kernel = kernel_in(library, "affine");
    CUfunction function;
    size_t offset, size;
    int of_kernel, of_function;
    CHECK(cuKernelGetParamInfo(kernel, 3, &offset, &size));
    EXPECT(offset == 20 && size == 4);
    CHECK(cuKernelSetCacheConfig(kernel, CU_FUNC_CACHE_PREFER_L1, device));
    CHECK(cuKernelSetAttribute(limit, 1024, kernel, device));
    CHECK(cuKernelGetAttribute(&of_kernel, limit, kernel, device));
    CHECK(cuKernelGetFunction(&function, kernel));
    CHECK(cuFuncGetAttribute(&of_function, limit, function));
    EXPECT(of_kernel == 1024 && of_function == 1024);
}
