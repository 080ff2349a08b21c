//! What a program has said about the pages of managed memory.
//!
//! Managed memory never moves here, so advice changes nothing but the answers to queries.

use std::collections::BTreeMap;
use std::ops::Range;

use margay_abi::{DevicePtr, Location};

/// What has been said about one page.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Hint {
    /// Whether it is mostly read.
    pub read_mostly: bool,
    /// Where it should live.
    pub preferred: Location,
    /// Where it was last prefetched to.
    pub prefetched: Location,
    /// Who accesses it: bit 0 for the host, and bit `n + 1` for device `n`.
    pub accessors: u128,
}

/// Hints by the address from which they hold, up to the next.
#[derive(Default)]
pub struct Hints(BTreeMap<DevicePtr, Hint>);

impl Hints {
    fn at(&self, address: DevicePtr) -> Hint {
        self.0
            .range(..=address)
            .next_back()
            .map(|(_, hint)| *hint)
            .unwrap_or_default()
    }

    /// Changes the hints of a range.
    pub fn change(&mut self, range: Range<DevicePtr>, change: impl Fn(&mut Hint)) {
        for edge in [range.start, range.end] {
            self.0.insert(edge, self.at(edge));
        }
        self.0.range_mut(range).for_each(|(_, hint)| change(hint));
    }

    /// What holds for all of a range.
    pub fn common(&self, range: Range<DevicePtr>) -> Hint {
        let same = |one, other| {
            if one == other {
                one
            } else {
                Location::default()
            }
        };
        let first = self.at(range.start);
        self.0.range(range).fold(first, |all, (_, hint)| Hint {
            read_mostly: all.read_mostly && hint.read_mostly,
            preferred: same(all.preferred, hint.preferred),
            prefetched: same(all.prefetched, hint.prefetched),
            accessors: all.accessors & hint.accessors,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_what_all_its_parts_have() {
        let mut hints = Hints::default();
        hints.change(10..30, |hint| hint.accessors |= 1);
        hints.change(20..40, |hint| hint.accessors |= 2);
        let found =
            [0..11, 10..30, 20..30, 25..40, 39..41].map(|range| hints.common(range).accessors);
        assert_eq!(found, [0, 1, 3, 2, 0]);
    }
}
