//! Handles and structures.

use margay_abi::declare::Layout;
use margay_abi::{Pod, Zeroable, c_structs};

/// An `nvmlDevice_t`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Gpu(pub usize);

impl Gpu {
    const FIRST: usize = 0x4e56_0000;

    /// The handle that Margay's libraries give the device with this index.
    pub fn with_index(index: usize) -> Self {
        Self(Self::FIRST + index)
    }

    /// Undoes [`with_index`](Self::with_index), if the index is below `count`.
    pub fn index_below(self, count: usize) -> margay_abi::Result<usize> {
        let index = self
            .0
            .checked_sub(Self::FIRST)
            .filter(|&index| index < count);
        index.ok_or(crate::status::INVALID_ARGUMENT)
    }
}

c_structs! {
    /// A device's memory, in bytes.
    Memory = "nvmlMemory_t" { total: u64, free: u64, used: u64 }

    /// The same, with what is neither free nor used.
    MemoryV2 = "nvmlMemory_v2_t" { version: u32, padding: u32, total: u64, reserved: u64, free: u64, used: u64 }

    /// The percentages of the time in which kernels ran, and in which memory was in use.
    Utilization = "nvmlUtilization_t" { gpu: u32, memory: u32 }

    /// A sensor, and its reading in degrees Celsius.
    Temperature = "nvmlTemperature_t" { version: u32, sensor: u32, celsius: i32 }

    /// A device's place on the PCI bus.
    PciInfo = "nvmlPciInfo_t" {
        short_id: [u8; 16],
        domain: u32,
        bus: u32,
        device: u32,
        product: u32,
        subsystem: u32,
        id: [u8; 32],
    }

    /// A process, and the device memory that it holds.
    Process = "nvmlProcessInfo_t" { pid: u32, padding: u32, bytes: u64, gpu_instance: u32, compute_instance: u32 }

    /// The first form of that.
    ProcessV1 = "nvmlProcessInfo_v1_t" { pid: u32, padding: u32, bytes: u64 }

    /// A process's percentages of each engine's time, at a moment in microseconds since 1970.
    ProcessSample = "nvmlProcessUtilizationSample_t" {
        pid: u32,
        padding: u32,
        time: u64,
        kernels: u32,
        memory: u32,
        encoder: u32,
        decoder: u32,
    }
}

/// Every structure here.
pub fn layouts() -> &'static [Layout] {
    LAYOUTS
}

impl MemoryV2 {
    /// What a caller puts in `version`: 2, and the structure's size.
    pub const VERSION: u32 = 2 << 24 | 40;
}

impl Temperature {
    /// What a caller puts in `version`: 1, and the structure's size.
    pub const VERSION: u32 = 1 << 24 | 12;
}

impl Process {
    /// A process that is in no MIG instance.
    pub fn new(pid: u32, bytes: u64) -> Self {
        Self {
            pid,
            padding: 0,
            bytes,
            gpu_instance: u32::MAX,
            compute_instance: u32::MAX,
        }
    }
}

impl PciInfo {
    /// The place that `DOMAIN:BUS:DEVICE.FUNCTION` names. The domain and function are optional.
    pub fn parse(text: &str) -> Option<Self> {
        let slot = text.split('.').next()?;
        let numbers: Option<Vec<_>> = (slot.split(':'))
            .map(|part| u32::from_str_radix(part, 16).ok())
            .collect();
        match numbers?[..] {
            [domain, bus, device] => Some(Self::at(domain, bus, device)),
            [bus, device] => Some(Self::at(0, bus, device)),
            _ => None,
        }
    }

    /// A device of no known product at this place.
    pub fn at(domain: u32, bus: u32, device: u32) -> Self {
        let mut info = Self {
            domain,
            bus,
            device,
            ..Self::default()
        };
        for (place, width) in [(&mut info.short_id[..15], 4), (&mut info.id[..31], 8)] {
            let id = format!("{domain:0width$X}:{bus:02X}:{device:02X}.0");
            place
                .iter_mut()
                .zip(id.bytes())
                .for_each(|(place, byte)| *place = byte);
        }
        info
    }
}

impl ProcessSample {
    /// A process that now runs kernels for this percentage of the time.
    pub fn now(pid: u32, kernels: u32) -> Self {
        Self {
            pid,
            time: crate::answers::now(),
            kernels,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bus_ids_are_read_in_each_form() {
        let info = PciInfo::parse("0000:3b:00.0").unwrap();
        assert!(info.id.starts_with(b"00000000:3B:00.0\0"));
        assert_eq!(PciInfo::parse("3B:0"), Some(info));
        for bad in ["", "3b", "x:y", "0:0:0:0"] {
            assert_eq!(PciInfo::parse(bad), None, "{bad}");
        }
    }
}
