//! The runtime's C types, where the driver has none with the same layout.

use margay_abi::*;

c_enums! {
    /// The direction of a copy.
    CopyKind = "cudaMemcpyKind", "cudaMemcpy" {
        HostToHost = 0,
        HostToDevice = 1,
        DeviceToHost = 2,
        DeviceToDevice = 3,
        Default = 4,
    }

    /// What an address points at.
    PointerKind = "cudaMemoryType", "cudaMemoryType" {
        Unregistered = 0,
        Host = 1,
        Device = 2,
        Managed = 3,
    }

    /// Whether a texture gives integers as they are, or scaled to floats.
    ReadMode = "cudaTextureReadMode", "cudaReadMode" {
        ElementType = 0,
        NormalizedFloat = 1,
    }

    /// How the bits of an element's channels are read.
    ChannelKind = "cudaChannelFormatKind", "cudaChannelFormatKind" {
        Signed = 0,
        Unsigned = 1,
        Float = 2,
        NV12 = 4,
        UnsignedNormalized8X1 = 5,
        UnsignedNormalized8X2 = 6,
        UnsignedNormalized8X4 = 7,
        UnsignedNormalized16X1 = 8,
        UnsignedNormalized16X2 = 9,
        UnsignedNormalized16X4 = 10,
        SignedNormalized8X1 = 11,
        SignedNormalized8X2 = 12,
        SignedNormalized8X4 = 13,
        SignedNormalized16X1 = 14,
        SignedNormalized16X2 = 15,
        SignedNormalized16X4 = 16,
        UnsignedBlockCompressed1 = 17,
        UnsignedBlockCompressed1SRGB = 18,
        UnsignedBlockCompressed2 = 19,
        UnsignedBlockCompressed2SRGB = 20,
        UnsignedBlockCompressed3 = 21,
        UnsignedBlockCompressed3SRGB = 22,
        UnsignedBlockCompressed4 = 23,
        SignedBlockCompressed4 = 24,
        UnsignedBlockCompressed5 = 25,
        SignedBlockCompressed5 = 26,
        UnsignedBlockCompressed6H = 27,
        SignedBlockCompressed6H = 28,
        UnsignedBlockCompressed7 = 29,
        UnsignedBlockCompressed7SRGB = 30,
        UnsignedNormalized1010102 = 31,
    }
}

c_structs! {
    /// The shape of a grid or block.
    Dim3 = "dim3" { x: u32, y: u32, z: u32 }

    /// The shape, stream and attributes of an extended launch.
    Launch = "cudaLaunchConfig_t" {
        grid: Dim3,
        block: Dim3,
        shared_bytes: usize,
        stream: Stream,
        attributes: HostPtr,
        attribute_count: u32,
        padding: u32,
    }

    /// The properties of a kernel.
    FunctionAttributes = "cudaFuncAttributes" {
        shared_bytes: usize,
        constant_bytes: usize,
        local_bytes: usize,
        max_threads_per_block: i32,
        registers: i32,
        ptx_version: i32,
        binary_version: i32,
        cache_mode_ca: i32,
        max_dynamic_shared_bytes: i32,
        preferred_carveout: i32,
        cluster_size_must_be_set: i32,
        cluster_width: i32,
        cluster_height: i32,
        cluster_depth: i32,
        cluster_scheduling_policy: i32,
        non_portable_cluster_size: i32,
        reserved: [i32; 16],
        padding: u32,
    }

    /// What an address points at. CUDA 13 adds reserved space.
    PointerAttributes = "cudaPointerAttributes" {
        kind: PointerKind,
        device: Device,
        device_pointer: DevicePtr,
        host_pointer: HostPtr,
    }

    /// A size, whose width is in elements if an array takes part and otherwise in bytes.
    Extent = "cudaExtent" { width: usize, height: usize, depth: usize }

    /// An offset, whose `x` is in an array's elements or in bytes.
    Position = "cudaPos" { x: usize, y: usize, z: usize }

    /// Linear memory as slices of `height` rows, `pitch` bytes apart.
    PitchedPtr = "cudaPitchedPtr" { address: DevicePtr, pitch: usize, width: usize, height: usize }

    /// One side of a 3D copy: an array, or else linear memory.
    Operand = "" { array: Array, position: Position, linear: PitchedPtr }

    /// A 3D copy.
    Copy3D = "cudaMemcpy3DParms" {
        source: Operand,
        destination: Operand,
        extent: Extent,
        kind: CopyKind,
        padding: u32,
    }

    /// A 3D copy between devices.
    PeerCopy3D = "cudaMemcpy3DPeerParms" {
        source: Operand,
        source_device: Device,
        padding0: u32,
        destination: Operand,
        destination_device: Device,
        padding1: u32,
        extent: Extent,
    }

    /// A copy node, as a member of [`NodeParams`].
    CopyNode = "cudaMemcpyNodeParams" { flags: i32, reserved: [i32; 3], copy: Copy3D }

    /// The bits in each channel of an element, and how they are read.
    ChannelFormat = "cudaChannelFormatDesc" { x: i32, y: i32, z: i32, w: i32, kind: ChannelKind }

    /// Linear memory as a [`Resource`].
    LinearMemory = "cudaResourceDesc.res.linear" {
        address: DevicePtr,
        channels: ChannelFormat,
        padding: u32,
        len: usize,
    }

    /// Pitched memory as a [`Resource`].
    PitchedMemory = "cudaResourceDesc.res.pitch2D" {
        address: DevicePtr,
        channels: ChannelFormat,
        padding: u32,
        width: usize,
        height: usize,
        pitch: usize,
    }

    /// What backs a texture or surface. CUDA 13 adds reserved space.
    Resource = "cudaResourceDesc" { kind: ResourceType, padding: u32, resource: Union<7> }

    /// How a texture is sampled.
    Sampling = "cudaTextureDesc" {
        address_mode: [AddressMode; 3],
        filter_mode: FilterMode,
        read_mode: ReadMode,
        srgb: i32,
        border_color: [f32; 4],
        normalized_coordinates: i32,
        max_anisotropy: u32,
        mipmap_filter_mode: FilterMode,
        mipmap_level_bias: f32,
        min_mipmap_level: f32,
        max_mipmap_level: f32,
        disable_trilinear_optimization: i32,
        seamless_cubemap: i32,
    }

    /// The part of an array that a texture sees. The driver's, and CUDA 13's, add reserved space.
    View = "cudaResourceViewDesc" {
        format: ViewFormat,
        padding: u32,
        width: usize,
        height: usize,
        depth: usize,
        first_level: u32,
        last_level: u32,
        first_layer: u32,
        last_layer: u32,
    }
}

/// [`PointerAttributes`] in CUDA 13.
pub type PointerAttributes13 = Union<11>;
/// [`Resource`] in CUDA 13.
pub type Resource13 = Union<18>;
/// The start of [`DeviceProp12`], which is all that CUDA 12's oldest query fills.
pub type DeviceProp11 = Union<91>;
/// `cudaDeviceProp` in CUDA 12. [`crate::properties`] lays it out.
pub type DeviceProp12 = Union<129>;
/// `cudaDeviceProp` in CUDA 13.
pub type DeviceProp13 = Union<126>;

/// Converts between two structures of which one is the start of the other. What it adds is zero.
pub fn resize<From: Pod, To: Pod>(from: From) -> To {
    let mut to = To::zeroed();
    let len = size_of::<From>().min(size_of::<To>());
    bytemuck::bytes_of_mut(&mut to)[..len].copy_from_slice(&bytemuck::bytes_of(&from)[..len]);
    to
}
