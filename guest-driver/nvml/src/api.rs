//! The functions, under NVML's names. Devices are numbered as CUDA numbers them when none is hidden.

use std::ffi::CStr;
use std::fs;

use margay_abi::{Device, DeviceAttribute, HostPtr, Out, OutSlice, Pod, Result, Status};
use margay_client::monitor::devices;
use margay_client::{api as cuda, forward};
use margay_nvml_abi::answers::{self, Users};
use margay_nvml_abi::*;
use margay_wire::messages::{Bytes, DeviceInfo};

pub static USERS: Users = Users::new();

include!(concat!(env!("OUT_DIR"), "/stubs.rs"));

fn ordinal(gpu: Gpu) -> Result<Device> {
    (gpu.index_below(devices()?.len())?.try_into()).map_err(|_| status::INVALID_ARGUMENT)
}

fn described(gpu: Gpu) -> Result<&'static DeviceInfo> {
    let all = devices()?;
    Ok(&all[gpu.index_below(all.len())?])
}

fn find(device: Out<'_, Gpu>, is_wanted: impl Fn(&DeviceInfo) -> bool) -> Result {
    let index = devices()?.iter().position(is_wanted);
    device.set(Gpu::with_index(index.ok_or(status::NOT_FOUND)?))
}

fn utf8(text: Option<&CStr>) -> Result<&str> {
    text.and_then(|text| text.to_str().ok())
        .ok_or(status::INVALID_ARGUMENT)
}

/// The structures that a call returns as bytes.
fn rows<T: Pod>(call: impl FnOnce(&mut Bytes) -> Result) -> Result<Vec<T>> {
    let mut bytes = Bytes::default();
    call(&mut bytes)?;
    Ok(bytes
        .0
        .chunks_exact(size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
        .collect())
}

pub fn nvmlInitWithFlags(_flags: u32) -> Result {
    USERS.add();
    Ok(())
}

/// The channel stays open, because monitors shut down and start again for each reading.
pub fn nvmlShutdown() -> Result {
    USERS.remove()
}

fn driver_version() -> Result<Vec<u8>> {
    rows(|version| forward::margayNvmlDriverVersion(0, version))
}

pub fn nvmlSystemGetDriverVersion(text: OutSlice<'_, u8>, _: u32) -> Result {
    answers::text(text, driver_version()?)
}

pub fn nvmlSystemGetNVMLVersion(text: OutSlice<'_, u8>, _: u32) -> Result {
    let major = format!("{}.", margay_abi::API_VERSION / 1000);
    answers::text(text, [major.into_bytes(), driver_version()?].concat())
}

pub fn nvmlSystemGetCudaDriverVersion_v2(version: Out<'_, i32>) -> Result {
    cuda::cuDriverGetVersion(version)
}

/// A name that is too long is cut.
pub fn nvmlSystemGetProcessName(pid: u32, text: OutSlice<'_, u8>, _: u32) -> Result {
    let room = text
        .filter(|room| !room.is_empty())
        .ok_or(status::INVALID_ARGUMENT)?;
    let command = fs::read(format!("/proc/{pid}/cmdline")).map_err(|_| status::NOT_FOUND)?;
    margay_abi::write_text(
        room,
        command.split(|&byte| byte == 0).next().unwrap_or_default(),
    );
    Ok(())
}

pub fn nvmlDeviceGetCount_v2(count: Out<'_, u32>) -> Result {
    count.set(devices()?.len().try_into().unwrap_or(u32::MAX))
}

pub fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: Out<'_, Gpu>) -> Result {
    let gpu = Gpu::with_index(index as usize);
    described(gpu).and_then(|_| device.set(gpu))
}

pub fn nvmlDeviceGetHandleByUUID(uuid: Option<&CStr>, device: Out<'_, Gpu>) -> Result {
    let uuid = utf8(uuid)?;
    find(device, |info| {
        info.uuid.to_string().eq_ignore_ascii_case(uuid)
    })
}

pub fn nvmlDeviceGetHandleByPciBusId_v2(id: Option<&CStr>, device: Out<'_, Gpu>) -> Result {
    let place = PciInfo::parse(utf8(id)?).ok_or(status::INVALID_ARGUMENT)?;
    find(device, |info| PciInfo::parse(&info.bus_id) == Some(place))
}

pub fn nvmlDeviceGetIndex(device: Gpu, index: Out<'_, u32>) -> Result {
    index.set(ordinal(device)?.unsigned_abs())
}

pub fn nvmlDeviceGetName(device: Gpu, text: OutSlice<'_, u8>, _: u32) -> Result {
    answers::text(text, &described(device)?.name)
}

pub fn nvmlDeviceGetUUID(device: Gpu, text: OutSlice<'_, u8>, _: u32) -> Result {
    answers::text(text, described(device)?.uuid.to_string())
}

pub fn nvmlDeviceGetCudaComputeCapability(
    device: Gpu,
    major: Out<'_, i32>,
    minor: Out<'_, i32>,
) -> Result {
    cuda::cuDeviceGetAttribute(
        major,
        DeviceAttribute::COMPUTE_CAPABILITY_MAJOR,
        ordinal(device)?,
    )?;
    cuda::cuDeviceGetAttribute(
        minor,
        DeviceAttribute::COMPUTE_CAPABILITY_MINOR,
        ordinal(device)?,
    )
}

