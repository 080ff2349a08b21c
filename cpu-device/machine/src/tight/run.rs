//! Takes threads round a tight loop. Those inside have the first positions of each row; when one
//! leaves, the last takes its position.

use std::cell::Cell;
use std::marker::PhantomData;

use super::plan::{Departure, Place, Plan, ROWS, Step};
use super::primitive::{Applier, Tester};
use super::{Choice, Loop, MAX_NODES};
use crate::code::Target;
use crate::exec::Context;
use crate::exec::mask::{CHUNK, LANES, Lanes, Mask, WARP, WARPS, each};
use crate::exec::register::Register;
use crate::exec::simd::{Host, Job, inlined};
use crate::types::{Class, low};

/// One value for each position. A spare cache line keeps rows from lying whole pages apart.
#[derive(Default)]
#[repr(C, align(64))]
struct Row([[Cell<Lanes>; WARP / CHUNK]; WARPS], u8);

impl Row {
    #[inline(always)]
    fn chunk(&self, index: usize) -> &Cell<Lanes> {
        &self.0.as_flattened()[index % (LANES / CHUNK)]
    }

    #[inline(always)]
    fn at(&self, position: usize) -> &Cell<u32> {
        &self.chunk(position / CHUNK).as_array_of_cells()[position % CHUNK]
    }

    /// Sets the positions of some warps, a chunk at a time.
    #[inline(always)]
    fn fill(
        &self,
        warps: Warps,
        (a, b, c): (impl Operand, impl Operand, impl Operand),
        function: impl Fn(Lanes, Lanes, Lanes) -> Lanes,
    ) {
        for warp in 0..warps.count() {
            for part in 0..WARP / CHUNK {
                let chunks = (a.chunk(warp, part), b.chunk(warp, part));
                self.0[warp][part].set(function(chunks.0, chunks.1, c.chunk(warp, part)));
            }
            keep_rolled();
        }
    }
}

/// The warps' worth of positions that threads occupy: from one to all.
#[derive(Clone, Copy)]
struct Warps {
    last: usize,
}

impl Warps {
    #[inline(always)]
    fn of(threads: usize) -> Self {
        Self {
            last: threads.wrapping_sub(1) / WARP,
        }
    }

    #[inline(always)]
    fn count(self) -> usize {
        self.last % WARPS + 1
    }
}

/// Where a worker keeps the values of the tight loop that it is running.
#[derive(Default)]
pub struct Workspace(Box<Values>);

struct Values {
    rows: [Row; ROWS],
    scalars: [Cell<u32>; MAX_NODES],
    /// The lane of the thread at each position.
    lanes: Row,
}

impl Default for Values {
    fn default() -> Self {
        Self {
            rows: Default::default(),
            scalars: [const { Cell::new(0) }; MAX_NODES],
            lanes: Row::default(),
        }
    }
}

impl Values {
    #[inline(always)]
    fn row(&self, row: u8) -> &Row {
        &self.rows[usize::from(row) % ROWS]
    }

    #[inline(always)]
    fn scalar(&self, scalar: u8) -> &Cell<u32> {
        &self.scalars[usize::from(scalar)]
    }

    #[inline(always)]
    fn at(&self, place: Place, position: usize) -> &Cell<u32> {
        match place {
            Place::Scalar(scalar) => self.scalar(scalar),
            Place::Row(row) => self.row(row).at(position),
        }
    }
}

/// An operand: a row, or one value for all positions, which then stays in a register of the host.
trait Operand: Copy {
    const VARIES: bool;
    fn chunk(self, warp: usize, part: usize) -> Lanes;
}

impl Operand for &Row {
    const VARIES: bool = true;

    #[inline(always)]
    fn chunk(self, warp: usize, part: usize) -> Lanes {
        self.0[warp][part].get()
    }
}

impl Operand for u32 {
    const VARIES: bool = false;

    #[inline(always)]
    fn chunk(self, _: usize, _: usize) -> Lanes {
        [self; CHUNK]
    }
}

/// Rebinds places as [`Operand`]s, and compiles `body` for each combination of their kinds.
macro_rules! with_operands {
    ($values:expr, [], $body:expr) => { $body };
    ($values:expr, [$first:ident $(, $rest:ident)*], $body:expr) => {
        match $first {
            Place::Row(row) => {
                let $first = $values.row(row);
                with_operands!($values, [$($rest),*], $body)
            }
            Place::Scalar(scalar) => {
                let $first = $values.scalar(scalar).get();
                with_operands!($values, [$($rest),*], $body)
            }
        }
    };
}

struct Application<'a> {
    values: &'a Values,
    warps: Warps,
    output: &'a Place,
    operands: &'a [Place; 3],
}

