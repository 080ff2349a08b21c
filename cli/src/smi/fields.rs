//! What can be asked of a GPU or a process, by the names that `nvidia-smi` has for it.

use std::mem::MaybeUninit;

use anyhow::{Context, Result, anyhow};
use margay_abi::Status;
use margay_nvml_abi::{Gpu, MemoryV2, Nvml, PciInfo, Process, status};

/// A field's value, without its unit.
pub type Reading = margay_abi::Result<String>;

pub struct Field<R> {
    /// Its title, and its other names.
    pub names: &'static [&'static str],
    pub unit: &'static str,
    pub read: R,
}

#[derive(Clone, Copy)]
pub struct Card<'a> {
    nvml: &'a Nvml,
    gpu: Gpu,
    pub index: u32,
}

/// The number that an NVML function gives through its last argument.
macro_rules! number {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: handles are this library's, and the pointer is to a local.
        Nvml::value(|value| unsafe { $nvml.$function($($argument,)* value) })
    };
}

/// The text that an NVML function gives through its last two.
macro_rules! text {
    ($nvml:expr, $function:ident($argument:expr)) => {
        // SAFETY: handles are this library's, and the buffer has the length given.
        Nvml::text(|buffer, len| unsafe { $nvml.$function($argument, buffer, len) })
    };
}

fn failure(status: Status) -> anyhow::Error {
    anyhow!("NVML failed: {}", status::describe(status))
}

/// A value, or none if the GPU does not have it.
pub fn available<T>(reading: margay_abi::Result<T>) -> Result<Option<T>> {
    match reading {
        Err(status::NOT_SUPPORTED | status::NO_PERMISSION | status::NOT_FOUND) => Ok(None),
        reading => reading.map(Some).map_err(failure),
    }
}

impl<'a> Card<'a> {
    pub fn all(nvml: &'a Nvml) -> Result<Vec<Self>> {
        let card = |index| {
            number!(nvml, nvmlDeviceGetHandleByIndex_v2(index)).map(|gpu| Self { nvml, gpu, index })
        };
        let count = number!(nvml, nvmlDeviceGetCount_v2()).map_err(failure)?;
        (0..count)
            .map(card)
            .collect::<Result<_, _>>()
            .map_err(failure)
    }

    /// One of [`GPU_FIELDS`], unless the GPU does not have it.
    pub fn read(&self, name: &str) -> Result<Option<String>> {
        available((find(GPU_FIELDS, name).context("no such field")?.read)(
            self,
        ))
    }

    pub fn show(&self, name: &str) -> Result<String> {
        Ok(self.read(name)?.unwrap_or_else(|| "N/A".to_owned()))
    }

    pub fn processes(&self) -> Result<Vec<Process>> {
        Ok(available(self.nvml.processes(self.gpu))?.unwrap_or_default())
    }

    pub fn name_of(&self, process: &Process) -> Reading {
        let name = text!(self.nvml, nvmlSystemGetProcessName(process.pid))?;
        // A process chooses its own name, which must not steer a terminal or start a row.
        Ok(name.replace(char::is_control, "?"))
    }

    pub fn cuda_version(&self) -> Result<String> {
        let version = number!(self.nvml, nvmlSystemGetCudaDriverVersion_v2()).map_err(failure)?;
        Ok(format!("{}.{}", version / 1000, version % 1000 / 10))
    }

    fn memory(&self, part: fn(MemoryV2) -> u64) -> Reading {
        let mut memory = MemoryV2 {
            version: MemoryV2::VERSION,
            ..MemoryV2::default()
        };
        // SAFETY: the pointer is to a local.
        unsafe { self.nvml.nvmlDeviceGetMemoryInfo_v2(self.gpu, &mut memory) }?;
        Ok(mebibytes(part(memory)))
    }

    fn pci(&self, part: fn(PciInfo) -> String) -> Reading {
        self.nvml.pci(self.gpu).map(part)
    }

    fn capability(&self) -> Reading {
        let mut major = 0;
        let minor = number!(
            self.nvml,
            nvmlDeviceGetCudaComputeCapability(self.gpu, &mut major)
        )?;
        Ok(format!("{major}.{minor}"))
    }

    fn ecc_mode(&self) -> Reading {
        let mut current = 0;
        number!(self.nvml, nvmlDeviceGetEccMode(self.gpu, &mut current)).map(|_| enabled(current))
    }
}

pub fn mebibytes(bytes: u64) -> String {
    (bytes.saturating_add(1 << 19) >> 20).to_string()
}

fn plain(value: impl ToString) -> String {
    value.to_string()
}

