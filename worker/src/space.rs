//! Arranges this process's addresses so that what the driver maps falls inside the client's window.

use std::ops::Range;
use std::{fs, io};

use margay_abi::HostPtr;
use margay_wire::sites::Seat;
use margay_wire::window::Window;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// NVIDIA's driver wants the addresses below this for itself, and gives none of them out.
const DRIVERS_OWN_END: u64 = 0x3_0020_0000;

/// Reserves every free address outside this site's slice of the window, but for the driver's own.
///
/// Linux gives out the highest free addresses first, and NVIDIA's driver looks for the lowest for
/// its pools, so both come to the slice. Call this while no other thread can be mapping memory.
pub fn confine_to(window: Window, seat: Seat) -> io::Result<()> {
    let slice = window.device_slice(seat);
    reserve(window.all().start..slice.start)?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    let below = gaps(&maps, DRIVERS_OWN_END).into_iter();
    let below = below.filter(|gap| gap.end <= slice.start);
    below.chain(gaps(&maps, slice.end)).try_for_each(reserve)
}

/// The unmapped ranges from `floor` up, except the one into which the stack grows.
fn gaps(maps: &str, mut floor: u64) -> Vec<Range<u64>> {
    let mapping = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
    };
    let mut gaps = Vec::new();
    for taken in maps
        .lines()
        .take_while(|line| !line.ends_with("[stack]"))
        .filter_map(mapping)
    {
        if taken.start > floor {
            gaps.push(floor..taken.start);
        }
        floor = floor.max(taken.end);
    }
    gaps
}

fn reserve(range: Range<u64>) -> io::Result<()> {
    let (start, end) = (HostPtr::at(range.start), HostPtr::at(range.end));
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
    // SAFETY: with `FIXED_NOREPLACE`, nothing that exists is touched.
    unsafe { mmap_anonymous(start.cast(), end.0 - start.0, ProtFlags::empty(), flags) }?;
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn gaps_run_from_the_floor_to_the_last_mapping_below_the_stack() {
        let maps = "10-20 r--p a\n50-60 r--p b\n60-70 rw-p\n80-90 r--p c\nf0-ff rw-p [stack]\nfff-1000 r-xp [vdso]";
        assert_eq!(super::gaps(maps, 0x30), [0x30..0x50, 0x70..0x80]);
    }
}
