// Kernels that write to the program's standard streams.
#include <assert.h>
#include <stdio.h>

extern "C" {

__global__ void say(int number) { printf("kernel %d\n", number); }

__global__ void formats(int number) {
    printf("%5d|%-3s|%c|%.2f|%llx|%%\n", number, "s", 'c', 2.5, 0x123456789abcull);
}

__global__ void chorus(int) { printf("%06d\n", blockIdx.x * blockDim.x + threadIdx.x); }

__global__ void insist(int number) {
    if (threadIdx.x == 0) printf("before\n");
    assert(threadIdx.x != number);
}
}
