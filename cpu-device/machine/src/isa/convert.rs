//! Moves and conversions.

use super::bits::{combine, shift_left, shift_right};
use super::float::{conclude, flush, format, native, rounding};
use super::integer::{saturate, value};
use crate::Simd;
use crate::code::{Action, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::lanewise::scalar;
use crate::exec::simd::{truncate, widen_half};
use crate::softfloat::{Number, Rounding};
use crate::syntax::Operand;
use crate::types::Type::{self, *};
use crate::types::{Class, low};

/// Cuts 64 bits to 32, or extends 32 to 64.
pub fn resize(simd: Simd, class: Class, signed: bool) -> Action {
    match (class, signed) {
        (Class::Wide, true) => {
            simd.affine(|a: i32, (), ()| i64::from(a), |[a, ..]| a.extended(true))
        }
        (Class::Wide, false) => {
            simd.affine(|a: u32, (), ()| u64::from(a), |[a, ..]| a.extended(false))
        }
        _ => simd.affine(|a: u64, (), ()| low(a), |[a, ..]| Some(a)),
    }
}

/// An integer shorter than 32 bits, extended to them.
pub fn extend(d: &mut Decoder<'_, '_>, input: Slot, ty: Type) -> Slot {
    if ty.bits() >= 32 {
        return input;
    }
    if let Some(bits) = d.known(input) {
        return d.constant(ty.extend(bits), ty);
    }
    if ty.is_signed() {
        let spare = 32 - ty.bits();
        return d.apply(
            d.simd
                .unary(move |a: i32| a << (spare % 32) >> (spare % 32)),
            ty,
            &[input],
        );
    }
    let mask = d.constant(ty.extend(u64::MAX), ty);
    d.apply(combine(d.simd, "and", ty), ty, &[input, mask])
}

/// The 16-bit float in the low half of a register, as an `f32`.
pub fn widen(d: &mut Decoder<'_, '_>, input: Slot, ty: Type) -> Slot {
    let action = match ty {
        F16 | F16x2 => d.simd.unary(widen_half),
        _ => d.simd.unary(|a: u32| a << 16),
    };
    d.apply(action, F32, &[input])
}

/// Joins equal pieces, lowest first, into a `ty`.
fn pack(d: &mut Decoder<'_, '_>, pieces: &[Slot], piece: Type, ty: Type) -> Slot {
    if piece == B32 {
        let action = d
            .simd
            .binary(|a: u32, b: u32| u64::from(a) | u64::from(b) << 32);
        return d.apply(action, ty, pieces);
    }
    let mut packed = d.constant(0, ty);
    for (&next, shift) in pieces.iter().zip((0..).step_by(piece.bits() as usize)) {
        let next = extend(d, next, piece);
        let inputs = [d.resize(next, piece, ty.class()), d.constant(shift, U32)];
        let placed = d.apply(shift_left(d.simd, ty), ty, &inputs);
        packed = d.apply(combine(d.simd, "or", ty), ty, &[packed, placed]);
    }
    packed
}

/// `mov`.
pub fn r#move(d: &mut Decoder<'_, '_>) -> Checked {
    let count = super::memory::vector_length(d);
    let ty = d.ty(&[super::WORDS, &[Pred, B8, U8, S8, F16, F16x2, Bf16, Bf16x2]].concat())?;
    let (target, source) = (d.operand(0)?, d.operand(1)?);
    let pieces = |operand: &Operand<'_>| match operand {
        Operand::Vector(elements) if count == 1 => elements.len(),
        _ => 1,
    };
    let (split, joined) = (pieces(target), pieces(source));
    let piece = match (ty.bits(), split.max(joined)) {
        (_, 1) => {
            let values = d.read_vector(source, ty, count)?;
            return d.write(target, ty, &values);
        }
        (64, 2) => B32,
        (64, 4) | (32, 2) => B16,
        (32, 4) | (16, 2) => B8,
        _ => return Err(d.invalid("the vector does not divide the type")),
    };
    if joined > 1 {
        let pieces = d.read_vector(source, piece, split.max(joined))?;
        let packed = pack(d, &pieces, piece, ty);
        return d.finish(ty, packed);
    }
    let whole = d.read(source, ty)?;
    let take = |shift| {
        let inputs = [whole, d.constant(shift, U32)];
        let shifted = if shift == 0 {
            whole
        } else {
            d.apply(shift_right(d.simd, ty), ty, &inputs)
        };
        d.resize(shifted, ty, Class::Narrow)
    };
    let pieces: Vec<_> = (0..)
        .step_by(piece.bits() as usize)
        .take(split)
        .map(take)
        .collect();
    d.write(target, piece, &pieces)
}

