/* A client's pinned memory is scattered pieces of a memfd, which its worker maps side by side and
 * registers with the driver. */
#define _GNU_SOURCE
#include <stdint.h>
#include <sys/mman.h>
#include <time.h>

#include "probe.h"
#include "probes.ptx.h"

enum { SIZE = 32 << 20 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Maps a new file's pieces in reverse order, so that Linux cannot merge them. */
static unsigned *map_scattered(size_t piece) {
    int file = memfd_create("guest", 0);
    char *start = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(file >= 0 && ftruncate(file, SIZE) == 0 && start != MAP_FAILED);
    for (size_t at = 0; at < SIZE; at += piece)
        EXPECT(mmap(start + at, piece, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
                    SIZE - piece - at) != MAP_FAILED);
    return (unsigned *)start;
}

static double best_upload_seconds(const void *host) {
    CUdeviceptr device;
    double best = 1e9;
    CHECK(cuMemAlloc(&device, SIZE));
    for (int round = 0; round < 5; round++) {
        double start = now(), taken;
        CHECK(cuMemcpyHtoD(device, host, SIZE));
        taken = now() - start;
        if (taken < best) best = taken;
    }
    return best;
}

static void probe_pieces_of(size_t piece) {
    const unsigned count = SIZE / sizeof(unsigned);
    unsigned *words = map_scattered(piece);
    CUdeviceptr device;
    void *own;
    double start;
    start_cuda();

    start = now();
    CHECK(cuMemHostRegister(words, SIZE, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
    FINDING("registering %d MiB took %.1f ms", SIZE >> 20, (now() - start) * 1e3);
    CHECK(cuMemHostGetDevicePointer(&device, words, 0));
    EXPECT_EQ(device, (uintptr_t)words);
    CHECK(run_kernel(probes_ptx, "number", count / BLOCK, BLOCK, device));
    for (unsigned i = 0; i < count; i++) EXPECT_EQ(words[i], i);

    CHECK(cuMemAllocHost(&own, SIZE));
    FINDING("uploads reach %.0f%% of the speed from the driver's own pinned memory",
            100 * best_upload_seconds(own) / best_upload_seconds(words));
    CHECK(cuMemHostUnregister(words));
}

CASE(kernels_reach_runs_of_2_mib_at_the_host_address) { probe_pieces_of(2 << 20); }

CASE(kernels_reach_single_pages_at_the_host_address) { probe_pieces_of(4096); }

CASE(registered_memory_needs_no_other_address) {
    start_cuda();
    FINDING("kernels %s reach pageable memory, and with it their worker's",
            attribute(CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) ? "can" : "cannot");
    EXPECT(attribute(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING));
    EXPECT(attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM));
}
