//! The heap behind device `malloc`.

use std::collections::BTreeMap;

use margay_abi::{DevicePtr, Limit, Result};

use super::mapping::Mapping;
use super::space::{self, Block, Kind, Listed};
use crate::context::Context;

const ALIGNMENT: u64 = 16;

/// A context's heap.
pub struct Heap {
    /// Which parts are in use.
    pub ranges: Ranges,
    _block: Listed,
}

impl Heap {
    /// A heap as large as the context's limit says.
    pub fn new(context: &Context) -> Result<Self> {
        let len = context.limit(Limit::MALLOC_HEAP_SIZE).unwrap_or(0);
        let mapping = Mapping::zeroed(len, Some(context.device))?;
        let block = Block::of(mapping, len, Kind::Internal, context.device).owned_by(context);
        Ok(Self {
            ranges: Ranges::new(block.start, len as u64),
            _block: Listed(space::insert(block)),
        })
    }
}

/// A first-fit allocator, whose books lie where kernels cannot overwrite them.
pub struct Ranges {
    /// Lengths by first address. No two of these ranges touch.
    free: BTreeMap<DevicePtr, u64>,
    used: BTreeMap<DevicePtr, u64>,
}

impl Ranges {
    fn new(start: DevicePtr, len: u64) -> Self {
        Self {
            free: [(start, len)].into(),
            used: BTreeMap::new(),
        }
    }

    /// Takes `size` bytes, if they are to be had.
    pub fn allocate(&mut self, size: u64) -> Option<DevicePtr> {
        let size = size.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let (&start, &len) = self.free.iter().find(|&(_, &len)| len >= size)?;
        self.free.remove(&start);
        if len > size {
            self.free.insert(start + size, len - size);
        }
        self.used.insert(start, size);
        Some(start)
    }

    /// Gives an allocation back, and says whether it was one.
    pub fn free(&mut self, start: DevicePtr) -> bool {
        let Some(mut len) = self.used.remove(&start) else {
            return false;
        };
        len += self.free.remove(&(start + len)).unwrap_or(0);
        match self.free.range_mut(..start).next_back() {
            Some((before, before_len)) if before + *before_len == start => *before_len += len,
            _ => drop(self.free.insert(start, len)),
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let mut ranges = Ranges::new(1024, 96);
            let taken = [17, 32, 20].map(|size| ranges.allocate(size).unwrap());
            assert_eq!(taken, [1024, 1056, 1088]);
            assert_eq!(ranges.allocate(1), None);
            assert!(!ranges.free(1040));
            assert!(order.iter().all(|&index| ranges.free(taken[index])));
            assert!(!ranges.free(taken[0]));
            assert_eq!(ranges.allocate(u64::MAX), None);
            assert_eq!(ranges.allocate(96), Some(1024));
        }
    }
}
