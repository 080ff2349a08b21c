//! The devices that this process sees, and their memory budgets.

mod attributes;
mod budget;

use std::env;
use std::sync::{Arc, OnceLock};

use margay_abi::{self as abi, Location, LocationType, Result, Status, Uuid, visible_devices};
use parking_lot::Mutex;

use self::budget::Budget;
use crate::check::{ensure, given};
use crate::context::Primary;
use crate::memory::Gauge;
use crate::memory::pool::Pool;
use crate::output;

pub use attributes::*;

/// The most devices that a process can have.
pub const MAX_DEVICES: usize = 64;
const DEFAULT_MEMORY: usize = 4 << 30;

static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();

/// One CPU device.
pub struct Device {
    /// Its ordinal among the visible devices.
    pub ordinal: abi::Device,
    /// Its position among all devices, which fixes its identity.
    position: u8,
    /// The size of its memory.
    pub total_bytes: usize,
    budget: Budget,
    /// Whether new memory holds a pattern, as a GPU's may hold what its last user left.
    pub is_dirty: bool,
    /// Its primary context.
    pub primary: Mutex<Primary>,
    /// Its own pool, once a program has used that.
    pub default_pool: OnceLock<Arc<Pool>>,
    /// The pool that serves its streams. If the handle names none, its own pool does.
    pub current_pool: Mutex<abi::MemPool>,
    /// The memory that graphs have allocated.
    pub graph_memory: Mutex<Gauge>,
}

impl Device {
    /// Its index in [`all`].
    pub fn index(&self) -> usize {
        self.ordinal.unsigned_abs() as usize
    }

    /// Its identity, which is the same in every process.
    pub fn uuid(&self) -> Uuid {
        uuid(self.position)
    }

    /// Its nominal PCI bus, in domain 0 and slot 0.
    pub fn pci_bus(&self) -> u8 {
        pci_bus(self.position)
    }

    /// The memory that is not allocated.
    pub fn free_bytes(&self) -> usize {
        self.budget.free()
    }

    /// Runs a kernel, and counts its time as the device's.
    pub fn while_busy(&self, kernel: impl FnOnce()) {
        self.budget.while_busy(kernel);
    }

    /// Takes `bytes` of its memory.
    pub fn charge(&'static self, bytes: usize) -> Result<Charge> {
        ensure(self.budget.take(bytes), Status::OUT_OF_MEMORY)?;
        Ok(Charge {
            device: self,
            bytes,
        })
    }
}

/// Part of a device's memory, which is given back on drop.
pub struct Charge {
    device: &'static Device,
    bytes: usize,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.device.budget.give_back(self.bytes);
    }
}

/// Every visible device.
pub fn all() -> &'static [Device] {
    DEVICES.get().map_or(&[], Vec::as_slice)
}

/// The device with an ordinal.
pub fn get(ordinal: abi::Device) -> Result<&'static Device> {
    let index = usize::try_from(ordinal).ok();
    index
        .and_then(|index| all().get(index))
        .ok_or(Status::INVALID_DEVICE)
}

/// The device at a location, or `None` for the host.
pub fn at(location: Location) -> Result<Option<&'static Device>> {
    match location.kind {
        LocationType::DEVICE => given(get(location.id).ok()).map(Some),
        LocationType::HOST | LocationType::HOST_NUMA_CURRENT => Ok(None),
        LocationType::HOST_NUMA if location.id == 0 => Ok(None),
        _ => Err(Status::INVALID_VALUE),
    }
}

/// The devices that the environment asks for, hidden ones included.
pub struct Inventory {
    /// How many there are.
    pub count: u8,
    /// The size of each one's memory.
    pub memory: usize,
}

/// Reads the environment.
pub fn inventory() -> Result<Inventory> {
    let count = setting("MARGAY_CPU_DEVICES", "a count from 0 to 64", |text| {
        text.parse()
            .ok()
            .filter(|&count: &u8| usize::from(count) <= MAX_DEVICES)
    })?;
    let memory = setting(
        "MARGAY_CPU_MEMORY",
        "a size such as 512MiB or 8GiB",
        parse_size,
    )?;
    Ok(Inventory {
        count: count.unwrap_or(1),
        memory: memory.unwrap_or(DEFAULT_MEMORY),
    })
}

/// Makes the visible devices.
pub fn discover() -> Result {
    let Inventory { count, memory } = inventory()?;
    let positions: Vec<u8> = (0..count).collect();
    let uuids: Vec<_> = positions.iter().copied().map(uuid).collect();
    let selection = env::var_os(visible_devices::VARIABLE);
    let selection = selection.as_ref().map(|text| text.to_string_lossy());
    let visible = visible_devices::select(selection.as_deref(), &uuids);
    ensure(!visible.is_empty(), Status::NO_DEVICE)?;
    let devices = (0..).zip(visible).map(|(ordinal, index)| Device {
        ordinal,
        position: positions[index],
        total_bytes: memory,
        budget: Budget::new(positions[index], memory),
        is_dirty: env::var_os("MARGAY_CPU_DIRTY").is_some_and(|value| value == "1"),
        primary: Mutex::new(Primary::new()),
        default_pool: OnceLock::new(),
        current_pool: Mutex::default(),
        graph_memory: Mutex::default(),
    });
    DEVICES.get_or_init(|| devices.collect());
    Ok(())
}

fn setting<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(text) = env::var_os(name) else {
        return Ok(None);
    };
    text.to_str().and_then(parse).map(Some).ok_or_else(|| {
        output::report(format_args!("{name} is {text:?}; set it to {expected}"));
        Status::INVALID_VALUE
    })
}

fn parse_size(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift = match &text[digits.len()..] {
        "" | "B" => 0,
        "K" | "KiB" => 10,
        "M" | "MiB" => 20,
        "G" | "GiB" => 30,
        "T" | "TiB" => 40,
        _ => return None,
    };
    digits
        .parse::<usize>()
        .ok()?
        .checked_mul(1 << shift)
        .filter(|&size| size > 0)
}

/// The nominal PCI bus of the device at a position.
pub fn pci_bus(position: u8) -> u8 {
    position + 1
}

/// The position comes first, so that a short prefix tells devices apart.
pub fn uuid(position: u8) -> Uuid {
    let mut bytes = *b"?margay cpu devi";
    bytes[0] = position;
    Uuid { bytes }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units() {
        assert_eq!(parse_size("4096"), Some(4096));
        assert_eq!(parse_size("3GiB"), Some(3 << 30));
        for bad in ["", "0", "GiB", "1.5G", "-1", "2GB", "99999999999T"] {
            assert_eq!(parse_size(bad), None, "{bad:?}");
        }
    }
}