impl Application<'_> {
    #[inline(always)]
    fn each<A: Operand, B: Operand, C: Operand>(
        &self,
        (a, b, c): (A, B, C),
        function: impl Fn(u32, u32, u32) -> u32,
    ) {
        if let (Place::Scalar(scalar), false) = (*self.output, A::VARIES || B::VARIES || C::VARIES)
        {
            let value = function(a.chunk(0, 0)[0], b.chunk(0, 0)[0], c.chunk(0, 0)[0]);
            return self.values.scalar(scalar).set(value);
        }
        self.values.row(self.output.index()).fill(
            self.warps,
            (a, b, c),
            #[inline(always)]
            |a, b, c| {
                each(
                    #[inline(always)]
                    |n| function(a[n], b[n], c[n]),
                )
            },
        );
    }
}

/// Keeps the compiler from unrolling, or vectorizing anew, a loop whose body is already both.
#[inline(always)]
fn keep_rolled() {
    std::hint::black_box(());
}

impl Applier for Application<'_> {
    #[inline(always)]
    fn binary(self, function: impl Fn(u32, u32) -> u32) {
        let [a, b, _] = *self.operands;
        with_operands!(
            self.values,
            [a, b],
            self.each(
                (a, b, 0),
                #[inline(always)]
                |a, b, _| function(a, b)
            )
        );
    }

    #[inline(always)]
    #[expect(clippy::redundant_closure, reason = "it is sure to be inlined")]
    fn ternary(self, function: impl Fn(u32, u32, u32) -> u32) {
        let [a, b, c] = *self.operands;
        with_operands!(
            self.values,
            [a, b, c],
            self.each(
                (a, b, c),
                #[inline(always)]
                |a, b, c| function(a, b, c)
            )
        );
    }
}

struct Chooser<'a, H> {
    values: &'a Values,
    warps: Warps,
    output: u8,
    choice: &'a Choice<u8>,
    host: PhantomData<H>,
}

impl<H: Host> Applier for Chooser<'_, H> {
    #[inline(always)]
    fn binary(self, function: impl Fn(u32, u32) -> u32) {
        self.ternary(
            #[inline(always)]
            |a, b, _| function(a, b),
        );
    }

    #[inline(always)]
    fn ternary(self, function: impl Fn(u32, u32, u32) -> u32) {
        let (values, choice) = (self.values, *self.choice);
        let [a, b, c] = choice.operands;
        let (b, c) = (values.scalar(b).get(), values.scalar(c).get());
        let rows = (
            values.row(a),
            values.row(choice.tested),
            values.row(choice.otherwise),
        );
        let computed = inlined(
            #[inline(always)]
            |a: Lanes| {
                each(
                    #[inline(always)]
                    |n| function(a[n], b, c),
                )
            },
        );
        let has_none = |tested: Lanes| each(|n| -i32::from(tested[n] & choice.bits == 0));
        let output = values.row(self.output);
        if choice.when_any {
            output.fill(
                self.warps,
                rows,
                #[inline(always)]
                |a, tested, other| H::choose(has_none(tested), other, computed(a)),
            );
        } else {
            output.fill(
                self.warps,
                rows,
                #[inline(always)]
                |a, tested, other| H::choose(has_none(tested), computed(a), other),
            );
        }
    }
}

/// Has the threads leave for which a test is `when`.
struct Selection<'a, 'b, H> {
    circuit: &'a mut Circuit<'b>,
    when: bool,
    operands: &'a [Place; 2],
    departure: &'a Departure,
    host: PhantomData<H>,
}

impl<H: Host> Selection<'_, '_, H> {
    #[inline(always)]
    fn each<A: Operand, B: Operand>(self, a: A, b: B, holds: impl Fn(u32, u32) -> bool) {
        if !(A::VARIES || B::VARIES) {
            if holds(a.chunk(0, 0)[0], b.chunk(0, 0)[0]) == self.when {
                self.circuit.depart_all(self.departure);
            }
            return;
        }
        let (flip, inside) = (i32::from(self.when) - 1, self.circuit.inside);
        let mut occupied = u32::MAX >> (inside.wrapping_neg() % WARP);
        // From the end, so that a thread which fills a gap has been tested.
        for warp in (0..Warps::of(inside).count()).rev() {
            let (mut results, mut any) = ([[0; CHUNK]; WARP / CHUNK], [0; CHUNK]);
            for (part, results) in results.iter_mut().enumerate() {
                let (a, b) = (a.chunk(warp, part), b.chunk(warp, part));
                for lane in 0..CHUNK {
                    results[lane] = -i32::from(holds(a[lane], b[lane])) ^ flip;
                    any[lane] |= results[lane];
                }
            }
            if H::signs(any) != 0 {
                let [a, b, c, d] = results;
                let word = [H::signs(a), H::signs(b), H::signs(c), H::signs(d)];
                let leaving = u32::from_le_bytes(word) & occupied;
                if leaving != 0 {
                    self.circuit.depart(self.departure, warp, leaving);
                }
            }
            occupied = u32::MAX;
        }
    }
}

impl<H: Host> Tester for Selection<'_, '_, H> {
    #[inline(always)]
    fn test(self, holds: impl Fn(u32, u32) -> bool) {
        let ([a, b], values) = (*self.operands, self.circuit.values);
        with_operands!(values, [a, b], self.each(a, b, holds));
    }
}

