//! Arithmetic on `f32` and `f64` that rounds down, up or towards zero.
//!
//! The host rounds to nearest, and a few more operations find exactly on which side the true result
//! lies. That fails close to overflow and underflow, and those lanes are left to software.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::Simd;
use crate::code::{Action, Op};
use crate::exec::lanewise::Pure;
use crate::exec::mask::{CHUNK, set_bits};
use crate::exec::register::Lane;
use crate::exec::simd::{Host, Vectorized, inlined};
use crate::exec::{Context, Outcome};
use crate::softfloat::Rounding;
use crate::types::Type;

trait Float:
    Lane
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    const ZERO: Self;
    const ONE: Self;
    /// The error of a product that is at least this large does not underflow.
    const SMALL: Self;
    fn fused(self, factor: Self, addend: Self) -> Self;
    fn root(self) -> Self;
    fn magnitude(self) -> Self;
    fn finite(self) -> bool;
    /// The neighbour that is further from zero if `outwards`, or closer if `inwards`.
    fn step(self, outwards: bool, inwards: bool) -> Self;
}

macro_rules! floats {
    ($($float:ty: $bits:ty),*) => {$(
        impl Float for $float {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const SMALL: Self = Self::MIN_POSITIVE / Self::EPSILON * 16.0;

            #[inline(always)]
            fn fused(self, factor: Self, addend: Self) -> Self {
                self.mul_add(factor, addend)
            }

            #[inline(always)]
            fn root(self) -> Self {
                self.sqrt()
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                self.abs()
            }

            #[inline(always)]
            fn finite(self) -> bool {
                self.abs() <= Self::MAX
            }

            #[inline(always)]
            fn step(self, outwards: bool, inwards: bool) -> Self {
                let further = self.to_bits().wrapping_add(<$bits>::from(outwards));
                Self::from_bits(further.wrapping_sub(<$bits>::from(inwards)))
            }
        }
    )*};
}
floats!(f32: u32, f64: u64);

/// A result rounded to nearest.
struct Estimate<T> {
    nearest: T,
    /// Has the sign of the true result minus `nearest`; zero or NaN if that is exact.
    error: T,
    is_doubtful: bool,
}

impl<T: Float> Estimate<T> {
    /// Rounds positive results up if `up`, and negative ones down if `down`; the rest towards zero.
    #[inline(always)]
    fn round(self, [down, up]: [bool; 2]) -> T {
        let (above, below) = (self.error > T::ZERO, self.error < T::ZERO);
        let (positive, negative) = (self.nearest > T::ZERO, self.nearest < T::ZERO);
        self.nearest.step(
            positive & above & up | negative & below & down,
            positive & below & !up | negative & above & !down,
        )
    }
}

/// Whether it is neither zero, infinite nor NaN. Products and quotients of those are exact.
#[inline(always)]
fn is_ordinary<T: Float>(value: T) -> bool {
    value.finite() & (value != T::ZERO)
}

#[inline(always)]
fn is_moderate<T: Float>(value: T) -> bool {
    value.finite() & (value.magnitude() >= T::SMALL)
}

/// Knuth's sum without error.
#[inline(always)]
fn sum<T: Float>(a: T, b: T, down: bool) -> Estimate<T> {
    let nearest = a + b;
    let from_b = nearest - a;
    let error = (a - (nearest - from_b)) + (b - from_b);
    Estimate {
        // This differs only where the operands cancel, which gives -0 when rounding down.
        nearest: if down { -(-a - b) } else { nearest },
        error,
        is_doubtful: a.finite() & b.finite() & !error.finite(),
    }
}

#[inline(always)]
fn product<T: Float>(a: T, b: T) -> Estimate<T> {
    let nearest = a * b;
    Estimate {
        nearest,
        error: a.fused(b, -nearest),
        is_doubtful: is_ordinary(a) & is_ordinary(b) & !is_moderate(nearest),
    }
}

#[inline(always)]
fn quotient<T: Float>(a: T, b: T) -> Estimate<T> {
    let nearest = a / b;
    let remainder = (-nearest).fused(b, a);
    Estimate {
        nearest,
        error: if b < T::ZERO { -remainder } else { remainder },
        is_doubtful: is_ordinary(a) & is_ordinary(b) & !(is_moderate(a) & is_moderate(nearest)),
    }
}

#[inline(always)]
fn root<T: Float>(a: T) -> Estimate<T> {
    let nearest = a.root();
    Estimate {
        nearest,
        error: (-nearest).fused(nearest, a),
        is_doubtful: is_ordinary(a) & !is_moderate(a),
    }
}

/// A product of singles is exact as a double. The result here is only next to the true one.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the casts round")]
fn multiply_add(a: f32, b: f32, c: f32) -> Estimate<f32> {
    let wide = sum(f64::from(a) * f64::from(b), c.into(), false);
    let nearest = wide.nearest as f32;
    let error = (wide.nearest - f64::from(nearest)) + wide.error;
    Estimate {
        nearest,
        error: f32::from(error > 0.0) - f32::from(error < 0.0),
        is_doubtful: wide.nearest.finite() & !is_ordinary(nearest),
    }
}

struct Directed<T, E, S> {
    estimate: E,
    software: S,
    directions: [bool; 2],
    lane: std::marker::PhantomData<T>,
}