const CONVERTED: &[Type] = &[
    U8, U16, U32, U64, S8, S16, S32, S64, F16, F16x2, Bf16, Bf16x2, Tf32, F32, F64,
];

/// `cvt`.
pub fn convert(d: &mut Decoder<'_, '_>) -> Checked {
    if d.flag("pack") {
        return saturate_and_pack(d);
    }
    let (to, from) = (d.ty(CONVERTED)?, d.ty(CONVERTED)?);
    if from.is_pair() || from == Tf32 || ((to.is_pair() || to == Tf32) && from != F32) {
        return Err(d.invalid("there is no such conversion"));
    }
    let flushes = d.flag("ftz");
    let input = d.input(1, from)?;
    let input = flush(d, flushes && from == F32, from, input);
    let result = match (from.is_float(), to.is_float()) {
        (false, false) => between_integers(d, input, from, to),
        (true, false) => to_integer(d, input, from, to)?,
        (false, true) => from_integer(d, input, from, to)?,
        (true, true) => between_floats(d, input, from, to)?,
    };
    if to.is_float() {
        conclude(d, flushes && to == F32, to, result)
    } else {
        d.finish(to, result)
    }
}

/// `cvt.pack`, to 16 or 8 bits.
fn saturate_and_pack(d: &mut Decoder<'_, '_>) -> Checked {
    d.require("sat")?;
    let to = d.ty(&[U16, S16, U8, S8])?;
    d.ty(&[S32])?;
    let mut inputs = d.inputs([S32; 2])?.to_vec();
    if to.bits() == 8 {
        let ty = d.ty(&[B32])?;
        inputs.push(d.input(3, ty)?);
    }
    let piece = move |bits| saturate(to, value(S32, bits)) & !(u64::MAX << to.bits());
    let action = scalar(move |[a, b, c, _]| c << 16 | piece(a) << to.bits() | piece(b));
    d.compute(action, B32, &inputs)
}

fn between_integers(d: &mut Decoder<'_, '_>, mut input: Slot, from: Type, to: Type) -> Slot {
    if d.flag("sat") {
        return d.apply(
            scalar(move |[a, ..]| saturate(to, value(from, a))),
            to,
            &[input],
        );
    }
    if from.bits() < to.bits() {
        input = extend(d, input, from);
    }
    let resized = d.resize(input, from, to.class());
    extend(d, resized, to)
}

fn required_rounding(d: &mut Decoder<'_, '_>) -> Checked<Rounding> {
    d.take(rounding)
        .ok_or_else(|| d.invalid("expected `.rn`, `.rz`, `.rm` or `.rp`"))
}

fn from_integer(d: &mut Decoder<'_, '_>, input: Slot, from: Type, to: Type) -> Checked<Slot> {
    let (rounding, input) = (required_rounding(d)?, extend(d, input, from));
    let action = match (to, from.class(), from.is_signed(), rounding) {
        (F32, Class::Narrow, true, Rounding::Nearest) => d.simd.unary(|a: i32| a as f32),
        (F32, Class::Narrow, false, Rounding::Nearest) => d.simd.unary(|a: u32| a as f32),
        (F64, Class::Narrow, true, _) => d.simd.unary(|a: i32| f64::from(a)),
        (F64, Class::Narrow, false, _) => d.simd.unary(|a: u32| f64::from(a)),
        _ => {
            scalar(move |[a, ..]| format(to).encode(Number::from_integer(value(from, a)), rounding))
        }
    };
    Ok(d.apply(action, to, &[input]))
}

