//! Floating-point arithmetic. The host does single and double precision rounded to nearest,
//! [`directed`] builds the other roundings on that, and [`crate::softfloat`] does the rest.

use super::bits::combine;
use super::{FLOATS, directed};
use crate::Simd;
use crate::code::{Action, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::lanewise::{Pure, scalar};
use crate::softfloat::{self, Format, Number, Rounding};
use crate::tight::Primitive;
use crate::types::Type::{self, *};

/// An action on operands of the host's type for `f32` or `f64`.
macro_rules! native {
    ($simd:expr, $ty:expr, $method:ident, |$($operand:ident),*| $body:expr) => {
        match $ty {
            F64 => $simd.$method(#[inline(always)] |$($operand: f64),*| $body),
            _ => $simd.$method(#[inline(always)] |$($operand: f32),*| $body),
        }
    };
}
pub(super) use native;

pub fn format(ty: Type) -> Format {
    ty.format().unwrap_or(softfloat::F32)
}

pub fn rounding(name: &str) -> Option<Rounding> {
    match name {
        "rn" => Some(Rounding::Nearest),
        "rz" => Some(Rounding::Zero),
        "rm" => Some(Rounding::Down),
        "rp" => Some(Rounding::Up),
        _ => None,
    }
}

/// Applies a function of floats' bits to each lane, and to both halves of a pair.
pub fn each(ty: Type, function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Action {
    scalar(move |inputs| {
        let half = |shift: u32| function(inputs.map(|bits| bits >> shift & 0xffff)) << shift;
        match ty.bits() {
            16 => half(0),
            _ if ty.is_pair() => half(0) | half(16),
            _ => function(inputs),
        }
    })
}

/// A float with subnormals replaced by zeros, if `flushes`.
pub fn flush(d: &mut Decoder<'_, '_>, flushes: bool, ty: Type, value: Slot) -> Slot {
    let action = match ty {
        _ if !flushes => return value,
        F32 => d
            .simd
            .unary(|a: u32| if a & 0x7f80_0000 == 0 { a & 1 << 31 } else { a }),
        _ => each(ty, move |[a, ..]| format(ty).flush(a)),
    };
    d.apply(action, ty, &[value])
}

/// Operands 1 to `count`, flushed if `flushes`.
pub fn operands(
    d: &mut Decoder<'_, '_>,
    flushes: bool,
    ty: Type,
    count: usize,
) -> Checked<Vec<Slot>> {
    (1..=count)
        .map(|position| {
            d.input(position, ty)
                .map(|input| flush(d, flushes, ty, input))
        })
        .collect()
}

/// Sets operand 0, after flushing and any `.sat` or `.relu`.
pub fn conclude(d: &mut Decoder<'_, '_>, flushes: bool, ty: Type, value: Slot) -> Checked {
    let value = flush(d, flushes, ty, value);
    let action = match d.choice(&["sat", "relu"]) {
        None => return d.finish(ty, value),
        Some("sat") if ty == F32 => d
            .simd
            .unary(|a: f32| if a > 0.0 { a.min(1.0) } else { 0.0 }),
        Some("sat") => each(ty, move |[a, ..]| format(ty).saturate(a)),
        Some(_) => each(ty, move |[a, ..]| format(ty).rectify(a)),
    };
    d.compute(action, ty, &[value])
}

fn in_hardware(simd: Simd, name: &str, ty: Type) -> Action {
    match name {
        "add" => native!(simd, ty, binary, |a, b| a + b).is(Primitive::FloatAdd),
        "sub" => native!(simd, ty, binary, |a, b| a - b).is(Primitive::FloatSubtract),
        "mul" => native!(simd, ty, binary, |a, b| a * b).is(Primitive::FloatMultiply),
        "div" => native!(simd, ty, binary, |a, b| a / b).is(Primitive::FloatDivide),
        "rcp" => native!(simd, ty, unary, |a| 1.0 / a),
        "sqrt" => native!(simd, ty, unary, |a| a.sqrt()),
        _ => native!(simd, ty, ternary, |a, b, c| a.mul_add(b, c)).is(Primitive::FloatMultiplyAdd),
    }
}

pub fn in_software(
    name: &str,
    ty: Type,
    rounding: Rounding,
) -> impl Fn([u64; 4]) -> u64 + Pure + use<> {
    let exact: fn([Number; 3], Rounding) -> Number = match name {
        "add" => |[a, b, _], rounding| a.plus(b, rounding),
        "sub" => |[a, b, _], rounding| a.plus(b.negated(), rounding),
        "mul" => |[a, b, _], _| a.times(b),
        "div" => |[a, b, _], _| a.over(b),
        "rcp" => |[a, ..], _| Number::from_integer(1).over(a),
        "sqrt" => |[a, ..], _| a.root(),
        _ => |[a, b, c], rounding| a.times(b).plus(c, rounding),
    };
    let format = format(ty);
    move |[a, b, c, _]| {
        format.encode(
            exact([a, b, c].map(|bits| format.decode(bits)), rounding),
            rounding,
        )
    }
}

/// `add`, `sub`, `mul`, `div`, `fma`, `mad`, `rcp` and `sqrt`.
pub fn arithmetic(d: &mut Decoder<'_, '_>) -> Checked {
    let name = d.opcode();
    let (count, has_approximation) = match name {
        "rcp" | "sqrt" => (1, true),
        "fma" | "mad" => (3, false),
        _ => (2, name == "div"),
    };
    let ty = d.ty(if has_approximation {
        &[F32, F64]
    } else {
        FLOATS
    })?;
    // The exact result is within every bound that the manual sets on an approximate one.
    let approximate = has_approximation && d.choice(&["approx", "full"]).is_some();
    let rounding = if approximate { None } else { d.take(rounding) }.unwrap_or(Rounding::Nearest);
    let flushes = d.flag("ftz");
    let inputs = operands(d, flushes, ty, count)?;
    let action = match (ty, rounding) {
        (F32 | F64, Rounding::Nearest) => in_hardware(d.simd, name, ty),
        _ => {
            let software = in_software(name, ty, rounding);
            let assisted = directed::action(d.simd, name, (ty, rounding), software);
            assisted.unwrap_or_else(|| each(ty, software))
        }
    };
    let result = d.apply(action, ty, &inputs);
    conclude(d, flushes, ty, result)
}

/// The sign bits of a `ty`.
fn signs(ty: Type) -> u64 {
    format(ty).sign() * if ty.is_pair() { 0x1_0001 } else { 1 }
}

/// `abs` and `neg`.
pub fn sign(d: &mut Decoder<'_, '_>) -> Checked {
    let (ty, flushes) = (d.ty(FLOATS)?, d.flag("ftz"));
    let input = operands(d, flushes, ty, 1)?[0];
    let (name, mask) = if d.opcode() == "abs" {
        ("and", !signs(ty))
    } else {
        ("xor", signs(ty))
    };
    let mask = d.constant(mask, ty);
    d.compute(combine(d.simd, name, ty), ty, &[input, mask])
}

/// `copysign`.
pub fn copysign(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[F32, F64])?;
    let inputs = d.inputs([ty; 2])?;
    d.compute(
        native!(d.simd, ty, binary, |a, b| b.copysign(a)),
        ty,
        &inputs,
    )
}

/// `min` and `max`: a NaN loses to a number unless `.NaN` is given, and -0 is less than +0.
pub fn extreme(d: &mut Decoder<'_, '_>) -> Checked {
    let (ty, flushes, spreads_nan) = (d.ty(FLOATS)?, d.flag("ftz"), d.flag("NaN"));
    let (inputs, is_min) = (operands(d, flushes, ty, 2)?, d.opcode() == "min");
    let action = match (ty, is_min) {
        (F32 | F64, true) if !spreads_nan => native!(d.simd, ty, binary, |a, b| {
            if b.is_nan() | (a < b) | (a == b) & a.is_sign_negative() {
                a
            } else {
                b
            }
        }),
        (F32 | F64, false) if !spreads_nan => native!(d.simd, ty, binary, |a, b| {
            if b.is_nan() | (a > b) | (a == b) & a.is_sign_positive() {
                a
            } else {
                b
            }
        }),
        _ => each(ty, move |[a, b, ..]| {
            match [a, b].map(|bits| format(ty).value(bits)) {
                [x, y] if x.is_nan() && y.is_nan() => format(ty).nan(),
                [x, y] if spreads_nan && (x.is_nan() || y.is_nan()) => format(ty).nan(),
                [x, y] if y.is_nan() || (!x.is_nan() && x.total_cmp(&y).is_lt() == is_min) => a,
                _ => b,
            }
        }),
    };
    d.compute(action, ty, &inputs)
}

/// `testp`.
pub fn classify(d: &mut Decoder<'_, '_>) -> Checked {
    // Each test is of a magnitude, against infinity.
    let test: fn(u64, u64) -> bool = match d.one_of(&[
        "finite",
        "infinite",
        "number",
        "notanumber",
        "normal",
        "subnormal",
    ])? {
        "finite" => |a, infinity| a < infinity,
        "infinite" => |a, infinity| a == infinity,
        "number" => |a, infinity| a <= infinity,
        "notanumber" => |a, infinity| a > infinity,
        "normal" => |a, infinity| a == 0 || (a < infinity && a & infinity != 0),
        _ => |a, infinity| a != 0 && a & infinity == 0,
    };
    let ty = d.ty(&[F32, F64])?;
    let inputs = d.inputs([ty])?;
    let action = scalar(move |[a, ..]| test(a & !signs(ty), format(ty).infinity()).into());
    d.compute(action, Pred, &inputs)
}
