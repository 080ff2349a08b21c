//! Integer arithmetic. A 16-bit instruction runs as a 32-bit one, on extended operands if the
//! upper bits matter.

use super::INTEGERS;
use super::convert::extend;
use crate::Simd;
use crate::code::{Action, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::lanewise::scalar;
use crate::exec::register::Linear;
use crate::tight::Primitive;
use crate::types::Type::{self, *};
use crate::types::{Class, low};

/// An action that wraps around, and so is the same for signed and unsigned operands.
macro_rules! wrapping {
    ($simd:expr, $ty:expr, |$a:pat_param, $b:pat_param| $body:expr, $rule:expr) => {
        match $ty.class() {
            Class::Wide => $simd.affine(|$a: u64, $b: u64, ()| $body, $rule),
            _ => $simd.affine(|$a: u32, $b: u32, ()| $body, $rule),
        }
    };
}
pub(super) use wrapping;

/// An action on two operands of the host type that stands for an integer type.
macro_rules! typed {
    ($simd:expr, $ty:expr, |$a:ident, $b:ident| $body:expr) => {
        match ($ty.class(), $ty.is_signed()) {
            (Class::Wide, true) => $simd.binary(|$a: i64, $b: i64| $body),
            (Class::Wide, false) => $simd.binary(|$a: u64, $b: u64| $body),
            (_, true) => $simd.binary(|$a: i32, $b: i32| $body),
            (_, false) => $simd.binary(|$a: u32, $b: u32| $body),
        }
    };
}

/// The exact value of the bits of a `ty`.
pub fn value(ty: Type, bits: u64) -> i128 {
    if ty.is_signed() {
        ty.extend(bits).cast_signed().into()
    } else {
        ty.extend(bits).into()
    }
}

/// The low 64 bits of an exact value.
pub fn wrap(value: i128) -> u64 {
    (value.cast_unsigned() & 0xffff_ffff_ffff_ffff) as u64
}

/// The nearest value that a `ty` can hold.
pub fn saturate(ty: Type, value: i128) -> u64 {
    let magnitude = 1i128 << (ty.bits() - u32::from(ty.is_signed()));
    wrap(value.clamp(if ty.is_signed() { -magnitude } else { 0 }, magnitude - 1))
}

pub fn add(simd: Simd, ty: Type) -> Action {
    wrapping!(simd, ty, |a, b| a.wrapping_add(b), |[a, b, _]| Some(
        a.plus(b)
    ))
    .is(Primitive::Add)
}

fn subtract(simd: Simd, ty: Type) -> Action {
    wrapping!(simd, ty, |a, b| a.wrapping_sub(b), |[a, b, _]| Some(
        a.plus(b.scaled(u64::MAX))
    ))
    .is(Primitive::Subtract)
}

/// Operands 1 and 2, with all 32 bits of a 16-bit one made meaningful.
fn extended_inputs(d: &mut Decoder<'_, '_>, ty: Type) -> Checked<[Slot; 2]> {
    Ok(d.inputs([ty; 2])?.map(|input| extend(d, input, ty)))
}

/// `add`, `sub`, `addc` and `subc`.
pub fn sum(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(INTEGERS)?;
    let inputs = d.inputs([ty; 2])?;
    accumulate(d, ty, inputs, d.opcode().starts_with("sub"))
}

/// Sets operand 0 to a sum or a difference, with the saturation or carries that are asked for.
fn accumulate(d: &mut Decoder<'_, '_>, ty: Type, [a, b]: [Slot; 2], negate: bool) -> Checked {
    let sign = if negate { -1 } else { 1 };
    if ty == S32 && d.flag("sat") {
        let action = scalar(move |[a, b, ..]| saturate(S32, value(S32, a) + sign * value(S32, b)));
        return d.compute(action, ty, &[a, b]);
    }
    let (carries_in, carries_out) = (d.opcode().ends_with('c'), d.flag("cc"));
    if !carries_in && !carries_out {
        let action = if negate {
            subtract(d.simd, ty)
        } else {
            add(d.simd, ty)
        };
        return d.compute(action, ty, &[a, b]);
    }
    let carry = d.carry_flag();
    let inputs = [
        a,
        b,
        if carries_in {
            carry
        } else {
            d.constant(0, U32)
        },
    ];
    let unsigned = if ty.class() == Class::Wide { U64 } else { U32 };
    let exact = move |[a, b, carry, _]: [u64; 4]| {
        value(unsigned, a) + sign * (value(unsigned, b) + i128::from(carry & 1))
    };
    let result = d.apply(scalar(move |inputs| wrap(exact(inputs))), ty, &inputs);
    if carries_out {
        let action = scalar(move |inputs| (exact(inputs) >> ty.bits() != 0).into());
        d.emit(crate::code::Kind::Compute(action), &[carry], &inputs);
    }
    d.finish(ty, result)
}

fn widening_product(simd: Simd, signed: bool) -> Action {
    let rule = move |[a, b, _]: [Linear; 3]| a.extended(signed)?.times(b.extended(signed)?);
    match signed {
        true => simd.affine(|a: i32, b: i32, ()| i64::from(a) * i64::from(b), rule),
        false => simd.affine(|a: u32, b: u32, ()| u64::from(a) * u64::from(b), rule),
    }
}

fn high_product(simd: Simd, ty: Type) -> Action {
    match ty {
        U32 => simd.binary(|a: u32, b: u32| low((u64::from(a) * u64::from(b)) >> 32)),
        S32 => {
            simd.binary(|a: i32, b: i32| low((i64::from(a) * i64::from(b)).cast_unsigned() >> 32))
        }
        _ => scalar(move |[a, b, ..]| wrap(value(ty, a).wrapping_mul(value(ty, b)) >> ty.bits())),
    }
}

/// `mul`, `mad` and `madc`.
pub fn product(d: &mut Decoder<'_, '_>) -> Checked {
    let (part, ty) = (d.one_of(&["lo", "hi", "wide"])?, d.ty(INTEGERS)?);
    let simd = d.simd;
    let low_product = |ty: Type| {
        wrapping!(simd, ty, |a, b| a.wrapping_mul(b), |[a, b, _]| a.times(b))
            .is(Primitive::Multiply)
    };
    if d.opcode() == "mad" && part == "lo" && ty.bits() <= 32 && !d.has("cc") {
        let inputs = d.inputs([ty; 3])?;
        let mad = |a: u32, b: u32, c: u32| a.wrapping_mul(b).wrapping_add(c);
        return d.compute(
            simd.affine(mad, |[a, b, c]| Some(a.times(b)?.plus(c)))
                .is(Primitive::MultiplyAdd),
            ty,
            &inputs,
        );
    }
    let (action, result, inputs) = match (part, ty.bits()) {
        ("lo", _) => (low_product(ty), ty, d.inputs([ty; 2])?),
        ("hi", _) => (high_product(simd, ty), ty, d.inputs([ty; 2])?),
        (_, 16) => (low_product(B32), B32, extended_inputs(d, ty)?),
        (_, 32) => (
            widening_product(simd, ty.is_signed()),
            B64,
            d.inputs([ty; 2])?,
        ),
        _ => return Err(d.invalid("a wide product needs operands of 16 or 32 bits")),
    };
    let product = d.apply(action, result, &inputs);
    add_third(d, result, product)
}

/// Finishes a multiplication, or a multiply-add whose product is known.
fn add_third(d: &mut Decoder<'_, '_>, ty: Type, product: Slot) -> Checked {
    if d.opcode().starts_with("mul") {
        return d.finish(ty, product);
    }
    let addend = d.input(3, ty)?;
    accumulate(d, ty, [product, addend], false)
}

/// `mul24` and `mad24`.
pub fn product24(d: &mut Decoder<'_, '_>) -> Checked {
    let (part, ty) = (d.one_of(&["lo", "hi"])?, d.ty(&[U32, S32])?);
    let action = match (part, ty) {
        ("lo", U32) => d
            .simd
            .binary(|a: u32, b: u32| (a & 0xff_ffff).wrapping_mul(b & 0xff_ffff)),
        ("lo", _) => d
            .simd
            .binary(|a: i32, b: i32| (a << 8 >> 8).wrapping_mul(b << 8 >> 8)),
        _ => scalar(move |[a, b, ..]| {
            wrap(((value(ty, a << 8) >> 8) * (value(ty, b << 8) >> 8)) >> 16)
        }),
    };
    let inputs = d.inputs([ty; 2])?;
    let product = d.apply(action, ty, &inputs);
    add_third(d, ty, product)
}

/// The quotient of two 32-bit integers. No host divides vectors of integers, but a double's
/// quotient never rounds across a whole number. Division by zero gives all ones.
#[inline(always)]
fn divide(a: f64, b: f64) -> u32 {
    /// Adding this leaves a whole number in the low bits of a double.
    const ALIGN: f64 = (3u64 << 51) as f64;
    if b == 0.0 {
        u32::MAX
    } else {
        low(((a / b).trunc() + ALIGN).to_bits())
    }
}

/// `div` and `rem`.
pub fn quotient(d: &mut Decoder<'_, '_>) -> Checked {
    let (ty, is_remainder) = (d.ty(INTEGERS)?, d.opcode() == "rem");
    let [a, b] = extended_inputs(d, ty)?;
    let action = match ty {
        U64 => scalar(|[a, b, ..]| a.checked_div(b).unwrap_or(u64::MAX)),
        S64 => scalar(|[a, b, ..]| match b.cast_signed() {
            0 => u64::MAX,
            b => a.cast_signed().wrapping_div(b).cast_unsigned(),
        }),
        S16 | S32 => d.simd.binary(|a: i32, b: i32| divide(a.into(), b.into())),
        _ => d.simd.binary(|a: u32, b: u32| divide(a.into(), b.into())),
    };
    let quotient = d.apply(action, ty, &[a, b]);
    if !is_remainder {
        return d.finish(ty, quotient);
    }
    let action = match ty.class() {
        Class::Wide => scalar(|[a, b, q, _]| a.wrapping_sub(b.wrapping_mul(q))),
        _ => d
            .simd
            .ternary(|a: u32, b: u32, q: u32| a.wrapping_sub(b.wrapping_mul(q))),
    };
    d.compute(action, ty, &[a, b, quotient])
}

/// `abs` and `neg`.
pub fn sign(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[S16, S32, S64])?;
    let input = d.input(1, ty)?;
    if d.opcode() == "neg" {
        let zero = d.constant(0, ty);
        return d.compute(subtract(d.simd, ty), ty, &[zero, input]);
    }
    let input = extend(d, input, ty);
    let action = match ty {
        S64 => d.simd.unary(i64::wrapping_abs),
        _ => d.simd.unary(i32::wrapping_abs),
    };
    d.compute(action, ty, &[input])
}

