/* A driver that runs nothing, and writes down what reaches it.
 *
 * In $RECORDING_FOLDER it writes `image`, `name`, `shape`, `arguments` and `attributes`. It looks
 * no further into an image than its length, so $RECORDING_PARAMS gives the kernel's parameters, as
 * "OFFSET:SIZE ...". Launch number $RECORDING_FAILURE, counted from 1, fails.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, OUT_OF_RESOURCES = 701 };
enum { MAX_GRID_DIM_X = 5, MAX_GRID_DIM_Z = 7 };

struct launch_config {
    unsigned shape[7];
    void *stream, *attributes;
    unsigned attribute_count;
};
enum { ATTRIBUTE_SIZE = 72 };

static void record(const char *name, const void *bytes, size_t size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("RECORDING_FOLDER"), name);
    FILE *file = fopen(path, "w");
    if (!file || fwrite(bytes, 1, size, file) != size || fclose(file)) abort();
}

static int fresh(uintptr_t *handle) {
    static uintptr_t made;
    *handle = made += 16;
    return 0;
}

int cuInit(void) { return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuLibraryUnload(void) { return 0; }
int cuDeviceGetUuid_v2(void) { return 0; }
int cuDeviceTotalMem_v2(void) { return 0; }
int cuDeviceGetName(void) { return 0; }
int cuDeviceGetPCIBusId(void) { return 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDevicePrimaryCtxRetain(uintptr_t *context) { return *context = 8, 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
    *value = 1024;
    return attribute >= MAX_GRID_DIM_X && attribute <= MAX_GRID_DIM_Z ? 0 : INVALID_VALUE;
}

int cuLibraryLoadData(uintptr_t *library, const void *image) {
    struct {
        uint32_t magic;
        uint16_t version, header_size;
        uint64_t payload_size;
    } header;
    memcpy(&header, image, sizeof header);
    record("image", image,
           header.magic == 0xba55ed50 ? header.header_size + header.payload_size : strlen(image));
    return fresh(library);
}

int cuLibraryGetKernel(uintptr_t *kernel, void *library, const char *name) {
    (void)library;
    record("name", name, strlen(name));
    return fresh(kernel);
}

int cuKernelGetParamInfo(void *kernel, size_t index, size_t *offset, size_t *size) {
    (void)kernel;
    const char *rest = getenv("RECORDING_PARAMS");
    for (int used; sscanf(rest, "%zu:%zu%n", offset, size, &used) == 2; rest += used)
        if (index-- == 0) return 0;
    return INVALID_VALUE;
}

static int launch(void **extra) {
    static int launches;
    const char *failure = getenv("RECORDING_FAILURE");
    if (failure && ++launches == atoi(failure)) return OUT_OF_RESOURCES;
    record("arguments", extra[1], *(size_t *)extra[3]);
    return 0;
}

int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, void **params, void **extra) {
    (void)kernel, (void)stream, (void)params;
    unsigned shape[] = {gx, gy, gz, bx, by, bz, shared};
    record("shape", shape, sizeof shape);
    return launch(extra);
}

int cuLaunchKernelEx(const struct launch_config *config, void *kernel, void **params, void **extra) {
    (void)kernel, (void)params;
    record("attributes", config->attributes, config->attribute_count * ATTRIBUTE_SIZE);
    return launch(extra);
}
