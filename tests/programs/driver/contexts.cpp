// Context stacks, primary contexts, and a context's settings.
#include <cudaProfiler.h>

#include "support.h"

static CUcontext new_context(unsigned flags = 0) {
    CUcontext created;
    CHECK(cuCtxCreate(&created, flags, device));
    return created;
}

static bool primary_is_active(unsigned *flags_out = nullptr) {
    unsigned flags;
    int active = -1;
    CHECK(cuDevicePrimaryCtxGetState(device, flags_out ? flags_out : &flags, &active));
    return active;
}

static void expect_working_context() {
    load_common_kernels();
    CUdeviceptr word = new_word(1);
    append(nullptr, word, 2);
    EXPECT_EQ(value_at(word), 12);
}

CASE(contexts_form_a_stack) {
    CHECK(cuInit(0));
    EXPECT_EQ(current_context(), nullptr);
    CUcontext first = new_context(), second = new_context(), popped;
    EXPECT_EQ(current_context(), second);
    CHECK(cuCtxPushCurrent(first));
    CHECK(cuCtxPopCurrent(&popped));
    EXPECT(popped == first && current_context() == second);

    // Setting replaces the top, and null pops it.
    CHECK(cuCtxSetCurrent(first));
    CHECK(cuCtxSetCurrent(nullptr));
    EXPECT_EQ(current_context(), first);
    CHECK(cuCtxPopCurrent(nullptr));
    EXPECT_EQ(current_context(), nullptr);
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuCtxPopCurrent(&popped));
    CHECK(cuCtxSetCurrent(nullptr));

    CHECK(cuCtxPushCurrent(first));
    CHECK(cuCtxPushCurrent(second));
    CHECK(cuCtxDestroy(second));
    EXPECT_EQ(current_context(), first);
    expect_working_context();
}

CASE(calls_need_a_current_context) {
    CUdeviceptr address;
    CUstream stream;
    CUevent event;
    void *host;
    CHECK(cuInit(0));
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuMemAlloc(&address, 16));
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuMemAllocHost(&host, 16));
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuStreamCreate(&stream, 0));
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuEventCreate(&event, 0));
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuModuleLoadData(&module, common_ptx));
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuCtxGetDevice(&device));
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuCtxSynchronize());
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuStreamSynchronize(nullptr));
}

CASE(every_version_creates_a_context) {
    CUcontext created[3];
    unsigned long long ids[3];
    CHECK(cuInit(0));
    CHECK(cuCtxCreate(&created[0], CU_CTX_SCHED_YIELD, device));
    CHECK(cuCtxCreate_v3(&created[1], nullptr, 0, CU_CTX_SCHED_YIELD, device));
    CUctxCreateParams params = {};
    CHECK(cuCtxCreate_v4(&created[2], &params, CU_CTX_SCHED_YIELD, device));
    for (int i = 2; i >= 0; i--) {
        unsigned flags, version;
        unsigned long long own_id;
        EXPECT_EQ(current_context(), created[i]);
        CHECK(cuCtxGetFlags(&flags));
        EXPECT_EQ(flags & CU_CTX_SCHED_MASK, CU_CTX_SCHED_YIELD);
        CHECK(cuCtxGetApiVersion(created[i], &version));
        EXPECT(version >= 3020);
        CHECK(cuCtxGetId(created[i], &ids[i]));
        CHECK(cuCtxGetId(nullptr, &own_id));
        EXPECT_EQ(own_id, ids[i]);
        expect_working_context();
        CHECK(cuCtxDestroy(created[i]));
    }
    EXPECT(ids[0] != ids[1] && ids[1] != ids[2] && ids[0] != ids[2]);
}

CASE(the_older_versions_keep_the_same_stack) {
    CUcontext created, popped;
    CHECK(cuInit(0));
    CHECK(call_version("cuCtxCreate", 2000, &created, 0u, device));
    CHECK(call_version("cuCtxPopCurrent", 2000, &popped));
    EXPECT(popped == created && !current_context());
    CHECK(call_version("cuCtxPushCurrent", 2000, created));
    EXPECT_EQ(current_context(), created);
    CHECK(call_version("cuCtxDestroy", 2000, created));
    EXPECT_EQ(current_context(), nullptr);
}

CASE(cuda_13_names_the_context) {
    start();
    CUdevice owner = -1;
    uint32_t *word = pinned();
    append(new_stream(), address_of(word), 7);
    CHECK(cuCtxSetCurrent(nullptr));
    CHECK(call_version("cuCtxSynchronize", 13000, context));
    EXPECT_EQ(*word, 7);
    CHECK(call_version("cuCtxGetDevice", 13000, &owner, context));
    EXPECT_EQ(owner, device);
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, call_version("cuCtxSynchronize", 13000, CUcontext{}));
}

CASE(the_primary_context_is_counted) {
    CUcontext first, again;
    int owner;
    CHECK(cuInit(0));
    EXPECT(!primary_is_active());
    EXPECT_ERROR(CUDA_ERROR_INVALID_CONTEXT, cuDevicePrimaryCtxRelease(device));
    CHECK(cuDevicePrimaryCtxRetain(&first, device));
    CHECK(cuDevicePrimaryCtxRetain(&again, device));
    EXPECT(first == again && !current_context());
    CHECK(cuCtxPushCurrent(first));
    CUdeviceptr word = new_word(5);
    CHECK(cuDevicePrimaryCtxRelease(device));
    EXPECT(primary_is_active() && value_at(word) == 5);
    CHECK(call_version("cuDevicePrimaryCtxRelease", 7000, device));
    EXPECT(!primary_is_active() && current_context() == first);

    CHECK(cuDevicePrimaryCtxRetain(&again, device));
    CHECK(cuCtxSetCurrent(again));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                 cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, word));
    expect_working_context();
}

