//! Versions, devices and their peers.

use std::ffi::CStr;

use margay_abi::flags::context::{KNOWN, MAP_HOST, SCHED_MASK};
use margay_abi::flags::proc_address::PER_THREAD_DEFAULT_STREAM;
use margay_abi::*;
use margay_cudart_abi::*;

use crate::errors::required;
use crate::{context, cu, properties};

const VERSION_12: i32 = 12_090;
const VERSION_13: i32 = 13_000;

pub fn cudaDriverGetVersion(version: Out<i32>) -> Result {
    version.set(cu::version())
}

pub fn cudaRuntimeGetVersion_12(version: Out<i32>) -> Result {
    version.set(VERSION_12)
}

pub fn cudaRuntimeGetVersion_13(version: Out<i32>) -> Result {
    version.set(VERSION_13)
}

pub fn cudaGetDriverEntryPoint_12(
    name: Option<&CStr>,
    function: Out<HostPtr>,
    flags: u64,
    found: Out<SymbolStatus>,
    default_stream: Stream,
) -> Result {
    let version = VERSION_12.min(cu::version());
    cudaGetDriverEntryPointByVersion(name, function, version, flags, found, default_stream)
}

pub fn cudaGetDriverEntryPoint_13(
    name: Option<&CStr>,
    function: Out<HostPtr>,
    flags: u64,
    found: Out<SymbolStatus>,
    default_stream: Stream,
) -> Result {
    let version = VERSION_13.min(cu::version());
    cudaGetDriverEntryPointByVersion(name, function, version, flags, found, default_stream)
}

pub fn cudaGetDriverEntryPointByVersion(
    name: Option<&CStr>,
    function: Out<HostPtr>,
    version: i32,
    flags: u64,
    found: Out<SymbolStatus>,
    default_stream: Stream,
) -> Result {
    let flags = match (flags, default_stream) {
        (0, Stream::PER_THREAD) => PER_THREAD_DEFAULT_STREAM.into(),
        _ => flags,
    };
    match cu::cuGetProcAddress_v2(name, function, version, flags, found) {
        Err(Status::NOT_FOUND) => function.set(HostPtr::NULL),
        result => result,
    }
}

pub fn cudaGetDeviceCount(count: Out<i32>) -> Result {
    // Programs that ignore the error must still see no device.
    count.set(0)?;
    cu::cuDeviceGetCount(count)
}

pub fn cudaGetDeviceProperties_12(properties: Out<DeviceProp11>, device: Device) -> Result {
    properties.set(resize::<DeviceProp12, _>(properties::of(device, 12)?))
}

pub fn cudaGetDeviceProperties_v2_12(properties: Out<DeviceProp12>, device: Device) -> Result {
    properties.set(properties::of(device, 12)?)
}

pub fn cudaGetDeviceProperties_13(properties: Out<DeviceProp13>, device: Device) -> Result {
    properties.set(properties::of(device, 13)?)
}

pub fn cudaChooseDevice_12(device: Out<Device>, wanted: Option<&DeviceProp12>) -> Result {
    device.set(properties::closest(required(wanted)?, 12)?)
}

pub fn cudaChooseDevice_13(device: Out<Device>, wanted: Option<&DeviceProp13>) -> Result {
    device.set(properties::closest(required(wanted)?, 13)?)
}

pub use cu::cuDeviceGetByPCIBusId as cudaDeviceGetByPCIBusId;

pub fn cudaDeviceGetTexture1DLinearMaxWidth(
    width: Out<usize>,
    channels: Option<&ChannelFormat>,
    device: Device,
) -> Result {
    let (format, channels) = required(channels)?.to_driver()?;
    cu::cuDeviceGetTexture1DLinearMaxWidth(width, format, channels, device)
}

fn set_flags(device: Device, flags: u32) -> Result {
    if flags & !KNOWN != 0 || (flags & SCHED_MASK).count_ones() > 1 {
        return Err(Status::INVALID_VALUE);
    }
    // A primary context always maps host memory.
    cu::cuDevicePrimaryCtxSetFlags_v2(device, flags & !MAP_HOST)
}

pub fn cudaInitDevice(device: Device, device_flags: u32, flags: u32) -> Result {
    const FLAGS_ARE_VALID: u32 = 1;
    match flags {
        0 => {}
        FLAGS_ARE_VALID => set_flags(device, device_flags)?,
        _ => return Err(Status::INVALID_VALUE),
    }
    context::primary(device).map(drop)
}

pub fn cudaSetDevice(device: Device) -> Result {
    context::select(device)
}

pub fn cudaGetDevice(device: Out<Device>) -> Result {
    device.set(context::device()?)
}

pub fn cudaSetValidDevices(devices: Option<&[Device]>, count: i32) -> Result {
    let present = cu::get(cu::cuDeviceGetCount)?;
    let devices = required(devices.filter(|_| count <= present))?;
    if !devices.iter().all(|device| (0..present).contains(device)) {
        return Err(Status::INVALID_DEVICE);
    }
    context::set_candidates(devices)
}

pub fn cudaSetDeviceFlags(flags: u32) -> Result {
    set_flags(context::device()?, flags)?;
    context::within(&|| Ok(()))
}

pub fn cudaGetDeviceFlags(flags: Out<u32>) -> Result {
    let current = context::current()?;
    if !current.is_null() && context::device_of_primary(current).is_none() {
        return cu::cuCtxGetFlags(flags);
    }
    let device = context::device()?;
    let set = cu::get(|set| cu::cuDevicePrimaryCtxGetState(device, set, (&mut 0).into()))?;
    flags.set(set | MAP_HOST)
}

pub fn cudaDeviceReset() -> Result {
    context::reset()
}

fn peer_context(peer: Device) -> Result<Context> {
    if peer == context::device()? {
        return Err(Status::INVALID_DEVICE);
    }
    context::primary(peer)
}

pub fn cudaDeviceEnablePeerAccess(peer: Device, flags: u32) -> Result {
    cu::cuCtxEnablePeerAccess(peer_context(peer)?, flags)
}

pub fn cudaDeviceDisablePeerAccess(peer: Device) -> Result {
    cu::cuCtxDisablePeerAccess(peer_context(peer)?)
}