/// An instance that the host lends is a whole GPU to the guest.
pub fn nvmlDeviceIsMigDeviceHandle(device: Gpu, is_instance: Out<'_, u32>) -> Result {
    described(device).and_then(|_| is_instance.set(0))
}

/// Gives the state "not supported", which is all zeros. PyTorch takes an error here to be fatal.
pub fn nvmlDeviceGetGpuFabricInfoV(device: Gpu, info: HostPtr) -> Result {
    described(device)?;
    // SAFETY: the caller's structure begins with its version, whose low 24 bits are its size.
    unsafe {
        let len = (info.read::<u32>()? & 0xff_ffff) as usize;
        let rest = len.checked_sub(4).filter(|&rest| rest < 1024);
        info.cast::<u8>()
            .add(4)
            .write_bytes(0, rest.ok_or(status::ARGUMENT_VERSION_MISMATCH)?);
    }
    Ok(())
}

pub fn nvmlDeviceGetPciInfo_v3(device: Gpu, info: Out<'_, PciInfo>) -> Result {
    let mut found = PciInfo::parse(&described(device)?.bus_id).ok_or(status::UNKNOWN)?;
    match forward::margayNvmlPciIds(ordinal(device)?, &mut found.product, &mut found.subsystem) {
        // The place is known without the host's NVML, and is what callers want.
        Ok(()) | Err(status::LIBRARY_NOT_FOUND | status::NOT_SUPPORTED) => info.set(found),
        Err(status) => Err(status),
    }
}

pub fn nvmlDeviceGetTemperatureV(device: Gpu, reading: Out<'_, Temperature>) -> Result {
    let (asked, mut celsius) = (reading.get()?, 0);
    if asked.version != Temperature::VERSION {
        return Err(status::ARGUMENT_VERSION_MISMATCH);
    }
    forward::nvmlDeviceGetTemperature(ordinal(device)?, asked.sensor, &mut celsius)?;
    reading.set(Temperature {
        celsius: celsius.cast_signed(),
        ..asked
    })
}

fn memory_of(device: Gpu) -> Result<Memory> {
    let mut memory = Memory::default();
    forward::margayNvmlMemory(
        ordinal(device)?,
        &mut memory.total,
        &mut memory.used,
        &mut memory.free,
    )?;
    Ok(memory)
}

pub fn nvmlDeviceGetMemoryInfo(device: Gpu, memory: Out<'_, Memory>) -> Result {
    memory.set(memory_of(device)?)
}

pub fn nvmlDeviceGetMemoryInfo_v2(device: Gpu, memory: Out<'_, MemoryV2>) -> Result {
    let asked = memory.get()?;
    if asked.version != MemoryV2::VERSION {
        return Err(status::ARGUMENT_VERSION_MISMATCH);
    }
    let Memory { total, free, used } = memory_of(device)?;
    let reserved = total.saturating_sub(free).saturating_sub(used);
    memory.set(MemoryV2 {
        total,
        reserved,
        free,
        used,
        ..asked
    })
}

/// The tenant's share of the device's time, and each of its processes' ids with theirs.
fn activity(device: Gpu) -> Result<(u32, Vec<[u32; 2]>)> {
    let mut tenant = 0;
    let processes =
        rows(|processes| forward::margayNvmlActivity(ordinal(device)?, &mut tenant, processes))?;
    Ok((tenant, processes))
}

pub fn nvmlDeviceGetUtilizationRates(device: Gpu, rates: Out<'_, Utilization>) -> Result {
    rates.set(Utilization {
        gpu: activity(device)?.0,
        memory: 0,
    })
}

pub fn nvmlDeviceGetProcessUtilization(
    device: Gpu,
    room: OutSlice<'_, ProcessSample>,
    count: Out<'_, u32>,
    since: u64,
) -> Result {
    let samples = activity(device)?
        .1
        .into_iter()
        .map(|[pid, percent]| ProcessSample::now(pid, percent));
    answers::samples(count, room, samples.collect(), since)
}

fn processes(device: Gpu) -> Result<Vec<Process>> {
    rows(|processes| forward::margayNvmlProcesses(ordinal(device)?, processes))
}

pub fn nvmlDeviceGetComputeRunningProcesses_v3(
    device: Gpu,
    count: Out<'_, u32>,
    room: OutSlice<'_, Process>,
) -> Result {
    answers::list(count, room, &processes(device)?)
}

pub fn nvmlDeviceGetComputeRunningProcesses(
    device: Gpu,
    count: Out<'_, u32>,
    room: OutSlice<'_, ProcessV1>,
) -> Result {
    let older = |Process {
                     pid,
                     padding,
                     bytes,
                     ..
                 }| ProcessV1 {
        pid,
        padding,
        bytes,
    };
    answers::list(
        count,
        room,
        &Vec::from_iter(processes(device)?.into_iter().map(older)),
    )
}

pub fn nvmlDeviceGetGraphicsRunningProcesses_v3(
    device: Gpu,
    count: Out<'_, u32>,
    _: HostPtr,
) -> Result {
    described(device).and_then(|_| count.set(0))
}
