// What the programs that test far memory share. FAR_1 and FAR_2 name two memory nodes.
#pragma once

#include <cuda_runtime.h>
#include <margay_far.h>

#include <atomic>
#include <vector>

#include "check.h"

using Bytes = std::vector<char>;

constexpr size_t MIB = 1 << 20;

// Bytes in which no chunk is like another, nor like any of another seed's.
inline Bytes pattern(size_t size, unsigned seed) {
    Bytes bytes(size + 8);
    for (size_t at = 0; at < size; at += 8) {
        unsigned long long word = (at + 1) * 0x9e3779b97f4a7c15 + seed * 0x0101010101010101;
        memcpy(&bytes[at], &word, 8);
    }
    bytes.resize(size);
    return bytes;
}

inline char *on_node(const char *variable, size_t size) {
    void *pointer;
    CHECK(margayFarAlloc(&pointer, size, getenv(variable)));
    return static_cast<char *>(pointer);
}

inline char *on_device(int device, size_t size) {
    char *pointer;
    CHECK(cudaSetDevice(device));
    CHECK(cudaMalloc(&pointer, size));
    return pointer;
}

inline cudaStream_t stream_on(int device) {
    cudaStream_t stream;
    CHECK(cudaSetDevice(device));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

inline cudaError_t copy(void *to, const void *from, size_t size) {
    return cudaMemcpy(to, from, size, cudaMemcpyDefault);
}

inline cudaError_t copy(void *to, const void *from, size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream);
}

inline void put(void *to, const Bytes &bytes) {
    CHECK(copy(to, bytes.data(), bytes.size()));
    CHECK(cudaDeviceSynchronize());
}

inline void expect_at(const void *from, const Bytes &expected) {
    Bytes actual(expected.size(), 0x55);
    CHECK(copy(actual.data(), from, actual.size()));
    EXPECT_BYTES(actual.data(), expected.data(), actual.size());
}

// Holds a stream back until it is opened.
class Gate {
    std::atomic<bool> is_open{false};

public:
    explicit Gate(cudaStream_t stream) {
        auto wait = [](void *gate) {
            while (!static_cast<Gate *>(gate)->is_open) usleep(1000);
        };
        CHECK(cudaLaunchHostFunc(stream, wait, this));
    }

    void open() { is_open = true; }
};
