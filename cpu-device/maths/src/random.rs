//! Marsaglia's xorwow and Sobol's sequences, in the orders that cuRAND's manual gives.

use std::f64::consts::TAU;
use std::sync::LazyLock;

use sobol::params::JoeKuoD6;

use crate::{Format, Number};

/// The most dimensions of a Sobol sequence.
pub const DIMENSIONS: usize = 20_000;

/// Each dimension's direction numbers, from Joe and Kuo's parameters.
pub static DIRECTIONS_64: LazyLock<Vec<[u64; 64]>> = LazyLock::new(|| {
    let all = sobol::Sobol::<u64>::init_direction_vals(DIMENSIONS, 64, &JoeKuoD6::extended());
    (all.iter().map(|one| std::array::from_fn(|bit| one[bit]))).collect()
});

/// The same for 32 bits.
pub static DIRECTIONS_32: LazyLock<Vec<[u32; 32]>> = LazyLock::new(|| {
    (DIRECTIONS_64
        .iter()
        .map(|one| std::array::from_fn(|bit| high_half(one[bit]))))
    .collect()
});

/// Successive results come from this many parts of the xorwow sequence, in turn.
const LANES: usize = 4096;
/// The parts start 2 to this power apart.
const LANE_SPACING: u32 = 67;

fn high_half(bits: u64) -> u32 {
    (bits >> 32) as u32
}

/// What a generator's bits are turned into.
#[derive(Clone, Copy, Debug)]
pub enum Distribution {
    /// The bits themselves.
    Bits,
    /// Uniform in (0, 1].
    Uniform(Format),
    /// Normal, or with `exponentiate` log-normal. The values come in pairs.
    #[expect(missing_docs, reason = "the names say it")]
    Normal {
        format: Format,
        mean: f64,
        deviation: f64,
        exponentiate: bool,
    },
}

/// A source of random values.
pub trait Engine: Send {
    /// Fills `bytes` with its next values, of which there must be a whole number.
    fn fill(&mut self, distribution: Distribution, bytes: &mut [u8]);
}

/// The middle of the interval that `bits`, of which `width` count, stand for.
fn to_unit(bits: u64, width: i32) -> f64 {
    (bits as f64 + 0.5) * 0.5_f64.powi(width)
}

#[expect(clippy::cast_possible_truncation, reason = "rounding is the purpose")]
fn to_single_unit(bits: u32) -> f64 {
    // The bits are rounded to single precision first, as device code rounds them.
    f64::from(to_unit(bits as f32 as u64, 32) as f32)
}

/// The xorshift register of xorwow.
type Register = [u32; 5];

fn shifted([first, b, c, d, last]: Register) -> Register {
    let t = first ^ (first >> 2);
    [b, c, d, last, last ^ (last << 4) ^ t ^ (t << 1)]
}

/// Some number of shifts, as what they make of each single bit. A shift is linear over GF(2).
struct Jump([Register; 160]);

impl Jump {
    fn one() -> Self {
        Self(std::array::from_fn(|bit| {
            shifted(std::array::from_fn(|word| {
                u32::from(word == bit / 32) << (bit % 32)
            }))
        }))
    }

    fn apply(&self, register: Register) -> Register {
        let set = (0..160).filter(|bit| register[bit / 32] >> (bit % 32) & 1 == 1);
        set.fold([0; 5], |sum, bit| {
            std::array::from_fn(|word| sum[word] ^ self.0[bit][word])
        })
    }

    fn doubled(&self) -> Self {
        Self(self.0.map(|register| self.apply(register)))
    }
}

#[derive(Clone, Copy)]
struct Lane {
    register: Register,
    counter: u32,
}

impl Lane {
    const COUNTER_STEP: u32 = 362_437;

    /// The state that cuRAND's device API gives a seed, so that both APIs draw the same numbers.
    #[expect(clippy::cast_possible_truncation, reason = "the seed is split in two")]
    fn seeded(seed: u64) -> Self {
        let low = (seed as u32 ^ 0xaad2_6b49).wrapping_mul(1_099_087_573);
        let high = (high_half(seed) ^ 0xf7dc_efdd).wrapping_mul(2_591_861_531);
        Self {
            register: [
                low.wrapping_add(123_456_789),
                low ^ 362_436_069,
                high.wrapping_add(521_288_629),
                high ^ 88_675_123,
                low.wrapping_add(5_783_321),
            ],
            counter: low.wrapping_add(high).wrapping_add(6_615_241),
        }
    }

    #[expect(clippy::cast_possible_truncation, reason = "the counter wraps")]
    fn skip(&mut self, steps: u64) {
        let mut jump = Jump::one();
        for bit in 0..u64::BITS - steps.leading_zeros() {
            if steps >> bit & 1 == 1 {
                self.register = jump.apply(self.register);
            }
            jump = jump.doubled();
        }
        self.counter = (steps as u32)
            .wrapping_mul(Self::COUNTER_STEP)
            .wrapping_add(self.counter);
    }

