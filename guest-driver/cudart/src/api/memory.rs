//! Allocations. Unlike the driver, the runtime allocates nothing as null, and frees null.

use margay_abi::*;
use margay_cudart_abi::*;

use crate::{cu, registry};

pub fn cudaMalloc(address: Out<DevicePtr>, len: usize) -> Result {
    address.set(0)?;
    if len == 0 {
        Ok(())
    } else {
        cu::cuMemAlloc_v2(address, len)
    }
}

pub fn cudaMallocPitch(
    address: Out<DevicePtr>,
    pitch: Out<usize>,
    width: usize,
    height: usize,
) -> Result {
    /// The widest access that a kernel can make, which the pitch then suits.
    const ELEMENT_LEN: u32 = 16;
    address.set(0)?;
    pitch.set(0)?;
    if width == 0 || height == 0 {
        return Ok(());
    }
    cu::cuMemAllocPitch_v2(address, pitch, width, height, ELEMENT_LEN)
}

pub fn cudaMalloc3D(pitched: Out<PitchedPtr>, extent: Extent) -> Result {
    pitched.require()?;
    let Extent {
        width,
        height,
        depth,
    } = extent;
    let rows = height.checked_mul(depth).ok_or(Status::OUT_OF_MEMORY)?;
    let mut pitch = 0;
    let address = cu::get(|address| cudaMallocPitch(address, (&mut pitch).into(), width, rows))?;
    pitched.set(PitchedPtr {
        address,
        pitch,
        width,
        height,
    })
}

pub fn cudaFree(address: DevicePtr) -> Result {
    if address == 0 {
        Ok(())
    } else {
        cu::cuMemFree_v2(address)
    }
}

pub fn cudaHostAlloc(pointer: Out<HostPtr>, len: usize, flags: u32) -> Result {
    pointer.set(HostPtr::NULL)?;
    if len == 0 {
        Ok(())
    } else {
        cu::cuMemHostAlloc(pointer, len, flags)
    }
}

pub fn cudaFreeHost(pointer: HostPtr) -> Result {
    if pointer.is_null() {
        Ok(())
    } else {
        cu::cuMemFreeHost(pointer)
    }
}

pub fn cudaMallocAsync(address: Out<DevicePtr>, len: usize, stream: Stream) -> Result {
    address.set(0)?;
    if len == 0 {
        Ok(())
    } else {
        cu::cuMemAllocAsync(address, len, stream)
    }
}

pub fn cudaMallocFromPoolAsync(
    address: Out<DevicePtr>,
    len: usize,
    pool: MemPool,
    stream: Stream,
) -> Result {
    address.set(0)?;
    if len == 0 {
        Ok(())
    } else {
        cu::cuMemAllocFromPoolAsync(address, len, pool, stream)
    }
}

pub fn cudaFreeAsync(address: DevicePtr, stream: Stream) -> Result {
    if address == 0 {
        Ok(())
    } else {
        cu::cuMemFreeAsync(address, stream)
    }
}

pub fn cudaMemPoolExportToShareableHandle(
    shareable: HostPtr,
    pool: MemPool,
    kind: ShareableType,
    flags: u32,
) -> Result {
    cu::cuMemPoolExportToShareableHandle(shareable, pool, kind, flags.into())
}

pub fn cudaMemPoolImportFromShareableHandle(
    pool: Out<MemPool>,
    shareable: HostPtr,
    kind: ShareableType,
    flags: u32,
) -> Result {
    cu::cuMemPoolImportFromShareableHandle(pool, shareable, kind, flags.into())
}

pub fn cudaGetSymbolAddress(address: Out<DevicePtr>, symbol: HostPtr) -> Result {
    address.set(registry::variable(symbol)?.address)
}

pub fn cudaGetSymbolSize(len: Out<usize>, symbol: HostPtr) -> Result {
    len.set(registry::variable(symbol)?.len)
}

fn pointer_attributes(address: DevicePtr) -> Result<PointerAttributes> {
    let mut found = PointerAttributes::default();
    let (mut memory, mut managed) = (MemoryType::default(), 0_u32);
    let attributes = [
        PointerAttribute::MEMORY_TYPE,
        PointerAttribute::IS_MANAGED,
        PointerAttribute::DEVICE_ORDINAL,
        PointerAttribute::DEVICE_POINTER,
        PointerAttribute::HOST_POINTER,
    ];
    let places = [
        HostPtr::new(&raw mut memory),
        HostPtr::new(&raw mut managed),
        HostPtr::new(&raw mut found.device),
        HostPtr::new(&raw mut found.device_pointer),
        HostPtr::new(&raw mut found.host_pointer),
    ];
    cu::cuPointerGetAttributes(5, Some(&attributes), Some(&places), address)?;
    found.kind = match memory {
        _ if managed != 0 => PointerKind::Managed,
        MemoryType::HOST => PointerKind::Host,
        MemoryType::DEVICE => PointerKind::Device,
        _ => {
            (found.device, found.host_pointer) = (DEVICE_INVALID, HostPtr::at(address));
            PointerKind::Unregistered
        }
    };
    Ok(found)
}

pub fn cudaPointerGetAttributes_12(
    attributes: Out<PointerAttributes>,
    address: DevicePtr,
) -> Result {
    attributes.set(pointer_attributes(address)?)
}

pub fn cudaPointerGetAttributes_13(
    attributes: Out<PointerAttributes13>,
    address: DevicePtr,
) -> Result {
    attributes.set(resize(pointer_attributes(address)?))
}
