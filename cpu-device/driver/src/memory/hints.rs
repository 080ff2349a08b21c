//! What a program has said about the pages of managed memory.
//!
//! Managed memory never moves here, so advice changes nothing but the answers to queries.

use std::collections::BTreeMap;
use std::ops::Range;

use margay_abi::DevicePtr;
use margay_abi::advice::{Hints, Remark};

/// Hints by the address from which they hold, up to the next.
#[derive(Default)]
pub struct PageHints(BTreeMap<DevicePtr, Hints>);

impl PageHints {
    fn at(&self, address: DevicePtr) -> Hints {
        let last = self.0.range(..=address).next_back();
        last.map(|(_, hints)| hints.clone()).unwrap_or_default()
    }

    /// Notes a remark about a range.
    pub fn note(&mut self, range: Range<DevicePtr>, remark: Remark) {
        for edge in [range.start, range.end] {
            self.0.insert(edge, self.at(edge));
        }
        (self.0.range_mut(range)).for_each(|(_, hints)| hints.note(remark));
    }

    /// What holds for all of a range.
    pub fn common(&self, range: Range<DevicePtr>) -> Hints {
        let first = self.at(range.start);
        (self.0.range(range)).fold(first, |all, (_, hints)| all.common(hints))
    }
}

#[cfg(test)]
mod tests {
    use margay_abi::{DEVICE_INVALID, RangeAttribute};

    use super::*;

    #[test]
    fn a_range_has_what_all_its_parts_have() {
        let mut hints = PageHints::default();
        hints.note(10..30, Remark::AccessedBy(0, true));
        hints.note(20..40, Remark::AccessedBy(1, true));
        let accessors = |range| {
            let common = hints.common(range);
            let list = common.answer(RangeAttribute::ACCESSED_BY, 8).unwrap();
            list.filter(|&each| each != DEVICE_INVALID)
                .collect::<Vec<_>>()
        };
        let found = [0..11, 10..30, 20..30, 25..40, 39..41].map(accessors);
        assert_eq!(found, [&[][..], &[0], &[0, 1], &[1], &[]]);
    }
}
