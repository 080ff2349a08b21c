// Devices, their contexts, errors, and life beside the driver API.

#include "common.h"

#include <cuda.h>
#include <cuda_profiler_api.h>

#include <thread>

__device__ int initialized = 7;

static bool is_active(int device) {
    unsigned flags;
    int active;
    CHECK(cuDevicePrimaryCtxGetState(device, &flags, &active));
    return active;
}

static int current_device() {
    int device;
    CHECK(cudaGetDevice(&device));
    return device;
}

static CUcontext current_context() {
    CUcontext context;
    CHECK(cuCtxGetCurrent(&context));
    return context;
}

static int read_initialized() {
    int value;
    CHECK(cudaMemcpyFromSymbol(&value, initialized, sizeof value));
    return value;
}

static void launch_works() {
    int *number = on_device();
    append<<<1, 1>>>(number, 4);
    EXPECT_EQ(fetch(number), 4);
}

CASE(errors_have_names_and_descriptions) {
    EXPECT(!strcmp(cudaGetErrorName(cudaSuccess), "cudaSuccess"));
    EXPECT(!strcmp(cudaGetErrorName(cudaErrorInvalidSymbol), "cudaErrorInvalidSymbol"));
    EXPECT(strstr(cudaGetErrorString(cudaErrorMemoryAllocation), "memory"));
    EXPECT(!strcmp(cudaGetErrorName(cudaError_t(998)), "unrecognized error code"));
    EXPECT(!strcmp(cudaGetErrorString(cudaError_t(998)), "unrecognized error code"));
}

CASE(the_last_error_outlives_successes_and_belongs_to_its_thread) {
    EXPECT_ERROR(cudaErrorInvalidDevice, cudaSetDevice(device_count()));
    CHECK(cudaSetDevice(0));
    std::thread([] { CHECK(cudaPeekAtLastError()); }).join();
    EXPECT_ERROR(cudaErrorInvalidDevice, cudaPeekAtLastError());
    EXPECT_ERROR(cudaErrorInvalidDevice, cudaGetLastError());
    CHECK(cudaGetLastError());
}

CASE(a_fault_is_sticky) {
    void *more;
    append<<<1, 1>>>(nullptr, 1);
    EXPECT_ERROR(cudaErrorIllegalAddress, cudaDeviceSynchronize());
    EXPECT_ERROR(cudaErrorIllegalAddress, cudaGetLastError());
    EXPECT_ERROR(cudaErrorIllegalAddress, cudaMalloc(&more, 16));
    EXPECT_ERROR(cudaErrorIllegalAddress, cudaStreamSynchronize(0));
}

CASE(without_a_visible_device_every_call_says_so) {
    int count = 9;
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    EXPECT_ERROR(cudaErrorNoDevice, cudaGetDeviceCount(&count));
    EXPECT_ERROR(cudaErrorNoDevice, cudaFree(nullptr));
}

CASE(versions_are_reported) {
    int runtime, driver, drivers_own;
    CHECK(cudaRuntimeGetVersion(&runtime));
    CHECK(cudaDriverGetVersion(&driver));
    CHECK(cuDriverGetVersion(&drivers_own));
    EXPECT_EQ(runtime / 1000, CUDART_VERSION / 1000);
    EXPECT_EQ(driver, drivers_own);
    EXPECT_ERROR(cudaErrorInvalidValue, cudaDriverGetVersion(nullptr));
}

CASE(a_device_is_found_by_its_bus_id) {
    char id[32];
    int last = device_count() - 1, found;
    CHECK(cudaDeviceGetPCIBusId(id, sizeof id, last));
    CHECK(cudaDeviceGetByPCIBusId(&found, id));
    EXPECT_EQ(found, last);
    EXPECT_ERROR(cudaErrorInvalidDevice,
                 cudaDeviceGetAttribute(&found, cudaDevAttrWarpSize, last + 1));
}

CASE(queries_start_no_context_and_the_first_use_does) {
    cudaDeviceProp properties;
    EXPECT_EQ(current_device(), 0);
    CHECK(cudaGetDeviceProperties(&properties, 0));
    EXPECT(!is_active(0));
    CHECK(cudaFree(nullptr));
    EXPECT(is_active(0));
    CUcontext primary;
    CHECK(cuDevicePrimaryCtxRetain(&primary, 0));
    EXPECT_EQ(current_context(), primary);
}

