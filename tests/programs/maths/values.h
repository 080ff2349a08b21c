// Arrays of numbers on the device, and a gate that holds a stream back.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cmath>
#include <complex>
#include <vector>

#include "check.h"

using Number = std::complex<double>;
using Numbers = std::vector<Number>;

template <class T> T narrow(Number value) {
    if constexpr (std::is_floating_point_v<T>) return T(value.real());
    else return T(value);
}

// Seeded multiples of 1/8, which every format holds exactly.
template <class T> std::vector<T> some(size_t count) {
    static unsigned state = 1;
    auto next = [] { return int((state = state * 1664525 + 1013904223) >> 27) / 8.0 - 2; };
    std::vector<T> values(count);
    for (T &value : values) value = narrow<T>({next(), next()});
    return values;
}

template <class T> T *upload(const std::vector<T> &values) {
    T *device;
    CHECK(cudaMalloc(&device, values.size() * sizeof(T)));
    CHECK(cudaMemcpy(device, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
    return device;
}

template <class T> std::vector<T> download(const T *device, size_t count) {
    std::vector<T> values(count);
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemcpy(values.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
}

template <class T, class U>
void expect_near(const std::vector<T> &actual, const std::vector<U> &expected, double tolerance,
                 int line = __builtin_LINE()) {
    EXPECT_EQ(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); i++) {
        Number got(actual[i]), wanted(expected[i]);
        if (!(std::abs(got - wanted) <= tolerance))
            FAIL("at line %d, value %zu is %g%+gi, not %g%+gi", line, i, got.real(), got.imag(),
                 wanted.real(), wanted.imag());
    }
}

// A stream that runs nothing until it is opened.
struct Gate {
    cudaStream_t stream;
    std::atomic<bool> is_open{false};

    Gate() { CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)); }

    void close() {
        auto wait = [](void *gate) {
            while (!static_cast<Gate *>(gate)->is_open) usleep(1000);
        };
        CHECK(cudaLaunchHostFunc(stream, wait, this));
    }
};