/// `min` and `max`.
pub fn extreme(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(INTEGERS)?;
    let inputs = extended_inputs(d, ty)?;
    let action = match d.opcode() {
        "min" => typed!(d.simd, ty, |a, b| a.min(b)),
        _ => typed!(d.simd, ty, |a, b| a.max(b)),
    };
    d.compute(action, ty, &inputs)
}

/// `sad`.
pub fn absolute_difference(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(INTEGERS)?;
    let inputs = d.inputs([ty; 3])?;
    let sum =
        move |[a, b, c, _]: [u64; 4]| wrap((value(ty, a) - value(ty, b)).abs()).wrapping_add(c);
    d.compute(scalar(sum), ty, &inputs)
}

/// `dp4a` and `dp2a`.
pub fn dot_product(d: &mut Decoder<'_, '_>) -> Checked {
    let by_pairs = d.opcode() == "dp2a";
    let skipped = if by_pairs && d.one_of(&["lo", "hi"])? == "hi" {
        16
    } else {
        0
    };
    let left = match (d.ty(&[U32, S32])?, by_pairs) {
        (U32, true) => U16,
        (U32, false) => U8,
        (_, true) => S16,
        (_, false) => S8,
    };
    let right = if d.ty(&[U32, S32])? == U32 { U8 } else { S8 };
    let inputs = d.inputs([B32; 3])?;
    let action = scalar(move |[a, b, c, _]| {
        let term = |n| value(left, a >> (n * left.bits())) * value(right, b >> (skipped + n * 8));
        wrap((0..32 / left.bits()).map(term).sum()).wrapping_add(c)
    });
    d.compute(action, B32, &inputs)
}
