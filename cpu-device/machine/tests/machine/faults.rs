//! Kernels that go wrong, and launches that are refused.

use std::sync::atomic::Ordering;
use std::time::Duration;

use margay_ptx_machine::FaultKind::{self, *};
use margay_ptx_machine::{Dim3, Fault, Geometry, InvalidLaunch, LaunchError, Standalone, limits};

use crate::{kernel, load, run};

fn fault(result: Result<(), LaunchError>) -> Fault {
    match result {
        Err(LaunchError::Fault(fault)) => *fault,
        other => panic!("expected a fault, got {other:?}"),
    }
}

#[test]
fn a_stray_store_names_kernel_block_thread_and_address() {
    let device = Standalone::default();
    let buffer = device.upload(&[0u32; 300]);
    let body = "mov.u32 %r0, %ctaid.y; mad.lo.u32 %r0, %r0, 256, %t;\n mad.wide.u32 %w0, %r0, 4, %a;\n st.u32 [%w0], 1;";
    let result = device.run(
        &load(&device, &kernel(body)),
        "k",
        Geometry::new([1, 2, 1], 256),
        &[buffer, 0],
    );
    let message = fault(result).to_string();
    let address = buffer + 1200;
    assert_eq!(
        message,
        format!(
            "illegal address at {address:#x} in kernel k, block (0,1,0), thread (44,0,0), PTX line 6"
        )
    );
}

#[test]
fn every_pattern_of_addresses_is_checked_at_both_ends() {
    let patterns = [
        ("mad.wide.u32 %w0, %t, 4, %a;", 256 * 4),
        (
            "mad.wide.s32 %w0, %t, -4, %a; add.u64 %w0, %w0, 1020;",
            256 * 4,
        ),
        (
            "xor.b32 %r0, %t, 85; mad.wide.u32 %w0, %r0, 4, %a;",
            256 * 4,
        ),
        ("shr.u32 %r0, %t, 3; mad.wide.u32 %w0, %r0, 4, %a;", 32 * 4),
        ("mov.u64 %w0, %a;", 4),
    ];
    for (pattern, bytes) in patterns {
        for access in [
            "ld.u32 %r1, [%w0];",
            "st.u32 [%w0], %t;",
            "red.add.u32 [%w0], 1;",
        ] {
            let (device, body) = (Standalone::default(), format!("{pattern} {access}"));
            let buffer = device.upload(&vec![0u8; bytes]);
            let at = |start| run(&device, &body, 256, [start, 0]);
            assert_eq!(at(buffer), Ok(()), "{body}");
            assert_eq!(fault(at(buffer - 4)).address, Some(buffer - 4), "{body}");
            assert_eq!(
                fault(at(buffer + 4)).address,
                Some(buffer + bytes as u64),
                "{body}"
            );
            assert_eq!(fault(at(buffer + 2)).kind, MisalignedAddress, "{body}");
        }
    }
}

#[test]
fn each_misdeed_has_its_kind() {
    let cases: [(&str, FaultKind); 15] = [
        ("ld.u32 %r0, [0];", IllegalAddress),
        ("ld.v4.u32 {%r0, %r1, %r2, %r3}, [%a+8];", MisalignedAddress),
        (
            ".shared .u32 s[4]; st.shared.u32 [s+16], 0;",
            IllegalAddress,
        ),
        (
            ".shared .u32 s[4]; ld.shared.u32 %r0, [s-4];",
            IllegalAddress,
        ),
        (
            ".shared .u32 s; cvta.shared.u64 %w0, s; ld.global.u32 %r0, [%w0];",
            IllegalAddress,
        ),
        (".local .u64 l; st.local.u32 [l+8], 0;", IllegalAddress),
        (
            ".const .u32 c; cvta.const.u64 %w0, c; st.u32 [%w0], 0;",
            IllegalAddress,
        ),
        ("mov.u64 %w0, b; ld.param.u64 %w0, [%w0+8];", IllegalAddress),
        (
            "tex.1d.v4.u32.s32 {%r0, %r1, %r2, %r3}, [%a, {%t}];",
            IllegalAddress,
        ),
        ("trap;", Trap),
        ("f: .callprototype _ (); call %a, (), f;", InvalidPc),
        (
            "list: .branchtargets A; brx.idx %t, list; A: ret;",
            InvalidPc,
        ),
        ("bar.sync 16;", IllegalInstruction),
        ("mbarrier.init.b64 [%a], 1;", InvalidAddressSpace),
        ("shr.u32 %r0, %t, 5; bar.sync %r0;", Deadlock),
    ];
    for (body, kind) in cases {
        let device = Standalone::default();
        assert_eq!(
            fault(run(&device, body, 64, [device.upload(&[0u8; 64]), 0])).kind,
            kind,
            "{body}"
        );
    }
}

