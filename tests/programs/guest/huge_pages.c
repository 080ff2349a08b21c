/* Host memory in a guest whose RAM is the host's huge pages, of which a worker maps no part. */
#include <cuda.h>
#include <sys/mman.h>

#include "check.h"
#include "count.ptx.h"

#define MIB ((size_t)1 << 20)

static CUfunction count;

static void start(void) {
    CUcontext context;
    CUmodule module;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuModuleLoadData(&module, count_ptx));
    CHECK(cuModuleGetFunction(&count, module, "count"));
}

static size_t pinned_bytes(void) {
    size_t bytes = 0;
    FILE *file = fopen("/sys/class/misc/margay0/pinned_bytes", "r");
    EXPECT(file && fscanf(file, "%zu", &bytes) == 1);
    fclose(file);
    return bytes;
}

/* A kernel and this process see each other's writes to a word of pinned memory. */
static void kernel_reaches(unsigned *word) {
    CUdeviceptr address;
    void *arguments[] = {&address};
    *word = 41;
    CHECK(cuMemHostGetDevicePointer(&address, word, 0));
    CHECK(cuLaunchKernel(count, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL));
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(*word, 42);
}

CASE(small_allocations_share_pages_and_give_them_back) {
    enum { COUNT = 96, SIZE = 100000 };
    unsigned *blocks[COUNT];
    start();
    /* A first use pins the library's own buffers, which stay. */
    CHECK(cuMemHostAlloc((void **)blocks, SIZE, CU_MEMHOSTALLOC_DEVICEMAP));
    kernel_reaches(*blocks);
    CHECK(cuMemFreeHost(*blocks));
    size_t before = pinned_bytes();
    for (int round = 0; round < 2; round++) {
        for (unsigned i = 0; i < COUNT; i++) {
            CHECK(cuMemHostAlloc((void **)&blocks[i], SIZE, CU_MEMHOSTALLOC_DEVICEMAP));
            blocks[i][1] = blocks[i][SIZE / sizeof i - 1] = i;
        }
        EXPECT(pinned_bytes() <= before + COUNT * SIZE + 4 * MIB);
        for (unsigned i = 0; i < COUNT; i++) {
            if (i % 16 == 1) kernel_reaches(blocks[i]);
            EXPECT(blocks[i][1] == i && blocks[i][SIZE / sizeof i - 1] == i);
            CHECK(cuMemFreeHost(blocks[i]));
        }
        EXPECT(pinned_bytes() <= before + 2 * MIB);
    }
}

CASE(sizes_around_a_page_work_to_their_last_word) {
    const size_t sizes[] = {4, MIB, MIB + 4, 2 * MIB, 2 * MIB + 4, 5 * MIB};
    start();
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        unsigned *block;
        CHECK(cuMemHostAlloc((void **)&block, sizes[i], CU_MEMHOSTALLOC_DEVICEMAP));
        kernel_reaches(block + sizes[i] / sizeof *block - 1);
        CHECK(cuMemFreeHost(block));
    }
}

/* A few pages must be mirrored. A transparent huge page, if the guest gives one, can be lent. */
CASE(registered_memory_works) {
    unsigned *memory = aligned_alloc(2 * MIB, 4 * MIB);
    madvise(memory, 4 * MIB, MADV_HUGEPAGE);
    memset(memory, 0, 4 * MIB);
    start();
    for (size_t size = 8192; size <= 2 * MIB; size *= 256) {
        CHECK(cuMemHostRegister(memory, size, CU_MEMHOSTREGISTER_DEVICEMAP));
        kernel_reaches(memory + size / sizeof *memory - 1);
        CHECK(cuMemHostUnregister(memory));
    }
}
