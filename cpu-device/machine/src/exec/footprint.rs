//! The pattern of the addresses in a register, worked out once and used by every access through it.

use super::mask::{Active, CHUNK, LANES, Mask, set_bits};
use super::register::{Lane, Register, blend};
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

    #[inline(always)]
    pub fn survey(&mut self, register: &Register, active: &Active) {
        self.lanes = active.mask;
        self.anchor = register.get(active.first);
        self.compact = match register.class() {
            Class::Wide => self.measure::<u64>(register, active),
            _ => self.measure::<u32>(register, active),
        };
        let whole = set_bits(active.chunks).find(|&chunk| active.mask.chunk(chunk) == u8::MAX);
        let pair = &self.offsets[whole.unwrap_or(0) * CHUNK..];
        let step = pair[1].wrapping_sub(pair[0]);
        let ramp = [0, 1, 2, 3, 4, 5, 6, 7].map(|lane: i32| lane.wrapping_mul(step));
        let (mut lowest, mut highest, mut any_bits) = ([0; CHUNK], [0; CHUNK], [0; CHUNK]);
        let mut irregular = [0; CHUNK];
        for chunk in set_bits(active.chunks) {
            let offsets = self.offsets.as_chunks::<CHUNK>().0[chunk];
            let whole = -i32::from(active.mask.chunk(chunk) == u8::MAX);
            for lane in 0..CHUNK {
                lowest[lane] = lowest[lane].min(offsets[lane]);
                highest[lane] = highest[lane].max(offsets[lane]);
                any_bits[lane] |= offsets[lane];
                irregular[lane] |= (offsets[lane] ^ offsets[0].wrapping_add(ramp[lane])) & whole;
            }
        }
        self.lowest = lowest.into_iter().fold(0, i32::min);
        self.highest = highest.into_iter().fold(0, i32::max);
        self.any_bits = any_bits
            .into_iter()
            .fold(0, |all, bits| all | bits)
            .cast_unsigned();
        // Offsets that wrap around within a chunk only look regular.
        let unwrapped = self
            .highest
            .checked_sub(self.lowest)
            .is_some_and(|span| span < 1 << 30);
        self.step = (unwrapped && irregular == [0; CHUNK]).then_some(step);
    }

    /// Records the offsets, with 0 for inactive lanes, and says whether they all fit.
    #[inline(always)]
    fn measure<T: Lane>(&mut self, register: &Register, active: &Active) -> bool {
        let (addresses, anchor) = (register.read::<T>(), self.anchor);
        let mut excess = [0; CHUNK];
        for chunk in set_bits(active.chunks) {
            let mut addresses = addresses.chunk(chunk);
            let lanes = active.mask.chunk(chunk);
            if lanes != u8::MAX {
                addresses = blend(lanes, addresses, [T::from_bits(anchor); CHUNK]);
            }
            let mut offsets = [0; CHUNK];
            for lane in 0..CHUNK {
                let offset = addresses[lane].bits().wrapping_sub(anchor);
                offsets[lane] = low(offset).cast_signed();
                if size_of::<T>() == 8 {
                    excess[lane] |= offset.wrapping_add(1 << 31);
                }
            }
            self.offsets.as_chunks_mut::<CHUNK>().0[chunk] = offsets;
        }
        excess.into_iter().fold(0, |all, bits| all | bits) >> 32 == 0
    }
}
