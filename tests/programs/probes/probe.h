/* Probes ask a driver whether what Margay's design assumes of it is so. A failed case is a broken
 * assumption; a "finding:" line answers a question that has no wrong answer. */
#ifndef MARGAY_TESTS_PROBE_H
#define MARGAY_TESTS_PROBE_H

#include <cuda.h>

#include "check.h"

#define FINDING(format, ...) printf("finding: " format "\n", __VA_ARGS__)

enum { BLOCK = 256 };

static inline void start_cuda(void) {
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
}

static inline int attribute(CUdevice_attribute which) {
    int value = 0;
    CHECK(cuDeviceGetAttribute(&value, which, 0));
    return value;
}

/* Runs one of the kernels in kernels/probes.cu to its end. */
static inline CUresult run_kernel(const char *ptx, const char *name, unsigned blocks,
                                  unsigned threads, CUdeviceptr words) {
    CUmodule module;
    CUfunction kernel;
    void *arguments[] = {&words};
    CHECK(cuModuleLoadData(&module, ptx));
    CHECK(cuModuleGetFunction(&kernel, module, name));
    CHECK(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, NULL, arguments, NULL));
    return cuCtxSynchronize();
}

#endif
