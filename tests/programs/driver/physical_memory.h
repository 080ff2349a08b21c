// Physical allocations of the virtual memory API.
#pragma once

#include "support.h"

inline CUmemAllocationProp on_device_memory(CUmemAllocationHandleType shareable = {}) {
    CUmemAllocationProp properties = {};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = on_device();
    properties.requestedHandleTypes = shareable;
    return properties;
}

inline size_t granule() {
    size_t size;
    CUmemAllocationProp properties = on_device_memory();
    REQUIRE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
    CHECK(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    return size;
}

inline CUmemGenericAllocationHandle new_granule(CUmemAllocationHandleType shareable = {}) {
    CUmemGenericAllocationHandle allocation;
    CUmemAllocationProp properties = on_device_memory(shareable);
    CHECK(cuMemCreate(&allocation, granule(), &properties, 0));
    return allocation;
}

inline CUdeviceptr reserve(size_t granules) {
    CUdeviceptr address;
    CHECK(cuMemAddressReserve(&address, granules * granule(), 0, 0, 0));
    return address;
}

inline CUdeviceptr map_at(CUdeviceptr address, CUmemGenericAllocationHandle allocation,
                          CUmemAccess_flags access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
    CUmemAccessDesc description = {on_device(), access};
    CHECK(cuMemMap(address, granule(), 0, allocation, 0));
    CHECK(cuMemSetAccess(address, granule(), &description, 1));
    return address;
}
