/* What Margay's runtime does not do, it refuses. NVIDIA's would answer otherwise. */

#include <cuda_runtime_api.h>

#include "check.h"

CASE(an_unsupported_call_fails_each_time) {
    EXPECT_ERROR(cudaErrorNotSupported, cudaGraphicsUnregisterResource(NULL));
    EXPECT_ERROR(cudaErrorNotSupported, cudaGraphicsUnregisterResource(NULL));
    EXPECT_ERROR(cudaErrorNotSupported, cudaGetLastError());
    CHECK(cudaFree(NULL));
}

CASE(a_missing_driver_is_an_error) {
    int version = -1, count = -1;
    CHECK(cudaDriverGetVersion(&version));
    EXPECT_EQ(version, 0);
    EXPECT_ERROR(cudaErrorInsufficientDriver, cudaGetDeviceCount(&count));
    EXPECT_EQ(count, 0);
    EXPECT_ERROR(cudaErrorInsufficientDriver, cudaFree(NULL));
}