#[test]
fn endless_recursion_overflows_the_stack() {
    let device = Standalone::default();
    let module = load(
        &device,
        &format!(".func f() {{ call f; }} {}", kernel("call f;")),
    );
    assert_eq!(
        fault(device.run(&module, "k", Geometry::new(4, 64), &[0, 0])).kind,
        StackOverflow
    );
}

#[test]
fn a_fault_in_one_block_ends_the_endless_others() {
    let device = Standalone::default();
    let body = "mov.u32 %r0, %ctaid.x; setp.eq.u32 %p0, %r0, 1; @%p0 trap; AGAIN: bra AGAIN;";
    let result = device.run(
        &load(&device, &kernel(body)),
        "k",
        Geometry::new(2, 32),
        &[0, 0],
    );
    assert_eq!(fault(result).block, Dim3::new(1, 0, 0));
}

#[test]
fn an_endless_kernel_can_be_cancelled_and_does_not_hold_up_another() {
    for endless in [
        "L: bra L;",
        "L: bar.sync 0; bra L;",
        "list: .branchtargets L; L: brx.idx 0, list;",
    ] {
        let device = Standalone::default();
        let module = load(&device, &kernel(endless));
        std::thread::scope(|scope| {
            let spinning =
                scope.spawn(|| device.run(&module, "k", Geometry::new(1000, 512), &[0, 0]));
            std::thread::sleep(Duration::from_millis(20));
            let other = load(&device, &kernel(""));
            assert_eq!(
                device.run(&other, "k", Geometry::new(1000, 512), &[0, 0]),
                Ok(())
            );
            device.cancel.store(true, Ordering::Relaxed);
            assert_eq!(spinning.join().unwrap(), Err(LaunchError::Cancelled));
        });
    }
}

#[test]
fn a_kernel_can_wait_for_one_that_another_thread_launches() {
    let device = Standalone::default();
    let flag = device.upload(&[0u32]);
    let wait = "L: ld.volatile.u32 %r0, [%a]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L; st.u32 [%a], 2;";
    std::thread::scope(|scope| {
        scope.spawn(|| run(&device, wait, 1, [flag, 0]).unwrap());
        run(&device, "st.volatile.u32 [%a], 1;", 1, [flag, 0]).unwrap();
    });
    assert_eq!(device.read::<u32>(flag, 1), [2]);
}

#[test]
fn shapes_beyond_the_limits_are_refused() {
    let device = Standalone::default();
    let module = load(
        &device,
        ".entry k() .maxntid 128 { } .entry exact() .reqntid 8, 2 { }",
    );
    let refusal = |name, geometry| match device.run(&module, name, geometry, &[]) {
        Err(LaunchError::Invalid(why)) => why,
        other => panic!("expected a refusal, got {other:?}"),
    };
    assert!(matches!(
        refusal("k", Geometry::new(0, 1)),
        InvalidLaunch::Grid(_)
    ));
    assert!(matches!(
        refusal("k", Geometry::new([1, 65536, 1], 1)),
        InvalidLaunch::Grid(_)
    ));
    assert!(matches!(
        refusal("k", Geometry::new(1, 129)),
        InvalidLaunch::Block(_)
    ));
    assert!(matches!(
        refusal("exact", Geometry::new(1, 16)),
        InvalidLaunch::Block(_)
    ));
    let greedy = Geometry {
        dynamic_shared_bytes: u32::MAX,
        ..Geometry::new(1, 1)
    };
    assert!(matches!(
        refusal("k", greedy),
        InvalidLaunch::SharedMemory(_)
    ));
    let resident = limits::resident_blocks(128, 0) * limits::multiprocessors();
    let cooperative = |blocks: u32| Geometry {
        cooperative: true,
        ..Geometry::new(blocks, 128)
    };
    assert_eq!(device.run(&module, "k", cooperative(resident), &[]), Ok(()));
    assert!(matches!(
        refusal("k", cooperative(resident + 1)),
        InvalidLaunch::CooperativeTooLarge { .. }
    ));
}
