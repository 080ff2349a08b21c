//! Logic, shifts and bit fields.

use super::convert::extend;
use super::integer::wrapping;
use crate::Simd;
use crate::code::Action;
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::lanewise::{logic, scalar};
use crate::exec::register::Linear;
use crate::tight::Primitive;
use crate::types::Type::{self, *};
use crate::types::{Class, low};

/// The low bits that are zero in every lane.
#[inline(always)]
fn clear_bits(value: Linear) -> u64 {
    let any = value.base | value.stride;
    !any & any.wrapping_sub(1)
}

/// `and`, `or` or `xor`, by its name.
pub fn combine(simd: Simd, name: &str, ty: Type) -> Action {
    let action = match (name, ty) {
        ("and", Pred) => logic(|a, b| a & b),
        ("or", Pred) => logic(|a, b| a | b),
        (_, Pred) => logic(|a, b| a ^ b),
        ("and", _) => wrapping!(simd, ty, |a, b| a & b, |[a, b, _]| {
            // A mask of low bits changes nothing in values that are below it.
            let is_mask = b.stride == 0 && b.base & b.base.wrapping_add(1) == 0;
            let small = (a.base | a.stride) >> 31 == 0;
            (is_mask && small && a.at(crate::exec::mask::LANES - 1) <= b.base).then_some(a)
        }),
        // Compilers add by `or` where they know that there is no carry.
        ("or", _) => wrapping!(simd, ty, |a, b| a | b, |[a, b, _]| {
            let below = |a, b: Linear| b.stride == 0 && b.base <= clear_bits(a);
            let within = |a, b: Linear| {
                (b.base | b.stride) >> 31 == 0
                    && b.at(crate::exec::mask::LANES - 1) <= clear_bits(a)
            };
            (below(a, b) || within(a, b) || within(b, a)).then(|| a.plus(b))
        }),
        _ => wrapping!(simd, ty, |a, b| a ^ b, |_| None),
    };
    action.is(match name {
        "and" => Primitive::And,
        "or" => Primitive::Or,
        _ => Primitive::Xor,
    })
}

/// `and`, `or`, `xor` and `not`.
pub fn boolean(d: &mut Decoder<'_, '_>) -> Checked {
    let (name, ty) = (d.opcode(), d.ty(&[Pred, B16, B32, B64])?);
    let second = if name == "not" {
        d.constant(u64::MAX, ty)
    } else {
        d.input(2, ty)?
    };
    let first = d.input(1, ty)?;
    d.compute(combine(d.simd, name, ty), ty, &[first, second])
}

/// `cnot`.
pub fn logical_not(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[B16, B32, B64])?;
    let inputs = d.inputs([ty])?;
    d.compute(
        scalar(move |[a, ..]| (ty.extend(a) == 0).into()),
        ty,
        &inputs,
    )
}

/// `lop3`.
pub fn look_up(d: &mut Decoder<'_, '_>) -> Checked {
    let (ty, table) = (d.ty(&[B32])?, d.immediate(4)?);
    let inputs = d.inputs([ty; 3])?;
    let rows: [u32; 8] = std::array::from_fn(|row| low(table >> row & 1).wrapping_neg());
    let action = d.simd.ternary(
        #[inline(always)]
        move |a: u32, b: u32, c: u32| {
            let pick = |choice: u32, clear: u32, set: u32| clear & !choice | set & choice;
            let half = |row: usize| {
                pick(
                    b,
                    pick(c, rows[row], rows[row + 1]),
                    pick(c, rows[row + 2], rows[row + 3]),
                )
            };
            pick(a, half(0), half(4))
        },
    );
    d.compute(action, ty, &inputs)
}

pub fn shift_left(simd: Simd, ty: Type) -> Action {
    let rule =
        |[a, b, _]: [Linear; 3]| (b.stride == 0).then(|| a.scaled(1u64.unbounded_shl(low(b.base))));
    match ty.class() {
        Class::Wide => simd.affine(|a: u64, b: u32, ()| a.unbounded_shl(b), rule),
        _ => simd.affine(|a: u32, b: u32, ()| a.unbounded_shl(b), rule),
    }
    .is(Primitive::ShiftLeft)
}

