//! Turns a function of one lane's operands into an action on all active lanes.

use std::marker::PhantomData;

use super::mask::{CHUNK, Chunk, LANES, Mask, WARP};
use super::register::{Lane, Linear, Register, blend};
use super::simd::{Host, Simd, Vectorized};
use super::{Context, Outcome, Trap};
use crate::FaultKind;
use crate::code::{Action, Op};
use crate::tight::Primitive;
use crate::types::{Class, low};

/// A function that may be called for any lane, active or not, from any thread.
pub trait Pure: Copy + Send + Sync + 'static {}
impl<T: Copy + Send + Sync + 'static> Pure for T {}

/// An op's result in closed form, where its operands have one and the op preserves it.
pub trait Rule: Fn([Linear; 3]) -> Option<Linear> + Pure {}
impl<T: Fn([Linear; 3]) -> Option<Linear> + Pure> Rule for T {}

#[inline(always)]
fn linear<T: Lane>(cx: &Context<'_>, register: &Register) -> Option<Linear> {
    if T::PRESENT {
        register.linear(&cx.active)
    } else {
        Some(Linear::default())
    }
}

/// Writes `values(chunk)` to the active lanes of an op's output.
#[inline(always)]
fn write_chunks<H: Host, T: Lane>(cx: &Context<'_>, op: &Op, values: impl Fn(Chunk) -> [T; CHUNK]) {
    let output = cx.register(op.head[0]);
    if H::TUNED && cx.may_clobber(op) {
        let output = output.overwrite();
        for warp in cx.active.warps() {
            Chunk::for_warp(
                warp,
                #[inline(always)]
                |chunk| output.set_chunk(chunk, values(chunk)),
            );
        }
    } else {
        let output = output.update();
        for (chunk, lanes) in cx.active.chunks() {
            output.merge_chunk(chunk, lanes, values(chunk));
        }
    }
}

/// Writes values in closed form to the active lanes of an op's output.
#[inline(always)]
pub fn write_linear<T: Lane>(cx: &Context<'_>, op: &Op, linear: Linear) {
    let output = cx.register(op.head[0]);
    if cx.may_clobber(op) {
        output.set_linear::<T>(linear);
    } else {
        output.merge_linear(&cx.active, linear);
    }
}

struct Map<F, R, Operands>(F, R, PhantomData<Operands>);

impl<A: Lane, B: Lane, C: Lane, D: Lane, F, R: Rule> Vectorized for Map<F, R, (A, B, C, D)>
where
    F: Fn(A, B, C) -> D + Pure,
{
    const WIDE: bool = size_of::<A>() == 8 && B::PRESENT;

    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let Self(function, rule, _) = *self;
        let [_, a, b, c] = cx.head(op);
        let closed = match (linear::<A>(cx, a), linear::<B>(cx, b), linear::<C>(cx, c)) {
            (Some(x), Some(y), Some(z)) if x.stride | y.stride | z.stride == 0 => {
                let (x, y, z) = (
                    A::from_bits(x.base),
                    B::from_bits(y.base),
                    C::from_bits(z.base),
                );
                Some(Linear::uniform(function(x, y, z).bits()))
            }
            (Some(x), Some(y), Some(z)) => rule([x, y, z]),
            _ => None,
        };
        if let Some(linear) = closed {
            write_linear::<D>(cx, op, linear);
            return Ok(());
        }
        let (a, b, c) = (a.read::<A>(), b.read::<B>(), c.read::<C>());
        write_chunks::<H, _>(
            cx,
            op,
            #[inline(always)]
            |chunk| {
                let (a, b, c) = (a.chunk(chunk), b.chunk(chunk), c.chunk(chunk));
                let mut results = [D::default(); CHUNK];
                for lane in 0..CHUNK {
                    results[lane] = function(a[lane], b[lane], c[lane]);
                }
                results
            },
        );
        Ok(())
    }
}

/// What is known of a comparison, which may spare trying each lane.
#[derive(Clone, Copy)]
pub enum Relation {
    /// Equality of integers.
    Equality,
    /// An order on 32-bit integers.
    Order {
        signed: bool,
    },
    Other,
}

