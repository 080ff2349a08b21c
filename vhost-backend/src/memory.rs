//! From guest-physical runs to extents of the files that hold guest RAM.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use margay_control::Extent;
use margay_device_abi::PAGE_SIZE;
use margay_device_abi::virtio::Run;
use rangemap::{RangeMap, RangeSet};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

const HUGETLBFS_MAGIC: rustix::fs::FsWord = 0x9584_58f6;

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

/// What lies behind each guest-physical address: a file, by device and inode, and the distance from
/// the address to its offset there. A VMM may send the same memory again under new descriptors.
#[derive(Debug, Default)]
pub struct Backing(RangeMap<u64, (u64, u64, u64)>);

impl Backing {
    pub fn of(memory: &GuestMemoryMmap) -> io::Result<Self> {
        let mut map = RangeMap::new();
        for region in memory.iter() {
            let start = region.start_addr().0;
            if let Some(backing) = region.file_offset() {
                let file = backing.file().metadata()?;
                let source = (file.dev(), file.ino(), backing.start().wrapping_sub(start));
                map.insert(start..start.saturating_add(region.len()), source);
            }
        }
        Ok(Self(map))
    }

    /// The addresses behind which `next` has something else, or nothing.
    pub fn lost_in(&self, next: &Self) -> RangeSet<u64> {
        let mut lost = RangeSet::new();
        for (range, source) in self.0.iter() {
            lost.insert(range.clone());
            for (kept, _) in next.0.overlapping(range).filter(|(_, new)| *new == source) {
                lost.remove(kept.start.max(range.start)..kept.end.min(range.end));
            }
        }
        lost
    }
}

pub fn ram_size(memory: &GuestMemoryMmap) -> u64 {
    memory.iter().map(GuestMemoryRegion::len).sum()
}

/// Whether some RAM is in files that can be mapped only in huge pages, which runs are not.
pub fn has_hugetlbfs(memory: &GuestMemoryMmap) -> bool {
    let mut files = memory.iter().filter_map(GuestMemoryRegion::file_offset);
    files.any(|backing| {
        rustix::fs::fstatfs(backing.file()).is_ok_and(|system| system.f_type == HUGETLBFS_MAGIC)
    })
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

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};
    use vm_memory::FileOffset;

    use super::*;

    #[test]
    fn hugetlbfs_is_told_from_tmpfs() {
        let ram = |flags| {
            let file = File::from(memfd_create("ram", flags).unwrap());
            file.set_len(2 << 20).unwrap();
            let region = (GuestAddress(0), 2 << 20, Some(FileOffset::new(file, 0)));
            GuestMemoryMmap::from_ranges_with_files([region]).unwrap()
        };
        assert!(!has_hugetlbfs(&ram(MemfdFlags::empty())));
        assert!(has_hugetlbfs(&ram(
            MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB
        )));
    }
}
