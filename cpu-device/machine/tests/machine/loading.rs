//! Linking, and texts that are refused.

use margay_ptx_machine::LoadErrorKind::{self, *};
use margay_ptx_machine::{Geometry, Parameter, Program, Source, Standalone, VariableKind, limits};

use crate::{kernel, link};

#[test]
fn an_error_gives_the_line_and_the_instruction() {
    let error = link(&[&kernel("ret;\n\tfrob.u32 \t%r0, 1; /* \u{1b}[2J */\n")]).unwrap_err();
    let expected = "test.ptx, line 5: unsupported PTX: the instruction `frob`, in `frob.u32 %r0, 1; /* ?[2J */`";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn bad_instructions_are_refused_on_their_line() {
    let deep = |open: &str| open.repeat(limits::MAX_NESTING + 1);
    let cases: [(&str, LoadErrorKind); 18] = [
        ("add.u32 %r0, %r1;", Invalid),
        ("add.u32 %r0, %r1, %r2, %r3;", Invalid),
        ("add.u32 %r32, %r1, %r2;", Invalid),
        ("add.u64 %r0, %w1, %w2;", Invalid),
        ("add.u32 %r0, %p0, 1;", Invalid),
        ("add.u32 %r0, 1.5, 1;", Invalid),
        ("add.u32 1, 1, 1;", Invalid),
        ("add.wide.u32 %r0, 1, 1;", Unsupported),
        ("mov.u32 %r0, 1 / 0;", Invalid),
        ("mov.u64 %w0, 0x10000000000000000;", Invalid),
        ("mov.u32 %r0, 1\n ret;", Invalid),
        ("bra NOWHERE;", Invalid),
        ("L: L: ret;", Invalid),
        ("/* never closed", Invalid),
        (".local .b8 big[600000];", Limit),
        (".global .b8 huge[1 << 40][1 << 40];", Limit),
        (&deep("{"), Limit),
        (&format!("mov.u32 %r0, {}", deep("-(")), Limit),
    ];
    for (body, kind) in cases {
        let error = link(&[&kernel(&format!("\n{body}\n"))]).unwrap_err();
        assert_eq!((error.kind, error.line), (kind, 5), "{error}");
    }
}

#[test]
fn bad_modules_are_refused() {
    let cases: [(&[&str], LoadErrorKind); 8] = [
        (&[".extern .func f(); .entry k() { call f; }"], Link),
        (&[".visible .func f() { }", ".visible .func f() { }"], Link),
        (
            &[".func f() { }", ".extern .func f(); .entry k() { call f; }"],
            Link,
        ),
        (
            &[".func f(.param .u32 x) { } .entry k() { call f; }"],
            Invalid,
        ),
        (&[".global .u32 x[2] = {1, 2, 3};"], Invalid),
        (&[".const .b8 x[65537];"], Limit),
        (
            &[".shared .b8 x[49153]; .entry k() { st.shared.u8 [x], 0; }"],
            Limit,
        ),
        (&[".global .samplerref s;"], Unsupported),
    ];
    for (texts, kind) in cases {
        assert_eq!(link(texts).unwrap_err().kind, kind, "{texts:?}");
    }
    let kind = |text: &[u8]| {
        Program::link(&[Source { name: "", text }])
            .unwrap_err()
            .kind
    };
    assert_eq!(
        kind(b".version 8.0 .target sm_90a .address_size 64"),
        Target
    );
    assert_eq!(
        kind(b".version 8.0 .target sm_80 .address_size 32"),
        Unsupported
    );
    assert_eq!((kind(b""), kind(b"\x7fELF")), (Invalid, Invalid));
}

#[test]
fn a_short_text_cannot_expand_without_bound() {
    let (labels, branches) = (["L"; 2000].join(", "), "brx.idx %t, list;".repeat(2000));
    let text = kernel(&format!("L: list: .branchtargets {labels}; {branches}"));
    assert_eq!(link(&[&text]).unwrap_err().kind, Limit);
}

#[test]
fn texts_share_visible_symbols_and_keep_private_ones() {
    let main = format!(
        ".global .u32 own = 1; .weak .global .u32 chosen = 10; .extern .func (.reg .u32 %x) other(); {}",
        kernel(
            "call (%r0), other; ld.u32 %r1, [own]; ld.u32 %r2, [chosen]; st.v4.u32 [%a], {%r0, %r1, %r2, 0};"
        )
    );
    let library = ".global .u32 own = 2; .visible .global .u32 chosen = 20; \
                   .visible .func (.reg .u32 %x) other() { ld.u32 %x, [own]; }";
    let device = Standalone::default();
    let (module, out) = (
        device.load(link(&[&main, library]).unwrap()),
        device.upload(&[0u32; 4]),
    );
    device
        .run(&module, "k", Geometry::new(1, 1), &[out, 0])
        .unwrap();
    assert_eq!(device.read::<u32>(out, 3), [2, 1, 20]);
}

#[test]
fn a_kernel_is_described_with_what_its_callees_need() {
    let text = ".global .attribute(.managed) .align 16 .u32 m[3]; .const .u64 c; .shared .b8 unused[999];
        .func f() { .shared .align 4 .b8 s[100]; .local .align 8 .b8 l[64]; st.shared.u8 [s], 0; }
        .entry k(.param .u8 x, .param .align 16 .b8 y[20], .param .u64 .ptr .global .align 256 z) { call f; }";
    let program = link(&[text]).unwrap();
    let kernel = &program.kernels()[program.find_kernel("k").unwrap()];
    assert_eq!(
        kernel.parameters,
        [(0, 1), (16, 20), (40, 8)].map(|(offset, size)| Parameter { offset, size })
    );
    assert_eq!(
        (
            kernel.parameter_bytes,
            kernel.static_shared_bytes,
            kernel.constant_bytes
        ),
        (48, 100, 8)
    );
    assert!(kernel.local_bytes >= 64);
    let managed = &program.variables()[program.find_variable("m").unwrap()];
    assert_eq!(
        (managed.kind, managed.size, managed.align),
        (VariableKind::Managed, 12, 16)
    );
}
