//! Sets of lanes.

use std::ops::{BitAnd, BitOr, BitXor, Not};

use bytemuck::{Pod, Zeroable, cast_mut, cast_ref};

use super::simd::Host;

/// Lanes in a gang: the threads that one op can run for at once. Enough to hide the cost of
/// dispatch, and few enough that a kernel's busy registers stay in the first-level cache.
pub const LANES: usize = 256;
/// Lanes in a warp.
pub const WARP: usize = 32;
/// Warps in a gang.
pub const WARPS: usize = LANES / WARP;
/// Lanes in a chunk: what one vector instruction of the host covers.
pub const CHUNK: usize = 8;
/// Chunks in a gang.
pub const CHUNKS: usize = LANES / CHUNK;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "PTX's memory is little-endian"
);

/// One bit for each lane of a gang.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Mask([u64; 4]);

/// The positions of the set bits of a word, lowest first.
#[inline(always)]
pub fn set_bits(mut word: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(position)
    })
}

/// The values of a chunk's lanes.
pub type Lanes<T = u32> = [T; CHUNK];

/// A chunk of values by their lane. Unlike `array::from_fn`, this is sure to be inlined.
#[inline(always)]
pub fn each<T: Copy + Default>(value: impl Fn(usize) -> T) -> Lanes<T> {
    let mut lanes = [T::default(); CHUNK];
    for (lane, place) in lanes.iter_mut().enumerate() {
        *place = value(lane);
    }
    lanes
}

impl Mask {
    pub const NONE: Self = Self([0; 4]);
    pub const ALL: Self = Self([u64::MAX; 4]);

    /// The lowest `count` lanes.
    #[inline]
    pub fn prefix(count: usize) -> Self {
        static PREFIXES: [Mask; LANES + 1] = {
            let (mut prefixes, mut lane) = ([Mask::NONE; LANES + 1], 0);
            while lane < LANES {
                prefixes[lane + 1] = prefixes[lane];
                prefixes[lane + 1].0[lane / 64] |= 1 << (lane % 64);
                lane += 1;
            }
            prefixes
        };
        PREFIXES[count.min(LANES)]
    }

    #[inline]
    pub fn splat(value: bool) -> Self {
        if value { Self::ALL } else { Self::NONE }
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0[0] | self.0[1] | self.0[2] | self.0[3] == 0
    }

    #[inline]
    pub fn count(self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    #[inline]
    pub fn contains(&self, lane: usize) -> bool {
        self.warp(lane / WARP) >> (lane % WARP) & 1 != 0
    }

    #[inline]
    pub fn set(&mut self, lane: usize, value: bool) {
        let word = self.warp_mut(lane / WARP);
        *word = *word & !(1 << (lane % WARP)) | u32::from(value) << (lane % WARP);
    }

    #[inline]
    pub fn warp(&self, warp: usize) -> u32 {
        cast_ref::<_, [u32; WARPS]>(self)[warp % WARPS]
    }

    #[inline]
    pub fn warp_mut(&mut self, warp: usize) -> &mut u32 {
        &mut cast_mut::<_, [u32; WARPS]>(self)[warp % WARPS]
    }

    #[inline]
    fn chunk(&self, chunk: usize) -> u8 {
        cast_ref::<_, [u8; CHUNKS]>(self)[chunk % CHUNKS]
    }

    /// Each warp that has a lane in the set, with those lanes.
    #[inline]
    pub fn warps(self) -> impl Iterator<Item = (usize, u32)> {
        (0..WARPS)
            .map(move |warp| (warp, self.warp(warp)))
            .filter(|&(_, lanes)| lanes != 0)
    }

    #[inline]
    pub fn lanes(mut self) -> impl Iterator<Item = usize> {
        let (mut word, mut next) = (0u64, 0);
        std::iter::from_fn(move || {
            while word == 0 {
                word = std::mem::take(self.0.get_mut(next)?);
                next += 1;
            }
            let lane = (next - 1) * 64 + word.trailing_zeros() as usize;
            word &= word - 1;
            Some(lane)
        })
    }

    /// The lanes of this set that pass a test.
    pub fn filter(self, mut test: impl FnMut(usize) -> bool) -> Self {
        let mut passed = Self::NONE;
        self.lanes()
            .filter(|&lane| test(lane))
            .for_each(|lane| passed.set(lane, true));
        passed
    }

    /// One bit for each chunk that has a lane in the set.
    #[inline]
    fn occupied_chunks(self) -> u32 {
        const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
        // Sets the top bit of each nonzero byte, then gathers those bits by a multiplication.
        let gather = |word: u64| {
            ((word | ((word & LOW) + LOW)) & !LOW).wrapping_mul(0x0002_0408_1020_4081) >> 56
        };
        let [a, b, c, d] = self.0.map(gather);
        crate::types::low(a | b << 8 | c << 16 | d << 24)
    }
}

impl PartialEq for Mask {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (*self ^ *other).is_empty()
    }
}