CASE(a_reset_frees_everything_and_leaves_the_device_usable) {
    static char registered[100];
    start();
    for (int version : {11000, 7000}) {
        CUdeviceptr memory[] = {new_word(1), address_of(pinned()), address_of(managed())};
        CHECK(cuMemHostRegister(registered, sizeof registered, 0));
        append(new_stream(), memory[0], 2);
        CHECK(call_version("cuDevicePrimaryCtxReset", version, device));
        EXPECT(!primary_is_active());

        CHECK(cuDevicePrimaryCtxRetain(&context, device));
        CHECK(cuCtxSetCurrent(context));
        for (CUdeviceptr gone : memory) {
            unsigned type;
            EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE,
                         cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, gone));
        }
        expect_working_context();
    }
}

CASE(flags_reach_the_primary_context) {
    unsigned flags;
    CHECK(cuInit(0));
    CHECK(call_version("cuDevicePrimaryCtxSetFlags", 7000, device, CU_CTX_SCHED_SPIN));
    EXPECT(!primary_is_active(&flags) && (flags & CU_CTX_SCHED_MASK) == CU_CTX_SCHED_SPIN);
    CHECK(cuDevicePrimaryCtxSetFlags(device, CU_CTX_SCHED_BLOCKING_SYNC));
    start();
    CHECK(cuCtxGetFlags(&flags));
    EXPECT_EQ(flags & CU_CTX_SCHED_MASK, CU_CTX_SCHED_BLOCKING_SYNC);
    CHECK(cuCtxSetFlags(CU_CTX_SCHED_YIELD));
    CHECK(cuCtxGetFlags(&flags));
    EXPECT_EQ(flags & CU_CTX_SCHED_MASK, CU_CTX_SCHED_YIELD);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuDevicePrimaryCtxSetFlags(device, 1u << 30));
}

CASE(a_context_destroyed_elsewhere_stays_current_and_says_so) {
    CUdeviceptr address;
    CHECK(cuInit(0));
    CUcontext doomed = new_context();
    Thread([&] { CHECK(cuCtxDestroy(doomed)); });
    EXPECT_EQ(current_context(), doomed);
    EXPECT_ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED, cuMemAlloc(&address, 16));
    EXPECT_ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED, cuCtxSynchronize());
}

CASE(settings_belong_to_one_context) {
    start();
    size_t value;
    CUfunc_cache cache;
    CUsharedconfig banks;
    for (CUlimit limit :
         {CU_LIMIT_STACK_SIZE, CU_LIMIT_PRINTF_FIFO_SIZE, CU_LIMIT_MALLOC_HEAP_SIZE}) {
        size_t initial;
        CHECK(cuCtxGetLimit(&initial, limit));
        CHECK(cuCtxSetLimit(limit, 2 * initial));
        CHECK(cuCtxGetLimit(&value, limit));
        EXPECT(initial > 0 && value >= 2 * initial);
    }
    CHECK(cuCtxSetCacheConfig(CU_FUNC_CACHE_PREFER_L1));
    CHECK(cuCtxGetCacheConfig(&cache));
    EXPECT_EQ(cache, CU_FUNC_CACHE_PREFER_L1);
    CHECK(cuCtxSetSharedMemConfig(CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE));
    CHECK(cuCtxGetSharedMemConfig(&banks));
    EXPECT_EQ(banks, CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE);

    size_t raised = value;
    new_context();
    CHECK(cuCtxGetLimit(&value, CU_LIMIT_MALLOC_HEAP_SIZE));
    CHECK(cuCtxGetCacheConfig(&cache));
    EXPECT(value < raised && cache == CU_FUNC_CACHE_PREFER_NONE);
}

CASE(hints_to_caches_and_profilers_change_no_result) {
    start();
    CUdeviceptr word = new_word(1);
    CHECK(cuProfilerStart());
    append(nullptr, word, 2);
    CHECK(cuProfilerStop());
    CHECK(cuCtxResetPersistingL2Cache());
    EXPECT_EQ(value_at(word), 12);
}

CASE(a_context_is_limited_to_some_multiprocessors_only_where_supported) {
    int supported = -1;
    CUexecAffinityParam wanted = {CU_EXEC_AFFINITY_TYPE_SM_COUNT, {{1}}}, given = {};
    CHECK(cuInit(0));
    CHECK(cuDeviceGetExecAffinitySupport(&supported, wanted.type, device));
    EXPECT_ERROR(supported ? CUDA_SUCCESS : CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY,
                 cuCtxCreate_v3(&context, &wanted, 1, 0, device));
    if (!supported) new_context();
    CUresult result = cuCtxGetExecAffinity(&given, wanted.type);
    if (result == CUDA_SUCCESS) EXPECT(given.param.smCount.val >= 1);
    else EXPECT(!supported && result == CUDA_ERROR_UNSUPPORTED_EXEC_AFFINITY);
}

CASE(an_event_stands_for_a_whole_context) {
    start();
    CUdeviceptr word = address_of(pinned());
    CUstream stream = new_stream();
    CUevent all_work = new_event();
    CUcontext other = new_context();
    CUfunction others_affine = function_in(load(common_ptx), "affine");
    CUstream others_stream = new_stream();

    CHECK(cuCtxSetCurrent(context));
    Gate gate(stream);
    append(stream, word, 1);
    CHECK(cuCtxRecordEvent(context, all_work));
    CHECK(cuCtxWaitEvent(other, all_work));
    CHECK(cuCtxSetCurrent(other));
    append(others_stream, word, 2, others_affine);
    linger();
    EXPECT_ERROR(CUDA_ERROR_NOT_READY, cuEventQuery(all_work));
    gate.open();
    EXPECT_EQ(word_after(others_stream, word), 12);
}