    fn bits(&mut self) -> u32 {
        self.register = shifted(self.register);
        self.counter = self.counter.wrapping_add(Self::COUNTER_STEP);
        self.register[4].wrapping_add(self.counter)
    }

    fn uniform(&mut self, format: Format) -> f64 {
        match format {
            Format::F64 => to_unit(u64::from(self.bits()) ^ u64::from(self.bits()) << 21, 53),
            _ => to_single_unit(self.bits()),
        }
    }
}

/// The xorwow generator.
pub struct Xorwow {
    lanes: Vec<Lane>,
    next: usize,
}

impl Xorwow {
    /// The generator that has given `offset` 32-bit results since it was seeded.
    #[expect(clippy::cast_possible_truncation, reason = "it is a remainder")]
    pub fn new(seed: u64, offset: u64) -> Self {
        static SPACING: LazyLock<Jump> =
            LazyLock::new(|| (0..LANE_SPACING).fold(Jump::one(), |jump, _| jump.doubled()));
        let mut first = Lane::seeded(seed);
        first.skip(offset / LANES as u64);
        let following = |lane: &Lane| {
            Some(Lane {
                register: SPACING.apply(lane.register),
                ..*lane
            })
        };
        let mut lanes: Vec<_> = std::iter::successors(Some(first), following)
            .take(LANES)
            .collect();
        let next = (offset % LANES as u64) as usize;
        for lane in &mut lanes[..next] {
            lane.bits();
        }
        Self { lanes, next }
    }

    fn take_turn(&mut self) -> &mut Lane {
        let turn = self.next;
        self.next = (turn + 1) % LANES;
        &mut self.lanes[turn]
    }
}

impl Engine for Xorwow {
    fn fill(&mut self, distribution: Distribution, bytes: &mut [u8]) {
        match distribution {
            Distribution::Bits => {
                for place in bytes.as_chunks_mut().0 {
                    *place = self.take_turn().bits().to_le_bytes();
                }
            }
            Distribution::Uniform(format) => {
                for place in bytes.chunks_exact_mut(format.size()) {
                    format.store(self.take_turn().uniform(format).into(), place);
                }
            }
            Distribution::Normal {
                format,
                mean,
                deviation,
                exponentiate,
            } => {
                let shape = |x: f64| match mean + deviation * x {
                    normal if exponentiate => normal.exp(),
                    normal => normal,
                };
                for pair in bytes.chunks_exact_mut(2 * format.size()) {
                    // Box and Muller's method.
                    let lane = self.take_turn();
                    let radius = (-2.0 * lane.uniform(format).ln()).sqrt();
                    let (sine, cosine) = (TAU * lane.uniform(format)).sin_cos();
                    let values = Number::new(shape(radius * sine), shape(radius * cosine));
                    format.complex().store(values, pair);
                }
            }
        }
    }
}

/// A Sobol sequence. A request gets all its values of the first dimension, then of the second.
pub struct Sobol {
    /// Whether its points have 64 bits, and not 32.
    pub is_wide: bool,
    /// From 1 to [`DIMENSIONS`].
    pub dimensions: usize,
    /// The index of the next point.
    pub offset: u64,
}

impl Engine for Sobol {
    /// It has no normal distribution, and gives a uniform one in its place.
    fn fill(&mut self, distribution: Distribution, bytes: &mut [u8]) {
        let width = if self.is_wide { 64 } else { 32 };
        let format = match distribution {
            Distribution::Bits => None,
            Distribution::Uniform(format) | Distribution::Normal { format, .. } => Some(format),
        };
        let size = format.map_or(width / 8, Format::size);
        let points = bytes.len() / size / self.dimensions;
        let mut places = bytes.chunks_exact_mut(size);
        for directions in &DIRECTIONS_64[..self.dimensions] {
            for (place, step) in places.by_ref().take(points).zip(0..) {
                let index = self.offset.wrapping_add(step) & u64::MAX >> (64 - width);
                let (mut gray, mut bits) = (index ^ index >> 1, 0);
                while gray != 0 {
                    bits ^= directions[gray.trailing_zeros() as usize];
                    gray &= gray - 1;
                }
                let unit = match format {
                    Some(Format::F64) if self.is_wide => to_unit(bits >> 11, 53),
                    Some(Format::F64) => (f64::from(high_half(bits)) + 1.0) * 0.5_f64.powi(32),
                    _ => to_single_unit(high_half(bits)),
                };
                match format {
                    Some(format) => format.store(unit.into(), place),
                    None => place.copy_from_slice(&bits.to_le_bytes()[8 - size..]),
                }
            }
        }
        self.offset = self.offset.wrapping_add(points as u64);
    }
}