macro_rules! bitwise {
    ($($trait:ident $method:ident),*) => {$(
        impl $trait for Mask {
            type Output = Self;

            #[inline]
            fn $method(self, other: Self) -> Self {
                Self([0, 1, 2, 3].map(|n| self.0[n].$method(other.0[n])))
            }
        }
    )*};
}
bitwise!(BitAnd bitand, BitOr bitor, BitXor bitxor);

impl Not for Mask {
    type Output = Self;

    #[inline]
    fn not(self) -> Self {
        self ^ Self::ALL
    }
}

/// Eight adjacent lanes of a gang. Its first lane is split in two so that, in a loop over a warp,
/// the second part is a constant.
#[derive(Clone, Copy)]
pub struct Chunk {
    start: usize,
    within: usize,
}

impl Chunk {
    #[inline(always)]
    pub fn new(index: usize) -> Self {
        Self {
            start: index % CHUNKS * CHUNK,
            within: 0,
        }
    }

    /// Visits the four chunks of a warp.
    #[inline(always)]
    pub fn for_warp(warp: usize, mut visit: impl FnMut(Self)) {
        for part in 0..WARP / CHUNK {
            visit(Self {
                start: warp % WARPS * WARP,
                within: part * CHUNK,
            });
        }
    }

    /// Its lanes in a set.
    #[inline(always)]
    pub fn lanes(self, mask: &Mask) -> u8 {
        mask.chunk(self.first() / CHUNK)
    }

    /// Its first lane, which is at most `LANES - CHUNK`.
    #[inline(always)]
    pub fn first(self) -> usize {
        self.start + self.within
    }

    /// Its first lane if `spread` is all ones, and if it is 0, that of a chunk of warp 0.
    #[inline(always)]
    pub fn first_masked(self, spread: usize) -> usize {
        (self.start & spread) + self.within
    }
}

/// The lanes that an op runs for, in the forms that loops over them want.
#[derive(Clone, Copy, Debug, Default)]
pub struct Active {
    pub mask: Mask,
    /// One bit for each chunk that has an active lane.
    chunks: u32,
    /// One bit for each warp that has an active lane.
    warps: u32,
    pub first: usize,
    pub last: usize,
}

impl Active {
    #[inline(never)]
    fn new(mask: Mask) -> Self {
        let chunks = mask.occupied_chunks();
        let (lowest, highest) = (chunks.trailing_zeros() as usize, chunks.ilog2() as usize);
        let first = lowest * CHUNK + mask.chunk(lowest).trailing_zeros() as usize;
        let last = highest * CHUNK + CHUNK - 1 - mask.chunk(highest).leading_zeros() as usize;
        // Folds each group of four bits into its lowest, then closes the gaps.
        let mut warps = chunks | chunks >> 2;
        warps = (warps | warps >> 1) & 0x1111_1111;
        warps = (warps | warps >> 3) & 0x0303_0303;
        warps = (warps | warps >> 6) & 0x000f_000f;
        Self {
            mask,
            chunks,
            warps: (warps | warps >> 12) & 0xff,
            first,
            last,
        }
    }

    /// Each warp that has an active lane.
    #[inline(always)]
    pub fn warps(&self) -> impl Iterator<Item = usize> + use<> {
        set_bits(self.warps)
    }

    /// Each chunk that has an active lane, with those lanes.
    #[inline(always)]
    pub fn chunks(&self) -> impl Iterator<Item = (Chunk, u8)> {
        set_bits(self.chunks).map(
            #[inline(always)]
            |chunk| (Chunk::new(chunk), self.mask.chunk(chunk)),
        )
    }

    /// Calls `whole` for each wholly active chunk, and `single` for each other active lane.
    #[inline(always)]
    pub fn visit<H: Host>(&self, whole: impl Fn(Chunk) + Copy, single: impl Fn(usize)) {
        for warp in self.warps() {
            let mut lanes = self.mask.warp(warp);
            if H::TUNED && lanes == u32::MAX {
                Chunk::for_warp(warp, whole);
                continue;
            }
            while lanes != 0 {
                let lane = lanes.trailing_zeros() as usize;
                if H::TUNED && lane.is_multiple_of(CHUNK) && !(lanes >> lane) & 0xff == 0 {
                    whole(Chunk::new((warp * WARP + lane) / CHUNK));
                    lanes &= !(0xff << lane);
                } else {
                    single((warp * WARP + lane) % LANES);
                    lanes &= lanes - 1;
                }
            }
        }
    }
}

/// Descriptions of sets that have run before. Blocks tend to diverge as the previous one did.
#[derive(Default)]
pub struct Descriptions([Active; 16]);

impl Descriptions {
    /// Describes a set, which must not be empty.
    #[inline(always)]
    pub fn describe(&mut self, mask: Mask) -> Active {
        let sum = mask
            .0
            .iter()
            .fold(0u64, |sum, &word| sum.wrapping_add(word));
        let known = &mut self.0[(sum.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60) as usize];
        if known.mask != mask {
            *known = Active::new(mask);
        }
        *known
    }
}
