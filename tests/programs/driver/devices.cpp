// What devices say about themselves, and which of them CUDA_VISIBLE_DEVICES shows.
#include <sys/mman.h>

#include "support.h"

CASE(the_queries_agree_with_each_other) {
    start();
    char name[256], short_name[8] = "#######";
    CHECK(cuDeviceGetName(name, sizeof name, device));
    CHECK(cuDeviceGetName(short_name, 4, device));
    EXPECT(strlen(name) > 3 && strncmp(name, short_name, 3) == 0 && short_name[4] == '#');

    int major, minor;
    CHECK(cuDeviceComputeCapability(&major, &minor, device));
    EXPECT_EQ(major, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
    EXPECT_EQ(minor, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));

    CUdevprop old;
    CHECK(cuDeviceGetProperties(&old, device));
    EXPECT_EQ(old.maxThreadsPerBlock, attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK));
    EXPECT_EQ(old.maxThreadsDim[2], attribute(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z));
    EXPECT_EQ(old.maxGridSize[1], attribute(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y));
    EXPECT_EQ(old.sharedMemPerBlock, attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK));
    EXPECT_EQ(old.textureAlign, attribute(CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT));
    EXPECT_EQ(old.SIMDWidth, 32);

    size_t memory, available, total, width;
    CHECK(cuDeviceTotalMem(&memory, device));
    CHECK(cuMemGetInfo(&available, &total));
    EXPECT(0 < available && available <= total && total == memory);
    CHECK(cuDeviceGetTexture1DLinearMaxWidth(&width, CU_AD_FORMAT_FLOAT, 1, device));
    EXPECT(width >= 1 << 27);
}

CASE(every_attribute_has_a_value) {
    start();
    for (int which = 1; which < CU_DEVICE_ATTRIBUTE_MAX; which++) {
        int value = INT32_MIN;
        CUresult result = cuDeviceGetAttribute(&value, (CUdevice_attribute)which, device);
        if (result != CUDA_SUCCESS || value == INT32_MIN) FAIL("attribute %d: %d", which, result);
    }
    int value;
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuDeviceGetAttribute(&value, {}, device));
}

CASE(devices_have_distinct_identities) {
    start();
    CUuuid previous = {};
    for (int ordinal = 0; ordinal < device_count(); ordinal++) {
        CUdevice each, found = -1;
        CUuuid uuid, old_form;
        char bus_id[32];
        unsigned domain, bus, slot;
        CHECK(cuDeviceGet(&each, ordinal));
        CHECK(cuDeviceGetUuid_v2(&uuid, each));
        CHECK(cuDeviceGetUuid(&old_form, each));
        EXPECT_BYTES(&uuid, &old_form, sizeof uuid);
        EXPECT(memcmp(&uuid, &previous, sizeof uuid) != 0);
        previous = uuid;
        CHECK(cuDeviceGetPCIBusId(bus_id, sizeof bus_id, each));
        EXPECT_EQ(sscanf(bus_id, "%x:%x:%x.", &domain, &bus, &slot), 3);
        EXPECT_EQ(bus, attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, each));
        CHECK(cuDeviceGetByPCIBusId(&found, bus_id));
        EXPECT_EQ(found, each);
    }
}

CASE(an_ordinal_out_of_range_is_refused) {
    start();
    for (int bad : {-1, device_count(), INT32_MAX}) {
        int value;
        char name[64];
        CUcontext primary;
        EXPECT_ERROR(CUDA_ERROR_INVALID_DEVICE, cuDeviceGet(&value, bad));
        EXPECT_ERROR(CUDA_ERROR_INVALID_DEVICE, cuDeviceGetName(name, sizeof name, bad));
        EXPECT_ERROR(CUDA_ERROR_INVALID_DEVICE,
                     cuDeviceGetAttribute(&value, CU_DEVICE_ATTRIBUTE_WARP_SIZE, bad));
        EXPECT_ERROR(CUDA_ERROR_INVALID_DEVICE, cuDevicePrimaryCtxRetain(&primary, bad));
    }
}

CASE(atomic_capabilities_come_one_for_each_operation) {
    start();
    const unsigned operations[] = {0, 1}, untouched = ~0u;
    unsigned found[] = {untouched, untouched, untouched};
    CHECK(call_version("cuDeviceGetHostAtomicCapabilities", 13000, found, operations, 2u, device));
    EXPECT(found[0] != untouched && found[1] != untouched && found[2] == untouched);
    if (attribute(CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED)) EXPECT(found[0] && found[1]);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, call_version("cuDeviceGetHostAtomicCapabilities", 13000,
                                                        found, operations, 0u, device));
}

CASE(remote_writes_can_be_flushed) {
    start();
    int options = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    if (!(options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST)) SKIP("the device cannot flush");
    CHECK(cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                     CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER));
}

// What a fresh process sees.
struct View {
    CUresult initialized;
    int count;
    char uuids[16][41];
};

static void spell_uuid(char *text, CUdevice of) {
    CUuuid uuid;
    CHECK(cuDeviceGetUuid_v2(&uuid, of));
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        text += sprintf(text, starts_group ? "-%02x" : "%02x", (uint8_t)uuid.bytes[i]);
    }
}

// Also checks that each visible ordinal means the same device to contexts and pointers.
static View view_with(const char *visible) {
    auto *view = (View *)mmap(nullptr, sizeof(View), PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    EXPECT_EQ(ending_of(spawn([&] {
                  if (visible) setenv("CUDA_VISIBLE_DEVICES", visible, 1);
                  else unsetenv("CUDA_VISIBLE_DEVICES");
                  if ((view->initialized = cuInit(0)) != CUDA_SUCCESS) return;
                  view->count = device_count();
                  for (int ordinal = 0; ordinal < view->count; ordinal++) {
                      int owner = -1;
                      spell_uuid(view->uuids[ordinal], ordinal);
                      CHECK(cuCtxCreate(&context, 0, ordinal));
                      CHECK(cuCtxGetDevice(&device));
                      CHECK(cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                                  allocate(4)));
                      EXPECT(device == ordinal && owner == ordinal);
                  }
              })),
              0);
    return *view;
}

static void expect_visible(const View &all, const char *visible, std::initializer_list<int> which) {
    View view = view_with(visible);
    if (view.count != (int)which.size()) FAIL("\"%s\" shows %d devices", visible, view.count);
    EXPECT_EQ(view.initialized, view.count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE);
    for (int i = 0; i < view.count; i++)
        if (strcmp(view.uuids[i], all.uuids[which.begin()[i]]) != 0)
            FAIL("\"%s\" shows the wrong device at %d", visible, i);
}

CASE(visible_devices_selects_by_index_or_uuid) {
    View all = view_with(nullptr);
    char prefix[13] = {};
    memcpy(prefix, all.uuids[0], sizeof prefix - 1);
    expect_visible(all, "0", {0});
    expect_visible(all, all.uuids[0], {0});
    expect_visible(all, prefix, {0});
    for (auto none : {"", "-1", "99", "none", "99,0", "GPU-ffffffff-0000"})
        expect_visible(all, none, {});
}

CASE(visible_devices_orders_and_ends_at_an_invalid_entry) {
    View all = view_with(nullptr);
    char uuids[96];
    if (all.count < 2) SKIP("there is only one device");
    snprintf(uuids, sizeof uuids, "%s,%s", all.uuids[1], all.uuids[0]);
    expect_visible(all, "1", {1});
    expect_visible(all, "1,0", {1, 0});
    expect_visible(all, uuids, {1, 0});
    expect_visible(all, "1,-1,0", {1});
    expect_visible(all, "0,99,1", {0});
}
