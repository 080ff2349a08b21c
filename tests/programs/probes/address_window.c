/* Pointers mean the same in a client and its worker only if the driver can be steered into a window
 * of addresses, by leaving nothing free above or below it. */
#include <stdint.h>
#include <sys/mman.h>

#include "probe.h"
#include "probes.ptx.h"

static const uintptr_t WINDOW_START = 0x200000000000, WINDOW_END = 0x240000000000;

/* Linux maps from the top down, so each size is taken until it lands too low. */
static int fill_above_window(void) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    int mappings = 0;
    for (size_t size = (size_t)1 << 46; size >= 4096; size /= 2) {
        for (;; mappings++) {
            void *start = mmap(NULL, size, PROT_NONE, flags, -1, 0);
            if (start == MAP_FAILED) break;
            if ((uintptr_t)start < WINDOW_END) {
                munmap(start, size);
                break;
            }
        }
    }
    return mappings;
}

/* The driver looks for its pools' addresses from the bottom up, above a range that it keeps. */
static void fill_below_window(void) {
    const uintptr_t start = 0x300200000;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    EXPECT(mmap((void *)start, WINDOW_START - start, PROT_NONE, flags, -1, 0) != MAP_FAILED);
}

static int is_outside(const char *what, CUdeviceptr address) {
    int outside = address < WINDOW_START || address >= WINDOW_END;
    FINDING("%s is at %#llx, %s the window", what, address, outside ? "OUTSIDE" : "inside");
    return outside;
}

CASE(what_the_driver_maps_falls_inside_the_window) {
    const size_t size = 64 << 20;
    CUdeviceptr address;
    CUmodule module;
    void *host;
    int strays = 0;
    FINDING("%d mappings fill the space above the window", fill_above_window());
    fill_below_window();
    start_cuda();

    CHECK(cuMemAlloc(&address, 256));
    strays += is_outside("a small allocation", address);
    CHECK(cuMemAlloc(&address, size));
    strays += is_outside("a large allocation", address);
    CHECK(run_kernel(probes_ptx, "number", 1, BLOCK, address));
    CHECK(cuMemAllocAsync(&address, size, NULL));
    strays += is_outside("a pool's allocation", address);
    CHECK(cuMemAllocManaged(&address, size, CU_MEM_ATTACH_GLOBAL));
    strays += is_outside("managed memory", address);
    CHECK(cuMemAddressReserve(&address, size, 0, 0, 0));
    strays += is_outside("a reserved range", address);
    CHECK(cuMemAllocHost(&host, size));
    strays += is_outside("pinned memory", (uintptr_t)host);
    CHECK(cuModuleLoadData(&module, probes_ptx));
    CHECK(cuModuleGetGlobal(&address, NULL, module, "module_global"));
    strays += is_outside("a module's variable", address);
    EXPECT_EQ(strays, 0);
}
