//! The CPU device's NVML. `libnvidia-ml.so.1` is a link to this library.
//!
//! It needs no `cuInit`, and sees every device. What it does not define is not supported, as on a
//! GPU without that sensor.

#![allow(non_snake_case, reason = "the names are NVML's")]

use margay_abi::{HostPtr, Out, OutSlice, Result, in_str, out_slice};
use margay_nvml_abi::answers::Users;
use margay_nvml_abi::*;

static USERS: Users = Users::new();

include!(concat!(env!("OUT_DIR"), "/nvml.rs"));

fn enter(name: &str, body: impl FnOnce() -> Result) -> Result {
    USERS.admit(name).and_then(|()| body())
}

mod api {
    use std::ffi::CStr;
    use std::time::Duration;

    use margay_cpu_books::{Books, Holding};
    use margay_ptx_machine::limits::CLOCK_RATE_KHZ;
    use parking_lot::Mutex;

    use super::*;
    use crate::device::{self, MAX_DEVICES, MEMORY_CLOCK_RATE_KHZ, inventory};

    /// The first of NVIDIA's releases to have the driver API that this one has.
    const DRIVER_VERSION: &str = "580.00";

    const SHORTEST_READING: Duration = Duration::from_millis(100);

    fn position(gpu: Gpu) -> Result<u8> {
        (gpu.index_below(inventory()?.count.into())?.try_into())
            .map_err(|_| status::INVALID_ARGUMENT)
    }

    /// Only under a node do processes share a device, and keep books.
    fn holdings(position: u8) -> Result<impl Fn() -> Vec<Holding>> {
        let books = Books::inherited().ok_or(status::NOT_SUPPORTED)?;
        Ok(move || books.holdings(position))
    }

    fn activity(gpu: Gpu) -> Result<Vec<ProcessSample>> {
        static METERS: [Mutex<Meter<u32>>; MAX_DEVICES] =
            [const { Mutex::new(Meter::new(SHORTEST_READING)) }; MAX_DEVICES];
        let position = position(gpu)?;
        let (holdings, mut meter) = (holdings(position)?, METERS[usize::from(position)].lock());
        let percentages = meter.read(|| {
            // All the processes outside this one's PID namespace have the id zero.
            let mut counts = Counts::new();
            for holding in holdings() {
                *counts.entry(holding.pid).or_default() += holding.busy;
            }
            counts
        });
        Ok(percentages
            .iter()
            .map(|(&pid, &percent)| ProcessSample::now(pid, percent))
            .collect())
    }

    pub fn nvmlInitWithFlags(_flags: u32) -> Result {
        inventory().map(|_| USERS.add())
    }

    pub fn nvmlShutdown() -> Result {
        USERS.remove()
    }

    pub fn nvmlSystemGetDriverVersion(text: OutSlice<u8>, _: u32) -> Result {
        answers::text(text, DRIVER_VERSION)
    }

    pub fn nvmlSystemGetCudaDriverVersion_v2(version: Out<i32>) -> Result {
        version.set(margay_abi::API_VERSION)
    }

    pub fn nvmlDeviceGetCount_v2(count: Out<u32>) -> Result {
        count.set(inventory()?.count.into())
    }

    pub fn nvmlDeviceGetHandleByIndex_v2(index: u32, found: Out<Gpu>) -> Result {
        let gpu = Gpu::with_index(index as usize);
        position(gpu).and_then(|_| found.set(gpu))
    }

    pub fn nvmlDeviceGetHandleByUUID(uuid: Option<&CStr>, found: Out<Gpu>) -> Result {
        let uuid = uuid.ok_or(status::INVALID_ARGUMENT)?.to_bytes();
        let position =
            (0..inventory()?.count).find(|&at| device::uuid(at).to_string().as_bytes() == uuid);
        found.set(Gpu::with_index(position.ok_or(status::NOT_FOUND)?.into()))
    }

    pub fn nvmlDeviceGetName(gpu: Gpu, text: OutSlice<u8>, _: u32) -> Result {
        position(gpu).and_then(|_| answers::text(text, device::NAME))
    }

    pub fn nvmlDeviceGetUUID(gpu: Gpu, text: OutSlice<u8>, _: u32) -> Result {
        answers::text(text, device::uuid(position(gpu)?).to_string())
    }

    pub fn nvmlDeviceGetPciInfo_v3(gpu: Gpu, info: Out<PciInfo>) -> Result {
        info.set(PciInfo::at(0, device::pci_bus(position(gpu)?).into(), 0))
    }

    pub fn nvmlDeviceGetComputeMode(gpu: Gpu, mode: Out<u32>) -> Result {
        position(gpu).and_then(|_| mode.set(0))
    }

    pub fn nvmlDeviceGetClockInfo(gpu: Gpu, clock: u32, megahertz: Out<u32>) -> Result {
        position(gpu)?;
        match clock {
            0 | 1 => megahertz.set(CLOCK_RATE_KHZ / 1000),
            2 => megahertz.set(MEMORY_CLOCK_RATE_KHZ / 1000),
            _ => Err(status::NOT_SUPPORTED),
        }
    }

    pub use self::nvmlDeviceGetClockInfo as nvmlDeviceGetMaxClockInfo;

    pub fn nvmlDeviceGetMemoryInfo(gpu: Gpu, memory: Out<Memory>) -> Result {
        let total = inventory()?.memory as u64;
        let used = holdings(position(gpu)?)?().iter().map(|it| it.bytes).sum();
        let free = total.saturating_sub(used);
        memory.set(Memory { total, free, used })
    }

    pub fn nvmlDeviceGetComputeRunningProcesses_v3(
        gpu: Gpu,
        count: Out<u32>,
        room: OutSlice<Process>,
    ) -> Result {
        let processes = holdings(position(gpu)?)?()
            .into_iter()
            .map(|it| Process::new(it.pid, it.bytes));
        answers::list(count, room, &Vec::from_iter(processes))
    }

    pub fn nvmlDeviceGetUtilizationRates(gpu: Gpu, rates: Out<Utilization>) -> Result {
        let sum: u32 = activity(gpu)?.iter().map(|sample| sample.kernels).sum();
        rates.set(Utilization {
            gpu: sum.min(100),
            memory: 0,
        })
    }

    pub fn nvmlDeviceGetProcessUtilization(
        gpu: Gpu,
        room: OutSlice<ProcessSample>,
        count: Out<u32>,
        since: u64,
    ) -> Result {
        answers::samples(count, room, activity(gpu)?, since)
    }
}
