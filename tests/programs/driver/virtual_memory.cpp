// Reserving addresses and mapping physical memory at them.
#include "physical_memory.h"

CASE(two_allocations_make_one_buffer) {
    start();
    const size_t size = granule();
    CUdeviceptr buffer = reserve(2);
    for (CUdeviceptr at : {buffer, buffer + size}) {
        auto allocation = new_granule();
        map_at(at, allocation);
        CHECK(cuMemRelease(allocation));
    }
    Bytes source(2 * size, 1);
    CHECK(cuMemcpyHtoD(buffer, source.data, 2 * size));
    CHECK(Affine{buffer + size - 400, buffer + size - 400, 200, 1, 1}.launch(nullptr));
    for (int i = -100; i < 100; i++) ((uint32_t *)(source.data + size))[i]++;
    EXPECT_ON_DEVICE(buffer, source.data, 2 * size);

    CHECK(cuMemUnmap(buffer + size, size));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemcpyHtoDAsync(buffer + size, pinned(), 4, nullptr));
    EXPECT_ON_DEVICE(buffer, source.data, size);
    CHECK(cuMemUnmap(buffer, size));
    CHECK(cuMemAddressFree(buffer, 2 * size));
}

CASE(one_allocation_shows_at_two_addresses_and_survives_remapping) {
    start();
    auto allocation = new_granule();
    CUdeviceptr first = map_at(reserve(1), allocation), second = map_at(reserve(1), allocation);
    CHECK(cuMemsetD32(first, 1, 1));
    append(nullptr, second, 2);
    EXPECT_EQ(value_at(first), 12);
    CHECK(cuMemUnmap(first, granule()));
    CHECK(cuMemUnmap(second, granule()));
    EXPECT_EQ(value_at(map_at(first, allocation)), 12);
}

CASE(a_mapping_tells_its_allocation_and_its_access) {
    start();
    auto allocation = new_granule();
    CUdeviceptr address = map_at(reserve(2), allocation, CU_MEM_ACCESS_FLAGS_PROT_READ), base;
    CUmemGenericAllocationHandle found;
    CUmemAllocationProp properties;
    CUmemLocation location = on_device();
    unsigned long long access;
    size_t size;
    CHECK(cuMemGetAccess(&access, &location, address));
    EXPECT_EQ(access, CU_MEM_ACCESS_FLAGS_PROT_READ);
    CHECK(cuMemGetAddressRange(&base, &size, address + 8));
    EXPECT(base == address && size == granule());
    CHECK(cuPointerGetAttribute(&size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, address));
    EXPECT_EQ(size, 2 * granule());

    CHECK(cuMemRetainAllocationHandle(&found, (void *)(address + 100)));
    EXPECT_EQ(found, allocation);
    CHECK(cuMemRelease(allocation));
    CHECK(cuMemGetAllocationPropertiesFromHandle(&properties, found));
    EXPECT(properties.type == CU_MEM_ALLOCATION_TYPE_PINNED && properties.location.id == device);
    CHECK(cuMemRelease(found));
}

CASE(a_reservation_is_aligned_as_asked) {
    start();
    CUdeviceptr address;
    CHECK(cuMemAddressReserve(&address, granule(), 64 * granule(), 0, 0));
    EXPECT_EQ(address % (64 * granule()), 0);
    CHECK(cuMemAddressFree(address, granule()));
    CHECK(cuMemAddressReserve(&address, size_t{64} << 30, 0, 0, 0));
    CUdeviceptr last = map_at(address + (size_t{64} << 30) - granule(), new_granule());
    CHECK(cuMemsetD32(last, 3, 1));
    EXPECT_EQ(value_at(last), 3);
}

CASE(sizes_and_addresses_must_fit) {
    start();
    const size_t size = granule();
    CUmemGenericAllocationHandle allocation = new_granule(), odd;
    CUmemAllocationProp properties = on_device_memory();
    CUdeviceptr address = reserve(1);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemCreate(&odd, size + 1, &properties, 0));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemMap(address + 1, size, 0, allocation, 0));
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemRetainAllocationHandle(&odd, (void *)address));
    map_at(address, allocation);
    EXPECT_ERROR(CUDA_ERROR_INVALID_VALUE, cuMemMap(address, size, 0, allocation, 0));
}

CASE(writing_to_a_read_only_mapping_faults) {
    start();
    append(nullptr, map_at(reserve(1), new_granule(), CU_MEM_ACCESS_FLAGS_PROT_READ), 1);
    EXPECT_ERROR(CUDA_ERROR_ILLEGAL_ADDRESS, cuCtxSynchronize());
}
