/* Adds two vectors on each GPU, and checks the sums: a first program for a machine that has no
 * CUDA toolkit. It uses the driver API, so it runs on NVIDIA's driver too. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int cuInit(unsigned flags);
int cuGetErrorName(int error, const char **name);
int cuDeviceGetCount(int *count);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetName(char *name, int length, int device);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuDevicePrimaryCtxRelease_v2(int device);
int cuCtxSetCurrent(void *context);
int cuModuleLoadData(void **module, const void *image);
int cuModuleGetFunction(void **function, void *module, const char *name);
int cuMemAlloc_v2(uint64_t *address, size_t bytes);
int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t bytes);
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t bytes);
int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void *stream, void **arguments, void **extra);

enum { BLOCKS = 256, THREADS = 256, LENGTH = BLOCKS * THREADS };

/* x[i] += y[i] */
static const char PTX[] = ".version 7.0\n"
                          ".target sm_50\n"
                          ".address_size 64\n"
                          ".visible .entry add(.param .u64 x, .param .u64 y) {\n"
                          "  .reg .u32 %r<4>;\n"
                          "  .reg .u64 %rd<3>;\n"
                          "  .reg .f32 %f<2>;\n"
                          "  mov.u32 %r0, %ctaid.x;\n"
                          "  mov.u32 %r1, %ntid.x;\n"
                          "  mov.u32 %r2, %tid.x;\n"
                          "  mad.lo.u32 %r3, %r0, %r1, %r2;\n"
                          "  mul.wide.u32 %rd2, %r3, 4;\n"
                          "  ld.param.u64 %rd0, [x];\n"
                          "  ld.param.u64 %rd1, [y];\n"
                          "  add.u64 %rd0, %rd0, %rd2;\n"
                          "  add.u64 %rd1, %rd1, %rd2;\n"
                          "  ld.f32 %f0, [%rd0];\n"
                          "  ld.f32 %f1, [%rd1];\n"
                          "  add.f32 %f0, %f0, %f1;\n"
                          "  st.f32 [%rd0], %f0;\n"
                          "  ret;\n"
                          "}\n";

#define CHECK(call) check(call, #call)

static void check(int error, const char *call) {
    if (error == 0)
        return;
    const char *name = NULL;
    cuGetErrorName(error, &name);
    fprintf(stderr, "%s: %s; `margay doctor` looks for the cause\n", call, name ? name : "failed");
    exit(EXIT_FAILURE);
}

/* Returns how many sums are wrong. */
static int add_on(int device) {
    static float x[LENGTH], y[LENGTH];
    for (int i = 0; i < LENGTH; i++) {
        x[i] = (float)i;
        y[i] = (float)(2 * i + 1);
    }

    void *context, *module, *add;
    uint64_t device_x, device_y;
    void *arguments[] = {&device_x, &device_y};
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuModuleLoadData(&module, PTX));
    CHECK(cuModuleGetFunction(&add, module, "add"));
    CHECK(cuMemAlloc_v2(&device_x, sizeof x));
    CHECK(cuMemAlloc_v2(&device_y, sizeof y));
    CHECK(cuMemcpyHtoD_v2(device_x, x, sizeof x));
    CHECK(cuMemcpyHtoD_v2(device_y, y, sizeof y));
    CHECK(cuLaunchKernel(add, BLOCKS, 1, 1, THREADS, 1, 1, 0, NULL, arguments, NULL));
    CHECK(cuMemcpyDtoH_v2(x, device_x, sizeof x));
    CHECK(cuDevicePrimaryCtxRelease_v2(device));

    int wrong = 0;
    for (int i = 0; i < LENGTH; i++)
        wrong += x[i] != (float)(3 * i + 1);
    return wrong;
}

int main(void) {
    int count, status = EXIT_SUCCESS;
    CHECK(cuInit(0));
    CHECK(cuDeviceGetCount(&count));
    for (int ordinal = 0; ordinal < count; ordinal++) {
        int device;
        char name[256];
        CHECK(cuDeviceGet(&device, ordinal));
        CHECK(cuDeviceGetName(name, sizeof name, device));
        int wrong = add_on(device);
        printf("GPU %d (%s): %d of %d sums are right: %s\n", ordinal, name, LENGTH - wrong, LENGTH,
               wrong ? "FAILED" : "PASSED");
        if (wrong)
            status = EXIT_FAILURE;
    }
    return status;
}
