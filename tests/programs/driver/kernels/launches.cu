// Kernels that report how they were launched.
#include "arguments.h"

extern "C" {

__device__ unsigned launches_without_arguments;

__global__ void no_arguments() { atomicAdd(&launches_without_arguments, 1); }

__global__ void mixed(char a, double b, short c, Mixed *seen, Odd d, Aligned e, float f) {
    *seen = {a, b, c, seen, d, e, f};
}

__global__ void large(unsigned char *seen, Large value) {
    for (unsigned i = threadIdx.x; i < sizeof value; i += blockDim.x) seen[i] = value.bytes[i];
}

// Each thread adds one to its own word, and the first writes down the shape.
__global__ void census(unsigned *shape, unsigned *threads) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    threads[block * blockDim.x * blockDim.y * blockDim.z + thread]++;
    if (block || thread) return;
    unsigned sizes[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z};
    for (int i = 0; i < 6; i++) shape[i] = sizes[i];
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shape[6]));
}

__global__ void reverse(unsigned *words, unsigned count) {
    extern __shared__ unsigned staged[];
    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) staged[i] = words[i];
    __syncthreads();
    for (unsigned i = threadIdx.x; i < count; i += blockDim.x) words[i] = staged[count - 1 - i];
}

__global__ void __launch_bounds__(128) bounded(unsigned *words) {
    __shared__ unsigned staged[128];
    staged[threadIdx.x] = words[threadIdx.x];
    __syncthreads();
    words[threadIdx.x] = staged[127 - threadIdx.x];
}

// Ends only if all blocks run at once.
__global__ void rendezvous(unsigned *arrived) {
    if (threadIdx.x != 0) return;
    atomicAdd(arrived, 1);
    while (*(volatile unsigned *)arrived % gridDim.x != 0) {}
}
}
