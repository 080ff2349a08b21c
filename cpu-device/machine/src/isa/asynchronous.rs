//! `cp.async`, and barriers in shared memory. A copy is done at once, so waits for it are free.

use super::memory::{scope_is_wide, skip_cache_hints};
use crate::FaultKind;
use crate::code::Slot;
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::access::copy_to_shared;
use crate::exec::lanewise::{effect, scalar};
use crate::exec::memory::Intent;
use crate::types::Space;
use crate::types::Type::{B64, Pred, U32};

/// The value of an address operand, with its offset added, and its space.
fn address(d: &mut Decoder<'_, '_>, position: usize, space: Space) -> Checked<(Slot, Space)> {
    let (base, (space, offset)) = d.address(position, space)?;
    Ok((
        if offset == 0 {
            base
        } else {
            d.offset(base, offset)
        },
        space,
    ))
}

/// `cp.async` and its relatives.
pub fn copy(d: &mut Decoder<'_, '_>) -> Checked {
    d.require("async")?;
    match d.choice(&["commit_group", "wait_all", "wait_group", "mbarrier"]) {
        Some("wait_group") => return d.immediate(0).map(drop),
        Some("mbarrier") => return arrive_after_copies(d),
        Some(_) => return Ok(()),
        None => {}
    }
    if (d.space(), d.space()) != (Space::Shared, Space::Global) {
        return Err(d.unsupported("only copies from global to shared memory are supported"));
    }
    let size = d.immediate(2)?;
    if ![4, 8, 16].contains(&size) {
        return Err(d.invalid("a copy is of 4, 8 or 16 bytes"));
    }
    let last = d.operand_count() - usize::from(d.has("L2::cache_hint"));
    let whole = d.constant(size, U32);
    let copied = match last {
        ..=3 => whole,
        _ if d.is_predicate(3) => {
            let inputs = [d.constant(0, U32), whole, d.input(3, Pred)?];
            d.apply(d.simd.select(U32.class()), U32, &inputs)
        }
        _ => d.input(3, U32)?,
    };
    skip_cache_hints(d, last)?;
    if d.known(copied) == Some(size) {
        let ((to, (_, to_offset)), (from, (_, from_offset))) =
            (d.address(0, Space::Shared)?, d.address(1, Space::Global)?);
        let copy = match size {
            4 => copy_to_shared::<4>,
            8 => copy_to_shared::<8>,
            _ => copy_to_shared::<16>,
        };
        d.perform(copy([to_offset, from_offset]), &[to, from]);
        return Ok(());
    }
    // What is not copied becomes zeros.
    let inputs = [
        address(d, 0, Space::Shared)?.0,
        address(d, 1, Space::Global)?.0,
        copied,
    ];
    let action = effect(move |cx, lane, [to, from, copied, ..]| {
        let (mut bytes, copied) = ([0; 16], copied.min(size));
        if copied > 0 {
            let from =
                cx.memory
                    .locate(lane, (Space::Global, from), (copied, size), Intent::Read)?;
            // SAFETY: `locate` checked the source, and `copied` is at most 16.
            unsafe { from.copy_to_nonoverlapping(bytes.as_mut_ptr(), (copied % 32) as usize) };
        }
        let to = cx
            .memory
            .locate(lane, (Space::Shared, to), (size, size), Intent::Write)?;
        // SAFETY: `locate` checked the target, and `size` is at most 16.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), (size % 32) as usize) };
        Ok(0)
    });
    d.perform(action, &inputs);
    Ok(())
}

/// The 64 bits of an `mbarrier`, which are also the token that an arrival returns.
#[derive(Clone, Copy)]
struct State {
    phase: u64,
    expected: u64,
    pending: u64,
}

impl State {
    const MAX_COUNT: u64 = (1 << 20) - 1;

    fn from_bits(bits: u64) -> Self {
        Self {
            phase: bits >> 63,
            expected: bits >> 32 & Self::MAX_COUNT,
            pending: bits & Self::MAX_COUNT,
        }
    }

