// Managed variables, which `margay cc` adds to clang, in each way that host code can name them.
#include <stdint.h>

#include "check.h"

__managed__ int counter = 5;
static __device__ __managed__ int table[8];

namespace shapes {
struct Point {
    float x, y;
};
__managed__ Point corner = {1.5f, 2.5f};
}  // namespace shapes

__global__ void advance() {
    table[threadIdx.x] += counter + threadIdx.x;
    if (threadIdx.x == 0) shapes::corner.y *= 2;
}

__global__ void store(int *place, int value) { *place = value; }

CASE(the_host_reads_the_initial_value_before_any_call) {
    EXPECT_EQ(counter, 5);
    EXPECT(shapes::corner.y == 2.5f);
}

CASE(host_and_device_see_each_others_writes) {
    counter = 10;
    table[3] = 100;
    advance<<<1, 8>>>();
    CHECK(cudaDeviceSynchronize());
    EXPECT_EQ(table[3], 113);
    EXPECT_EQ(table[7], 17);
    EXPECT(shapes::corner.y == 5.0f);
}

CASE(an_address_taken_on_the_host_works_in_a_kernel) {
    volatile bool first = false;
    store<<<1, 1>>>(first ? &counter : &table[2], 42);
    store<<<1, 1>>>((int *)((uintptr_t)table + sizeof(int)), 43);
    CHECK(cudaDeviceSynchronize());
    EXPECT_EQ(table[2], 42);
    EXPECT_EQ(table[1], 43);
}
