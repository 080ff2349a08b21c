//! The video instructions, on whole registers: operands with byte or half-word selectors are not
//! supported.

use super::integer::{saturate, value, wrap};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::lanewise::scalar;
use crate::types::Type::{self, *};

type Operation = fn(i128, i128) -> i128;

fn operation(name: &str) -> Option<Operation> {
    Some(match name {
        "add" => |a, b| a + b,
        "sub" => |a, b| a - b,
        "absdiff" => |a, b| (a - b).abs(),
        "min" => i128::min,
        "max" => i128::max,
        "avrg" => |a, b| (a + b + i128::from(a + b >= 0)) >> 1,
        "eq" => |a, b| (a == b).into(),
        "ne" => |a, b| (a != b).into(),
        "lt" => |a, b| (a < b).into(),
        "le" => |a, b| (a <= b).into(),
        "gt" => |a, b| (a > b).into(),
        "ge" => |a, b| (a >= b).into(),
        _ => return None,
    })
}

/// Takes a type, and gives the type of each of `parts` pieces of it.
fn piece(d: &mut Decoder<'_, '_>, parts: u32) -> Checked<Type> {
    let by_size = if d.ty(&[U32, S32])? == U32 {
        [U32, U16, U8]
    } else {
        [S32, S16, S8]
    };
    Ok(by_size[parts.ilog2() as usize])
}

pub fn lower(d: &mut Decoder<'_, '_>) -> Checked {
    let name = d.opcode()[1..].trim_end_matches(['2', '4']);
    let parts = d.opcode()[1 + name.len()..]
        .parse()
        .ok()
        .filter(|&parts| parts <= 4)
        .unwrap_or(1);
    let primary = match name {
        "set" => operation(d.one_of(&["eq", "ne", "lt", "le", "gt", "ge"])?),
        "add" | "sub" | "absdiff" | "min" | "max" | "avrg" => operation(name),
        _ => None,
    };
    let primary = primary.ok_or_else(|| d.unknown())?;
    let result = if name == "set" {
        [U32, U16, U8][u32::ilog2(parts) as usize]
    } else {
        piece(d, parts)?
    };
    let (left, right, saturates) = (piece(d, parts)?, piece(d, parts)?, d.flag("sat"));
    let secondary = d.choice(if parts == 1 {
        &["add", "min", "max"]
    } else {
        &["add"]
    });
    let mut inputs = d.inputs([B32; 2])?.to_vec();
    if parts > 1 || secondary.is_some() {
        inputs.push(d.input(3, B32)?);
    }
    if (d.opcode(), left, right, secondary, saturates) == ("vabsdiff4", U8, U8, Some("add"), false)
    {
        return d.compute(d.simd.ternary(sum_of_byte_differences), B32, &inputs);
    }
    let secondary = secondary.and_then(operation);
    let action = scalar(move |[a, b, c, _]| {
        let pieces = (0..parts).map(|part| part * result.bits()).map(|shift| {
            let exact = primary(value(left, a >> shift), value(right, b >> shift));
            (
                if saturates {
                    value(result, saturate(result, exact))
                } else {
                    exact
                },
                shift,
            )
        });
        let third = value(if result.is_signed() { S32 } else { U32 }, c);
        match secondary {
            Some(combine) => wrap(pieces.fold(third, |all, (piece, _)| combine(all, piece))),
            None => pieces
                .map(|(piece, shift)| (wrap(piece) & !(u64::MAX << result.bits())) << shift)
                .sum(),
        }
    });
    d.compute(action, B32, &inputs)
}

#[inline(always)]
fn sum_of_byte_differences(a: u32, b: u32, mut sum: u32) -> u32 {
    for shift in [0, 8, 16, 24] {
        sum = sum.wrapping_add((a >> shift & 0xff).abs_diff(b >> shift & 0xff));
    }
    sum
}
