// cuDNN's graph API, on small_dnn.c.
// build: -lcudnn
#include <cuda_runtime.h>
#include <cudnn.h>

#include <initializer_list>

#include "check.h"

using Descriptor = cudnnBackendDescriptor_t;

static cudnnHandle_t fresh_handle() {
    cudnnHandle_t handle;
    CHECK(cudnnCreate(&handle));
    return handle;
}

static Descriptor fresh(cudnnBackendDescriptorType_t type) {
    Descriptor made;
    CHECK(cudnnBackendCreateDescriptor(type, &made));
    return made;
}

static Descriptor plan_from(Descriptor config) {
    Descriptor plan = fresh(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    CHECK(cudnnBackendSetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &config));
    return plan;
}

static Descriptor plan_for(int64_t engine) {
    Descriptor config = fresh(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    CHECK(cudnnBackendSetAttribute(config, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &engine));
    return plan_from(config);
}

// A pack of one float in device memory, and one in this process.
struct Pack {
    Descriptor descriptor = fresh(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    float *result, scalar = 1;

    explicit Pack(float *on_device = nullptr) : result(on_device) {
        if (!result) CHECK(cudaMalloc(&result, sizeof *result));
        void *pointers[] = {result, &scalar};
        CHECK(cudnnBackendSetAttribute(descriptor, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, 2, pointers));
        CHECK(cudnnBackendFinalize(descriptor));
    }
};

static float read(const float *on_device) {
    float value;
    CHECK(cudaMemcpy(&value, on_device, sizeof value, cudaMemcpyDeviceToHost));
    return value;
}

CASE(a_host_scalar_is_read_when_the_plan_is_executed) {
    cudnnHandle_t handle = fresh_handle();
    Descriptor plan = plan_for(2);
    Pack pack;
    for (float value : {1.5f, 2.5f, 3.5f}) {
        pack.scalar = value;
        CHECK(cudnnBackendExecute(handle, plan, pack.descriptor));
        pack.scalar = 0;
        EXPECT(read(pack.result) == value);
    }
}

CASE(an_engine_that_is_not_supported_says_so_after_another_has_worked) {
    cudnnHandle_t handle = fresh_handle();
    Pack pack;
    for (int round = 0; round < 3; round++) {
        CHECK(cudnnBackendFinalize(plan_for(2)));
        EXPECT_ERROR(CUDNN_STATUS_NOT_SUPPORTED, cudnnBackendFinalize(plan_for(0)));
        CHECK(cudnnBackendExecute(handle, plan_for(2), pack.descriptor));
        EXPECT_ERROR(CUDNN_STATUS_NOT_SUPPORTED, cudnnBackendExecute(handle, plan_for(1), pack.descriptor));
    }
    CHECK(cudaDeviceSynchronize());
}

CASE(descriptors_that_the_library_fills_in_differ) {
    cudnnHandle_t handle = fresh_handle();
    Pack pack;
    Descriptor configs[4];
    for (Descriptor &config : configs) config = fresh(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    int64_t count;
    CHECK(cudnnBackendGetAttribute(fresh(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                   CUDNN_TYPE_BACKEND_DESCRIPTOR, 4, &count, configs));
    EXPECT_EQ(count, 3);
    CHECK(cudnnBackendExecute(handle, plan_from(configs[2]), pack.descriptor));
    EXPECT_ERROR(CUDNN_STATUS_NOT_SUPPORTED, cudnnBackendExecute(handle, plan_from(configs[1]), pack.descriptor));
}

CASE(a_handle_comes_back_as_it_was_given) {
    cudnnHandle_t handle = fresh_handle(), returned = nullptr;
    Descriptor plan = plan_for(2);
    int64_t count;
    CHECK(cudnnBackendSetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle));
    CHECK(cudnnBackendGetAttribute(plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &count, &returned));
    EXPECT_EQ(returned, handle);
}

CASE(an_address_of_the_hosts_never_reaches_the_library) {
    Pack pack;
    void *hosts;
    int64_t count;
    CHECK(cudnnBackendGetAttribute(pack.descriptor, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &count, &hosts));
    auto set = [&](int name, cudnnBackendAttributeType_t type) {
        return cudnnBackendSetAttribute(pack.descriptor, cudnnBackendAttributeName_t(name), type, 1, &hosts);
    };
    const int overridden_shapes = 1011;
    EXPECT_ERROR(CUDNN_STATUS_BAD_PARAM, set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR));
    EXPECT_ERROR(CUDNN_STATUS_BAD_PARAM, set(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR));
    EXPECT_ERROR(CUDNN_STATUS_NOT_SUPPORTED, set(overridden_shapes, CUDNN_TYPE_VOID_PTR));
}

CASE(a_deferred_call_that_fails_is_not_lost) {
    cudnnHandle_t handle = fresh_handle();
    Descriptor plan = plan_for(2);
    Pack pack;
    CHECK(cudnnBackendExecute(handle, plan, pack.descriptor));
    pack.scalar = -1;
    CHECK(cudnnBackendExecute(handle, plan, pack.descriptor));
    EXPECT_ERROR(cudaErrorUnknown, cudaDeviceSynchronize());
    EXPECT_ERROR(CUDNN_STATUS_EXECUTION_FAILED, cudnnBackendFinalize(plan));
}

CASE(steady_loop) {
    cudnnHandle_t handle = fresh_handle();
    Descriptor plan = plan_for(2);
    float *result = Pack().result;
    for (int round = 0; round < 10; round++) {
        if (round == 1) fputs("loop\n", stderr);
        Pack pack(result);
        pack.scalar = round;
        CHECK(cudnnBackendExecute(handle, plan, pack.descriptor));
        CHECK(cudnnBackendDestroyDescriptor(pack.descriptor));
    }
    fputs("loop\n", stderr);
    EXPECT(read(result) == 9);
}

CASE(version) { printf("version %zu\n", cudnnGetVersion()); }

CASE(absent) {
    cudnnHandle_t handle;
    for (int round = 0; round < 2; round++) EXPECT_ERROR(CUDNN_STATUS_NOT_INITIALIZED, cudnnCreate(&handle));
    EXPECT(strcmp(cudnnGetErrorString(CUDNN_STATUS_NOT_INITIALIZED), "CUDNN_STATUS_NOT_INITIALIZED") == 0);
}

CASE(too_old) {
    cudnnTensorDescriptor_t tensor;
    for (int round = 0; round < 2; round++) EXPECT_ERROR(CUDNN_STATUS_NOT_SUPPORTED, cudnnCreateTensorDescriptor(&tensor));
}

CASE(not_forwarded) {
    cudnnLRNDescriptor_t lrn;
    for (int round = 0; round < 2; round++) EXPECT_ERROR(CUDNN_STATUS_NOT_SUPPORTED, cudnnCreateLRNDescriptor(&lrn));
}
