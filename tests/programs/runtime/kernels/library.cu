// A module for programs that load their kernels by hand.

__device__ int factor = 3;
__managed__ int launches = 40;

extern "C" __global__ void scale(int *values) { values[threadIdx.x] *= factor; }

extern "C" __global__ void count_launch() { launches++; }