/// Takes a rounding to a whole number, such as `.rni`.
fn whole_rounding(d: &mut Decoder<'_, '_>) -> Option<Rounding> {
    d.take(|name| rounding(name.strip_suffix('i')?))
}

/// Rounds to a whole number. The result is an `f64` or an `f32`, and its type comes with it.
fn round(d: &mut Decoder<'_, '_>, input: Slot, ty: Type, rounding: Rounding) -> (Slot, Type) {
    let (input, ty) = if ty.bits() == 16 {
        (widen(d, input, ty), F32)
    } else {
        (input, ty)
    };
    let action = match rounding {
        Rounding::Zero => native!(d.simd, ty, unary, |a| a.trunc()),
        Rounding::Down => native!(d.simd, ty, unary, |a| a.floor()),
        Rounding::Up => native!(d.simd, ty, unary, |a| a.ceil()),
        _ => native!(d.simd, ty, unary, |a| a.round_ties_even()),
    };
    (d.apply(action, ty, &[input]), ty)
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "these casts saturate, as PTX's do"
)]
fn to_integer(d: &mut Decoder<'_, '_>, input: Slot, from: Type, to: Type) -> Checked<Slot> {
    let rounding = whole_rounding(d);
    let rounding =
        rounding.ok_or_else(|| d.invalid("expected `.rni`, `.rzi`, `.rmi` or `.rpi`"))?;
    d.flag("sat");
    let (whole, from) = round(d, input, from, rounding);
    let nan = if from == F64 || to.bits() == 64 {
        to.extend(1 << (to.bits() - 1))
    } else {
        0
    };
    let action = match (from, to) {
        (F32, S32) => d.simd.unary(truncate),
        (F32, U32) => d.simd.unary(|a: f32| a as u32),
        (F64, S32) => d
            .simd
            .unary(|a: f64| if a.is_nan() { i32::MIN } else { a as i32 }),
        _ => scalar(move |[a, ..]| {
            let a = if from == F64 {
                f64::from_bits(a)
            } else {
                f32::from_bits(low(a)).into()
            };
            if a.is_nan() {
                nan
            } else {
                saturate(to, a as i128)
            }
        }),
    };
    Ok(d.apply(action, to, &[whole]))
}

/// Rounds an `f32` to the 10 fraction bits of a `tf32`, with ties away from zero.
#[inline(always)]
fn round_to_tf32(a: u32) -> u32 {
    if f32::from_bits(a).is_nan() {
        0x7fff_e000
    } else {
        a.wrapping_add(0x1000) & !0x1fff
    }
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "the cast rounds to nearest, as asked"
)]
fn between_floats(d: &mut Decoder<'_, '_>, input: Slot, from: Type, to: Type) -> Checked<Slot> {
    let recode =
        |from, rounding| scalar(move |[a, ..]| format(to).encode(format(from).decode(a), rounding));
    let (input, from) = match whole_rounding(d) {
        Some(rounding) => round(d, input, from, rounding),
        None => (input, from),
    };
    if to == Tf32 {
        d.require("rna")?;
        return Ok(d.apply(d.simd.unary(round_to_tf32), to, &[input]));
    }
    let rounding = d.take(rounding).unwrap_or(Rounding::Nearest);
    let action = match (from, to, rounding) {
        _ if from == to => return Ok(input),
        (F16 | Bf16, F32, _) => return Ok(widen(d, input, from)),
        (F32, F64, _) => d.simd.unary(|a: f32| f64::from(a)),
        (F64, F32, Rounding::Nearest) => d.simd.unary(|a: f64| a as f32),
        _ => recode(from, rounding),
    };
    let first = d.apply(action, to, &[input]);
    if !to.is_pair() {
        return Ok(first);
    }
    let second = d.input(2, from)?;
    let second = d.apply(recode(from, rounding), to, &[second]);
    Ok(pack(d, &[second, first], B16, B32))
}
