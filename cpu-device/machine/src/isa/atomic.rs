//! `atom` and `red`. On the host they are sequentially consistent, whatever they ask for.

use super::float::format;
use super::integer::value;
use super::memory::{scope_is_wide, skip_cache_hints};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::access;
use crate::softfloat::{self, Rounding};
use crate::types::Type::{self, *};
use crate::types::{Space, low};

fn add_halves(ty: Type, a: u64, b: u64) -> u64 {
    let (format, rounding) = (format(ty), Rounding::Nearest);
    let sum = |shift: u32| {
        format.encode(
            format
                .decode(a >> shift)
                .plus(format.decode(b >> shift), rounding),
            rounding,
        )
    };
    sum(0) | if ty.is_pair() { sum(16) << 16 } else { 0 }
}

fn add_singles(a: u64, b: u64) -> u64 {
    (f32::from_bits(low(a)) + f32::from_bits(low(b)))
        .to_bits()
        .into()
}

pub fn atomic(d: &mut Decoder<'_, '_>) -> Checked {
    let name = d.one_of(&[
        "add", "and", "or", "xor", "exch", "cas", "inc", "dec", "min", "max",
    ])?;
    let ty = d.ty(match name {
        "add" => &[U32, S32, U64, S64, F16, F16x2, Bf16, Bf16x2, F32, F64],
        "inc" | "dec" => &[U32],
        "min" | "max" => &[U32, S32, U64, S64],
        _ => &[B16, B32, B64],
    })?;
    let space = d.space();
    if ![Space::Generic, Space::Global, Space::Shared].contains(&space) {
        return Err(d.invalid("atomics need global or shared memory"));
    }
    d.choice(&["relaxed", "acquire", "release", "acq_rel"]);
    d.flag("noftz");
    scope_is_wide(d);
    let first = usize::from(d.opcode() == "atom");
    let (address, at) = d.address(first, space)?;
    let mut inputs = vec![address, d.input(first + 1, ty)?];
    if name == "cas" {
        inputs.push(d.input(first + 2, ty)?);
    }
    skip_cache_hints(d, first + inputs.len())?;
    let change: fn(Type, u64, u64, u64) -> u64 = match (name, ty) {
        ("add", F32) if at.0 == Space::Shared => |_, old, b, _| add_singles(old, b),
        // In global memory, a GPU flushes subnormals.
        ("add", F32) => |_, old, b, _| {
            softfloat::F32.flush(add_singles(
                softfloat::F32.flush(old),
                softfloat::F32.flush(b),
            ))
        },
        ("add", F64) => |_, old, b, _| (f64::from_bits(old) + f64::from_bits(b)).to_bits(),
        ("add", _) if ty.is_float() => |ty, old, b, _| add_halves(ty, old, b),
        ("add", _) => |_, old, b, _| old.wrapping_add(b),
        ("and", _) => |_, old, b, _| old & b,
        ("or", _) => |_, old, b, _| old | b,
        ("xor", _) => |_, old, b, _| old ^ b,
        ("exch", _) => |_, _, b, _| b,
        ("cas", _) => |ty, old, b, c| if old == ty.extend(b) { c } else { old },
        ("inc", _) => |_, old, b, _| if old >= b { 0 } else { old + 1 },
        ("dec", _) => |_, old, b, _| if old == 0 || old > b { b } else { old - 1 },
        ("min", _) => |ty, old, b, _| {
            if value(ty, b) < value(ty, old) {
                b
            } else {
                old
            }
        },
        _ => |ty, old, b, _| {
            if value(ty, b) > value(ty, old) {
                b
            } else {
                old
            }
        },
    };
    let old = d.apply(
        access::atomic(at, ty, move |old, b, c| change(ty, old, b, c)),
        ty,
        &inputs,
    );
    d.mark_polling();
    if first == 1 {
        d.finish(ty, old)
    } else {
        Ok(())
    }
}