/// One stay of some threads in a loop.
struct Circuit<'a> {
    cx: &'a Context<'a>,
    plan: &'a Plan,
    values: &'a Values,
    /// How many threads have not left.
    inside: usize,
    laps_left: u32,
    departed: Vec<(Target, Mask)>,
}

impl Circuit<'_> {
    fn enter(&mut self) {
        let (values, active) = (self.values, &self.cx.active);
        for lane in active.mask.lanes() {
            values.lanes.at(self.inside).set(low(lane as u64));
            self.inside += 1;
        }
        for &(bits, place) in &self.plan.constants {
            values.at(place, 0).set(bits);
        }
        for &(slot, place) in &self.plan.inputs {
            let register = self.cx.register(slot);
            let Place::Row(row) = place else {
                values.at(place, 0).set(read(register, active.first));
                continue;
            };
            for position in 0..self.inside {
                let lane = values.lanes.at(position).get() as usize;
                values.row(row).at(position).set(read(register, lane));
            }
        }
    }

    /// Has the threads at some positions of a warp leave.
    #[inline(never)]
    fn depart(&mut self, departure: &Departure, warp: usize, mut leaving: u32) {
        let mut targets = self.departed.iter().map(|&(target, _)| target);
        let known = targets.position(|target| target == departure.target);
        let position = known.unwrap_or_else(|| {
            self.departed.push((departure.target, Mask::NONE));
            self.departed.len() - 1
        });
        let (values, departed) = (self.values, &mut self.departed[position].1);
        while let Some(bit) = leaving.checked_ilog2() {
            leaving ^= 1 << bit;
            let position = warp * WARP + bit as usize;
            let lane = values.lanes.at(position).get() as usize;
            departed.set(lane, true);
            for &(slot, place) in &departure.saved {
                let value = values.at(place, position).get();
                self.cx.register(slot).put(lane, value.into());
            }
            self.inside -= 1;
            let fill = |row: &Row| row.at(position).set(row.at(self.inside).get());
            fill(&values.lanes);
            departure.kept.iter().for_each(|&row| fill(values.row(row)));
        }
    }

    #[inline(never)]
    fn depart_all(&mut self, departure: &Departure) {
        while let Some(last) = self.inside.checked_sub(1) {
            self.depart(departure, last / WARP, u32::MAX >> (WARP - 1 - last % WARP));
        }
    }
}

impl Job for &mut Circuit<'_> {
    #[inline(always)]
    fn run<H: Host>(self) {
        let (values, steps) = (self.values, &self.plan.steps[..]);
        let mut warps = Warps::of(self.inside);
        while self.laps_left > 0 {
            self.laps_left -= 1;
            for step in steps {
                match step {
                    Step::Apply {
                        primitive,
                        output,
                        operands,
                    } => primitive.apply(Application {
                        values,
                        warps,
                        output,
                        operands,
                    }),
                    Step::Choose { choice, output } => choice.primitive.apply(Chooser::<H> {
                        values,
                        warps,
                        output: *output,
                        choice,
                        host: PhantomData,
                    }),
                    Step::Leave {
                        test,
                        when,
                        operands,
                        departure,
                    } => {
                        test.apply(Selection::<H> {
                            circuit: self,
                            when: *when,
                            operands,
                            departure,
                            host: PhantomData,
                        });
                        if self.inside == 0 {
                            return;
                        }
                        warps = Warps::of(self.inside);
                    }
                }
            }
        }
    }
}

/// One lane of a register, with all ones for a true predicate.
#[inline(always)]
fn read(register: &Register, lane: usize) -> u32 {
    match register.class() {
        Class::Predicate => low(register.get(lane)).wrapping_neg(),
        _ => low(register.get(lane)),
    }
}

fn is_uniform(cx: &Context<'_>, register: &Register) -> bool {
    if register.class() == Class::Predicate {
        let truth = register.truth.get() & cx.active.mask;
        return truth.is_empty() || truth == cx.active.mask;
    }
    let linear = register.linear(&cx.active);
    linear.is_some_and(|linear| linear.stride == 0)
}

impl Loop {
    /// Runs the active lanes from the top until all have left or `patience` is spent, and says
    /// where each is then. `None` if the loop has to be run op by op after all.
    #[inline(never)]
    pub fn run(
        &self,
        cx: &Context<'_>,
        workspace: &Workspace,
        patience: &mut u32,
    ) -> Option<Vec<(Target, Mask)>> {
        let inputs = self.inputs.iter().rev();
        let signature = inputs.fold(0, |bits, &(slot, ..)| {
            bits << 1 | u64::from(is_uniform(cx, cx.register(slot)))
        });
        let laps = patience.saturating_sub(1) / self.cost;
        let mut circuit = Circuit {
            cx,
            plan: self.plan(signature).filter(|_| laps > 0)?,
            values: &workspace.0,
            inside: 0,
            laps_left: laps,
            departed: Vec::new(),
        };
        circuit.enter();
        self.simd.run(&mut circuit);
        circuit.depart_all(&circuit.plan.pause);
        *patience -= (laps - circuit.laps_left) * self.cost;
        Some(circuit.departed)
    }
}
