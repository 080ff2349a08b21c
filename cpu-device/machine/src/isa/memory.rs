//! Loads, stores and addresses.

use std::sync::atomic::Ordering;

use super::synchronize::order;
use crate::code::{Action, Preset};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::access;
use crate::exec::lanewise::scalar;
use crate::exec::memory::{PARAMETER_WINDOW, classify, window};
use crate::types::Type::{self, *};
use crate::types::{Space, index};

const STORED: &[Type] = &[
    B8, B16, B32, B64, U8, U16, U32, U64, S8, S16, S32, S64, F16, F16x2, F32, F64,
];

/// Takes `.v2` or `.v4`, and gives the number of elements.
pub fn vector_length(d: &mut Decoder<'_, '_>) -> usize {
    match d.choice(&["v2", "v4"]) {
        Some("v2") => 2,
        Some(_) => 4,
        None => 1,
    }
}

/// Takes the modifiers that only steer a GPU's caches, and the policy operand at `position`.
pub fn skip_cache_hints(d: &mut Decoder<'_, '_>, position: usize) -> Checked {
    if d.flag("L2::cache_hint") && position < d.operand_count() {
        d.input(position, B64)?;
    }
    let is_hint = |name: &str| {
        let operators = ["ca", "cg", "cs", "lu", "wb", "wt", "nc"];
        operators.contains(&name) || name.starts_with("L1::") || name.starts_with("L2::")
    };
    while d.take(|name| is_hint(name).then_some(())).is_some() {}
    Ok(())
}

/// Takes a scope, and says whether it reaches beyond the block, which one host thread runs.
pub fn scope_is_wide(d: &mut Decoder<'_, '_>) -> bool {
    d.choice(&["cta", "gl", "gpu", "sys"]) != Some("cta")
}

/// The offset and the required alignment of each element of a vector.
fn elements(ty: Type, count: usize) -> impl Iterator<Item = (u32, u32)> {
    let size = ty.bytes();
    (0..index(count)).map(move |n| (n * size, if n == 0 { size * index(count) } else { size }))
}

/// `ld` and `ldu`.
pub fn load(d: &mut Decoder<'_, '_>) -> Checked {
    let (space, count, ty) = (d.space(), vector_length(d), d.ty(STORED)?);
    let semantics = d.choice(&["volatile", "relaxed", "acquire", "cv"]);
    let is_wide = scope_is_wide(d);
    d.choice(&["weak", "mmio"]);
    skip_cache_hints(d, 2)?;
    let values: Vec<_> = match d.parameter_offset(1, ty.bytes() * index(count))? {
        Some(start) if space == Space::Param => {
            let preset = |(offset, _)| d.preset(Preset::Parameter(start + offset, ty), ty);
            elements(ty, count).map(preset).collect()
        }
        _ => {
            let (address, (space, start)) = d.address(1, space)?;
            let load = |(offset, align): (u32, u32)| {
                let at = (space, start.wrapping_add(offset.into()));
                d.apply(access::load(d.simd, at, ty, align), ty, &[address])
            };
            let values = elements(ty, count).map(load).collect();
            if semantics.is_some() {
                d.mark_polling();
            }
            values
        }
    };
    if semantics == Some("acquire") && is_wide {
        order(d, Ordering::Acquire);
    }
    let target = d.operand(0)?;
    d.write(target, ty, &values)
}

/// `st`.
pub fn store(d: &mut Decoder<'_, '_>) -> Checked {
    let (space, count, ty) = (d.space(), vector_length(d), d.ty(STORED)?);
    if space == Space::Const {
        return Err(d.invalid("constant memory is read-only"));
    }
    let semantics = d.choice(&["volatile", "relaxed", "release"]);
    if scope_is_wide(d) && semantics == Some("release") {
        order(d, Ordering::Release);
    }
    d.choice(&["weak", "mmio"]);
    skip_cache_hints(d, 2)?;
    let (address, (space, start)) = d.address(0, space)?;
    for (value, (offset, align)) in d
        .input_vector(1, ty, count)?
        .into_iter()
        .zip(elements(ty, count))
    {
        let at = (space, start.wrapping_add(offset.into()));
        d.perform(access::store(d.simd, at, ty, align), &[address, value]);
    }
    Ok(())
}

fn named_space(d: &mut Decoder<'_, '_>) -> Checked<Space> {
    Some(d.space())
        .filter(|&space| space != Space::Generic)
        .ok_or_else(|| d.invalid("expected a state space"))
}

/// `cvta`.
pub fn convert_address(d: &mut Decoder<'_, '_>) -> Checked {
    let (space, to_space, ty) = (named_space(d)?, d.flag("to"), d.ty(&[U64])?);
    let address = d.input(1, ty)?;
    let converted = match d.window(space) {
        0 => address,
        window => d.offset(
            address,
            if to_space {
                window.wrapping_neg()
            } else {
                window
            },
        ),
    };
    d.finish(ty, converted)
}

/// `isspacep`.
pub fn test_space(d: &mut Decoder<'_, '_>) -> Checked {
    let (space, inputs) = (named_space(d)?, d.inputs([U64])?);
    if space == Space::Const {
        return d.compute(
            Action::new(|cx, op| {
                let ([output, address, ..], module) = (cx.head(op), cx.memory.grid.module);
                let truth = cx
                    .active
                    .mask
                    .filter(|lane| module.is_constant(address.get(lane)));
                output.merge_truth(cx.active.mask, truth);
                Ok(())
            }),
            Pred,
            &inputs,
        );
    }
    // The window of a kernel's parameters lies within that of global memory.
    let action = scalar(move |[address, ..]| {
        let is_parameter = space == Space::Global && window(address) == PARAMETER_WINDOW;
        (is_parameter || classify(Space::Generic, address).0 == space).into()
    });
    d.compute(action, Pred, &inputs)
}

/// Instructions that only steer a GPU's caches.
pub fn hint(d: &mut Decoder<'_, '_>) -> Checked {
    while d.take(Some).is_some() {}
    d.operand(d.operand_count().saturating_sub(1))?;
    if d.opcode() == "createpolicy" {
        let policy = d.constant(0, B64);
        return d.finish(B64, policy);
    }
    d.address(0, Space::Generic).map(drop)
}
