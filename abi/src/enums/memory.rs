//! Enumerations of memory, arrays and textures.

c_enums! {
    /// Where an address or one side of a copy lives.
    MemoryType = "CUmemorytype", "CU_MEMORYTYPE_" {
        HOST = 1,
        DEVICE = 2,
        ARRAY = 3,
        UNIFIED = 4,
    }

    /// A property of an address.
    PointerAttribute = "CUpointer_attribute", "CU_POINTER_ATTRIBUTE_" {
        CONTEXT = 1,
        MEMORY_TYPE = 2,
        DEVICE_POINTER = 3,
        HOST_POINTER = 4,
        P2P_TOKENS = 5,
        SYNC_MEMOPS = 6,
        BUFFER_ID = 7,
        IS_MANAGED = 8,
        DEVICE_ORDINAL = 9,
        IS_LEGACY_CUDA_IPC_CAPABLE = 10,
        RANGE_START_ADDR = 11,
        RANGE_SIZE = 12,
        MAPPED = 13,
        ALLOWED_HANDLE_TYPES = 14,
        IS_GPU_DIRECT_RDMA_CAPABLE = 15,
        ACCESS_FLAGS = 16,
        MEMPOOL_HANDLE = 17,
        MAPPING_SIZE = 18,
        MAPPING_BASE_ADDR = 19,
        MEMORY_BLOCK_ID = 20,
        IS_HW_DECOMPRESS_CAPABLE = 21,
    }

    /// A hint about managed memory.
    MemAdvice = "CUmem_advise", "CU_MEM_ADVISE_" {
        SET_READ_MOSTLY = 1,
        UNSET_READ_MOSTLY = 2,
        SET_PREFERRED_LOCATION = 3,
        UNSET_PREFERRED_LOCATION = 4,
        SET_ACCESSED_BY = 5,
        UNSET_ACCESSED_BY = 6,
    }

    /// A property of a range of managed memory.
    RangeAttribute = "CUmem_range_attribute", "CU_MEM_RANGE_ATTRIBUTE_" {
        READ_MOSTLY = 1,
        PREFERRED_LOCATION = 2,
        ACCESSED_BY = 3,
        LAST_PREFETCH_LOCATION = 4,
        PREFERRED_LOCATION_TYPE = 5,
        PREFERRED_LOCATION_ID = 6,
        LAST_PREFETCH_LOCATION_TYPE = 7,
        LAST_PREFETCH_LOCATION_ID = 8,
    }

    /// The kind of place that holds memory.
    LocationType = "CUmemLocationType", "CU_MEM_LOCATION_TYPE_" {
        INVALID = 0,
        NONE = 0,
        DEVICE = 1,
        HOST = 2,
        HOST_NUMA = 3,
        HOST_NUMA_CURRENT = 4,
    }

    /// Whether an allocation may migrate.
    AllocationType = "CUmemAllocationType", "CU_MEM_ALLOCATION_TYPE_" {
        INVALID = 0,
        PINNED = 1,
        MANAGED = 2,
    }

    /// How memory is shared between processes.
    ShareableType = "CUmemAllocationHandleType", "CU_MEM_HANDLE_TYPE_" {
        NONE = 0,
        POSIX_FILE_DESCRIPTOR = 1,
        WIN32 = 2,
        WIN32_KMT = 4,
        FABRIC = 8,
    }

    /// The access that a location has to memory.
    Access = "CUmemAccess_flags", "CU_MEM_ACCESS_FLAGS_PROT_" {
        NONE = 0,
        READ = 1,
        READWRITE = 3,
    }

    /// A setting or figure of a memory pool.
    PoolAttribute = "CUmemPool_attribute", "CU_MEMPOOL_ATTR_" {
        REUSE_FOLLOW_EVENT_DEPENDENCIES = 1,
        REUSE_ALLOW_OPPORTUNISTIC = 2,
        REUSE_ALLOW_INTERNAL_DEPENDENCIES = 3,
        RELEASE_THRESHOLD = 4,
        RESERVED_MEM_CURRENT = 5,
        RESERVED_MEM_HIGH = 6,
        USED_MEM_CURRENT = 7,
        USED_MEM_HIGH = 8,
    }

    /// When a batched copy may read its source.
    SourceAccessOrder = "CUmemcpySrcAccessOrder", "CU_MEMCPY_SRC_ACCESS_ORDER_" {
        INVALID = 0,
        STREAM = 1,
        DURING_API_CALL = 2,
        ANY = 3,
    }

    /// What one side of a batched 3D copy names.
    OperandType = "CUmemcpy3DOperandType", "CU_MEMCPY_OPERAND_TYPE_" {
        POINTER = 1,
        ARRAY = 2,
    }

    /// The type of an array's elements.
    ArrayFormat = "CUarray_format", "CU_AD_FORMAT_" {
        UNSIGNED_INT8 = 1,
        UNSIGNED_INT16 = 2,
        UNSIGNED_INT32 = 3,
        SIGNED_INT8 = 8,
        SIGNED_INT16 = 9,
        SIGNED_INT32 = 10,
        HALF = 16,
        FLOAT = 32,
        NV12 = 176,
        UNORM_INT8X1 = 192,
        UNORM_INT8X2 = 193,
        UNORM_INT8X4 = 194,
        UNORM_INT16X1 = 195,
        UNORM_INT16X2 = 196,
        UNORM_INT16X4 = 197,
        SNORM_INT8X1 = 198,
        SNORM_INT8X2 = 199,
        SNORM_INT8X4 = 200,
        SNORM_INT16X1 = 201,
        SNORM_INT16X2 = 202,
        SNORM_INT16X4 = 203,
        BC1_UNORM = 145,
        BC1_UNORM_SRGB = 146,
        BC2_UNORM = 147,
        BC2_UNORM_SRGB = 148,
        BC3_UNORM = 149,
        BC3_UNORM_SRGB = 150,
        BC4_UNORM = 151,
        BC4_SNORM = 152,
        BC5_UNORM = 153,
        BC5_SNORM = 154,
        BC6H_UF16 = 155,
        BC6H_SF16 = 156,
        BC7_UNORM = 157,
        BC7_UNORM_SRGB = 158,
        P010 = 159,
        P016 = 161,
        NV16 = 162,
        P210 = 163,
        P216 = 164,
        YUY2 = 165,
        Y210 = 166,
        Y216 = 167,
        AYUV = 168,
        Y410 = 169,
        Y416 = 177,
        Y444_PLANAR8 = 178,
        Y444_PLANAR10 = 179,
        YUV444_8bit_SemiPlanar = 180,
        YUV444_16bit_SemiPlanar = 181,
        UNORM_INT_101010_2 = 80,
    }

    /// What backs a texture or surface.
    ResourceType = "CUresourcetype", "CU_RESOURCE_TYPE_" {
        ARRAY = 0,
        MIPMAPPED_ARRAY = 1,
        LINEAR = 2,
        PITCH2D = 3,
    }

    /// How a texture treats coordinates out of range.
    AddressMode = "CUaddress_mode", "CU_TR_ADDRESS_MODE_" {
        WRAP = 0,
        CLAMP = 1,
        MIRROR = 2,
        BORDER = 3,
    }

    /// How a texture interpolates.
    FilterMode = "CUfilter_mode", "CU_TR_FILTER_MODE_" {
        POINT = 0,
        LINEAR = 1,
    }

    /// The element type that a view gives a texture.
    ViewFormat = "CUresourceViewFormat", "CU_RES_VIEW_FORMAT_" {
        NONE = 0,
        UINT_1X8 = 1,
        UINT_2X8 = 2,
        UINT_4X8 = 3,
        SINT_1X8 = 4,
        SINT_2X8 = 5,
        SINT_4X8 = 6,
        UINT_1X16 = 7,
        UINT_2X16 = 8,
        UINT_4X16 = 9,
        SINT_1X16 = 10,
        SINT_2X16 = 11,
        SINT_4X16 = 12,
        UINT_1X32 = 13,
        UINT_2X32 = 14,
        UINT_4X32 = 15,
        SINT_1X32 = 16,
        SINT_2X32 = 17,
        SINT_4X32 = 18,
        FLOAT_1X16 = 19,
        FLOAT_2X16 = 20,
        FLOAT_4X16 = 21,
        FLOAT_1X32 = 22,
        FLOAT_2X32 = 23,
        FLOAT_4X32 = 24,
        UNSIGNED_BC1 = 25,
        UNSIGNED_BC2 = 26,
        UNSIGNED_BC3 = 27,
        UNSIGNED_BC4 = 28,
        SIGNED_BC4 = 29,
        UNSIGNED_BC5 = 30,
        SIGNED_BC5 = 31,
        UNSIGNED_BC6H = 32,
        SIGNED_BC6H = 33,
        UNSIGNED_BC7 = 34,
    }
}
