//! The approximate elementary functions. Results are within the manual's error bounds, but are not
//! a GPU's bit for bit.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::FLOATS;
use super::float::{each, flush, format, native, operands};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::register::Lane;
use crate::types::Type::{F32, F64};

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mut sum = highest_first[0];
    for coefficient in &highest_first[1..] {
        sum = sum.mul_add(x, *coefficient);
    }
    sum
}

/// Two to the power `x`, without a branch or a call.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    /// Adding this rounds to a whole number, and leaves it in the low bits.
    const ALIGN: f32 = (3 << 22) as f32;
    /// The Taylor series: ln(2)^n / n!.
    const SERIES: [f32; 8] = [
        1.525_273_4e-5,
        1.540_353e-4,
        1.333_355_8e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
        1.0,
    ];
    let x = x.clamp(-160.0, 160.0);
    let aligned = x + ALIGN;
    let whole = aligned
        .to_bits()
        .wrapping_sub(ALIGN.to_bits())
        .cast_signed();
    // In two steps, since the power itself may be out of range.
    let power = |n: i32| f32::from_bits(n.wrapping_add(127).cast_unsigned() << 23);
    polynomial(x - (aligned - ALIGN), SERIES) * power(whole >> 1) * power(whole - (whole >> 1))
}

/// The logarithm to base two, without a branch or a call.
#[inline(always)]
fn log2(x: f32) -> f32 {
    let subnormal = -i32::from(x < f32::MIN_POSITIVE);
    let (normal, bias) = ((x * (1 << 23) as f32).blend(x, subnormal), 23 & subnormal);
    // Splits into a power of two and a factor between 1/sqrt(2) and sqrt(2).
    let exponent = normal
        .to_bits()
        .wrapping_sub(FRAC_1_SQRT_2.to_bits())
        .cast_signed()
        >> 23;
    let factor = f32::from_bits(
        normal
            .to_bits()
            .wrapping_sub(exponent.cast_unsigned() << 23),
    );
    // ln(factor) = 2 atanh(s).
    let s = (factor - 1.0) / (factor + 1.0);
    let series = polynomial(s * s, [1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0]);
    let finite = (s * series).mul_add(2.0 * LOG2_E, (exponent - bias) as f32);
    let special = f32::NAN.blend(x, -i32::from(x < 0.0));
    let special = f32::NEG_INFINITY.blend(special, -i32::from(x == 0.0));
    finite.blend(special, -i32::from(x > 0.0) & -i32::from(x < f32::INFINITY))
}

/// `rsqrt`, `sin`, `cos`, `lg2`, `ex2` and `tanh`.
pub fn approximate(d: &mut Decoder<'_, '_>) -> Checked {
    d.require("approx")?;
    let (ty, flushes) = (d.ty(FLOATS)?, d.flag("ftz"));
    let inputs = operands(d, flushes, ty, 1)?;
    let by_host = |function: fn(f64) -> f64| {
        each(ty, move |[a, ..]| {
            format(ty).round(function(format(ty).value(a)))
        })
    };
    let action = match (d.opcode(), ty) {
        ("rsqrt", F32 | F64) => native!(d.simd, ty, unary, |a| 1.0 / a.sqrt()),
        ("ex2", F32) => d.simd.unary(exp2),
        ("lg2", F32) => d.simd.unary(log2),
        ("sin", F32) => d.simd.unary(f32::sin),
        ("cos", F32) => d.simd.unary(f32::cos),
        ("ex2", _) if ty != F64 => by_host(f64::exp2),
        ("tanh", _) if ty != F64 => by_host(f64::tanh),
        _ => return Err(d.invalid("the instruction does not have this type")),
    };
    let result = d.apply(action, ty, &inputs);
    let result = flush(d, flushes, ty, result);
    d.finish(ty, result)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats() -> impl Iterator<Item = f32> {
        let special = [0.0, -0.0, 1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
        (0..=u32::MAX)
            .step_by(4099)
            .map(f32::from_bits)
            .chain(special)
    }

    fn assert_close(x: f32, ours: f32, exact: f64, tolerance: f64) {
        let overflows = ours.is_infinite() && exact * f64::from(ours.signum()) > f32::MAX.into();
        let close = (f64::from(ours) - exact).abs() <= tolerance;
        assert!(
            close || overflows || (ours.is_nan() && exact.is_nan()),
            "{x:e}: {ours:e}, {exact:e}"
        );
    }

    #[test]
    fn exp2_is_within_two_units_in_the_last_place() {
        for x in floats() {
            let exact = f64::from(x).exp2();
            let unit =
                exact.clamp(f32::MIN_POSITIVE.into(), f32::MAX.into()) * f64::from(f32::EPSILON);
            assert_close(x, exp2(x), exact, unit);
        }
    }

    #[test]
    fn log2_is_within_the_manuals_bound() {
        for x in floats() {
            let exact = f64::from(x).log2();
            assert_close(
                x,
                log2(x),
                exact,
                exact.abs().clamp(1.0, 150.0) * 2f64.powi(-22),
            );
        }
    }
}