pub fn shift_right(simd: Simd, ty: Type) -> Action {
    match (ty.class(), ty.is_signed()) {
        (Class::Wide, true) => simd.binary(|a: i64, b: u32| a >> b.min(63)),
        (Class::Wide, false) => simd.binary(u64::unbounded_shr),
        (_, true) => simd
            .binary(|a: i32, b: u32| a >> b.min(31))
            .is(Primitive::ShiftRightSigned),
        (_, false) => simd.binary(u32::unbounded_shr).is(Primitive::ShiftRight),
    }
}

/// `shl` and `shr`.
pub fn shift(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[B16, B32, B64, U16, U32, U64, S16, S32, S64])?;
    let [value, amount] = d.inputs([ty, U32])?;
    if d.opcode() == "shl" {
        return d.compute(shift_left(d.simd, ty), ty, &[value, amount]);
    }
    let value = extend(d, value, ty);
    d.compute(shift_right(d.simd, ty), ty, &[value, amount])
}

/// `shf`.
pub fn funnel_shift(d: &mut Decoder<'_, '_>) -> Checked {
    let (direction, mode) = (d.one_of(&["l", "r"])?, d.one_of(&["clamp", "wrap"])?);
    let ty = d.ty(&[B32])?;
    let inputs = d.inputs([ty; 3])?;
    let kept = if mode == "wrap" { 31 } else { u32::MAX };
    let funnel = |a: u32, b: u32, right: u32| a.unbounded_shr(right) | b.unbounded_shl(32 - right);
    let action = match direction {
        "l" => d
            .simd
            .ternary(move |a, b, c: u32| funnel(a, b, 32 - (c & kept).min(32))),
        _ => d
            .simd
            .ternary(move |a, b, c: u32| funnel(a, b, (c & kept).min(32))),
    };
    d.compute(action, ty, &inputs)
}

/// `popc`, `clz`, `brev` and `bfind`.
pub fn scan(d: &mut Decoder<'_, '_>) -> Checked {
    let is_find = d.opcode() == "bfind";
    let ty = d.ty(if is_find {
        &[U32, U64, S32, S64]
    } else {
        &[B32, B64]
    })?;
    let (inputs, spare) = (d.inputs([ty])?, 64 - ty.bits());
    let as_shift = is_find && d.flag("shiftamt");
    let action = match (d.opcode(), ty) {
        ("popc", B32) => d.simd.unary(u32::count_ones),
        ("popc", _) => scalar(|[a, ..]| a.count_ones().into()),
        ("clz", _) => scalar(move |[a, ..]| (a.leading_zeros() - spare).into()),
        ("brev", _) => {
            return d.compute(
                scalar(move |[a, ..]| a.reverse_bits() >> spare),
                ty,
                &inputs,
            );
        }
        _ => scalar(move |[a, ..]| {
            let negative = ty.is_signed() && ty.extend(a).cast_signed() < 0;
            let top = if negative { !ty.extend(a) } else { a }.checked_ilog2();
            top.map_or(
                u32::MAX,
                |top| if as_shift { ty.bits() - 1 - top } else { top },
            )
            .into()
        }),
    };
    d.compute(action, U32, &inputs)
}

/// `fns`.
pub fn find_nth(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[B32])?;
    let inputs = d.inputs([ty; 3])?;
    let action = scalar(|[mask, base, offset, _]| {
        let (base, offset) = (base % 32, low(offset).cast_signed());
        let is_set = |bit: &u64| mask >> bit & 1 != 0;
        let skipped = (offset.unsigned_abs() as usize).saturating_sub(1);
        let found = match offset {
            0 => Some(base).filter(is_set),
            1.. => (base..32).filter(is_set).nth(skipped),
            _ => (0..=base).rev().filter(is_set).nth(skipped),
        };
        found.unwrap_or(u64::MAX)
    });
    d.compute(action, ty, &inputs)
}

