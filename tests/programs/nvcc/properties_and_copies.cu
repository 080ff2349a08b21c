// Built by nvcc 13, whose cudaDeviceProp differs from that of 12. It has no kernel, because the CPU
// device cannot load nvcc's images.
#include <cuda.h>

#include <vector>

#include "check.h"

static int attribute(cudaDeviceAttr which) {
    int value = -1;
    CHECK(cudaDeviceGetAttribute(&value, which, 0));
    return value;
}

CASE(properties_agree_with_the_attributes_and_stay_inside_their_struct) {
    struct {
        cudaDeviceProp properties;
        unsigned char after[64];
    } guarded;
    unsigned char untouched[sizeof guarded.after];
    memset(&guarded, 0xa5, sizeof guarded);
    memset(untouched, 0xa5, sizeof untouched);
    CHECK(cudaGetDeviceProperties(&guarded.properties, 0));
    EXPECT_BYTES(guarded.after, untouched, sizeof untouched);

    const cudaDeviceProp &properties = guarded.properties;
    char name[sizeof properties.name];
    size_t memory = 0;
    CHECK(cuDeviceGetName(name, sizeof name, 0));
    CHECK(cuDeviceTotalMem(&memory, 0));
    EXPECT(strcmp(properties.name, name) == 0);
    EXPECT_EQ(properties.totalGlobalMem, memory);
    EXPECT_EQ(properties.warpSize, 32);
    EXPECT_EQ(properties.major, attribute(cudaDevAttrComputeCapabilityMajor));
    EXPECT_EQ(properties.multiProcessorCount, attribute(cudaDevAttrMultiProcessorCount));
    EXPECT_EQ(properties.maxGridSize[2], attribute(cudaDevAttrMaxGridDimZ));
    EXPECT_EQ(properties.l2CacheSize, attribute(cudaDevAttrL2CacheSize));
    EXPECT_EQ(properties.sharedMemPerBlockOptin, attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
    EXPECT_EQ(properties.memoryPoolsSupported, attribute(cudaDevAttrMemoryPoolsSupported));
}

CASE(bytes_survive_pageable_device_and_pinned_memory) {
    const size_t size = (3 << 20) + 17;
    std::vector<unsigned char> pageable(size);
    for (size_t i = 0; i < size; i++) pageable[i] = (i * 2654435761u) >> 13;

    void *first, *second, *pinned;
    cudaStream_t stream;
    CHECK(cudaMalloc(&first, size));
    CHECK(cudaMalloc(&second, size));
    CHECK(cudaMallocHost(&pinned, size));
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaMemcpy(first, pageable.data(), size, cudaMemcpyHostToDevice));
    CHECK(cudaMemcpyAsync(second, first, size, cudaMemcpyDeviceToDevice, stream));
    CHECK(cudaMemcpyAsync(pinned, second, size, cudaMemcpyDefault, stream));
    CHECK(cudaStreamSynchronize(stream));
    EXPECT_BYTES(pinned, pageable.data(), size);
}
