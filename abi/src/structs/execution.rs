//! Structures of devices, contexts, streams and launches.

use crate::*;

c_structs! {
    /// A device's identity.
    Uuid = "CUuuid" {
        bytes: [u8; 16],
    }

    /// The few properties that the oldest query returns.
    DeviceProperties = "CUdevprop" {
        max_threads_per_block: i32,
        max_threads_dim: [i32; 3],
        max_grid_size: [i32; 3],
        shared_mem_per_block: i32,
        total_constant_memory: i32,
        simd_width: i32,
        mem_pitch: i32,
        regs_per_block: i32,
        clock_rate: i32,
        texture_align: i32,
    }

    /// The part of a device that a context may use.
    ExecAffinity = "CUexecAffinityParam" {
        kind: ExecAffinityType,
        sm_count: u32,
    }

    /// The rarer settings of a new context.
    ContextParams = "CUctxCreateParams" {
        affinities: HostPtr,
        affinity_count: i32,
        padding: u32,
        graphics_sharing: HostPtr,
    }

    /// Names an event to another process.
    IpcEventHandle = "CUipcEventHandle" {
        bytes: [u8; 64],
    }

    /// A wait for a value or a write of one. A flush or barrier has its flags in `padding0`.
    MemOp = "CUstreamBatchMemOpParams.waitValue" {
        operation: MemOpType,
        padding0: u32,
        address: DevicePtr,
        value: u64,
        flags: u32,
        padding1: u32,
        alias: DevicePtr,
        padding2: u64,
    }

    /// A range of memory and how the cache should keep it.
    AccessPolicyWindow = "CUaccessPolicyWindow" {
        base: DevicePtr,
        len: usize,
        hit_ratio: f32,
        hit_property: u32,
        miss_property: u32,
        padding: u32,
    }

    /// An event that a launch records. A completion event has no `at_block_start`.
    LaunchEvent = "CUlaunchAttributeValue.programmaticEvent" {
        event: Event,
        flags: i32,
        at_block_start: i32,
    }

    /// One attribute of an extended launch.
    LaunchAttribute = "CUlaunchAttribute" {
        id: LaunchAttributeId,
        reserved: u32,
        value: LaunchAttributeValue,
    }

    /// The shape, stream and attributes of an extended launch.
    LaunchConfig = "CUlaunchConfig" {
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        padding0: u32,
        stream: Stream,
        attributes: HostPtr,
        attribute_count: u32,
        padding1: u32,
    }
}

/// The value of a launch attribute, whose member follows from the attribute's id.
pub type LaunchAttributeValue = Union<8>;

impl DeviceProperties {
    /// The properties of the device whose attributes `get` gives.
    pub fn from_attributes(
        get: impl Fn(DeviceAttribute) -> crate::Result<i32>,
    ) -> crate::Result<Self> {
        use DeviceAttribute as A;
        Ok(Self {
            max_threads_per_block: get(A::MAX_THREADS_PER_BLOCK)?,
            max_threads_dim: [
                get(A::MAX_BLOCK_DIM_X)?,
                get(A::MAX_BLOCK_DIM_Y)?,
                get(A::MAX_BLOCK_DIM_Z)?,
            ],
            max_grid_size: [
                get(A::MAX_GRID_DIM_X)?,
                get(A::MAX_GRID_DIM_Y)?,
                get(A::MAX_GRID_DIM_Z)?,
            ],
            shared_mem_per_block: get(A::MAX_SHARED_MEMORY_PER_BLOCK)?,
            total_constant_memory: get(A::TOTAL_CONSTANT_MEMORY)?,
            simd_width: get(A::WARP_SIZE)?,
            mem_pitch: get(A::MAX_PITCH)?,
            regs_per_block: get(A::MAX_REGISTERS_PER_BLOCK)?,
            clock_rate: get(A::CLOCK_RATE)?,
            texture_align: get(A::TEXTURE_ALIGNMENT)?,
        })
    }
}
