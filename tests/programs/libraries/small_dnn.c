/* Stands in for cuDNN's graph API on the host.
 *
 * A plan is an engine's number. Engine 0 cannot be finalized, engine 1 cannot be executed, and any
 * other stores its pack's second tensor, a float in host memory, in its first. It fails if that is
 * negative. */
#include <cuda.h>
#include <cudnn.h>
#include <stdlib.h>
#include <string.h>

struct cudnnContext {
    cudaStream_t stream;
};

struct descriptor {
    int64_t engine;
    cudnnHandle_t handle;
    void *pointers[2];
};

size_t cudnnGetVersion(void) { return VERSION; }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    *handle = calloc(1, sizeof **handle);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *made) {
    (void)type;
    *made = calloc(1, sizeof(struct descriptor));
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    free(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void *values) {
    struct descriptor *self = descriptor;
    if (type == CUDNN_TYPE_INT64) self->engine = *(const int64_t *)values;
    if (type == CUDNN_TYPE_HANDLE) self->handle = *(const cudnnHandle_t *)values;
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) self->engine = (*(struct descriptor *const *)values)->engine;
    if (name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS && count == 2) memcpy(self->pointers, values, sizeof self->pointers);
    return CUDNN_STATUS_SUCCESS;
}

/* Its heuristics offer engines 0 to 2. As an integer, it gives away an address of its own. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t *count, void *values) {
    (void)name;
    *count = type != CUDNN_TYPE_BACKEND_DESCRIPTOR ? 1 : wanted < 3 ? wanted : 3;
    if (type == CUDNN_TYPE_INT64) *(void **)values = descriptor;
    if (type == CUDNN_TYPE_HANDLE) *(cudnnHandle_t *)values = ((struct descriptor *)descriptor)->handle;
    for (int i = 0; type == CUDNN_TYPE_BACKEND_DESCRIPTOR && i < *count; i++) ((struct descriptor **)values)[i]->engine = i;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
    const struct descriptor *self = descriptor;
    return self->engine || self->pointers[0] ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack) {
    void **pointers = ((struct descriptor *)pack)->pointers;
    int32_t bits;
    if (((struct descriptor *)plan)->engine < 2) return CUDNN_STATUS_NOT_SUPPORTED;
    memcpy(&bits, pointers[1], sizeof bits);
    if (bits < 0 || cuMemsetD32Async((CUdeviceptr)pointers[0], bits, 1, handle->stream)) return CUDNN_STATUS_EXECUTION_FAILED;
    return CUDNN_STATUS_SUCCESS;
}