CASE(each_thread_has_its_own_device) {
    need_two_devices();
    CHECK(cudaSetDevice(1));
    EXPECT(is_active(1) && !is_active(0));
    std::thread([] { EXPECT_EQ(current_device(), 0); }).join();
    EXPECT_EQ(current_device(), 1);
    EXPECT_ERROR(cudaErrorInvalidDevice, cudaSetDevice(-1));
    EXPECT_EQ(current_device(), 1);
}

CASE(each_device_has_its_own_variables) {
    need_two_devices();
    int changed = 8;
    CHECK(cudaMemcpyToSymbol(initialized, &changed, sizeof changed));
    CHECK(cudaSetDevice(1));
    EXPECT_EQ(read_initialized(), 7);
    launch_works();
    CHECK(cudaSetDevice(0));
    EXPECT_EQ(read_initialized(), 8);
}

CASE(valid_devices_set_the_default) {
    int count = device_count(), last = count - 1;
    EXPECT_ERROR(cudaErrorInvalidDevice, cudaSetValidDevices(&count, 1));
    EXPECT_ERROR(cudaErrorInvalidValue, cudaSetValidDevices(nullptr, 1));
    CHECK(cudaSetValidDevices(&last, 1));
    launch_works();
    EXPECT_EQ(current_device(), last);
}

CASE(device_flags_can_be_set_before_and_after_use) {
    unsigned flags;
    CHECK(cudaInitDevice(0, cudaDeviceScheduleYield, cudaInitDeviceFlagsAreValid));
    EXPECT(is_active(0));
    CHECK(cudaGetDeviceFlags(&flags));
    EXPECT_EQ(flags & cudaDeviceScheduleMask, cudaDeviceScheduleYield);
    launch_works();
    CHECK(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync | cudaDeviceMapHost));
    CHECK(cudaGetDeviceFlags(&flags));
    EXPECT_EQ(flags, cudaDeviceScheduleBlockingSync | cudaDeviceMapHost);
    EXPECT_ERROR(cudaErrorInvalidValue, cudaSetDeviceFlags(1u << 20));
}

CASE(settings_are_kept) {
    size_t heap;
    CHECK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 32 << 20));
    CHECK(cudaDeviceGetLimit(&heap, cudaLimitMallocHeapSize));
    EXPECT_EQ(heap, 32 << 20);

    cudaFuncCache cache;
    CHECK(cudaDeviceSetCacheConfig(cudaFuncCachePreferShared));
    CHECK(cudaDeviceGetCacheConfig(&cache));
    EXPECT_EQ(cache, cudaFuncCachePreferShared);

    cudaSharedMemConfig banks;
    CHECK(cudaDeviceSetSharedMemConfig(cudaSharedMemBankSizeFourByte));
    CHECK(cudaDeviceGetSharedMemConfig(&banks));
    EXPECT_EQ(banks, cudaSharedMemBankSizeFourByte);
}

CASE(hints_change_no_result) {
    CHECK(cudaProfilerStart());
    CHECK(cudaCtxResetPersistingL2Cache());
    launch_works();
    CHECK(cudaProfilerStop());
    int options = attribute(cudaDevAttrGPUDirectRDMAFlushWritesOptions);
    cudaError_t flushed = cudaDeviceFlushGPUDirectRDMAWrites(
        cudaFlushGPUDirectRDMAWritesTargetCurrentDevice, cudaFlushGPUDirectRDMAWritesToOwner);
    EXPECT(flushed == cudaSuccess || (flushed == cudaErrorNotSupported &&
                                      !(options & cudaFlushGPUDirectRDMAWritesOptionHost)));
}

CASE(a_reset_frees_everything_and_starts_afresh) {
    int changed = 8, *old = on_device();
    launch_works();
    CHECK(cudaMemcpyToSymbol(initialized, &changed, sizeof changed));
    CHECK(cudaDeviceReset());
    EXPECT(!is_active(0));
    CHECK(cudaDeviceReset());
    cudaPointerAttributes attributes;
    CHECK(cudaPointerGetAttributes(&attributes, old));
    EXPECT_EQ(attributes.type, cudaMemoryTypeUnregistered);
    EXPECT_EQ(read_initialized(), 7);
    launch_works();
}