impl<T: Float, E, S> Vectorized for Directed<T, E, S>
where
    E: Fn(T, T, T) -> Estimate<T> + Pure,
    S: Fn([u64; 4]) -> u64 + Pure,
{
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let input = |n: usize| cx.register(*op.inputs.get(n).unwrap_or(&op.head[1]));
        let (a, b, c) = (
            input(0).read::<T>(),
            input(1).read::<T>(),
            input(2).read::<T>(),
        );
        let output = cx.register(op.head[0]).update();
        for (chunk, lanes) in cx.active.chunks() {
            let (x, y, z) = (a.chunk(chunk), b.chunk(chunk), c.chunk(chunk));
            let (mut results, mut doubts) = ([T::ZERO; CHUNK], [0; CHUNK]);
            for lane in 0..CHUNK {
                let estimate = (self.estimate)(x[lane], y[lane], z[lane]);
                doubts[lane] = -i32::from(estimate.is_doubtful);
                results[lane] = estimate.round(self.directions);
            }
            let doubtful = H::signs(doubts) & lanes;
            output.merge_chunk(chunk, lanes ^ doubtful, results);
            for lane in set_bits(doubtful.into()).map(|n| chunk.first() + n) {
                let bits = (self.software)(cx.inputs(op, lane));
                output.set_lane(lane, T::from_bits(bits));
            }
        }
        Ok(())
    }
}

/// The action for an arithmetic instruction, unless `software` has to do all of it.
pub fn action(
    simd: Simd,
    name: &str,
    (ty, rounding): (Type, Rounding),
    software: impl Fn([u64; 4]) -> u64 + Pure,
) -> Option<Action> {
    let directions @ [down, _] = [Rounding::Down, Rounding::Up].map(|way| rounding == way);
    macro_rules! compile {
        ($float:ty, |$a:pat_param, $b:pat_param, $c:pat_param| $estimate:expr) => {
            Some(simd.compile(Directed::<$float, _, _> {
                estimate: inlined(
                    #[inline(always)]
                    move |$a: $float, $b: $float, $c: $float| $estimate,
                ),
                software,
                directions,
                lane: std::marker::PhantomData,
            }))
        };
    }
    macro_rules! by_name {
        ($float:ty, $fused:expr) => {
            match name {
                "add" => compile!($float, |a, b, _| sum(a, b, down)),
                "sub" => compile!($float, |a, b, _| sum(a, -b, down)),
                "mul" => compile!($float, |a, b, _| product(a, b)),
                "div" => compile!($float, |a, b, _| quotient(a, b)),
                "rcp" => compile!($float, |a, _, _| quotient(<$float>::ONE, a)),
                "sqrt" => compile!($float, |a, _, _| root(a)),
                _ => $fused,
            }
        };
    }
    match ty {
        Type::F32 => by_name!(f32, compile!(f32, |a, b, c| multiply_add(a, b, c))),
        Type::F64 => by_name!(f64, None),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isa::float::{format, in_software};

    /// Floats of every size and kind, many of them short, close to one another, or at an extreme.
    fn operands<T: Float>(random: &mut fastrand::Rng, ty: Type) -> [T; 3] {
        let (format, near) = (format(ty), random.u64(..));
        [(); 3].map(|()| {
            let varied = near ^ (random.u64(..) >> random.u32(..64));
            let magnitude = match random.u32(..16) {
                0 => 0,
                1 => format.infinity() - random.u64(..3),
                2 => (varied % format.sign()) >> random.u32(..16),
                3..8 => varied & u64::MAX << random.u32(..ty.bits()),
                _ => varied,
            };
            T::from_bits(magnitude % format.sign() + format.sign() * u64::from(random.bool()))
        })
    }

    fn check<T: Float>(ty: Type, name: &str, estimate: impl Fn([T; 3], bool) -> Estimate<T>) {
        let (mut random, mut sure) = (fastrand::Rng::with_seed(754), 0);
        for rounding in [Rounding::Down, Rounding::Up, Rounding::Zero] {
            let directions = [Rounding::Down, Rounding::Up].map(|way| rounding == way);
            let software = in_software(name, ty, rounding);
            for _ in 0..50_000 {
                let operands = operands::<T>(&mut random, ty);
                let ([a, b, c], estimate) =
                    (operands.map(T::bits), estimate(operands, directions[0]));
                if estimate.is_doubtful {
                    continue;
                }
                let (ours, exact) = (estimate.round(directions).bits(), software([a, b, c, 0]));
                let same = ours == exact || [ours, exact].iter().all(|&x| format(ty).is_nan(x));
                assert!(
                    same,
                    "{name} {rounding:?} {a:x} {b:x} {c:x}: {ours:x}, not {exact:x}"
                );
                sure += 1;
            }
        }
        assert!(sure > 50_000, "{name} left most to software");
    }

    fn check_all<T: Float>(ty: Type) {
        check::<T>(ty, "add", |[a, b, _], down| sum(a, b, down));
        check::<T>(ty, "mul", |[a, b, _], _| product(a, b));
        check::<T>(ty, "div", |[a, b, _], _| quotient(a, b));
        check::<T>(ty, "sqrt", |[a, ..], _| root(a));
    }

    #[test]
    fn every_result_that_is_not_doubtful_equals_the_one_from_software() {
        check_all::<f32>(Type::F32);
        check_all::<f64>(Type::F64);
        check(Type::F32, "fma", |[a, b, c], _| multiply_add(a, b, c));
    }
}
