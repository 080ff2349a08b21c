//! Starting, and what does not change about devices. All of that came in the reply to `cuInit`.

use std::ffi::CStr;

use margay_abi::*;

use super::{given, require};
use crate::forward;
use crate::session::{self, session};

/// What a device may be able to do, and cannot do for a program in another process.
const WITHHELD: [DeviceAttribute; 17] = [
    DeviceAttribute::PAGEABLE_MEMORY_ACCESS,
    DeviceAttribute::PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
    DeviceAttribute::CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM,
    DeviceAttribute::COOPERATIVE_MULTI_DEVICE_LAUNCH,
    DeviceAttribute::DMA_BUF_SUPPORTED,
    DeviceAttribute::GPU_DIRECT_RDMA_SUPPORTED,
    DeviceAttribute::GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    DeviceAttribute::HANDLE_TYPE_FABRIC_SUPPORTED,
    DeviceAttribute::MULTICAST_SUPPORTED,
    DeviceAttribute::TENSOR_MAP_ACCESS_SUPPORTED,
    DeviceAttribute::SPARSE_CUDA_ARRAY_SUPPORTED,
    DeviceAttribute::DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED,
    DeviceAttribute::TIMELINE_SEMAPHORE_INTEROP_SUPPORTED,
    DeviceAttribute::HOST_MEMORY_POOLS_SUPPORTED,
    DeviceAttribute::HOST_NUMA_MEMORY_POOLS_SUPPORTED,
    DeviceAttribute::HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    DeviceAttribute::HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
];

/// What it cannot do for a program on another host. Mirrors agree only at launches and waits.
const WITHHELD_IF_REMOTE: [DeviceAttribute; 3] = [
    DeviceAttribute::CONCURRENT_MANAGED_ACCESS,
    DeviceAttribute::DIRECT_MANAGED_MEM_ACCESS_FROM_HOST,
    DeviceAttribute::HOST_NATIVE_ATOMIC_SUPPORTED,
];

fn describe_status(text: Out<'_, HostPtr>, known: Option<&'static CStr>) -> Result {
    text.set(known.map_or(HostPtr::NULL, |known| HostPtr::new(known.as_ptr())))?;
    require(known.is_some())
}

pub fn cuGetErrorString(status: Status, text: Out<'_, HostPtr>) -> Result {
    describe_status(text, status.description())
}

pub fn cuGetErrorName(status: Status, text: Out<'_, HostPtr>) -> Result {
    describe_status(text, status.c_name())
}

/// Before `cuInit` the host's driver is unknown, and asking it would rule out a later `fork`.
pub fn cuDriverGetVersion(version: Out<'_, i32>) -> Result {
    let host = session()
        .and_then(|session| session.machine())
        .map(|machine| machine.driver_version);
    version.set(host.unwrap_or(API_VERSION).min(API_VERSION))
}

pub fn cuInit(flags: u32) -> Result {
    require(flags == 0)?;
    session::initialize()
}

pub fn cuDeviceGet(device: Out<'_, Device>, ordinal: i32) -> Result {
    session()?.device(ordinal)?;
    device.set(ordinal)
}

pub fn cuDeviceGetCount(count: Out<'_, i32>) -> Result {
    count.set(
        session()?
            .machine()?
            .devices
            .len()
            .try_into()
            .unwrap_or(i32::MAX),
    )
}

fn give_text(buffer: OutSlice<'_, u8>, text: &str) -> Result {
    write_text(
        given(buffer.filter(|buffer| !buffer.is_empty()))?,
        text.as_bytes(),
    );
    Ok(())
}

pub fn cuDeviceGetName(name: OutSlice<'_, u8>, _len: i32, device: Device) -> Result {
    give_text(name, &session()?.device(device)?.name)
}

pub fn cuDeviceGetPCIBusId(id: OutSlice<'_, u8>, _len: i32, device: Device) -> Result {
    give_text(id, &session()?.device(device)?.bus_id)
}

pub fn cuDeviceGetUuid_v2(uuid: Out<'_, Uuid>, device: Device) -> Result {
    uuid.set(session()?.device(device)?.uuid)
}

pub fn cuDeviceTotalMem_v2(bytes: Out<'_, usize>, device: Device) -> Result {
    bytes.set(session()?.device(device)?.memory)
}

pub fn cuDeviceGetAttribute(
    value: Out<'_, i32>,
    attribute: DeviceAttribute,
    device: Device,
) -> Result {
    let session = session()?;
    let is_remote = |(site, _)| session.channels.get(site).is_remote;
    match session.device(device)?.attribute(attribute) {
        Some(_)
            if WITHHELD_IF_REMOTE.contains(&attribute)
                && session.channels.place(device).is_some_and(is_remote) =>
        {
            value.set(0)
        }
        Some(_) if WITHHELD.contains(&attribute) => value.set(0),
        Some(known) => value.set(known),
        None => forward::cuDeviceGetAttribute(value, attribute, device),
    }
}

pub(super) fn attribute(attribute: DeviceAttribute, device: Device) -> Result<i32> {
    let mut value = 0;
    cuDeviceGetAttribute((&mut value).into(), attribute, device).map(|()| value)
}

pub fn cuDeviceComputeCapability(
    major: Out<'_, i32>,
    minor: Out<'_, i32>,
    device: Device,
) -> Result {
    cuDeviceGetAttribute(major, DeviceAttribute::COMPUTE_CAPABILITY_MAJOR, device)?;
    cuDeviceGetAttribute(minor, DeviceAttribute::COMPUTE_CAPABILITY_MINOR, device)
}

pub fn cuDeviceGetProperties(properties: Out<'_, DeviceProperties>, device: Device) -> Result {
    properties.set(DeviceProperties::from_attributes(|wanted| {
        attribute(wanted, device)
    })?)
}
