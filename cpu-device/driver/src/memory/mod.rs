//! Memory that the driver allocates or knows of.
//!
//! Device addresses are addresses in this process. Work holds a reference to the memory that it
//! uses, so freeing memory, in whatever order, never leaves work with a dangling address.

pub mod access;
pub mod array;
pub mod graph_memory;
pub mod heap;
pub mod hints;
pub mod mapping;
pub mod pool;
pub mod segment;
pub mod shared;
pub mod space;
pub mod virtual_memory;

use std::sync::Arc;

use margay_abi::{AllocationType, Location, Result, ShareableType};

use crate::check::valid;
use crate::device::{self, Device};
use crate::output::unsupported;

/// A reference that keeps some memory mapped.
pub type Hold = Arc<dyn Send + Sync>;

/// A number of bytes, and the highest that it has been.
#[derive(Default)]
pub struct Gauge {
    /// The number now.
    pub current: usize,
    /// The highest since the last reset.
    pub high: usize,
}

impl Gauge {
    fn add(&mut self, bytes: usize) {
        self.current += bytes;
        self.high = self.high.max(self.current);
    }

    fn subtract(&mut self, bytes: usize) {
        self.current -= bytes;
    }

    /// Forgets the past. Programs ask for that by setting the highest to zero.
    pub fn reset_high(&mut self, value: u64) -> Result {
        valid(value == 0)?;
        self.high = self.current;
        Ok(())
    }
}

/// Checks what pools and physical memory have in common, and gives the device that will hold them.
pub fn device_for(
    kind: AllocationType,
    location: Location,
    shareable: ShareableType,
) -> Result<&'static Device> {
    valid(matches!(
        kind,
        AllocationType::PINNED | AllocationType::MANAGED
    ))?;
    if shareable.0 > ShareableType::POSIX_FILE_DESCRIPTOR.0 {
        return Err(unsupported(
            "this kind of shareable handle",
            "only POSIX descriptors are implemented",
        ));
    }
    let device = device::at(location)?.filter(|_| kind == AllocationType::PINNED);
    device.ok_or_else(|| {
        unsupported(
            "host or managed memory in a pool or a mapping",
            "only device memory is implemented",
        )
    })
}
