//! Random programs give each thread the results that running it alone would.
//!
//! They mix values in closed form with arbitrary ones, under branches, loops, calls and barriers,
//! which exercises scheduling, register allocation and masking together.

use fastrand::Rng;
use margay_ptx_machine::{Geometry, Standalone};

use crate::{kernel, load};

const REGISTERS: usize = 8;
type Thread = [u32; REGISTERS];
type Operation = (&'static str, fn(u32, u32) -> u32);
type Comparison = (&'static str, fn(u32, u32) -> bool);

/// In the code, `D` is the result, and `A` and `B` are the operands.
const OPERATIONS: &[Operation] = &[
    ("mov.u32 D, B;", |_, b| b),
    ("add.u32 D, A, B;", u32::wrapping_add),
    ("sub.u32 D, A, B;", u32::wrapping_sub),
    ("mul.lo.u32 D, A, B;", u32::wrapping_mul),
    ("and.b32 D, A, B;", |a, b| a & b),
    ("or.b32 D, A, B;", |a, b| a | b),
    ("shl.b32 D, A, B;", u32::unbounded_shl),
    ("shr.u32 D, A, B;", u32::unbounded_shr),
    ("setp.lt.s32 %p1, A, B; selp.u32 D, A, B, %p1;", |a, b| {
        a.cast_signed().min(b.cast_signed()).cast_unsigned()
    }),
    ("mul.wide.u32 %w0, A, B; mov.b64 {_, D}, %w0;", |a, b| {
        ((u64::from(a) * u64::from(b)) >> 32) as u32
    }),
    ("cvt.s64.s32 %w0, A; mov.b64 {_, D}, %w0;", |a, _| {
        (a.cast_signed() >> 31).cast_unsigned()
    }),
    (
        "st.local.u32 [cell], A; bar.sync 0; ld.local.u32 D, [cell];",
        |a, _| a,
    ),
    (
        "and.b32 %r30, A, 1023; mad.wide.u32 %w0, %r30, 4, %b; ld.u32 D, [%w0];",
        |a, _| (a & 1023) * 7,
    ),
    ("call (D), difference, (A, B);", u32::abs_diff),
];

const DIFFERENCE: &str = ".func (.reg .u32 %d) difference(.reg .u32 %x, .reg .u32 %y) {
    .reg .pred %p; setp.lt.u32 %p, %x, %y; sub.u32 %d, %x, %y; @!%p ret; sub.u32 %d, %y, %x; }";

const COMPARISONS: &[Comparison] = &[
    ("eq.u32", |a, b| a == b),
    ("ne.u32", |a, b| a != b),
    ("lt.u32", |a, b| a < b),
    ("ge.s32", |a, b| a.cast_signed() >= b.cast_signed()),
    ("gt.s32", |a, b| a.cast_signed() > b.cast_signed()),
];

#[derive(Clone, Copy)]
enum Operand {
    Register(usize),
    Constant(u32),
}

impl Operand {
    fn random(random: &mut Rng) -> Self {
        let constants = [
            0,
            1,
            2,
            3,
            8,
            100,
            255,
            256,
            511,
            0x7fff_ff80,
            0xffff_ff80,
            u32::MAX,
        ];
        match random.bool() {
            true => Self::Register(random.usize(..REGISTERS)),
            false => Self::Constant(constants[random.usize(..constants.len())]),
        }
    }

    fn value(self, thread: &Thread) -> u32 {
        match self {
            Self::Register(register) => thread[register],
            Self::Constant(value) => value,
        }
    }

    fn text(self) -> String {
        match self {
            Self::Register(register) => format!("%r{register}"),
            Self::Constant(value) => value.to_string(),
        }
    }
}

enum Statement {
    Compute(Operation, usize, usize, Operand),
    If(Comparison, usize, Operand, [Vec<Statement>; 2]),
    /// Runs one to four times, by the low bits of a register.
    Repeat(usize, Vec<Statement>),
}

fn generate(random: &mut Rng, depth: u32) -> Vec<Statement> {
    let statement = |random: &mut Rng| {
        let (d, a, b) = (
            random.usize(..REGISTERS),
            random.usize(..REGISTERS),
            Operand::random(random),
        );
        match random.u32(..10) {
            0 | 1 if depth < 3 => {
                let arms = [(); 2].map(|()| generate(random, depth + 1));
                Statement::If(COMPARISONS[random.usize(..COMPARISONS.len())], a, b, arms)
            }
            2 if depth < 3 => Statement::Repeat(a, generate(random, depth + 1)),
            _ => Statement::Compute(OPERATIONS[random.usize(..OPERATIONS.len())], d, a, b),
        }
    };
    (0..random.u32(..12 / (depth + 1)))
        .map(|_| statement(random))
        .collect()
}

fn evaluate(statements: &[Statement], thread: &mut Thread) {
    for statement in statements {
        match statement {
            Statement::Compute((_, compute), d, a, b) => {
                thread[*d] = compute(thread[*a], b.value(thread))
            }
            Statement::If((_, holds), a, b, arms) => evaluate(
                &arms[usize::from(!holds(thread[*a], b.value(thread)))],
                thread,
            ),
            Statement::Repeat(count, body) => {
                (0..=thread[*count] & 3).for_each(|_| evaluate(body, thread))
            }
        }
    }
}

fn translate(statements: &[Statement]) -> String {
    let translate_one = |statement: &Statement| match statement {
        Statement::Compute((code, _), d, a, b) => code
            .replace('D', &format!("%r{d}"))
            .replace('A', &format!("%r{a}"))
            .replace('B', &b.text()),
        Statement::If((name, _), a, b, arms) => {
            let ([yes, no], b) = (arms.each_ref().map(|arm| translate(arm)), b.text());
            // The join comes first in the text, so that the compiler has to reorder.
            format!(
                "{{ bra TEST; JOIN: bra END; TEST: setp.{name} %p0, %r{a}, {b}; @%p0 bra YES;\n{no} bra JOIN; YES:\n{yes} bra JOIN; END: }}"
            )
        }
        Statement::Repeat(count, body) => format!(
            "{{ .reg .s32 %left; and.b32 %left, %r{count}, 3; TOP:\n{} sub.s32 %left, %left, 1; setp.ge.s32 %p0, %left, 0; @%p0 bra TOP; }}",
            translate(body)
        ),
    };
    statements
        .iter()
        .map(|statement| translate_one(statement) + "\n")
        .collect()
}

#[test]
fn random_programs_match_a_thread_by_thread_reference() {
    let table: Vec<u32> = (0..1024).map(|n| n * 7).collect();
    for seed in 0..1500 {
        let mut random = Rng::with_seed(seed);
        let (statements, threads) = (
            generate(&mut random, 0),
            [1, 33, 256, 300][random.usize(..4)],
        );
        let start: String = (0..REGISTERS)
            .map(|n| format!("mad.lo.u32 %r{n}, %t, {}, {n};", n % 3))
            .collect();
        // Only some registers are results, so that others die early.
        let end = "mad.wide.u32 %a, %t, 16, %a; st.v4.u32 [%a], {%r0, %r1, %r2, %r3};";
        let text = kernel(&format!(
            ".local .u32 cell; {start}\n{}{end}",
            translate(&statements)
        ));
        let device = Standalone::default();
        let (module, out) = (
            load(&device, &format!("{DIFFERENCE}{text}")),
            device.upload(&[0u32; 1200]),
        );
        device
            .run(
                &module,
                "k",
                Geometry::new(1, threads),
                &[out, device.upload(&table)],
            )
            .unwrap();
        for (t, results) in (0..).zip(device.read::<[u32; 4]>(out, threads as usize)) {
            let mut thread = [0, 1, 2, 3, 4, 5, 6, 7].map(|n| t * (n % 3) + n);
            evaluate(&statements, &mut thread);
            assert_eq!(results, thread[..4], "seed {seed}, thread {t}:\n{text}");
        }
    }
}

#[test]
fn diverged_threads_meet_again_wherever_the_join_is_written() {
    let body = "and.b32 %r0, %t, 3; bra TOP;
        JOIN: activemask.b32 %r1; mad.wide.u32 %a, %t, 4, %a; st.u32 [%a], %r1; ret;
        TOP: setp.eq.u32 %p0, %r0, 0; @%p0 bra JOIN; sub.u32 %r0, %r0, 1; bra TOP;";
    let device = Standalone::default();
    let out = device.upload(&[0u32; 32]);
    crate::run(&device, body, 32, [out, 0]).unwrap();
    assert_eq!(device.read::<u32>(out, 32), [u32::MAX; 32]);
}
