// Code that nvcc accepts, and that clang does only with the help of `margay cc`.
// build: -arch=sm_80

#include "check.h"

#ifndef __clang__
#pragma nv_diag_suppress static_var_with_dynamic_init
#endif

struct Tally {
    int count;
    __device__ ~Tally() { count = -1; }
};

template <int Step> __global__ void count_threads(int *counts) {
    __shared__ Tally first, second;
    static __shared__ Tally third;
    first.count = second.count = third.count = 0;
    __syncthreads();
    atomicAdd(&first.count, Step);
    atomicAdd(&second.count, 2 * Step);
    atomicAdd(&third.count, 3 * Step);
    __syncthreads();
    counts[blockIdx.x] = first.count + second.count + third.count;
}

CASE(a_shared_variable_may_have_a_destructor) {
    int *counts;
    CHECK(cudaMallocManaged(&counts, 2 * sizeof(int)));
    count_threads<1><<<1, 64>>>(counts);
    count_threads<2><<<1, 64>>>(counts + 1);
    CHECK(cudaDeviceSynchronize());
    EXPECT(counts[0] == 6 * 64 && counts[1] == 12 * 64);
}

__global__ void subtract(int *result, int a, int b) {
    asm("sub.s32 %0, %1, %2;" : "=r"(*result) : "r"(a) "r"(b));
}

CASE(assembly_operands_need_no_comma) {
    int *result;
    CHECK(cudaMallocManaged(&result, sizeof(int)));
    subtract<<<1, 1>>>(result, 7, 2);
    CHECK(cudaDeviceSynchronize());
    EXPECT(*result == 5);
}
