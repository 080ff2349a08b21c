// Where clang's defaults differ from nvcc's, `margay cc` follows nvcc.
#include <math.h>

#include "check.h"

__global__ void roots(float *values) { values[threadIdx.x] = sqrtf(values[threadIdx.x]); }

CASE(square_roots_are_rounded_correctly) {
    enum { COUNT = 256 };
    float *values;
    CHECK(cudaMallocHost(&values, COUNT * sizeof *values));
    for (int i = 0; i < COUNT; i++) values[i] = i + 0.37f;
    roots<<<1, COUNT>>>(values);
    CHECK(cudaDeviceSynchronize());
    for (int i = 0; i < COUNT; i++) EXPECT(values[i] == sqrtf(i + 0.37f));
}

CASE(the_host_has_min_and_max) {
    EXPECT_EQ(min(-1, 2), -1);
    EXPECT_EQ(min(-1, 2u), 2);
    EXPECT(max(1.5f, 0.25) == 1.5);
    EXPECT(min(NAN, 1.0f) == 1.0f && max(1.0f, NAN) == 1.0f);
}

__global__ void not_numbers(double *values) {
    values[0] = nan("");
    values[1] = nanf("");
}

CASE(the_device_has_nan) {
    double *values;
    CHECK(cudaMallocHost(&values, 2 * sizeof *values));
    values[0] = values[1] = 0;
    not_numbers<<<1, 1>>>(values);
    CHECK(cudaDeviceSynchronize());
    EXPECT(isnan(values[0]) && isnan(values[1]));
}
