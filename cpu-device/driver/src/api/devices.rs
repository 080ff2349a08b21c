//! Initialization, and questions about devices.

use std::ffi::CStr;
use std::sync::atomic::{Ordering, fence};

use margay_abi::*;
use margay_ptx_machine::limits::COMPUTE_CAPABILITY;

use crate::check::{convert, given, valid};
use crate::memory::array::Element;
use crate::{context, device, exports, process};

/// Every `CUatomicOperationCapability`: signed, unsigned, reduction, and 32-bit and 64-bit scalars.
const ATOMIC_CAPABILITIES: u32 = 0x1f;
/// `CU_ATOMIC_OPERATION_MAX`
const ATOMIC_OPERATIONS: u32 = 13;

pub fn cuInit(flags: u32) -> Result {
    valid(flags == 0)?;
    process::initialize()
}

pub fn cuDriverGetVersion(version: Out<i32>) -> Result {
    version.set(API_VERSION)
}

pub fn cuGetErrorString(status: Status, text: Out<HostPtr>) -> Result {
    give_text(text, status.description())
}

pub fn cuGetErrorName(status: Status, text: Out<HostPtr>) -> Result {
    give_text(text, status.c_name())
}

fn give_text(place: Out<HostPtr>, text: Option<&'static CStr>) -> Result {
    place.set(text.map_or(HostPtr::NULL, |text| HostPtr::new(text.as_ptr())))?;
    valid(text.is_some())
}

pub fn cuGetProcAddress_v2(
    name: Option<&CStr>,
    function: Out<HostPtr>,
    version: i32,
    flags: u64,
    found: Out<SymbolStatus>,
) -> Result {
    let per_thread = u64::from(flags::proc_address::PER_THREAD_DEFAULT_STREAM);
    valid(version <= API_VERSION && flags <= per_thread)?;
    let export = exports::find_export(given(name)?.to_bytes(), version, flags == per_thread);
    found.offer(export.err().unwrap_or(SymbolStatus::SUCCESS));
    function.set(export.unwrap_or_default())
}

pub fn cuDeviceGet(found: Out<Device>, ordinal: i32) -> Result {
    found.set(device::get(ordinal)?.ordinal)
}

pub fn cuDeviceGetCount(count: Out<i32>) -> Result {
    count.set(convert(device::all().len())?)
}

pub fn cuDeviceGetName(name: OutSlice<u8>, len: i32, ordinal: Device) -> Result {
    device::get(ordinal)?;
    valid(len > 0)?;
    write_text(given(name)?, device::NAME.as_bytes());
    Ok(())
}

pub fn cuDeviceGetUuid_v2(uuid: Out<Uuid>, ordinal: Device) -> Result {
    uuid.set(device::get(ordinal)?.uuid())
}

pub fn cuDeviceTotalMem_v2(bytes: Out<usize>, ordinal: Device) -> Result {
    bytes.set(device::get(ordinal)?.total_bytes)
}

pub fn cuDeviceGetPCIBusId(id: OutSlice<u8>, len: i32, ordinal: Device) -> Result {
    let text = format!("0000:{:02X}:00.0", device::get(ordinal)?.pci_bus());
    valid(len > 0)?;
    write_text(given(id)?, text.as_bytes());
    Ok(())
}

pub fn cuDeviceGetByPCIBusId(found: Out<Device>, id: Option<&CStr>) -> Result {
    let text = given(given(id)?.to_str().ok())?;
    let fields = text
        .split([':', '.'])
        .map(|field| u32::from_str_radix(field, 16).ok());
    let wanted = match (
        &given(fields.collect::<Option<Vec<_>>>())?[..],
        text.contains('.'),
    ) {
        (&[domain, bus, slot, function], true) => [domain, bus, slot, function],
        (&[bus, slot, function], true) => [0, bus, slot, function],
        (&[domain, bus, slot], false) => [domain, bus, slot, 0],
        _ => return Err(Status::INVALID_VALUE),
    };
    let device = device::all()
        .iter()
        .find(|device| [0, device.pci_bus().into(), 0, 0] == wanted);
    found.set(device.ok_or(Status::INVALID_DEVICE)?.ordinal)
}

