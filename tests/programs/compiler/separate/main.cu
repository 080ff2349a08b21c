// Uses functions and variables whose device code is in the other files of this folder.
#include "check.h"

extern __device__ int scale;
extern __managed__ int total;
__device__ int scaled(int value);
__device__ int squared(int value);
void set_scale(int value);

static __device__ int offset;

static __global__ void combine(int value) { total += scaled(squared(value)) + offset; }

CASE(kernels_reach_the_device_code_of_other_files) {
    const int seven = 7;
    int seen = 0;
    set_scale(3);
    CHECK(cudaMemcpyToSymbol(offset, &seven, sizeof seven));
    combine<<<1, 1>>>(4);
    CHECK(cudaMemcpyFromSymbol(&seen, scale, sizeof seen));
    EXPECT_EQ(seen, 3);
    EXPECT_EQ(total, 1000 + 3 * 16 + 7);
}
