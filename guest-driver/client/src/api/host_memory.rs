//! Pinned and registered host memory.

use margay_abi::flags::{host_alloc, host_register};
use margay_abi::*;

use super::{given, require};
use crate::memory::{Region, RegionKind};
use crate::report::refuse;
use crate::session::session;

pub fn cuMemHostAlloc(pointer: Out<'_, HostPtr>, len: usize, flags: u32) -> Result {
    let session = session()?;
    session.registry.read().context(Context::NULL)?;
    require(!pointer.is_null() && flags & !host_alloc::KNOWN == 0)?;
    if len == 0 {
        return pointer.set(HostPtr::NULL);
    }
    // With unified addressing all pinned memory is mapped, but only the flag says that it is meant for kernels.
    let mut region = Region::allocate(
        session,
        RegionKind::Pinned,
        len,
        flags | host_alloc::DEVICEMAP,
    )?;
    if flags & host_alloc::DEVICEMAP != 0 {
        region = region.exposed(session)?;
    }
    pointer.set(HostPtr::at(region.shared))
}

pub fn cuMemFreeHost(pointer: HostPtr) -> Result {
    let session = session()?;
    if pointer.is_null() {
        return Ok(());
    }
    let region = session
        .registry
        .read()
        .host_regions
        .starting_at(pointer.address(), RegionKind::Pinned);
    given(region)?.release(session)
}

pub fn cuMemHostRegister_v2(pointer: HostPtr, len: usize, flags: u32) -> Result {
    let session = session()?;
    require(!pointer.is_null() && len > 0 && flags & !host_register::KNOWN == 0)?;
    if flags & host_register::IOMEMORY != 0 {
        return Err(refuse(
            "registering I/O memory",
            "the host cannot map a guest's devices",
        ));
    }
    // Kernels see it at another address, so whatever the flags, none can until that is asked for.
    Region::register(session, pointer.address(), len, flags).map(drop)
}

pub fn cuMemHostUnregister(pointer: HostPtr) -> Result {
    let session = session()?;
    require(!pointer.is_null())?;
    let region = session
        .registry
        .read()
        .host_regions
        .starting_at(pointer.address(), RegionKind::Registered);
    region
        .ok_or(Status::HOST_MEMORY_NOT_REGISTERED)?
        .release(session)
}

/// The address at which kernels see some host memory, which they may from now on.
pub(super) fn expose(region: &Region, address: u64) -> Result<DevicePtr> {
    region.expose(session()?)?;
    Ok(region.to_shared(address))
}

pub(super) fn find_region(address: u64) -> Result<Option<(std::sync::Arc<Region>, u64)>> {
    Ok(session()?
        .registry
        .read()
        .host_regions
        .find(address)
        .map(|(region, own)| (region.clone(), own)))
}

pub fn cuMemHostGetDevicePointer_v2(
    address: Out<'_, DevicePtr>,
    pointer: HostPtr,
    flags: u32,
) -> Result {
    let (region, own) = given(find_region(pointer.address())?)?;
    require(flags == 0)?;
    address.set(expose(&region, own)?)
}

pub fn cuMemHostGetFlags(flags: Out<'_, u32>, pointer: HostPtr) -> Result {
    let (region, _) = given(find_region(pointer.address())?)?;
    require(region.kind != RegionKind::Managed)?;
    flags.set(region.flags & host_alloc::KNOWN)
}
