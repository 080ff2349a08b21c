//! NVML, narrowed to the tenant's own devices, quota and processes.

use margay_abi::{Device, Result, Uuid};
use margay_nvml_abi::{Gpu, Nvml, status};
use margay_wire::messages::Bytes;

use crate::frame::Frame;

include!(concat!(env!("OUT_DIR"), "/nvml.rs"));

/// The driver knows only the tenant's devices, so an ordinal can name no other.
fn uuid(frame: &Frame<'_>, device: Device) -> Result<Uuid> {
    let mut uuid = Uuid::default();
    // SAFETY: the pointer is to a local.
    unsafe { frame.driver().cuDeviceGetUuid_v2(&mut uuid, device) }.map(|()| uuid)
}

fn find(frame: &Frame<'_>, device: Device) -> Result<(&'static Nvml, Gpu)> {
    let nvml = frame.client.nvml.as_ref().map_err(|status| *status)?;
    Ok((nvml, nvml.device(uuid(frame, device)?)?))
}

pub fn margayNvmlDriverVersion(
    frame: &mut Frame<'_>,
    device: Device,
    version: &mut Bytes,
) -> Result {
    version.0 = find(frame, device)?.0.driver_version()?.into_bytes();
    Ok(())
}

pub fn margayNvmlPciIds(
    frame: &mut Frame<'_>,
    device: Device,
    product: &mut u32,
    subsystem: &mut u32,
) -> Result {
    let (nvml, gpu) = find(frame, device)?;
    nvml.pci(gpu)
        .map(|info| (*product, *subsystem) = (info.product, info.subsystem))
}

pub fn margayNvmlMemory(
    _: &mut Frame<'_>,
    _: Device,
    _: &mut u64,
    _: &mut u64,
    _: &mut u64,
) -> Result {
    Err(status::NOT_SUPPORTED)
}

pub fn margayNvmlProcesses(_: &mut Frame<'_>, _: Device, _: &mut Bytes) -> Result {
    Err(status::NOT_SUPPORTED)
}

pub fn margayNvmlActivity(_: &mut Frame<'_>, _: Device, _: u64, _: &mut Bytes) -> Result {
    Err(status::NOT_SUPPORTED)
}
