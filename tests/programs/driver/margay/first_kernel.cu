// From start-up to the first finished kernel, by way of the runtime.
#include "check.h"

__global__ void append_two(int *word) { *word = *word * 10 + 2; }

CASE(first_kernel) {
    int value = 1, *word;
    CHECK(cudaMalloc(&word, sizeof value));
    CHECK(cudaMemcpy(word, &value, sizeof value, cudaMemcpyHostToDevice));
    append_two<<<1, 1>>>(word);
    CHECK(cudaMemcpy(&value, word, sizeof value, cudaMemcpyDeviceToHost));
    EXPECT_EQ(value, 12);
}