struct Test<F, T> {
    function: F,
    relation: Relation,
    negated: bool,
    operand: PhantomData<T>,
}

impl<T: Lane, F: Fn(T, T) -> bool + Pure> Test<F, T> {
    /// The results for operands in closed form, if they can be found without trying each lane.
    #[inline(always)]
    fn solve(&self, cx: &Context<'_>, a: Linear, b: Linear) -> Option<Mask> {
        let at = |lane| (self.function)(T::from_bits(a.at(lane)), T::from_bits(b.at(lane)));
        let (mut before, mut after) = (cx.active.first, cx.active.last);
        let first = at(before);
        match self.relation {
            _ if a.stride | b.stride == 0 => Some(Mask::splat(first)),
            Relation::Equality if a.stride == 1 && b.stride == 0 => {
                let lane = low(b.base.wrapping_sub(a.base)) as usize % LANES;
                Some((Mask::prefix(lane) ^ Mask::prefix(lane + 1)) & Mask::splat(at(lane)))
            }
            Relation::Order { signed } => {
                // Lines that do not wrap around cross at most once.
                a.extended(signed).and(b.extended(signed))?;
                if first == at(after) {
                    return Some(Mask::splat(first));
                }
                if a.stride + b.stride == 1 {
                    // A thread's index against a bound: they cross beside the lane where they meet.
                    let (rising, level) = if a.stride == 1 { (a, b) } else { (b, a) };
                    let meeting = low(level.base.wrapping_sub(rising.base)) as usize;
                    (before, after) = (
                        before.max(meeting.saturating_sub(1)),
                        after.min(meeting + 1),
                    );
                }
                while after - before > 1 {
                    let middle = before.midpoint(after);
                    (before, after) = if at(middle) == first {
                        (middle, after)
                    } else {
                        (before, middle)
                    };
                }
                Some(Mask::prefix(after) ^ Mask::splat(!first))
            }
            _ => None,
        }
    }
}

impl<T: Lane, F: Fn(T, T) -> bool + Pure> Vectorized for Test<F, T> {
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let [output, a, b, _] = cx.head(op);
        let mut truth = Mask::NONE;
        if let (Some(a), Some(b)) = (a.linear(&cx.active), b.linear(&cx.active))
            && let Some(solved) = self.solve(cx, a, b)
        {
            truth = solved;
        } else {
            let (a, b) = (a.read::<T>(), b.read::<T>());
            for warp in cx.active.warps() {
                let mut word = 0;
                Chunk::for_warp(
                    warp,
                    #[inline(always)]
                    |chunk| {
                        let (a, b) = (a.chunk(chunk), b.chunk(chunk));
                        let mut results = [0; CHUNK];
                        for lane in 0..CHUNK {
                            results[lane] = -i32::from((self.function)(a[lane], b[lane]));
                        }
                        word |= u32::from(H::signs(results)) << (chunk.first() % WARP);
                    },
                );
                *truth.warp_mut(warp) = word;
            }
        }
        output.merge_truth(cx.active.mask, truth ^ Mask::splat(self.negated));
        Ok(())
    }
}

struct Select<T>(PhantomData<T>);

impl<T: Lane> Vectorized for Select<T> {
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let [_, a, b, choice] = cx.head(op);
        let choice = choice.truth.get() & cx.active.mask;
        let chosen = match choice {
            _ if choice.is_empty() => b.linear(&cx.active),
            _ if choice == cx.active.mask => a.linear(&cx.active),
            _ => None,
        };
        match chosen {
            Some(linear) => write_linear::<T>(cx, op, linear),
            None => {
                let (a, b) = (a.read::<T>(), b.read::<T>());
                write_chunks::<H, _>(
                    cx,
                    op,
                    #[inline(always)]
                    |chunk| blend(chunk.lanes(&choice), a.chunk(chunk), b.chunk(chunk)),
                );
            }
        }
        Ok(())
    }
}

