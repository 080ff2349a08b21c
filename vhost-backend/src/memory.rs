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

/// The least that can be mapped of a file: a page, which on hugetlbfs is a huge one.
fn granule_of(file: &File) -> u64 {
    match rustix::fs::fstatfs(file) {
        Ok(system) if system.f_type == HUGETLBFS_MAGIC => system.f_bsize.unsigned_abs(),
        _ => PAGE_SIZE,
    }
}

/// The largest page behind any of the guest's RAM.
pub fn granule(memory: &GuestMemoryMmap) -> u64 {
    let files = memory.iter().filter_map(GuestMemoryRegion::file_offset);
    let granules = files.map(|backing| granule_of(backing.file()));
    granules.max().unwrap_or(PAGE_SIZE)
}

/// Whether a worker can map these back to back from `address` without cutting a page of theirs.
pub fn is_mappable(mut address: u64, stretches: &[Stretch]) -> bool {
    stretches.iter().all(|stretch| {
        let edges = stretch.extents.iter().map(|part| part.offset | part.len);
        let edges = edges.fold(address, |all, edge| all | edge);
        address += stretch.len();
        edges.is_multiple_of(granule_of(&stretch.file))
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

    const HUGE: u64 = 2 << 20;

    /// A region of tmpfs, and then one of a file made with `flags`.
    fn ram(flags: MemfdFlags) -> GuestMemoryMmap {
        let regions = [(0, MemfdFlags::empty()), (2 * HUGE, flags)].map(|(start, flags)| {
            let file = File::from(memfd_create("ram", flags).unwrap());
            file.set_len(2 * HUGE).unwrap();
            (GuestAddress(start), 4 << 20, Some(FileOffset::new(file, 0)))
        });
        GuestMemoryMmap::from_ranges_with_files(regions).unwrap()
    }

    #[test]
    fn only_whole_pages_of_hugetlbfs_are_mappable() {
        assert_eq!(granule(&ram(MemfdFlags::empty())), PAGE_SIZE);
        let ram = ram(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB);
        assert_eq!(granule(&ram), HUGE);
        for (target, address, len, expected) in [
            (PAGE_SIZE, PAGE_SIZE, PAGE_SIZE, true),
            (HUGE, 2 * HUGE, 2 * HUGE, true),
            (
                HUGE - PAGE_SIZE,
                2 * HUGE - PAGE_SIZE,
                HUGE + PAGE_SIZE,
                true,
            ),
            (HUGE, 2 * HUGE - PAGE_SIZE, HUGE + PAGE_SIZE, false),
            (PAGE_SIZE, 2 * HUGE, HUGE, false),
            (HUGE, 2 * HUGE + PAGE_SIZE, HUGE, false),
            (HUGE, 2 * HUGE, PAGE_SIZE, false),
        ] {
            let stretches = translate(&ram, [Run { address, len }].into_iter(), 2).unwrap();
            let found = is_mappable(target, &stretches);
            assert_eq!(found, expected, "{len:#x} from {address:#x} at {target:#x}");
        }
    }
}
