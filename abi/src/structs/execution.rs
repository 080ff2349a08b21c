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
