// The least that starts the runtime, twice over.
#include "check.h"

CASE(there_is_a_device) {
    int count = 0;
    cudaGetDeviceCount(&count);
    CHECK(cudaGetDeviceCount(&count));
    EXPECT(count > 0);
}
