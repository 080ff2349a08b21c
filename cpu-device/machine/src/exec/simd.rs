//! Compiles the loops over lanes once for each set of vector instructions.

use super::footprint::Footprint;
use super::mask::{Active, CHUNK, Lanes, each};
use super::register::{Lane, Register};
use super::{Context, Outcome};
use crate::code::{Action, Op};

/// A set of vector instructions that this host has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Level {
    /// SSE2 or NEON.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Simd {
    /// The sets that this host has, slowest first.
    pub fn available() -> Vec<Self> {
        let mut sets = vec![Self(Level::Baseline)];
        #[cfg(target_arch = "x86_64")]
        sets.extend(x86::levels().map(Self));
        sets
    }

    /// The fastest set that this host has.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Level::Baseline))
    }

    pub(crate) fn compile<V: Vectorized>(self, work: V) -> Action {
        match self.0 {
            Level::Baseline => portable(work),
            // SAFETY: a `Simd` is made only for instructions that the host has.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 if const { V::WIDE } => unsafe { x86::avx512(work) },
            // SAFETY: as above; a host with AVX-512 has AVX2.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => unsafe { x86::avx2(work) },
        }
    }

    pub(crate) fn run(self, job: impl Job) {
        match self.0 {
            Level::Baseline => job.run::<Portable>(),
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => unsafe { x86::run(job) },
        }
    }
}

/// Like [`Vectorized`], for work that is not one op's.
pub trait Job {
    fn run<H: Host>(self);
}

/// Compiles work that gains nothing from vectors just once.
pub fn portable(work: impl Vectorized) -> Action {
    Action::new(move |cx, op| work.run::<Portable>(cx, op))
}

/// An action whose code is compiled for each set. `run`, and all that it needs to be fast, must be
/// `#[inline(always)]`: only inlined code gets the caller's instructions.
pub trait Vectorized: Send + Sync + 'static {
    /// Whether its chunks are wider than 256 bits. Only then is it compiled for AVX-512 too.
    const WIDE: bool = false;

    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome;
}

/// The few operations that compilers do not find in portable code.
pub trait Host {
    /// Whether to specialize loops for common cases, which makes several times as much code.
    const TUNED: bool = true;

    /// One bit for each lane that is negative.
    fn signs(lanes: [i32; CHUNK]) -> u8;

    /// `chosen` in the lanes where `choice` is all ones, and `other` where it is zero.
    fn choose(choice: Lanes<i32>, chosen: Lanes, other: Lanes) -> Lanes;

    /// The values of half-precision floats.
    fn widen_halves(halves: [u16; CHUNK]) -> [f32; CHUNK];

    /// Asks for the cache line at an address, which need not be valid.
    fn prefetch(address: *const u8);

    /// [`Footprint::survey`], which is too long to inline into every access.
    fn survey(footprint: &mut Footprint, register: &Register, active: &Active);
}

/// The value of a half-precision float.
#[inline(always)]
pub fn widen_half(half: u32) -> f32 {
    const REBIAS: f32 = f32::from_bits((127 + 127 - 15) << 23);
    let scaled = (f32::from_bits((half & 0x7fff) << 13) * REBIAS).to_bits();
    let special = if half & 0x7c00 == 0x7c00 {
        0x7f80_0000
    } else {
        0
    };
    f32::from_bits(scaled | special | (half & 0x8000) << 16)
}

/// The same as `value as i32`, which compilers do not vectorize.
#[inline(always)]
pub fn truncate(value: f32) -> i32 {
    const LIMIT: f32 = (1u32 << 31) as f32;
    let fitting = if value.abs() < LIMIT { value } else { 0.0 };
    // SAFETY: it is a number within the range of the result.
    let whole = unsafe { fitting.to_int_unchecked::<i32>() };
    let above = if value >= LIMIT { i32::MAX } else { 0 };
    whole | above | if value <= -LIMIT { i32::MIN } else { 0 }
}

