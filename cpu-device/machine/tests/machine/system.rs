//! Device `printf`, `assert` and `malloc`, the clocks, and a cooperative grid's workspace.

use margay_ptx_machine::{FaultKind, Geometry, LaunchError, Standalone, limits};

use crate::{kernel, load, run};

fn string(device: &Standalone, text: &str) -> u64 {
    device.upload(format!("{text}\0").as_bytes())
}

fn kind(result: Result<(), LaunchError>) -> Option<FaultKind> {
    let Err(LaunchError::Fault(fault)) = result else {
        return None;
    };
    Some(fault.kind)
}

#[test]
fn printf_formats_as_c_does() {
    let device = Standalone::default();
    let (word, pair) = (string(&device, "margay"), |a: i32, b: u32| {
        u64::from(a.cast_unsigned()) | u64::from(b) << 32
    });
    let cases: [(&str, &[u64], &str); 6] = [
        ("%d|%#06x|%%\n", &[pair(-7, 255)], "-7|0x00ff|%\n"),
        (
            "%c %lld %.2f %e",
            &[65, u64::MAX, 2.5f64.to_bits(), 100f64.to_bits()],
            "A -1 2.50 1.000000e+02",
        ),
        (
            "[%8s][%-8.3s][%s]",
            &[word, word, 0],
            "[  margay][mar     ][(null)]",
        ),
        ("%*d|%hhu|%p", &[pair(-4, 1), 257, 0xabc], "1   |1|0xabc"),
        ("%n %y %", &[], "%n %y %"),
        ("%zu", &[1 << 40], "1099511627776"),
    ];
    for (format, arguments, expected) in cases {
        let arguments = [string(&device, format), device.upload(arguments)];
        run(&device, "call (%r0), vprintf, (%a, %b);", 2, arguments).unwrap();
        assert_eq!(device.take_output(), expected.repeat(2));
    }
    let stray = [string(&device, "%s"), device.upload(&[8u64])];
    assert_eq!(
        kind(run(&device, "call (%r0), vprintf, (%a, %b);", 1, stray)),
        Some(FaultKind::IllegalAddress)
    );
}

#[test]
fn each_failing_thread_reports_its_assertion() {
    let device = Standalone::default();
    let body = "setp.gt.u32 %p0, %t, 1; @%p0 call __assertfail, (%a, %b, 12, %b, 1);";
    let result = run(
        &device,
        body,
        4,
        [string(&device, "t < 2"), string(&device, "f")],
    );
    assert_eq!(kind(result), Some(FaultKind::Assert));
    let line = |thread| {
        format!("f:12: f: block: [0,0,0], thread: [{thread},0,0] Assertion `t < 2` failed.\n")
    };
    assert_eq!(device.take_output(), line(2) + &line(3));
}

#[test]
fn malloc_gives_null_when_refused_and_a_double_free_faults() {
    let device = Standalone::default();
    let out = device.upload(&[1u64]);
    let body = "call (%w0), malloc, (%b); st.u64 [%a], %w0; call free, (%w0); call free, (%w0);";
    run(&device, body, 1, [out, Standalone::HEAP_LIMIT + 1]).unwrap();
    assert_eq!(device.read::<u64>(out, 1), [0]);
    assert_eq!(
        kind(run(&device, body, 1, [out, 8])),
        Some(FaultKind::IllegalAddress)
    );
}

#[test]
fn the_clock_follows_real_time() {
    let device = Standalone::default();
    let (out, before) = (device.upload(&[0u64]), limits::clock());
    let body = "mov.u64 %w0, %clock64; add.u64 %w0, %w0, %b;
        L: mov.u64 %w1, %clock64; setp.lt.u64 %p0, %w1, %w0; @%p0 bra L; st.u64 [%a], %w1;";
    run(&device, body, 32, [out, 2_000_000]).unwrap();
    assert!((before + 2_000_000..=limits::clock()).contains(&device.read::<u64>(out, 1)[0]));
}

#[test]
fn only_a_cooperative_grid_has_a_workspace() {
    let device = Standalone::default();
    let body = "mov.u32 %r0, %envreg2; mov.u32 %r1, %envreg1; mov.b64 %w0, {%r0, %r1};
        atom.add.u32 %r2, [%w0+4], 1; red.max.u32 [%a], %r2;";
    let (module, out) = (load(&device, &kernel(body)), device.upload(&[0u32]));
    let launch = |cooperative| {
        device.run(
            &module,
            "k",
            Geometry {
                cooperative,
                ..Geometry::new(4, 8)
            },
            &[out, 0],
        )
    };
    assert_eq!((launch(true), launch(true)), (Ok(()), Ok(())));
    assert_eq!(device.read::<u32>(out, 1), [31]);
    assert_eq!(kind(launch(false)), Some(FaultKind::IllegalAddress));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn kernels_keep_subnormals_on_a_thread_that_flushes_them() {
    let device = Standalone::default();
    let (module, out) = (
        load(
            &device,
            &kernel("ld.f32 %r0, [%a]; add.f32 %r0, %r0, %r0; st.f32 [%a], %r0;"),
        ),
        device.upload(&[3u32]),
    );
    let flush_and_run = || {
        // SAFETY: this sets what `-ffast-math` does, on a thread that computes nothing itself.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &0x9fc0u32) };
        device
            .run(&module, "k", Geometry::new(1, 1), &[out, 0])
            .unwrap();
    };
    std::thread::scope(|scope| drop(scope.spawn(flush_and_run)));
    assert_eq!(device.read::<u32>(out, 1), [6]);
}
