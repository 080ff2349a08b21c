// A shared object with a kernel, for plugins.c to open and close.

__device__ int calls;

__global__ void count_call() { calls++; }

extern "C" int call_and_count() {
    int count;
    count_call<<<1, 1>>>();
    return cudaMemcpyFromSymbol(&count, calls, sizeof count) == cudaSuccess ? count : -1;
}