/// Lets a closure be marked `#[inline(always)]`, which only one that is an argument can be.
#[inline(always)]
pub fn inlined<F>(function: F) -> F {
    function
}

/// Any host.
pub struct Portable;

impl Host for Portable {
    /// On x86 this is only the fallback for old hosts.
    const TUNED: bool = !cfg!(target_arch = "x86_64");

    #[inline(always)]
    fn signs(lanes: [i32; CHUNK]) -> u8 {
        (0..CHUNK).fold(0, |bits, lane| bits | u8::from(lanes[lane] < 0) << lane)
    }

    #[inline(always)]
    fn choose(choice: Lanes<i32>, chosen: Lanes, other: Lanes) -> Lanes {
        each(|lane| chosen[lane].blend(other[lane], choice[lane]))
    }

    #[inline(always)]
    fn widen_halves(halves: [u16; CHUNK]) -> [f32; CHUNK] {
        halves.map(|half| widen_half(half.into()))
    }

    #[inline(always)]
    fn prefetch(_address: *const u8) {}

    #[inline(never)]
    fn survey(footprint: &mut Footprint, register: &Register, active: &Active) {
        footprint.survey(register, active);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::is_x86_feature_detected as has;
    use std::arch::x86_64::{
        _MM_HINT_T0, _mm_prefetch, _mm256_blendv_ps, _mm256_cvtph_ps, _mm256_movemask_ps,
    };

    use bytemuck::cast;

    use super::{Action, Active, CHUNK, Footprint, Host, Job, Lanes, Level, Register, Vectorized};

    pub fn levels() -> impl Iterator<Item = Level> {
        let scalar = has!("bmi1") && has!("bmi2") && has!("lzcnt") && has!("popcnt");
        let avx2 = scalar && has!("avx2") && has!("fma") && has!("f16c");
        let avx512 = avx2 && has!("avx512f") && has!("avx512vl") && has!("avx512dq");
        avx2.then_some(Level::Avx2)
            .into_iter()
            .chain(avx512.then_some(Level::Avx512))
    }

    #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt")]
    pub fn avx2(work: impl Vectorized) -> Action {
        Action::new(move |cx, op| work.run::<Avx2>(cx, op))
    }

    #[target_feature(enable = "avx512f,avx512vl,avx512dq,bmi1,bmi2,lzcnt,popcnt")]
    pub fn avx512(work: impl Vectorized) -> Action {
        Action::new(move |cx, op| work.run::<Avx2>(cx, op))
    }

    #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt")]
    pub fn run(job: impl Job) {
        job.run::<Avx2>();
    }

    /// Named only by the functions above, so its methods run only where AVX2 and F16C exist.
    struct Avx2;

    impl Host for Avx2 {
        #[inline(always)]
        fn signs(lanes: [i32; CHUNK]) -> u8 {
            // SAFETY: see the type.
            unsafe { _mm256_movemask_ps(cast(lanes)) }.to_le_bytes()[0]
        }

        #[inline(always)]
        fn choose(choice: Lanes<i32>, chosen: Lanes, other: Lanes) -> Lanes {
            // SAFETY: see the type.
            cast(unsafe { _mm256_blendv_ps(cast(other), cast(chosen), cast(choice)) })
        }

        #[inline(always)]
        fn widen_halves(halves: [u16; CHUNK]) -> [f32; CHUNK] {
            // SAFETY: see the type.
            cast(unsafe { _mm256_cvtph_ps(cast(halves)) })
        }

        #[inline(always)]
        fn prefetch(address: *const u8) {
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
        }

        #[inline(always)]
        fn survey(footprint: &mut Footprint, register: &Register, active: &Active) {
            #[target_feature(enable = "avx2,bmi1")]
            #[inline(never)]
            fn survey(footprint: &mut Footprint, register: &Register, active: &Active) {
                footprint.survey(register, active);
            }
            // SAFETY: see the type.
            unsafe { survey(footprint, register, active) }
        }
    }
}
