//! What a device says about itself.

use margay_abi::{DeviceAttribute as A, Result, ShareableType, Status};
use margay_ptx_machine::limits::*;

use super::Device;
use crate::check::convert;

/// The name of every CPU device.
pub const NAME: &str = "Margay CPU device";
/// The nominal clock rate of its memory.
pub const MEMORY_CLOCK_RATE_KHZ: u32 = 1_600_000;
/// The longest row of a copy.
pub const MAX_PITCH: u32 = i32::MAX as u32;
/// The alignment of linear memory under a texture, and of the rows that allocations pitch.
pub const TEXTURE_ALIGNMENT: u32 = 512;
/// The alignment of the rows under a texture.
pub const TEXTURE_PITCH_ALIGNMENT: u32 = 32;
/// The nominal size of the last cache, which programs use to size their work.
const L2_CACHE_BYTES: u32 = 4 << 20;
/// The part of that cache which a program may ask to set aside. Such requests are only hints.
pub const MAX_PERSISTING_L2_BYTES: u32 = L2_CACHE_BYTES / 4 * 3;
/// The longest range that an access policy may cover.
pub const MAX_ACCESS_POLICY_BYTES: u32 = 128 << 20;

/// The largest extents of images, in elements.
pub mod extent {
    /// The width of a 1D or 2D array.
    pub const WIDTH: u32 = 131_072;
    /// The height of a 2D array.
    pub const HEIGHT: u32 = 65_536;
    /// Each side of a 3D array.
    pub const SIDE_3D: u32 = 16_384;
    /// Each side of a layer, a cubemap's face, a mipmap or an array for gathering.
    pub const SIDE: u32 = 32_768;
    /// The layers of an array.
    pub const LAYERS: u32 = 2048;
    /// The width of a texture over linear memory.
    pub const LINEAR_WIDTH: u32 = 1 << 28;
    /// The height of a texture over pitched memory.
    pub const PITCHED_HEIGHT: u32 = 65_000;
    /// The pitch, in bytes, of a texture over pitched memory.
    pub const PITCH: u32 = 2_097_120;
}

impl Device {
    /// The value of an attribute.
    pub fn attribute(&self, attribute: A) -> Result<i32> {
        let value = match attribute {
            A::PCI_BUS_ID => self.pci_bus().into(),
            A::MULTI_GPU_BOARD_GROUP_ID => self.position.into(),
            A::NUMA_ID => return Ok(-1),
            _ if attribute.name().is_none() => return Err(Status::INVALID_VALUE),
            // What is not listed is a feature that the device lacks.
            _ => execution(attribute)
                .or_else(|| memory(attribute))
                .or_else(|| images(attribute))
                .unwrap_or_else(|| has_feature(attribute).into()),
        };
        convert(value)
    }
}

fn execution(attribute: A) -> Option<u32> {
    Some(match attribute {
        A::COMPUTE_CAPABILITY_MAJOR => COMPUTE_CAPABILITY.0,
        A::COMPUTE_CAPABILITY_MINOR => COMPUTE_CAPABILITY.1,
        A::MULTIPROCESSOR_COUNT => multiprocessors(),
        A::CLOCK_RATE => CLOCK_RATE_KHZ,
        A::WARP_SIZE => WARP_SIZE,
        A::MAX_THREADS_PER_BLOCK => MAX_THREADS_PER_BLOCK,
        A::MAX_BLOCK_DIM_X => MAX_BLOCK.x,
        A::MAX_BLOCK_DIM_Y => MAX_BLOCK.y,
        A::MAX_BLOCK_DIM_Z => MAX_BLOCK.z,
        A::MAX_GRID_DIM_X => MAX_GRID.x,
        A::MAX_GRID_DIM_Y => MAX_GRID.y,
        A::MAX_GRID_DIM_Z => MAX_GRID.z,
        A::MAX_THREADS_PER_MULTIPROCESSOR => MAX_THREADS_PER_MULTIPROCESSOR,
        A::MAX_BLOCKS_PER_MULTIPROCESSOR => MAX_BLOCKS_PER_MULTIPROCESSOR,
        A::MAX_REGISTERS_PER_BLOCK | A::MAX_REGISTERS_PER_MULTIPROCESSOR => MAX_REGISTERS,
        A::SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO | A::ASYNC_ENGINE_COUNT => 2,
        A::MEM_SYNC_DOMAIN_COUNT => 1,
        _ => return None,
    })
}

fn memory(attribute: A) -> Option<u32> {
    Some(match attribute {
        A::MAX_SHARED_MEMORY_PER_BLOCK => MAX_SHARED_BYTES,
        A::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => MAX_SHARED_BYTES_OPT_IN,
        A::MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => SHARED_BYTES_PER_MULTIPROCESSOR,
        A::RESERVED_SHARED_MEMORY_PER_BLOCK => RESERVED_SHARED_BYTES_PER_BLOCK,
        A::TOTAL_CONSTANT_MEMORY => MAX_CONSTANT_BYTES,
        A::MAX_PITCH => MAX_PITCH,
        A::L2_CACHE_SIZE => L2_CACHE_BYTES,
        A::MAX_PERSISTING_L2_CACHE_SIZE => MAX_PERSISTING_L2_BYTES,
        A::MAX_ACCESS_POLICY_WINDOW_SIZE => MAX_ACCESS_POLICY_BYTES,
        // Nominal, and not zero because programs divide by them: one channel of DDR4-3200.
        A::MEMORY_CLOCK_RATE => MEMORY_CLOCK_RATE_KHZ,
        A::GLOBAL_MEMORY_BUS_WIDTH => 64,
        // The host and streams can both flush, since the memory is coherent and a fence is enough.
        A::GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS => 0b11,
        A::MEMPOOL_SUPPORTED_HANDLE_TYPES => ShareableType::POSIX_FILE_DESCRIPTOR.0,
        _ => return None,
    })
}