    fn bits(self) -> u64 {
        self.phase << 63 | self.expected << 32 | self.pending
    }

    /// The state after `count` arrivals, of which `dropped` will not come again.
    fn arrive(self, count: u64, dropped: u64) -> Option<Self> {
        let expected = self.expected.checked_sub(dropped)?;
        Some(match self.pending.checked_sub(count)? {
            0 => Self {
                phase: self.phase ^ 1,
                expected,
                pending: expected,
            },
            pending => Self {
                expected,
                pending,
                ..self
            },
        })
    }
}

/// Adds an op that changes the barrier at operand `position` by a function of it and of `operand`,
/// and returns the state that it had.
fn update(
    d: &mut Decoder<'_, '_>,
    position: usize,
    operand: Slot,
    change: impl Fn(State, u64) -> Option<State> + Send + Sync + 'static,
) -> Checked<Slot> {
    let space = d.space();
    d.ty(&[B64])?;
    let (barrier, space) = address(d, position, space)?;
    let action = effect(move |cx, lane, [barrier, operand, ..]| {
        if crate::exec::memory::classify(space, barrier).0 != Space::Shared {
            return Err((FaultKind::InvalidAddressSpace, Some(barrier)));
        }
        let old = cx.memory.read(lane, (space, barrier))?;
        let new = change(State::from_bits(old), operand);
        let new = new.ok_or((FaultKind::IllegalInstruction, Some(barrier)))?;
        cx.memory
            .write(lane, (space, barrier), new.bits())
            .map(|()| old)
    });
    Ok(d.apply(action, B64, &[barrier, operand]))
}

/// `cp.async.mbarrier.arrive`. Without `.noinc` it first adds the arrival that it then makes.
fn arrive_after_copies(d: &mut Decoder<'_, '_>) -> Checked {
    d.require("arrive")?;
    let counts = d.flag("noinc");
    let one = d.constant(1, U32);
    update(d, 0, one, move |state, _| {
        if counts {
            state.arrive(1, 0)
        } else {
            Some(state)
        }
    })
    .map(drop)
}

/// `mbarrier`.
pub fn barrier(d: &mut Decoder<'_, '_>) -> Checked {
    let name = d.one_of(&[
        "init",
        "inval",
        "arrive",
        "arrive_drop",
        "test_wait",
        "pending_count",
    ])?;
    d.choice(&["release", "acquire", "relaxed"]);
    scope_is_wide(d);
    let one = d.constant(1, U32);
    match name {
        "init" => {
            let count = d.input(1, U32)?;
            let fresh = |_, count| {
                let state = State {
                    phase: 0,
                    expected: count,
                    pending: count,
                };
                (count <= State::MAX_COUNT).then_some(state)
            };
            update(d, 0, count, fresh).map(drop)
        }
        "inval" => update(d, 0, one, |_, _| Some(State::from_bits(0))).map(drop),
        "pending_count" => {
            let ty = d.ty(&[B64])?;
            let inputs = d.inputs([ty])?;
            d.compute(
                scalar(|[token, ..]| State::from_bits(token).pending),
                U32,
                &inputs,
            )
        }
        "test_wait" => {
            let by_parity = d.flag("parity");
            let awaited = d.input(2, if by_parity { U32 } else { B64 })?;
            let state = update(d, 1, one, |state, _| Some(state))?;
            d.mark_polling();
            let passed = scalar(move |[state, awaited, ..]| {
                let phase = if by_parity {
                    awaited & 1
                } else {
                    State::from_bits(awaited).phase
                };
                (State::from_bits(state).phase != phase).into()
            });
            d.compute(passed, Pred, &[state, awaited])
        }
        _ => {
            d.flag("noComplete");
            let count = if d.operand_count() > 2 {
                d.input(2, U32)?
            } else {
                one
            };
            let drops = u64::from(name == "arrive_drop");
            let token = update(d, 1, count, move |state, count| {
                state.arrive(count, count * drops)
            })?;
            d.finish(B64, token)
        }
    }
}