fn watts(milliwatts: u32) -> String {
    format!("{:.2}", f64::from(milliwatts) / 1000.0)
}

fn enabled(state: u32) -> String {
    plain(if state == 0 { "Disabled" } else { "Enabled" })
}

fn compute_mode(mode: u32) -> String {
    let names = [
        "Default",
        "Exclusive_Thread",
        "Prohibited",
        "Exclusive_Process",
    ];
    plain(names.get(mode as usize).unwrap_or(&"Unknown"))
}

fn bus_id(info: PciInfo) -> String {
    format!("{:08X}:{:02X}:{:02X}.0", info.domain, info.bus, info.device)
}

/// The local time in a format of `strftime`'s, and its milliseconds.
pub fn now(format: &std::ffi::CStr) -> (String, u64) {
    let milliseconds = margay_nvml_abi::answers::now() / 1000;
    let (mut parts, mut text) = (MaybeUninit::zeroed(), [0; 64]);
    // SAFETY: the pointers are to locals, and `text` has the length given.
    let len = unsafe {
        libc::localtime_r(&(milliseconds / 1000).cast_signed(), parts.as_mut_ptr());
        libc::strftime(
            text.as_mut_ptr().cast(),
            text.len(),
            format.as_ptr(),
            parts.as_ptr(),
        )
    };
    (
        String::from_utf8_lossy(&text[..len]).into_owned(),
        milliseconds % 1000,
    )
}

fn timestamp() -> Reading {
    let (time, milliseconds) = now(c"%Y/%m/%d %H:%M:%S");
    Ok(format!("{time}.{milliseconds:03}"))
}

macro_rules! fields {
    ($($($name:literal)|+ $(in $unit:literal)? => $read:expr,)*) => {
        &[$(Field { names: &[$($name),+], unit: concat!($($unit)?), read: $read }),*]
    };
}

type OfGpu = fn(&Card) -> Reading;

