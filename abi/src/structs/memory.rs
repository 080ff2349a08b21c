//! Structures of allocations and copies.

use crate::*;

c_structs! {
    /// One side of a 2D copy: the `src` or `dst` fields of `CUDA_MEMCPY2D`. `x` is in bytes.
    CopySide2D = "" {
        x: usize,
        y: usize,
        memory: MemoryType,
        padding: u32,
        host: HostPtr,
        device: DevicePtr,
        array: Array,
        pitch: usize,
    }

    /// A 2D copy. `width` is in bytes.
    Memcpy2D = "CUDA_MEMCPY2D" {
        source: CopySide2D,
        destination: CopySide2D,
        width: usize,
        height: usize,
    }

    /// One side of a 3D copy. `x` is in bytes, and `context` is null except between peers.
    CopySide = "" {
        x: usize,
        y: usize,
        z: usize,
        level: usize,
        memory: MemoryType,
        padding: u32,
        host: HostPtr,
        device: DevicePtr,
        array: Array,
        context: Context,
        pitch: usize,
        height: usize,
    }

    /// A 3D copy. `CUDA_MEMCPY3D` is the same, with the contexts reserved.
    Memcpy3D = "CUDA_MEMCPY3D_PEER" {
        source: CopySide,
        destination: CopySide,
        width: usize,
        height: usize,
        depth: usize,
    }

    /// A device, or the host.
    Location = "CUmemLocation" {
        kind: LocationType,
        id: i32,
    }

    /// Hints for some of a batch's copies.
    CopyAttributes = "CUmemcpyAttributes" {
        source_access: SourceAccessOrder,
        source_hint: Location,
        destination_hint: Location,
        flags: u32,
    }

    /// Linear memory as a [`CopyOperand`]. Lengths are in elements; zero means packed.
    PointerOperand = "CUmemcpy3DOperand.op.ptr" {
        address: DevicePtr,
        row_len: usize,
        layer_height: usize,
        hint: Location,
    }

    /// An array as a [`CopyOperand`]. The offset is in elements.
    ArrayOperand = "CUmemcpy3DOperand.op.array" {
        array: Array,
        offset: [usize; 3],
    }

    /// One side of a batched 3D copy.
    CopyOperand = "CUmemcpy3DOperand" {
        kind: OperandType,
        padding: u32,
        operand: Union<4>,
    }

    /// One of a batch of 3D copies. The extent is in elements.
    BatchCopy3D = "CUDA_MEMCPY3D_BATCH_OP" {
        source: CopyOperand,
        destination: CopyOperand,
        extent: [usize; 3],
        source_access: SourceAccessOrder,
        flags: u32,
    }

    /// The rarer settings of physical memory.
    AllocationFlags = "CUmemAllocationProp.allocFlags" {
        compression: u8,
        gpu_direct_rdma: u8,
        usage: u16,
        reserved: [u8; 4],
    }

    /// What physical memory to create.
    AllocationProperties = "CUmemAllocationProp" {
        kind: AllocationType,
        shareable: ShareableType,
        location: Location,
        win32_metadata: HostPtr,
        flags: AllocationFlags,
    }

    /// The access that one location gets.
    AccessDesc = "CUmemAccessDesc" {
        location: Location,
        access: Access,
    }

    /// What pool to create.
    PoolProperties = "CUmemPoolProps" {
        kind: AllocationType,
        shareable: ShareableType,
        location: Location,
        win32_security: HostPtr,
        max_size: usize,
        usage: u16,
        reserved: [u8; 54],
    }

    /// Names a pool's allocation to a process that imported the pool.
    PoolPointerHandle = "CUmemPoolPtrExportData" {
        bytes: [u8; 64],
    }

    /// Names an allocation to another process.
    IpcMemHandle = "CUipcMemHandle" {
        bytes: [u8; 64],
    }
}

/// The ordinal that stands for the host where a device is expected.
pub const DEVICE_CPU: Device = -1;
/// The ordinal that stands for no device.
pub const DEVICE_INVALID: Device = -2;

impl From<Memcpy2D> for Memcpy3D {
    fn from(flat: Memcpy2D) -> Self {
        let side = |side: CopySide2D| CopySide {
            x: side.x,
            y: side.y,
            memory: side.memory,
            host: side.host,
            device: side.device,
            array: side.array,
            pitch: side.pitch,
            height: side.y.saturating_add(flat.height),
            ..CopySide::default()
        };
        Self {
            source: side(flat.source),
            destination: side(flat.destination),
            width: flat.width,
            height: flat.height,
            depth: 1,
        }
    }
}

impl Memcpy3D {
    /// How many bytes from a linear side's pointer the copy reaches, unless that overflows.
    pub fn reach(&self, side: &CopySide) -> Option<usize> {
        if self.width == 0 || self.height == 0 || self.depth == 0 {
            return Some(0);
        }
        let last_layer = side
            .z
            .checked_add(self.depth - 1)?
            .checked_mul(side.height)?;
        let last_row = last_layer
            .checked_add(side.y)?
            .checked_add(self.height - 1)?;
        last_row
            .checked_mul(side.pitch)?
            .checked_add(side.x)?
            .checked_add(self.width)
    }
}
