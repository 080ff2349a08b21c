//! `cudaDeviceProp`, whose layout differs between the major versions.
//!
//! After a fixed start it is a run of the driver's device attributes. They are listed here once,
//! and laid out by C's rules for each version.

use margay_abi::DeviceAttribute;

/// The length of the name, which comes first. The UUID follows it.
pub const NAME_LEN: usize = 256;
/// Where `totalGlobalMem` is. Between the UUID and it lie fields for Windows alone.
pub const TOTAL_MEMORY: usize = 288;

/// A member of the structure: one attribute, or an array of them.
pub struct Field {
    /// Its name in C.
    pub name: &'static str,
    /// The bytes in each value.
    pub width: usize,
    /// Where its values come from.
    pub attributes: &'static [DeviceAttribute],
    only_in: &'static [u32],
}

macro_rules! fields {
    ($($name:ident: $type:ident $(in $major:literal)? = $($attribute:ident),+;)*) => {
        &[$(Field {
            name: stringify!($name),
            width: size_of::<$type>(),
            only_in: &[$($major)?],
            attributes: &[$(DeviceAttribute::$attribute),+],
        }),*]
    };
}

const FIELDS: &[Field] = fields! {
    sharedMemPerBlock: usize = MAX_SHARED_MEMORY_PER_BLOCK;
    regsPerBlock: i32 = MAX_REGISTERS_PER_BLOCK;
    warpSize: i32 = WARP_SIZE;
    memPitch: usize = MAX_PITCH;
    maxThreadsPerBlock: i32 = MAX_THREADS_PER_BLOCK;
    maxThreadsDim: i32 = MAX_BLOCK_DIM_X, MAX_BLOCK_DIM_Y, MAX_BLOCK_DIM_Z;
    maxGridSize: i32 = MAX_GRID_DIM_X, MAX_GRID_DIM_Y, MAX_GRID_DIM_Z;
    clockRate: i32 in 12 = CLOCK_RATE;
    totalConstMem: usize = TOTAL_CONSTANT_MEMORY;
    major: i32 = COMPUTE_CAPABILITY_MAJOR;
    minor: i32 = COMPUTE_CAPABILITY_MINOR;
    textureAlignment: usize = TEXTURE_ALIGNMENT;
    texturePitchAlignment: usize = TEXTURE_PITCH_ALIGNMENT;
    deviceOverlap: i32 in 12 = GPU_OVERLAP;
    multiProcessorCount: i32 = MULTIPROCESSOR_COUNT;
    kernelExecTimeoutEnabled: i32 in 12 = KERNEL_EXEC_TIMEOUT;
    integrated: i32 = INTEGRATED;
    canMapHostMemory: i32 = CAN_MAP_HOST_MEMORY;
    computeMode: i32 in 12 = COMPUTE_MODE;
    maxTexture1D: i32 = MAXIMUM_TEXTURE1D_WIDTH;
    maxTexture1DMipmap: i32 = MAXIMUM_TEXTURE1D_MIPMAPPED_WIDTH;
    maxTexture1DLinear: i32 in 12 = MAXIMUM_TEXTURE1D_LINEAR_WIDTH;
    maxTexture2D: i32 = MAXIMUM_TEXTURE2D_WIDTH, MAXIMUM_TEXTURE2D_HEIGHT;
    maxTexture2DMipmap: i32 = MAXIMUM_TEXTURE2D_MIPMAPPED_WIDTH, MAXIMUM_TEXTURE2D_MIPMAPPED_HEIGHT;
    maxTexture2DLinear: i32 =
        MAXIMUM_TEXTURE2D_LINEAR_WIDTH,
        MAXIMUM_TEXTURE2D_LINEAR_HEIGHT,
        MAXIMUM_TEXTURE2D_LINEAR_PITCH;
    maxTexture2DGather: i32 = MAXIMUM_TEXTURE2D_GATHER_WIDTH, MAXIMUM_TEXTURE2D_GATHER_HEIGHT;
    maxTexture3D: i32 = MAXIMUM_TEXTURE3D_WIDTH, MAXIMUM_TEXTURE3D_HEIGHT, MAXIMUM_TEXTURE3D_DEPTH;
    maxTexture3DAlt: i32 =
        MAXIMUM_TEXTURE3D_WIDTH_ALTERNATE,
        MAXIMUM_TEXTURE3D_HEIGHT_ALTERNATE,
        MAXIMUM_TEXTURE3D_DEPTH_ALTERNATE;
    maxTextureCubemap: i32 = MAXIMUM_TEXTURECUBEMAP_WIDTH;
    maxTexture1DLayered: i32 = MAXIMUM_TEXTURE1D_LAYERED_WIDTH, MAXIMUM_TEXTURE1D_LAYERED_LAYERS;
    maxTexture2DLayered: i32 =
        MAXIMUM_TEXTURE2D_LAYERED_WIDTH,
        MAXIMUM_TEXTURE2D_LAYERED_HEIGHT,
        MAXIMUM_TEXTURE2D_LAYERED_LAYERS;
    maxTextureCubemapLayered: i32 =
        MAXIMUM_TEXTURECUBEMAP_LAYERED_WIDTH, MAXIMUM_TEXTURECUBEMAP_LAYERED_LAYERS;
    maxSurface1D: i32 = MAXIMUM_SURFACE1D_WIDTH;
    maxSurface2D: i32 = MAXIMUM_SURFACE2D_WIDTH, MAXIMUM_SURFACE2D_HEIGHT;
    maxSurface3D: i32 = MAXIMUM_SURFACE3D_WIDTH, MAXIMUM_SURFACE3D_HEIGHT, MAXIMUM_SURFACE3D_DEPTH;
    maxSurface1DLayered: i32 = MAXIMUM_SURFACE1D_LAYERED_WIDTH, MAXIMUM_SURFACE1D_LAYERED_LAYERS;
    maxSurface2DLayered: i32 =
        MAXIMUM_SURFACE2D_LAYERED_WIDTH,
        MAXIMUM_SURFACE2D_LAYERED_HEIGHT,
        MAXIMUM_SURFACE2D_LAYERED_LAYERS;
    maxSurfaceCubemap: i32 = MAXIMUM_SURFACECUBEMAP_WIDTH;
    maxSurfaceCubemapLayered: i32 =
        MAXIMUM_SURFACECUBEMAP_LAYERED_WIDTH, MAXIMUM_SURFACECUBEMAP_LAYERED_LAYERS;
    surfaceAlignment: usize = SURFACE_ALIGNMENT;
    concurrentKernels: i32 = CONCURRENT_KERNELS;
    ECCEnabled: i32 = ECC_ENABLED;
    pciBusID: i32 = PCI_BUS_ID;
    pciDeviceID: i32 = PCI_DEVICE_ID;
    pciDomainID: i32 = PCI_DOMAIN_ID;
    tccDriver: i32 = TCC_DRIVER;
    asyncEngineCount: i32 = ASYNC_ENGINE_COUNT;
    unifiedAddressing: i32 = UNIFIED_ADDRESSING;
    memoryClockRate: i32 in 12 = MEMORY_CLOCK_RATE;
    memoryBusWidth: i32 = GLOBAL_MEMORY_BUS_WIDTH;
    l2CacheSize: i32 = L2_CACHE_SIZE;
    persistingL2CacheMaxSize: i32 = MAX_PERSISTING_L2_CACHE_SIZE;
    maxThreadsPerMultiProcessor: i32 = MAX_THREADS_PER_MULTIPROCESSOR;
    streamPrioritiesSupported: i32 = STREAM_PRIORITIES_SUPPORTED;
    globalL1CacheSupported: i32 = GLOBAL_L1_CACHE_SUPPORTED;
    localL1CacheSupported: i32 = LOCAL_L1_CACHE_SUPPORTED;
    sharedMemPerMultiprocessor: usize = MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
    regsPerMultiprocessor: i32 = MAX_REGISTERS_PER_MULTIPROCESSOR;
    managedMemory: i32 = MANAGED_MEMORY;
    isMultiGpuBoard: i32 = MULTI_GPU_BOARD;
    multiGpuBoardGroupID: i32 = MULTI_GPU_BOARD_GROUP_ID;
    hostNativeAtomicSupported: i32 = HOST_NATIVE_ATOMIC_SUPPORTED;
    singleToDoublePrecisionPerfRatio: i32 in 12 = SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO;
    pageableMemoryAccess: i32 = PAGEABLE_MEMORY_ACCESS;
    concurrentManagedAccess: i32 = CONCURRENT_MANAGED_ACCESS;
    computePreemptionSupported: i32 = COMPUTE_PREEMPTION_SUPPORTED;
    canUseHostPointerForRegisteredMem: i32 = CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    cooperativeLaunch: i32 = COOPERATIVE_LAUNCH;
    cooperativeMultiDeviceLaunch: i32 in 12 = COOPERATIVE_MULTI_DEVICE_LAUNCH;
    sharedMemPerBlockOptin: usize = MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    pageableMemoryAccessUsesHostPageTables: i32 = PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES;
    directManagedMemAccessFromHost: i32 = DIRECT_MANAGED_MEM_ACCESS_FROM_HOST;
    maxBlocksPerMultiProcessor: i32 = MAX_BLOCKS_PER_MULTIPROCESSOR;
    accessPolicyMaxWindowSize: i32 = MAX_ACCESS_POLICY_WINDOW_SIZE;
    reservedSharedMemPerBlock: usize = RESERVED_SHARED_MEMORY_PER_BLOCK;
    hostRegisterSupported: i32 = HOST_REGISTER_SUPPORTED;
    sparseCudaArraySupported: i32 = SPARSE_CUDA_ARRAY_SUPPORTED;
    hostRegisterReadOnlySupported: i32 = READ_ONLY_HOST_REGISTER_SUPPORTED;
    timelineSemaphoreInteropSupported: i32 = TIMELINE_SEMAPHORE_INTEROP_SUPPORTED;
    memoryPoolsSupported: i32 = MEMORY_POOLS_SUPPORTED;
    gpuDirectRDMASupported: i32 = GPU_DIRECT_RDMA_SUPPORTED;
    gpuDirectRDMAFlushWritesOptions: i32 = GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS;
    gpuDirectRDMAWritesOrdering: i32 = GPU_DIRECT_RDMA_WRITES_ORDERING;
    memoryPoolSupportedHandleTypes: i32 = MEMPOOL_SUPPORTED_HANDLE_TYPES;
    deferredMappingCudaArraySupported: i32 = DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED;
    ipcEventSupported: i32 = IPC_EVENT_SUPPORTED;
    clusterLaunch: i32 = CLUSTER_LAUNCH;
    unifiedFunctionPointers: i32 = UNIFIED_FUNCTION_POINTERS;
    deviceNumaConfig: i32 in 13 = NUMA_CONFIG;
    deviceNumaId: i32 in 13 = NUMA_ID;
    mpsEnabled: i32 in 13 = MPS_ENABLED;
    hostNumaId: i32 in 13 = HOST_NUMA_ID;
    gpuPciDeviceID: i32 in 13 = GPU_PCI_DEVICE_ID;
    gpuPciSubsystemID: i32 in 13 = GPU_PCI_SUBSYSTEM_ID;
    hostNumaMultinodeIpcSupported: i32 in 13 = HOST_NUMA_MULTINODE_IPC_SUPPORTED;
};

/// The fields that a major version has, with their offsets.
pub fn layout(major: u32) -> impl Iterator<Item = (usize, &'static Field)> {
    let is_present = move |field: &&Field| field.only_in.iter().all(|&only| only == major);
    let start = TOTAL_MEMORY + size_of::<usize>();
    FIELDS.iter().filter(is_present).scan(start, |end, field| {
        let offset = end.next_multiple_of(field.width);
        *end = offset + field.width * field.attributes.len();
        Some((offset, field))
    })
}
