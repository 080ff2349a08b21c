/* What the runtime's test programs share. Each case is a process, so nothing here frees. */
#ifndef MARGAY_TESTS_RUNTIME_COMMON_H
#define MARGAY_TESTS_RUNTIME_COMMON_H

/* Deprecated functions are part of what is tested. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#include <cuda_runtime.h>

#include <atomic>
#include <vector>

#include "check.h"

typedef std::vector<unsigned char> Bytes;

/* Bytes that differ from their neighbours, from row to row, and from seed to seed. */
inline Bytes pattern(size_t size, unsigned seed = 1) {
    Bytes bytes(size);
    for (unsigned char &byte : bytes) byte = (seed = seed * 1664525 + 1013904223) >> 24;
    return bytes;
}

/* Device memory that holds zeros. */
template <class T = int> T *on_device(size_t count = 1) {
    T *pointer;
    CHECK(cudaMalloc(&pointer, count * sizeof(T)));
    CHECK(cudaMemset(pointer, 0, count * sizeof(T)));
    CHECK(cudaDeviceSynchronize());
    return pointer;
}

/* Pinned memory that holds zeros. */
template <class T = int> T *pinned(size_t count = 1) {
    T *pointer;
    CHECK(cudaMallocHost(&pointer, count * sizeof(T)));
    return static_cast<T *>(memset(pointer, 0, count * sizeof(T)));
}

template <class T> T fetch(const T *pointer) {
    T value;
    CHECK(cudaMemcpy(&value, pointer, sizeof value, cudaMemcpyDeviceToHost));
    return value;
}

inline Bytes fetch_bytes(const void *pointer, size_t size) {
    Bytes bytes(size);
    CHECK(cudaMemcpy(bytes.data(), pointer, size, cudaMemcpyDeviceToHost));
    return bytes;
}

inline unsigned char *upload(const Bytes &bytes) {
    unsigned char *pointer = on_device<unsigned char>(bytes.size());
    CHECK(cudaMemcpy(pointer, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
    CHECK(cudaDeviceSynchronize());
    return pointer;
}

inline cudaStream_t new_stream(unsigned flags = cudaStreamDefault) {
    cudaStream_t stream;
    CHECK(cudaStreamCreateWithFlags(&stream, flags));
    return stream;
}

inline cudaEvent_t new_event(unsigned flags = cudaEventDefault) {
    cudaEvent_t event;
    CHECK(cudaEventCreateWithFlags(&event, flags));
    return event;
}

inline int attribute(cudaDeviceAttr which, int device = 0) {
    int value;
    CHECK(cudaDeviceGetAttribute(&value, which, device));
    return value;
}

inline int device_count() {
    int count;
    CHECK(cudaGetDeviceCount(&count));
    return count;
}

inline void need_two_devices() {
    if (device_count() < 2) SKIP("it needs two devices");
}

inline cudaMemLocation device_location(int device = 0) {
    cudaMemLocation location = {};
    location.type = cudaMemLocationTypeDevice;
    location.id = device;
    return location;
}

inline cudaGraph_t new_graph() {
    cudaGraph_t graph;
    CHECK(cudaGraphCreate(&graph, 0));
    return graph;
}

inline cudaGraphExec_t instantiate(cudaGraph_t graph) {
    cudaGraphExec_t exec;
    CHECK(cudaGraphInstantiate(&exec, graph, 0));
    return exec;
}

/* Launches a graph and waits for it. */
inline void run(cudaGraphExec_t exec) {
    CHECK(cudaGraphLaunch(exec, 0));
    CHECK(cudaStreamSynchronize(0));
}

inline void run(cudaGraph_t graph) { run(instantiate(graph)); }

/* Holds a stream's later work back until it is opened. */
class Gate {
  public:
    explicit Gate(cudaStream_t stream) : is_open(new std::atomic<bool>(false)) {
        CHECK(cudaLaunchHostFunc(stream, wait, is_open));
    }
    void open() { *is_open = true; }

  private:
    static void wait(void *is_open) {
        while (!*static_cast<std::atomic<bool> *>(is_open)) usleep(200);
    }
    std::atomic<bool> *is_open;
};

#ifdef __CUDACC__
/* Appends a decimal digit, so that the result spells the order of the launches. */
__global__ void append(int *number, int digit) { *number = *number * 10 + digit; }

/* Loading a kernel may wait for the device, which must not happen behind a closed gate. */
inline void load_append() {
    append<<<1, 1>>>(on_device(), 0);
    CHECK(cudaDeviceSynchronize());
}
#endif

#endif
