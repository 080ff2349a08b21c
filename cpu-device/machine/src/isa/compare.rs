//! Comparisons and selections.

use super::WORDS;
use super::bits::{combine, shift_right};
use super::convert::{extend, widen};
use super::float::{flush, format};
use crate::Simd;
use crate::code::{Action, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::lanewise::{Relation, logic};
use crate::tight::{Primitive, Test};
use crate::types::Class;
use crate::types::Type::{self, *};

/// Every comparison is one of these, perhaps with its operands swapped or its result negated.
#[derive(Clone, Copy)]
enum Basic {
    Equal,
    Less,
    LessOrEqual,
    LessOrGreater,
    Unordered,
}

#[derive(Clone, Copy)]
struct Comparison {
    basic: Basic,
    swapped: bool,
    negated: bool,
}

impl Comparison {
    fn named(name: &str, is_float: bool) -> Option<Self> {
        let (basic, swapped, negated) = match (name, is_float) {
            ("eq", _) => (Basic::Equal, false, false),
            ("ne", false) | ("neu", true) => (Basic::Equal, false, true),
            ("lt", _) | ("lo", false) => (Basic::Less, false, false),
            ("gt", _) | ("hi", false) => (Basic::Less, true, false),
            ("ge" | "hs", false) | ("geu", true) => (Basic::Less, false, true),
            ("le" | "ls", false) | ("leu", true) => (Basic::Less, true, true),
            ("le", true) => (Basic::LessOrEqual, false, false),
            ("ge", true) => (Basic::LessOrEqual, true, false),
            ("gtu", true) => (Basic::LessOrEqual, false, true),
            ("ltu", true) => (Basic::LessOrEqual, true, true),
            ("ne", true) => (Basic::LessOrGreater, false, false),
            ("equ", true) => (Basic::LessOrGreater, false, true),
            ("nan", true) => (Basic::Unordered, false, false),
            ("num", true) => (Basic::Unordered, false, true),
            _ => return None,
        };
        Some(Self {
            basic,
            swapped,
            negated,
        })
    }

    /// Its action on a type of 32 or 64 bits.
    fn action(self, simd: Simd, ty: Type) -> Action {
        let negated = self.negated;
        macro_rules! floats {
            ($float:ty) => {
                match self.basic {
                    Basic::Equal => simd.test(|a: $float, b| a == b, Relation::Other, negated),
                    Basic::Less => simd.test(|a: $float, b| a < b, Relation::Other, negated),
                    Basic::LessOrEqual => {
                        simd.test(|a: $float, b| a <= b, Relation::Other, negated)
                    }
                    Basic::LessOrGreater => {
                        simd.test(|a: $float, b| (a < b) | (a > b), Relation::Other, negated)
                    }
                    Basic::Unordered => simd.test(
                        |a: $float, b| a.is_nan() | b.is_nan(),
                        Relation::Other,
                        negated,
                    ),
                }
            };
        }
        match (self.basic, ty.class(), ty.is_signed()) {
            _ if ty == F32 => floats!(f32),
            _ if ty == F64 => floats!(f64),
            (Basic::Equal, Class::Wide, _) => {
                simd.test(|a: u64, b| a == b, Relation::Equality, negated)
            }
            (Basic::Equal, ..) => simd.test(|a: u32, b| a == b, Relation::Equality, negated),
            (_, Class::Wide, true) => simd.test(|a: i64, b| a < b, Relation::Other, negated),
            (_, Class::Wide, false) => simd.test(|a: u64, b| a < b, Relation::Other, negated),
            (_, _, true) => simd.test(|a: i32, b| a < b, Relation::Order { signed: true }, negated),
            (_, _, false) => simd.test(
                |a: u32, b| a < b,
                Relation::Order { signed: false },
                negated,
            ),
        }
    }

    fn primitive(self, ty: Type) -> Option<Primitive> {
        let test = match (self.basic, ty.is_float()) {
            (Basic::Equal, true) => Test::FloatEqual,
            (Basic::Less, true) => Test::FloatLess,
            (Basic::LessOrEqual, true) => Test::FloatLessOrEqual,
            (Basic::Equal, false) => Test::Equal,
            (Basic::Less, false) if ty.is_signed() => Test::LessSigned,
            (Basic::Less, false) => Test::Less,
            _ => return None,
        };
        Some(Primitive::Compare(test, !self.negated))
    }

    fn apply(self, d: &mut Decoder<'_, '_>, ty: Type, inputs: [Slot; 2]) -> Slot {
        let is_half = ty.is_float() && ty != F32 && ty != F64;
        let mut inputs = inputs.map(|input| match is_half {
            true => widen(d, input, ty),
            false => extend(d, input, ty),
        });
        if self.swapped {
            inputs.reverse();
        }
        let ty = if is_half { F32 } else { ty };
        d.apply(
            self.action(d.simd, ty).is(self.primitive(ty)),
            Pred,
            &inputs,
        )
    }
}

const COMPARED: &[Type] = &[
    B16, B32, B64, U16, U32, U64, S16, S32, S64, F16, F16x2, Bf16, Bf16x2, F32, F64,
];

/// Compares operands 1 and 2, and combines the result with any operand 3. There is a second result
/// for the upper half of a pair, or else, if it is wanted, for the complement.
fn compare(d: &mut Decoder<'_, '_>, wants_second: bool) -> Checked<Vec<Slot>> {
    let (ty, flushes) = (d.ty(COMPARED)?, d.flag("ftz"));
    let comparison = d.take(|name| Comparison::named(name, ty.is_float()));
    let comparison = comparison.ok_or_else(|| d.invalid("expected a comparison for this type"))?;
    let inputs = d
        .inputs([ty; 2])?
        .map(|input| flush(d, flushes && ty.is_float(), ty, input));
    let mut results = vec![comparison.apply(d, ty, inputs)];
    if ty.is_pair() {
        let half = d.constant(16, U32);
        let uppers = inputs.map(|input| d.apply(shift_right(d.simd, U32), U32, &[input, half]));
        results.push(comparison.apply(d, ty, uppers));
    } else if wants_second {
        results.push(d.apply(logic(|a, _| !a), Pred, &results[..1]));
    }
    if let Some(name) = d.choice(&["and", "or", "xor"]) {
        let third = d.input(3, Pred)?;
        for result in &mut results {
            *result = d.apply(combine(d.simd, name, Pred), Pred, &[*result, third]);
        }
    }
    Ok(results)
}

/// `setp`.
pub fn set_predicate(d: &mut Decoder<'_, '_>) -> Checked {
    let (first, second) = d.output_pair()?;
    let results = compare(d, second.is_some())?;
    let mut outputs = [first].into_iter().chain(second).zip(results);
    outputs.try_for_each(|(output, result)| d.write(output, Pred, &[result]))
}

/// `set`.
pub fn set(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(&[U16, U32, S16, S32, F16, F16x2, Bf16, Bf16x2, F32])?;
    let results = compare(d, false)?;
    let ones = if results.len() == 2 { 0xffff } else { u64::MAX };
    let truth = if ty.is_float() {
        format(ty).one()
    } else {
        ones
    };
    let mut value = d.constant(0, ty);
    for (half, result) in results.into_iter().enumerate() {
        let truth = d.constant(truth << (16 * half), ty);
        let with = d.apply(combine(d.simd, "or", B32), ty, &[value, truth]);
        value = d.apply(d.simd.select(Class::Narrow), ty, &[with, value, result]);
    }
    d.finish(ty, value)
}

/// `selp`.
pub fn select(d: &mut Decoder<'_, '_>) -> Checked {
    let ty = d.ty(WORDS)?;
    let inputs = d.inputs([ty, ty, Pred])?;
    d.compute(d.simd.select(ty.class()), ty, &inputs)
}

/// `slct`.
pub fn select_by_sign(d: &mut Decoder<'_, '_>) -> Checked {
    let (ty, tested) = (d.ty(WORDS)?, d.ty(&[S32, F32])?);
    let ([a, b, c], flushes) = (d.inputs([ty, ty, tested])?, tested == F32 && d.flag("ftz"));
    let inputs = [flush(d, flushes, tested, c), d.constant(0, tested)];
    let at_least = Comparison::named("ge", tested == F32).expect("every type has `ge`");
    let choice = at_least.apply(d, tested, inputs);
    d.compute(d.simd.select(ty.class()), ty, &[a, b, choice])
}