fn images(attribute: A) -> Option<u32> {
    Some(match attribute {
        A::TEXTURE_ALIGNMENT | A::SURFACE_ALIGNMENT => TEXTURE_ALIGNMENT,
        A::TEXTURE_PITCH_ALIGNMENT => TEXTURE_PITCH_ALIGNMENT,
        A::MAXIMUM_TEXTURE1D_LINEAR_WIDTH => extent::LINEAR_WIDTH,
        A::MAXIMUM_TEXTURE2D_LINEAR_HEIGHT => extent::PITCHED_HEIGHT,
        A::MAXIMUM_TEXTURE2D_LINEAR_PITCH => extent::PITCH,
        A::MAXIMUM_TEXTURE1D_WIDTH
        | A::MAXIMUM_TEXTURE2D_WIDTH
        | A::MAXIMUM_TEXTURE2D_LINEAR_WIDTH
        | A::MAXIMUM_SURFACE2D_WIDTH => extent::WIDTH,
        A::MAXIMUM_TEXTURE2D_HEIGHT | A::MAXIMUM_SURFACE2D_HEIGHT => extent::HEIGHT,
        A::MAXIMUM_TEXTURE3D_WIDTH
        | A::MAXIMUM_TEXTURE3D_HEIGHT
        | A::MAXIMUM_TEXTURE3D_DEPTH
        | A::MAXIMUM_TEXTURE3D_WIDTH_ALTERNATE
        | A::MAXIMUM_TEXTURE3D_HEIGHT_ALTERNATE
        | A::MAXIMUM_TEXTURE3D_DEPTH_ALTERNATE
        | A::MAXIMUM_SURFACE3D_WIDTH
        | A::MAXIMUM_SURFACE3D_HEIGHT
        | A::MAXIMUM_SURFACE3D_DEPTH => extent::SIDE_3D,
        A::MAXIMUM_TEXTURE1D_LAYERED_WIDTH
        | A::MAXIMUM_TEXTURE1D_MIPMAPPED_WIDTH
        | A::MAXIMUM_TEXTURE2D_LAYERED_WIDTH
        | A::MAXIMUM_TEXTURE2D_LAYERED_HEIGHT
        | A::MAXIMUM_TEXTURE2D_GATHER_WIDTH
        | A::MAXIMUM_TEXTURE2D_GATHER_HEIGHT
        | A::MAXIMUM_TEXTURE2D_MIPMAPPED_WIDTH
        | A::MAXIMUM_TEXTURE2D_MIPMAPPED_HEIGHT
        | A::MAXIMUM_TEXTURECUBEMAP_WIDTH
        | A::MAXIMUM_TEXTURECUBEMAP_LAYERED_WIDTH
        | A::MAXIMUM_SURFACE1D_WIDTH
        | A::MAXIMUM_SURFACE1D_LAYERED_WIDTH
        | A::MAXIMUM_SURFACE2D_LAYERED_WIDTH
        | A::MAXIMUM_SURFACE2D_LAYERED_HEIGHT
        | A::MAXIMUM_SURFACECUBEMAP_WIDTH
        | A::MAXIMUM_SURFACECUBEMAP_LAYERED_WIDTH => extent::SIDE,
        A::MAXIMUM_TEXTURE1D_LAYERED_LAYERS
        | A::MAXIMUM_TEXTURE2D_LAYERED_LAYERS
        | A::MAXIMUM_SURFACE1D_LAYERED_LAYERS
        | A::MAXIMUM_SURFACE2D_LAYERED_LAYERS => extent::LAYERS,
        A::MAXIMUM_TEXTURECUBEMAP_LAYERED_LAYERS | A::MAXIMUM_SURFACECUBEMAP_LAYERED_LAYERS => {
            extent::LAYERS / 6 * 6
        }
        _ => return None,
    })
}

fn has_feature(attribute: A) -> bool {
    matches!(
        attribute,
        A::GPU_OVERLAP
            | A::CONCURRENT_KERNELS
            | A::COMPUTE_PREEMPTION_SUPPORTED
            | A::COOPERATIVE_LAUNCH
            | A::STREAM_PRIORITIES_SUPPORTED
            | A::UNIFIED_ADDRESSING
            | A::CAN_MAP_HOST_MEMORY
            | A::HOST_REGISTER_SUPPORTED
            | A::READ_ONLY_HOST_REGISTER_SUPPORTED
            | A::CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
            | A::HOST_NATIVE_ATOMIC_SUPPORTED
            | A::MANAGED_MEMORY
            | A::CONCURRENT_MANAGED_ACCESS
            | A::GLOBAL_L1_CACHE_SUPPORTED
            | A::LOCAL_L1_CACHE_SUPPORTED
            | A::CAN_TEX2D_GATHER
            | A::CAN_USE_64_BIT_STREAM_MEM_OPS
            | A::CAN_USE_STREAM_MEM_OPS_V1
            | A::CAN_USE_64_BIT_STREAM_MEM_OPS_V1
            | A::CAN_USE_STREAM_WAIT_VALUE_NOR_V1
            | A::CAN_FLUSH_REMOTE_WRITES
            | A::CAN_USE_STREAM_WAIT_VALUE_NOR
            | A::VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
            | A::HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
            | A::MEMORY_POOLS_SUPPORTED
            | A::IPC_EVENT_SUPPORTED
    )
}