/// A word whose lowest `count` bits are set.
fn ones(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(low(count))
}

/// `bfe`.
pub fn extract(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[U32, U64, S32, S64])?;
    let inputs = d.inputs([ty, U32, U32])?;
    let action = match ty {
        U32 => d.simd.ternary(|a: u32, start: u32, len: u32| {
            a.unbounded_shr(start & 0xff) & !u32::MAX.unbounded_shl(len & 0xff)
        }),
        S32 => d.simd.ternary(|a: i32, start: u32, len: u32| {
            let spare = 32 - (len & 0xff).min(32);
            (a >> (start & 0xff).min(31)).unbounded_shl(spare) >> spare.min(31)
        }),
        _ => scalar(move |[a, start, len, _]| {
            let (a, start, len) = (ty.extend(a), low(start & 0xff), len & 0xff);
            if !ty.is_signed() || len == 0 {
                return a.unbounded_shr(start) & ones(len);
            }
            let spare = 64 - len.min(64);
            (a.cast_signed().unbounded_shr(start) << spare >> spare).cast_unsigned()
        }),
    };
    d.compute(action, ty, &inputs)
}

/// `bfi`.
pub fn insert(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[B32, B64])?;
    let inputs = d.inputs([ty, ty, U32, U32])?;
    let action = scalar(|[field, base, start, len]| {
        let place = |bits: u64| bits.unbounded_shl(low(start & 0xff));
        base & !place(ones(len & 0xff)) | place(field & ones(len & 0xff))
    });
    d.compute(action, ty, &inputs)
}

/// `bmsk` and `szext`.
pub fn mask(d: &mut Decoder<'_, '_>) -> Checked {
    let wraps = d.one_of(&["clamp", "wrap"])? == "wrap";
    let ty = d.ty(if d.opcode() == "bmsk" {
        &[B32]
    } else {
        &[U32, S32]
    })?;
    let inputs = d.inputs([ty; 2])?;
    let limit = move |count: u64| if wraps { count % 32 } else { count.min(32) };
    let action = scalar(move |[a, b, ..]| match (ty, limit(b)) {
        (B32, width) => ones(width) << limit(a),
        (S32, width @ 1..) if a >> (width - 1) & 1 != 0 => a | !ones(width),
        (_, width) => a & ones(width),
    });
    d.compute(action, ty, &inputs)
}

#[inline(always)]
fn pick_bytes(a: u32, b: u32, selectors: u32) -> u32 {
    let mut result = 0;
    for position in 0..4 {
        let selector = selectors >> (4 * position);
        let byte = (if selector & 4 == 0 { a } else { b }) >> (8 * (selector & 3)) & 0xff;
        let sign = if byte & 0x80 == 0 { 0 } else { 0xff };
        result |= (if selector & 8 == 0 { byte } else { sign }) << (8 * position);
    }
    result
}

/// `prmt`.
pub fn permute(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[B32])?;
    let [a, b, mut selectors] = d.inputs([ty; 3])?;
    let mode = d.take(|name| match name {
        "f4e" => Some([0x3210, 0x4321, 0x5432, 0x6543]),
        "b4e" => Some([0x5670, 0x6701, 0x7012, 0x0123]),
        "rc8" => Some([0x0000, 0x1111, 0x2222, 0x3333]),
        "ecl" => Some([0x3210, 0x3211, 0x3222, 0x3333]),
        "ecr" => Some([0x0000, 0x1110, 0x2210, 0x3210]),
        "rc16" => Some([0x1010, 0x3232, 0x1010, 0x3232]),
        _ => None,
    });
    if let Some(table) = mode {
        selectors = d.apply(
            scalar(move |[c, ..]| table[(c & 3) as usize]),
            ty,
            &[selectors],
        );
    }
    d.compute(d.simd.ternary(pick_bytes), ty, &[a, b, selectors])
}
