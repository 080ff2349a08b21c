#include <assert.h>
#include <stdio.h>

__device__ int module_global;

extern "C" __global__ void number(unsigned *words) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    words[index] = index + module_global;
}

extern "C" __global__ void speak(unsigned *) { printf("thread %u speaks\n", threadIdx.x); }

extern "C" __global__ void object(unsigned *words) { assert(words != nullptr); }
