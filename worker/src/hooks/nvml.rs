//! NVML, narrowed to the tenant's own devices, quota and processes.

use std::time::Duration;

use margay_abi::{Device, Result, Uuid};
use margay_nvml_abi::{Counts, Gpu, Meter, Nvml, Process};
use margay_wire::codec::Writer;
use margay_wire::messages::Bytes;
use parking_lot::Mutex;

use crate::frame::Frame;

/// The node adds to the accounts only a few times a second.
const SHORTEST_READING: Duration = Duration::from_millis(600);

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

/// As in `cuMemGetInfo`, a quota is the device's size, and what others hold can only lessen what is free.
pub fn margayNvmlMemory(
    frame: &mut Frame<'_>,
    device: Device,
    total: &mut u64,
    used: &mut u64,
    free: &mut u64,
) -> Result {
    let (account, uuid, mut size) = (&frame.client.account, uuid(frame, device)?, 0);
    // SAFETY: the pointer is to a local.
    unsafe { frame.driver().cuDeviceTotalMem_v2(&mut size, device) }?;
    let unheld = find(frame, device).and_then(|(nvml, gpu)| nvml.memory(gpu));
    *total = account.quota(uuid).unwrap_or(u64::MAX).min(size as u64);
    *used = account.used(uuid).min(*total);
    *free = (*total - *used).min(unheld.map_or(u64::MAX, |memory| memory.free));
    Ok(())
}

pub fn margayNvmlProcesses(frame: &mut Frame<'_>, device: Device, processes: &mut Bytes) -> Result {
    for process in frame.client.account.processes(uuid(frame, device)?) {
        processes.0.put(Process::new(process.pid, process.bytes));
    }
    Ok(())
}

pub fn margayNvmlActivity(
    frame: &mut Frame<'_>,
    device: Device,
    percent: &mut u32,
    processes: &mut Bytes,
) -> Result {
    /// A device and a process, where none stands for the whole tenant. One meter serves all
    /// devices, so that a first reading waits once.
    type Key = ([u8; 16], Option<u32>);
    static METER: Mutex<Meter<Key>> = Mutex::new(Meter::new(SHORTEST_READING));
    let (account, wanted) = (&frame.client.account, uuid(frame, device)?);
    let (nvml, gpu) = find(frame, device)?;
    if !account.is_measured() && !account.processes(wanted).is_empty() {
        return nvml.utilization(gpu).map(|whole| *percent = whole.gpu);
    }
    let count = || {
        let mut counts = Counts::new();
        for uuid in (0..).map_while(|device| uuid(frame, device).ok()) {
            for process in account.processes(uuid) {
                counts.insert((uuid.bytes, None), account.busy(uuid));
                counts.insert((uuid.bytes, Some(process.pid)), process.busy);
            }
        }
        counts
    };
    for (&(uuid, who), &share) in METER.lock().read(count) {
        match who {
            _ if uuid != wanted.bytes => {}
            Some(pid) => processes.0.put([pid, share]),
            None => *percent = share,
        }
    }
    Ok(())
}
