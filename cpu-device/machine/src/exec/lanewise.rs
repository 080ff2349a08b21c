//! Turns a function of one lane's operands into an action on all active lanes.

use std::marker::PhantomData;

use super::mask::{CHUNK, Mask, set_bits};
use super::register::{Lane, Linear, Register, blend};
use super::simd::{Host, Simd, Vectorized};
use super::{Context, Outcome, Trap};
use crate::FaultKind;
use crate::code::{Action, Op};
use crate::types::Class;

/// A function that may be called for any lane, active or not, from any thread.
pub trait Pure: Copy + Send + Sync + 'static {}
impl<T: Copy + Send + Sync + 'static> Pure for T {}

/// An op's result in closed form, where its operands have one and the op preserves it.
pub trait Rule: Fn([Linear; 3]) -> Option<Linear> + Pure {}
impl<T: Fn([Linear; 3]) -> Option<Linear> + Pure> Rule for T {}

#[inline(always)]
fn linear<T: Lane>(register: &Register) -> Option<Linear> {
    if T::PRESENT {
        register.linear()
    } else {
        Some(Linear::default())
    }
}

/// Writes `values(chunk)` to the active lanes of an op's output.
#[inline(always)]
fn write_chunks<H: Host, T: Lane>(cx: &Context<'_>, op: &Op, values: impl Fn(usize) -> [T; CHUNK]) {
    let (output, active) = (cx.register(op.head[0]), &cx.active);
    if !H::TUNED || !cx.may_clobber(op.head[0]) {
        let output = output.update();
        for chunk in set_bits(active.chunks) {
            output.merge_chunk(chunk, active.mask.chunk(chunk), values(chunk));
        }
        return;
    }
    let output = output.overwrite();
    active.for_each_chunk::<H>(
        #[inline(always)]
        |chunk, _| output.set_chunk(chunk, values(chunk)),
    );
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
        let [output, a, b, c] = cx.head(op);
        if let (Some(x), Some(y), Some(z)) = (linear::<A>(a), linear::<B>(b), linear::<C>(c))
            && cx.may_clobber(op.head[0])
        {
            if x.stride | y.stride | z.stride == 0 {
                let (x, y, z) = (
                    A::from_bits(x.base),
                    B::from_bits(y.base),
                    C::from_bits(z.base),
                );
                output.set_uniform(function(x, y, z));
                return Ok(());
            }
            if let Some(result) = rule([x, y, z]) {
                output.set_linear::<D>(result);
                return Ok(());
            }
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

struct Test<F, T> {
    function: F,
    /// For an ordering of 32-bit integers, whether they are signed.
    ordering: Option<bool>,
    negated: bool,
    operand: PhantomData<T>,
}

impl<T: Lane, F: Fn(T, T) -> bool + Pure> Test<F, T> {
    /// The result, if it can be seen to be the same in all active lanes without trying each.
    #[inline(always)]
    fn unanimous(&self, cx: &Context<'_>, a: Linear, b: Linear) -> Option<bool> {
        let at = |lane| (self.function)(T::from_bits(a.at(lane)), T::from_bits(b.at(lane)));
        if a.stride | b.stride == 0 {
            return Some(at(0));
        }
        // Two lines cross at most once.
        a.extended(self.ordering?).and(b.extended(self.ordering?))?;
        let first = at(cx.active.first);
        (first == at(cx.active.last)).then_some(first)
    }
}

impl<T: Lane, F: Fn(T, T) -> bool + Pure> Vectorized for Test<F, T> {
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let [output, a, b, _] = cx.head(op);
        let mut truth = Mask::NONE;
        if let (Some(a), Some(b)) = (a.linear(), b.linear())
            && let Some(result) = self.unanimous(cx, a, b)
        {
            truth = Mask::splat(result);
        } else {
            let (a, b) = (a.read::<T>(), b.read::<T>());
            cx.active.for_each_chunk::<H>(
                #[inline(always)]
                |chunk, _| {
                    let (a, b) = (a.chunk(chunk), b.chunk(chunk));
                    let mut results = [0; CHUNK];
                    for lane in 0..CHUNK {
                        results[lane] = -i32::from((self.function)(a[lane], b[lane]));
                    }
                    *truth.chunk_mut(chunk) = H::signs(results);
                },
            );
        }
        output.merge_truth(cx.active.mask, truth ^ Mask::splat(self.negated));
        Ok(())
    }
}

struct Select<T>(PhantomData<T>);

impl<T: Lane> Vectorized for Select<T> {
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let [output, a, b, choice] = cx.head(op);
        let choice = choice.truth.get() & cx.active.mask;
        let chosen = match choice {
            _ if choice.is_empty() => b.linear(),
            _ if choice == cx.active.mask => a.linear(),
            _ => None,
        };
        match chosen {
            Some(linear) if cx.may_clobber(op.head[0]) => output.set_linear::<T>(linear),
            _ => {
                let (a, b) = (a.read::<T>(), b.read::<T>());
                write_chunks::<H, _>(
                    cx,
                    op,
                    #[inline(always)]
                    |chunk| blend(choice.chunk(chunk), a.chunk(chunk), b.chunk(chunk)),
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

    /// Sets a predicate. `ordering` marks an order on 32-bit integers, and says if it is signed.
    pub(crate) fn test<T: Lane>(
        self,
        function: impl Fn(T, T) -> bool + Pure,
        ordering: Option<bool>,
        negated: bool,
    ) -> Action {
        self.compile(Test {
            function,
            ordering,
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
    }

    pub(crate) fn copy(self, class: Class) -> Action {
        match class {
            Class::Narrow => self.affine(|a: u32, (), ()| a, |[a, ..]| Some(a)),
            Class::Wide => self.affine(|a: u64, (), ()| a, |[a, ..]| Some(a)),
            Class::Predicate => logic(|a, _| a),
        }
    }
}

/// An action on one or two predicates.
pub fn logic(function: impl Fn(Mask, Mask) -> Mask + Pure) -> Action {
    Box::new(move |cx, op| {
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
        if uniform && cx.may_clobber(op.head[0]) {
            return output.set_all(function(cx.inputs(op, 0)));
        }
        for lane in cx.active.mask.lanes() {
            output.put(lane, function(cx.inputs(op, lane)));
        }
    }
    Box::new(move |cx, op| {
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
    Box::new(move |cx, op| {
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
