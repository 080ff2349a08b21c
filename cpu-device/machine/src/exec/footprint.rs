//! The pattern of the addresses in a register, worked out once and used by every access through it.

use std::cell::Cell;
use std::ops::Range;

use super::mask::{Active, CHUNK, LANES, Mask};
use super::register::{Lane, Register};
use crate::types::{Class, low};

/// Where the active lanes' addresses lie, relative to the first of them.
///
/// It holds its own copy of the offsets, so that what was checked against the bounds is what is
/// used, whatever happens to the register.
pub struct Footprint {
    pub offsets: [i32; LANES],
    /// The lanes that it describes.
    pub lanes: Mask,
    /// Whether every offset fits. If not, the other fields mean nothing.
    pub compact: bool,
    /// The first active lane's address.
    pub anchor: u64,
    pub lowest: i32,
    pub highest: i32,
    /// The bits that are set in any offset.
    pub any_bits: u32,
    /// The distance from lane to lane, if it is the same within every wholly active chunk.
    pub step: Option<i32>,
}

impl Footprint {
    #[cold]
    pub fn empty() -> Box<Self> {
        Box::new(Self {
            offsets: [0; LANES],
            lanes: Mask::NONE,
            compact: false,
            anchor: 0,
            lowest: 0,
            highest: 0,
            any_bits: 0,
            step: None,
        })
    }

    /// The loops run over whole slices, which compilers vectorize well.
    #[inline(always)]
    pub fn survey(&mut self, register: &Register, active: &Active) {
        let span = active.first..active.last + 1;
        let gaps = Mask::prefix(span.end) ^ Mask::prefix(span.start) ^ active.mask;
        (self.lanes, self.anchor) = (active.mask, register.get(active.first));
        self.compact = match register.class() {
            Class::Wide => self.measure::<u64>(register, span.clone(), gaps),
            _ => self.measure::<u32>(register, span.clone(), gaps),
        };
        let offsets = &self.offsets[span.clone()];
        let (mut lowest, mut highest, mut any_bits) = (0, 0, 0);
        for &offset in offsets {
            (lowest, highest, any_bits) =
                (offset.min(lowest), offset.max(highest), offset | any_bits);
        }
        (self.lowest, self.highest, self.any_bits) = (lowest, highest, any_bits.cast_unsigned());
        // The first offset is 0. Offsets that wrap around within a chunk would only look regular.
        self.step = offsets
            .get(1)
            .copied()
            .filter(|_| gaps.is_empty() && highest.abs_diff(lowest) < 1 << 30);
        if let Some(step) = self.step {
            let mut irregular = 0;
            for ((&next, &previous), &inner) in
                offsets[1..].iter().zip(offsets).zip(&HAS_NEXT[span])
            {
                irregular |= (next.wrapping_sub(previous) ^ step) & inner;
            }
            self.step.take_if(|_| irregular != 0);
        }
    }

    /// Records the offsets in a span, with 0 for its gaps, and says whether they all fit.
    #[inline(always)]
    fn measure<T: Lane>(&mut self, register: &Register, span: Range<usize>, gaps: Mask) -> bool {
        let (addresses, anchor, mut excess) = (register.cells::<T>(), self.anchor, 0);
        let mut measure = |offset: &mut i32, address: &Cell<T>| {
            let distance = address.get().bits().wrapping_sub(anchor);
            *offset = low(distance).cast_signed();
            excess |= distance.wrapping_add(1 << 31);
        };
        if gaps.is_empty() {
            for (offset, address) in self.offsets[span.clone()].iter_mut().zip(&addresses[span]) {
                measure(offset, address);
            }
        } else {
            self.offsets[span].fill(0);
            for lane in self.lanes.lanes() {
                measure(&mut self.offsets[lane % LANES], &addresses[lane % LANES]);
            }
        }
        size_of::<T>() < 8 || excess >> 32 == 0
    }
}

/// All ones for each lane but the last of its chunk.
static HAS_NEXT: [i32; LANES] = {
    let (mut table, mut lane) = ([-1; LANES], CHUNK - 1);
    while lane < LANES {
        (table[lane], lane) = (0, lane + CHUNK);
    }
    table
};