/// Vectorized actions. Each use is compiled several times over, so they are for common ops.
impl Simd {
    pub(crate) fn unary<A: Lane, D: Lane>(self, function: impl Fn(A) -> D + Pure) -> Action {
        self.ternary(
            #[inline(always)]
            move |a, (), ()| function(a),
        )
    }

    pub(crate) fn binary<A: Lane, B: Lane, D: Lane>(
        self,
        function: impl Fn(A, B) -> D + Pure,
    ) -> Action {
        self.ternary(
            #[inline(always)]
            move |a, b, ()| function(a, b),
        )
    }

    pub(crate) fn ternary<A: Lane, B: Lane, C: Lane, D: Lane>(
        self,
        function: impl Fn(A, B, C) -> D + Pure,
    ) -> Action {
        self.affine(function, |_| None)
    }

    /// An op that can keep values in closed form. Absent operands have the type `()`.
    pub(crate) fn affine<A: Lane, B: Lane, C: Lane, D: Lane>(
        self,
        function: impl Fn(A, B, C) -> D + Pure,
        rule: impl Fn([Linear; 3]) -> Option<Linear> + Pure,
    ) -> Action {
        self.compile(Map(function, rule, PhantomData))
    }

    /// Sets a predicate.
    pub(crate) fn test<T: Lane>(
        self,
        function: impl Fn(T, T) -> bool + Pure,
        relation: Relation,
        negated: bool,
    ) -> Action {
        self.compile(Test {
            function,
            relation,
            negated,
            operand: PhantomData,
        })
    }

    /// Input 0 where input 2 is true, and input 1 elsewhere.
    pub(crate) fn select(self, class: Class) -> Action {
        match class {
            Class::Wide => self.compile(Select::<u64>(PhantomData)),
            _ => self.compile(Select::<u32>(PhantomData)),
        }
        .is(Primitive::Select(u32::MAX))
    }

    pub(crate) fn copy(self, class: Class) -> Action {
        match class {
            Class::Narrow => self.affine(|a: u32, (), ()| a, |[a, ..]| Some(a)),
            Class::Wide => self.affine(|a: u64, (), ()| a, |[a, ..]| Some(a)),
            Class::Predicate => logic(|a, _| a),
        }
        .is(Primitive::Copy)
    }
}

/// An action on one or two predicates.
pub fn logic(function: impl Fn(Mask, Mask) -> Mask + Pure) -> Action {
    Action::new(move |cx, op| {
        let [output, a, b, _] = cx.head(op);
        output.merge_truth(cx.active.mask, function(a.truth.get(), b.truth.get()));
        Ok(())
    })
}

/// A rare op, computed lane by lane from the bits of up to four inputs.
pub fn scalar(function: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static) -> Action {
    fn run(cx: &Context<'_>, op: &Op, function: &dyn Fn([u64; 4]) -> u64) {
        let output = cx.register(op.head[0]);
        let uniform = op
            .inputs
            .iter()
            .all(|&slot| cx.register(slot).uniform().is_some());
        if uniform && cx.may_clobber(op) {
            return output.set_all(function(cx.inputs(op, 0)));
        }
        for lane in cx.active.mask.lanes() {
            output.put(lane, function(cx.inputs(op, lane)));
        }
    }
    Action::new(move |cx, op| {
        run(cx, op, &function);
        Ok(())
    })
}

/// An op with effects, run for one lane after another. Its output is optional.
pub fn effect<F>(function: F) -> Action
where
    F: Fn(&mut Context<'_>, usize, [u64; 5]) -> Result<u64, (FaultKind, Option<u64>)>,
    F: Send + Sync + 'static,
{
    Action::new(move |cx, op| {
        for lane in cx.active.mask.lanes() {
            let inputs = cx.inputs(op, lane);
            let result = function(cx, lane, inputs).map_err(|fault| Trap::new(lane, fault))?;
            if let Some(&output) = op.outputs.first() {
                cx.register(output).put(lane, result);
            }
        }
        Ok(())
    })
}
