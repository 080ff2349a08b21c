//! Structures of arrays, textures and surfaces.

use crate::*;

c_structs! {
    /// The shape of a 1D or 2D array.
    ArrayDescriptor = "CUDA_ARRAY_DESCRIPTOR" {
        width: usize,
        height: usize,
        format: ArrayFormat,
        channels: u32,
    }

    /// The shape of any array.
    Array3DDescriptor = "CUDA_ARRAY3D_DESCRIPTOR" {
        width: usize,
        height: usize,
        depth: usize,
        format: ArrayFormat,
        channels: u32,
        flags: u32,
        padding: u32,
    }

    /// The tiling of a sparse array.
    SparseProperties = "CUDA_ARRAY_SPARSE_PROPERTIES" {
        tile_extent: [u32; 3],
        tail_first_level: u32,
        tail_size: u64,
        flags: u32,
        reserved: [u32; 4],
        padding: u32,
    }

    /// The memory that an array with deferred mapping needs.
    MemoryRequirements = "CUDA_ARRAY_MEMORY_REQUIREMENTS" {
        size: usize,
        alignment: usize,
        reserved: [u32; 4],
    }

    /// Linear memory as a resource.
    LinearResource = "CUDA_RESOURCE_DESC.res.linear" {
        address: DevicePtr,
        format: ArrayFormat,
        channels: u32,
        len: usize,
    }

    /// Pitched memory as a resource.
    PitchedResource = "CUDA_RESOURCE_DESC.res.pitch2D" {
        address: DevicePtr,
        format: ArrayFormat,
        channels: u32,
        width: usize,
        height: usize,
        pitch: usize,
    }

    /// What backs a texture or surface. An array's member is its handle.
    ResourceDesc = "CUDA_RESOURCE_DESC" {
        kind: ResourceType,
        padding0: u32,
        resource: Union<16>,
        flags: u32,
        padding1: u32,
    }

    /// How a texture is sampled.
    TextureDesc = "CUDA_TEXTURE_DESC" {
        address_mode: [AddressMode; 3],
        filter_mode: FilterMode,
        flags: u32,
        max_anisotropy: u32,
        mipmap_filter_mode: FilterMode,
        mipmap_level_bias: f32,
        min_mipmap_level: f32,
        max_mipmap_level: f32,
        border_color: [f32; 4],
        reserved: [i32; 12],
    }

    /// The part of an array that a texture sees.
    ResourceViewDesc = "CUDA_RESOURCE_VIEW_DESC" {
        format: ViewFormat,
        padding: u32,
        width: usize,
        height: usize,
        depth: usize,
        first_level: u32,
        last_level: u32,
        first_layer: u32,
        last_layer: u32,
        reserved: [u32; 16],
    }
}