pub const GPU_FIELDS: &[Field<OfGpu>] = fields! {
    "timestamp" => |_| timestamp(),
    "driver_version" => |it| it.nvml.driver_version(),
    "count" => |it| number!(it.nvml, nvmlDeviceGetCount_v2()).map(plain),
    "index" => |it| Ok(plain(it.index)),
    "name" | "gpu_name" => |it| text!(it.nvml, nvmlDeviceGetName(it.gpu)),
    "uuid" | "gpu_uuid" => |it| text!(it.nvml, nvmlDeviceGetUUID(it.gpu)),
    "serial" | "gpu_serial" => |it| text!(it.nvml, nvmlDeviceGetSerial(it.gpu)),
    "vbios_version" => |it| text!(it.nvml, nvmlDeviceGetVbiosVersion(it.gpu)),
    "compute_cap" => |it| it.capability(),
    "compute_mode" => |it| number!(it.nvml, nvmlDeviceGetComputeMode(it.gpu)).map(compute_mode),
    "persistence_mode" => |it| number!(it.nvml, nvmlDeviceGetPersistenceMode(it.gpu)).map(enabled),
    "display_mode" => |it| number!(it.nvml, nvmlDeviceGetDisplayMode(it.gpu)).map(enabled),
    "display_active" => |it| number!(it.nvml, nvmlDeviceGetDisplayActive(it.gpu)).map(enabled),
    "mig.mode.current" => |_| Err(status::NOT_SUPPORTED),
    "pci.bus_id" | "gpu_bus_id" => |it| it.pci(bus_id),
    "pci.domain" => |it| it.pci(|info| format!("0x{:04X}", info.domain)),
    "pci.bus" => |it| it.pci(|info| format!("0x{:02X}", info.bus)),
    "pci.device" => |it| it.pci(|info| format!("0x{:02X}", info.device)),
    "pci.device_id" => |it| it.pci(|info| format!("0x{:08X}", info.product)),
    "pci.sub_device_id" => |it| it.pci(|info| format!("0x{:08X}", info.subsystem)),
    "pcie.link.gen.current" => |it| number!(it.nvml, nvmlDeviceGetCurrPcieLinkGeneration(it.gpu)).map(plain),
    "pcie.link.gen.max" => |it| number!(it.nvml, nvmlDeviceGetMaxPcieLinkGeneration(it.gpu)).map(plain),
    "pcie.link.width.current" => |it| number!(it.nvml, nvmlDeviceGetCurrPcieLinkWidth(it.gpu)).map(plain),
    "pcie.link.width.max" => |it| number!(it.nvml, nvmlDeviceGetMaxPcieLinkWidth(it.gpu)).map(plain),
    "memory.total" in "MiB" => |it| it.memory(|memory| memory.total),
    "memory.reserved" in "MiB" => |it| it.memory(|memory| memory.reserved),
    "memory.used" in "MiB" => |it| it.memory(|memory| memory.used),
    "memory.free" in "MiB" => |it| it.memory(|memory| memory.free),
    "utilization.gpu" in "%" => |it| it.nvml.utilization(it.gpu).map(|rates| plain(rates.gpu)),
    "utilization.memory" in "%" => |it| it.nvml.utilization(it.gpu).map(|rates| plain(rates.memory)),
    "ecc.mode.current" => |it| it.ecc_mode(),
    "ecc.errors.corrected.volatile.total" => |it| number!(it.nvml, nvmlDeviceGetTotalEccErrors(it.gpu, 0, 0)).map(plain),
    "ecc.errors.uncorrected.volatile.total" => |it| number!(it.nvml, nvmlDeviceGetTotalEccErrors(it.gpu, 1, 0)).map(plain),
    "temperature.gpu" => |it| number!(it.nvml, nvmlDeviceGetTemperature(it.gpu, 0)).map(plain),
    "fan.speed" in "%" => |it| number!(it.nvml, nvmlDeviceGetFanSpeed(it.gpu)).map(plain),
    "pstate" => |it| number!(it.nvml, nvmlDeviceGetPerformanceState(it.gpu)).map(|state| format!("P{state}")),
    "power.draw" in "W" => |it| number!(it.nvml, nvmlDeviceGetPowerUsage(it.gpu)).map(watts),
    "power.limit" in "W" => |it| number!(it.nvml, nvmlDeviceGetPowerManagementLimit(it.gpu)).map(watts),
    "enforced.power.limit" in "W" => |it| number!(it.nvml, nvmlDeviceGetEnforcedPowerLimit(it.gpu)).map(watts),
    "power.default_limit" in "W" => |it| number!(it.nvml, nvmlDeviceGetPowerManagementDefaultLimit(it.gpu)).map(watts),
    "clocks.current.graphics" | "clocks.gr" in "MHz" => |it| number!(it.nvml, nvmlDeviceGetClockInfo(it.gpu, 0)).map(plain),
    "clocks.current.sm" | "clocks.sm" in "MHz" => |it| number!(it.nvml, nvmlDeviceGetClockInfo(it.gpu, 1)).map(plain),
    "clocks.current.memory" | "clocks.mem" in "MHz" => |it| number!(it.nvml, nvmlDeviceGetClockInfo(it.gpu, 2)).map(plain),
    "clocks.max.graphics" | "clocks.max.gr" in "MHz" => |it| number!(it.nvml, nvmlDeviceGetMaxClockInfo(it.gpu, 0)).map(plain),
    "clocks.max.sm" in "MHz" => |it| number!(it.nvml, nvmlDeviceGetMaxClockInfo(it.gpu, 1)).map(plain),
    "clocks.max.memory" | "clocks.max.mem" in "MHz" => |it| number!(it.nvml, nvmlDeviceGetMaxClockInfo(it.gpu, 2)).map(plain),
};

type OfProcess = fn(&Card, &Process) -> Reading;

pub const PROCESS_FIELDS: &[Field<OfProcess>] = fields! {
    "timestamp" => |_, _| timestamp(),
    "gpu_name" => |it, _| text!(it.nvml, nvmlDeviceGetName(it.gpu)),
    "gpu_uuid" => |it, _| text!(it.nvml, nvmlDeviceGetUUID(it.gpu)),
    "gpu_bus_id" => |it, _| it.pci(bus_id),
    "pid" => |_, process| Ok(plain(process.pid)),
    "process_name" | "name" => |it, process| it.name_of(process),
    "used_gpu_memory" | "used_memory" in "MiB" => |_, process| Ok(mebibytes(process.bytes)),
};

fn find<'a, R>(all: &'a [Field<R>], name: &str) -> Option<&'a Field<R>> {
    all.iter().find(|field| field.names.contains(&name.trim()))
}

/// The fields that `--query-{query}` names.
pub fn select<'a, R>(
    all: &'a [Field<R>],
    names: &[String],
    query: &str,
) -> Result<Vec<&'a Field<R>>> {
    let unknown = |name| format!("{name:?} is no field: --help-query-{query} lists them");
    names
        .iter()
        .map(|name| find(all, name).with_context(|| unknown(name)))
        .collect()
}

pub fn list<R>(all: &[Field<R>]) -> String {
    all.iter()
        .map(|field| field.names.join(" or ") + "\n")
        .collect()
}