pub fn cuDeviceComputeCapability(major: Out<i32>, minor: Out<i32>, ordinal: Device) -> Result {
    device::get(ordinal)?;
    major.set(convert(COMPUTE_CAPABILITY.0)?)?;
    minor.set(convert(COMPUTE_CAPABILITY.1)?)
}

pub fn cuDeviceGetProperties(properties: Out<DeviceProperties>, ordinal: Device) -> Result {
    let device = device::get(ordinal)?;
    properties.set(DeviceProperties::from_attributes(|wanted| {
        device.attribute(wanted)
    })?)
}

pub fn cuDeviceGetAttribute(
    value: Out<i32>,
    attribute: DeviceAttribute,
    ordinal: Device,
) -> Result {
    value.set(device::get(ordinal)?.attribute(attribute)?)
}

pub fn cuDeviceGetTexture1DLinearMaxWidth(
    width: Out<usize>,
    format: ArrayFormat,
    channels: u32,
    ordinal: Device,
) -> Result {
    device::get(ordinal)?;
    Element::new(format, channels)?;
    width.set(device::extent::LINEAR_WIDTH as usize)
}

pub fn cuDeviceGetExecAffinitySupport(
    supported: Out<i32>,
    kind: ExecAffinityType,
    ordinal: Device,
) -> Result {
    device::get(ordinal)?;
    valid(kind == ExecAffinityType::SM_COUNT)?;
    supported.set(0)
}

pub fn cuDeviceGetHostAtomicCapabilities(
    capabilities: OutSlice<u32>,
    operations: Option<&[AtomicOperation]>,
    count: u32,
    ordinal: Device,
) -> Result {
    device::get(ordinal)?;
    valid(
        count > 0
            && given(operations)?
                .iter()
                .all(|operation| operation.0 < ATOMIC_OPERATIONS),
    )?;
    given(capabilities)?
        .iter()
        .for_each(|place| place.set(ATOMIC_CAPABILITIES));
    Ok(())
}

pub fn cuDeviceCanAccessPeer(can: Out<i32>, ordinal: Device, peer: Device) -> Result {
    device::get(ordinal).and(device::get(peer))?;
    can.set((ordinal != peer).into())
}

fn check_pair(source: Device, destination: Device) -> Result {
    device::get(source).and(device::get(destination))?;
    crate::check::ensure(source != destination, Status::INVALID_DEVICE)
}

pub fn cuDeviceGetP2PAttribute(
    value: Out<i32>,
    attribute: PeerAttribute,
    source: Device,
    destination: Device,
) -> Result {
    check_pair(source, destination)?;
    valid(attribute.name().is_some())?;
    let is_zero = matches!(
        attribute,
        PeerAttribute::PERFORMANCE_RANK | PeerAttribute::ONLY_PARTIAL_NATIVE_ATOMIC_SUPPORTED
    );
    value.set((!is_zero).into())
}

pub fn cuDeviceGetP2PAtomicCapabilities(
    capabilities: OutSlice<u32>,
    operations: Option<&[AtomicOperation]>,
    count: u32,
    source: Device,
    destination: Device,
) -> Result {
    check_pair(source, destination)?;
    cuDeviceGetHostAtomicCapabilities(capabilities, operations, count, source)
}

/// The device's memory is the host's, which is coherent with adapters, so a fence is enough.
pub fn cuFlushGPUDirectRDMAWrites(target: u32, scope: u32) -> Result {
    const CURRENT_CONTEXT: u32 = 0;
    const TO_OWNER: u32 = 100;
    const TO_ALL_DEVICES: u32 = 200;
    context::current()?;
    valid(target == CURRENT_CONTEXT && matches!(scope, TO_OWNER | TO_ALL_DEVICES))?;
    fence(Ordering::SeqCst);
    Ok(())
}
