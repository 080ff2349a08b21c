//! From guest-physical runs to extents of the files that hold guest RAM.

use std::fs::File;
use std::sync::Arc;

use margay_control::Extent;
use margay_device_abi::PAGE_SIZE;
use margay_device_abi::virtio::Run;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

/// Consecutive extents of one file. Holding the file makes them outlast a new memory table.
#[derive(Debug)]
pub struct Stretch {
    pub file: Arc<File>,
    pub extents: Vec<Extent>,
}

impl Stretch {
    pub fn len(&self) -> u64 {
        self.extents.iter().map(|extent| extent.len).sum()
    }
}

pub fn ram_size(memory: &GuestMemoryMmap) -> u64 {
    memory.iter().map(GuestMemoryRegion::len).sum()
}

/// `None` unless every run is whole pages of guest RAM, and they make at most `max_extents`.
pub fn translate(
    memory: &GuestMemoryMmap,
    runs: impl Iterator<Item = Run>,
    max_extents: usize,
) -> Option<Vec<Stretch>> {
    let mut stretches: Vec<Stretch> = Vec::new();
    let mut extents_left = max_extents;
    for Run { mut address, len } in runs {
        let end = address.checked_add(len).filter(|_| len > 0)?;
        // A run may straddle regions.
        while address < end {
            extents_left = extents_left.checked_sub(1)?;
            let (region, start) = memory.to_region_addr(GuestAddress(address))?;
            let backing = region.file_offset()?;
            let offset = backing.start().checked_add(start.0)?;
            let extent = Extent {
                offset,
                len: (end - address).min(region.len() - start.0),
            };
            if !(extent.offset | extent.len).is_multiple_of(PAGE_SIZE) {
                return None;
            }
            match stretches
                .last_mut()
                .filter(|last| Arc::ptr_eq(&last.file, backing.arc()))
            {
                Some(last) => last.extents.push(extent),
                None => stretches.push(Stretch {
                    file: backing.arc().clone(),
                    extents: vec![extent],
                }),
            }
            address += extent.len;
        }
    }
    Some(stretches)
}
