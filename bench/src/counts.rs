//! What work costs in things that can be counted, for a guest whose time is emulated.

use std::{fs, mem};

use margay_abi::Driver;
use margay_wire::costs::{self, Costs};
use serde::{Deserialize, Serialize};

/// All are zero on the driver alone.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    pub waits: u64,
    pub doorbells: u64,
    pub interrupts: u64,
    pub staged: u64,
}

impl Counts {
    /// Those of this thread and this guest so far.
    pub fn now(driver: &Driver) -> Self {
        let costs = driver.symbol(costs::SYMBOL).map_or(Costs::NONE, |export| {
            // SAFETY: that is the export's signature.
            unsafe { mem::transmute::<*mut _, extern "C" fn() -> Costs>(export.as_ptr())() }
        });
        Self {
            waits: costs.waits,
            doorbells: costs.doorbells,
            interrupts: interrupts(),
            staged: costs.staged,
        }
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            waits: self.waits - earlier.waits,
            doorbells: self.doorbells - earlier.doorbells,
            interrupts: self.interrupts.saturating_sub(earlier.interrupts),
            staged: self.staged - earlier.staged,
        }
    }
}

/// The interrupts from the devices that Margay's module drives.
fn interrupts() -> u64 {
    let devices = fs::read_dir("/sys/bus/virtio/drivers/margay").into_iter();
    let of = |device: fs::DirEntry| {
        let table = fs::read_to_string("/proc/interrupts").unwrap_or_default();
        interrupts_of(&device.file_name().to_string_lossy(), &table)
    };
    devices.flatten().flatten().map(of).sum()
}

/// A line of the table has a number, a count for each processor, and last `DEVICE-QUEUE`.
fn interrupts_of(device: &str, table: &str) -> u64 {
    let is_its = |line: &&str| {
        let name = line.split_whitespace().next_back();
        name.and_then(|name| name.split('-').next()) == Some(device)
    };
    let counts = table.lines().filter(is_its).flat_map(|line| {
        let words = line.split_whitespace().skip(1);
        words.map_while(|word| word.parse::<u64>().ok())
    });
    counts.sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_devices_interrupts_are_summed_over_its_queues_and_all_processors() {
        let table = "     CPU0 CPU1
            24:  1 2  PCI-MSI 65536-edge  virtio1-request
            25: 10 20 PCI-MSI 65537-edge  virtio1-event
            26: 99 99 PCI-MSI 81920-edge  virtio10-req.0";
        assert_eq!(super::interrupts_of("virtio1", table), 33);
    }
}