CASE(a_reset_by_another_thread_keeps_this_ones_device) {
    int last = device_count() - 1;
    CHECK(cudaSetDevice(last));
    launch_works();
    std::thread([=] {
        CHECK(cudaSetDevice(last));
        CHECK(cudaDeviceReset());
    }).join();
    EXPECT_EQ(current_device(), last);
    launch_works();
    EXPECT_EQ(current_device(), last);
}

CASE(a_primary_context_that_the_driver_resets_starts_again) {
    int changed = 8;
    CHECK(cudaMemcpyToSymbol(initialized, &changed, sizeof changed));
    CHECK(cuDevicePrimaryCtxReset(0));
    EXPECT_EQ(read_initialized(), 7);
    launch_works();
}

CASE(the_runtime_works_in_a_context_that_the_program_made) {
    int changed = 8;
    CHECK(cuInit(0));
    for (int round = 0; round < 2; round++) {
        CUcontext own;
#if CUDA_VERSION >= 13000
        CHECK(cuCtxCreate(&own, nullptr, 0, 0));
#else
        CHECK(cuCtxCreate(&own, 0, 0));
#endif
        launch_works();
        EXPECT_EQ(read_initialized(), 7);
        CHECK(cudaMemcpyToSymbol(initialized, &changed, sizeof changed));
        EXPECT_EQ(current_context(), own);
        CHECK(cuCtxDestroy(own));
    }
    EXPECT_EQ(read_initialized(), 7);
}

CASE(the_runtime_follows_the_drivers_current_context) {
    int last = device_count() - 1;
    CUcontext primary;
    CHECK(cuDevicePrimaryCtxRetain(&primary, last));
    CHECK(cuCtxSetCurrent(primary));
    EXPECT_EQ(current_device(), last);
    launch_works();
    CHECK(cudaDeviceReset());
    EXPECT(!is_active(last));
    launch_works();
}

CASE(driver_functions_are_found_by_name) {
    CUresult (*get_count)(int *);
    cudaDriverEntryPointQueryResult found;
    int count;
    CHECK(cudaGetDriverEntryPoint("cuDeviceGetCount", (void **)&get_count, 0, &found));
    EXPECT_EQ(found, cudaDriverEntryPointSuccess);
    CHECK(get_count(&count));
    EXPECT_EQ(count, device_count());

    void *function;
    CHECK(cudaGetDriverEntryPointByVersion("cuNoSuchThing", &function, 12000, 0, &found));
    EXPECT(!function && found == cudaDriverEntryPointSymbolNotFound);
    CHECK(cudaGetDriverEntryPointByVersion("cuMemAllocAsync", &function, 11000, 0, &found));
    EXPECT(!function && found == cudaDriverEntryPointVersionNotSufficent);
}

CASE(a_peer_is_reached_once_access_is_enabled) {
    need_two_devices();
    int can, supported;
    CHECK(cudaDeviceCanAccessPeer(&can, 0, 1));
    CHECK(cudaDeviceGetP2PAttribute(&supported, cudaDevP2PAttrAccessSupported, 0, 1));
    EXPECT_EQ(can, supported);
    if (!can) SKIP("the devices are not peers");
    CHECK(cudaSetDevice(1));
    int *remote = on_device();
    CHECK(cudaSetDevice(0));
    EXPECT_ERROR(cudaErrorPeerAccessNotEnabled, cudaDeviceDisablePeerAccess(1));
    EXPECT_ERROR(cudaErrorInvalidDevice, cudaDeviceEnablePeerAccess(0, 0));
    CHECK(cudaDeviceEnablePeerAccess(1, 0));
    EXPECT_ERROR(cudaErrorPeerAccessAlreadyEnabled, cudaDeviceEnablePeerAccess(1, 0));
    append<<<1, 1>>>(remote, 5);
    CHECK(cudaDeviceSynchronize());
    EXPECT_EQ(fetch(remote), 5);
    CHECK(cudaDeviceDisablePeerAccess(1));
}

CASE(a_child_forked_after_first_use_gets_an_error) {
    launch_works();
    pid_t child = fork();
    if (child == 0) {
        void *pointer;
        EXPECT_ERROR(cudaErrorInitializationError, cudaMalloc(&pointer, 16));
        _exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    launch_works();
}

CASE(exit_handlers_can_launch) {
    launch_works();
    atexit(launch_works);
}
