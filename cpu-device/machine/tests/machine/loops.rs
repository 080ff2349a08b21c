//! Tight loops give the results that running them op by op does. A fence makes a loop not tight.

use fastrand::Rng;
use margay_ptx_machine::{Geometry, Program, Simd, Source, Standalone};

use crate::{HEADER, kernel};

/// `D` is a register to set, `A`, `B` and `C` are any operands, and `P` and `Q` are predicates.
/// Floats are kept small and finite, since the payload of a NaN is unspecified.
const STATEMENTS: &[&str] = &[
    "mov.b32 D, A;",
    "mov.b32 %r20, %r0; mov.b32 %r0, %r1; mov.b32 %r1, %r20;",
    "add.u32 D, A, B;",
    "sub.u32 D, A, B;",
    "mul.lo.u32 D, A, B;",
    "mad.lo.u32 D, A, B, C;",
    "and.b32 D, A, B;",
    "or.b32 D, A, B;",
    "xor.b32 D, A, B;",
    "shl.b32 D, A, B;",
    "shr.u32 D, A, B;",
    "shr.s32 D, A, B;",
    "selp.b32 D, A, B, P;",
    "and.b32 %r20, A, 4; setp.eq.u32 P, %r20, 4; selp.b32 D, A, B, P;",
    "and.b32 %r20, A, 6; setp.eq.u32 P, %r20, 6; selp.b32 D, A, B, P;",
    "and.b32 %r20, A, 3; setp.ne.u32 P, %r20, 0; selp.b32 D, A, B, P;",
    "shr.u32 %r20, A, 3; selp.b32 D, %r20, B, P;",
    "mad.lo.u32 %r20, A, 5, 7; selp.b32 D, B, %r20, P;",
    "mul.lo.u32 %r20, A, 3; setp.eq.u32 %p3, C, 0; selp.b32 D, %r20, B, %p3;",
    "mad.lo.u32 D, A, 3, B;",
    "setp.eq.u32 P, A, B;",
    "setp.hs.u32 P, A, B;",
    "setp.gt.s32 P, A, B;",
    "setp.eq.f32 P, X, Y;",
    "setp.lt.f32 P, X, Y;",
    "setp.gtu.f32 P, X, Y;",
    "and.pred P, P, Q;",
    "or.pred P, P, Q;",
    "not.pred P, Q;",
    "add.f32 D, X, Y;",
    "sub.f32 D, X, Y;",
    "mul.f32 D, X, Y;",
    "div.rn.f32 D, X, Y;",
    "fma.rn.f32 D, X, Y, X;",
    "@P bra FIRST;",
    "and.b32 %r20, A, 15; setp.eq.u32 %p3, %r20, 0; @%p3 bra SECOND;",
    "and.b32 %r20, A, 7; setp.ne.u32 %p3, %r20, 5; or.pred %p3, %p3, Q; @!%p3 bra FIRST;",
];

fn statement(random: &mut Rng) -> String {
    let template = STATEMENTS[random.usize(..STATEMENTS.len())];
    let mut text = String::new();
    for (name, register) in [('X', "%r21"), ('Y', "%r22")] {
        if template.contains(name) {
            let source = random.usize(..8);
            text += &format!("and.b32 {register}, %r{source}, 0x80ffffff;");
            text += &format!("or.b32 {register}, {register}, 0x3f000000;");
        }
    }
    let mut operand = || match random.u32(..4) {
        0 => [0, 1, 3, 33, u32::MAX][random.usize(..5)].to_string(),
        _ => format!("%r{}", random.usize(..10)),
    };
    let [a, b, c] = [operand(), operand(), operand()];
    let [d, p, q] = [8, 3, 3].map(|count| random.usize(..count));
    let (code, label) = template.split_once("bra").unwrap_or((template, ""));
    text.extend(code.chars().map(|letter| match letter {
        'A' => a.clone(),
        'B' => b.clone(),
        'C' => c.clone(),
        'D' => format!("%r{d}"),
        'P' => format!("%p{p}"),
        'Q' => format!("%p{q}"),
        'X' => "%r21".into(),
        'Y' => "%r22".into(),
        other => other.into(),
    }));
    text + if label.is_empty() { "" } else { "bra" } + label + "\n"
}

/// A kernel whose loop counts its laps in `%r8`, and has the word `FENCE` where one may go.
fn program(random: &mut Rng) -> String {
    let mut text = String::new();
    for register in 0..10 {
        let factor = [0, 1, 2_654_435_761u32][random.usize(..3)];
        text += &format!("mad.lo.u32 %r{register}, %t, {factor}, {};", random.u32(..));
    }
    for predicate in 0..3 {
        text += &format!("setp.lt.u32 %p{predicate}, %t, {};", random.u32(..200));
    }
    // Some threads skip the loop, and now and then others outlast a gang's patience in it.
    let (skipping, spread) = (random.u32(..2) * 5, random.u32(..2) * 31);
    let laps = if random.u32(..100) == 0 { 20_000 } else { 5 };
    text += &format!(
        "mov.u32 %r8, 0; and.b32 %r10, %t, {spread}; add.u32 %r10, %r10, {laps};
        and.b32 %r20, %t, {skipping}; setp.eq.u32 %p3, %r20, 1; @%p3 bra SECOND;\nTOP: FENCE\n"
    );
    text.extend((0..random.usize(..14)).map(|_| statement(random)));
    text += "add.u32 %r8, %r8, 1; setp.lt.u32 %p3, %r8, %r10; @%p3 bra TOP;
        xor.b32 %r0, %r0, %r4;
        FIRST: @%p0 add.u32 %r1, %r1, %r5;
        SECOND: mad.wide.u32 %a, %t, 16, %a; st.v4.u32 [%a], {%r0, %r1, %r2, %r8};";
    kernel(&text)
}

fn results(text: &str, simd: Simd, threads: u32) -> Vec<[u32; 4]> {
    let (device, text) = (Standalone::default(), format!("{HEADER}{text}"));
    let source = Source {
        name: "loop.ptx",
        text: text.as_bytes(),
    };
    let module = device.load(Program::link_for(&[source], simd).unwrap());
    let out = device.upload(&[0u32; 1200]);
    let geometry = Geometry::new(1, threads);
    device.run(&module, "k", geometry, &[out, 0]).unwrap();
    device.read(out, threads as usize)
}

#[test]
fn random_tight_loops_match_the_same_loops_run_op_by_op() {
    let sets = Simd::available();
    for seed in 0..3000 {
        let mut random = Rng::with_seed(seed);
        let (text, threads) = (program(&mut random), [1, 33, 256, 300][random.usize(..4)]);
        let simd = sets[random.usize(..sets.len())];
        let [tight, plain] =
            ["", "membar.gl;"].map(|fence| results(&text.replace("FENCE", fence), simd, threads));
        assert!(tight == plain, "seed {seed}, {simd:?}:\n{text}");
    }
}
