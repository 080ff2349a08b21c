//! What can happen to a working guest.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use margay_tests::stress::length;

use crate::rig::{Host, Vm, eventually, send};

const GONE: &str = "the worker, the backend or the device is gone";

/// The doorbells of the client that ended last, from its start to its end.
fn last_doorbells(host: &Host) -> u32 {
    eventually(|| host.workers().is_empty());
    let log = host.log();
    let (before, _) = log.rsplit_once(" doorbells").unwrap();
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

fn launches_are_batched_and_none_is_left_waiting(host: &Host, vm: &mut Vm) {
    vm.run("$CLIENT launches_ten_thousand");
    let doorbells = last_doorbells(host);
    println!("10,000 launches and start-up rang {doorbells} doorbells");
    assert!(doorbells < 100);
    vm.run("$CLIENT a_lone_launch_needs_no_further_call");
    assert!(last_doorbells(host) > 0, "the worker never slept");
}

fn a_pause_loses_nothing(host: &Host, vm: &mut Vm, pause: Duration) {
    vm.disturb("$CLIENT loses_nothing", |monitor| {
        for pause in [Duration::ZERO, Duration::ZERO, pause] {
            monitor.run("stop");
            let status = fs::read_to_string(format!("/proc/{}/status", host.workers()[0])).unwrap();
            assert!(status.contains("T (stopped)"), "{status}");
            sleep(pause);
            monitor.run("cont");
            sleep(Duration::from_millis(200));
        }
    });
}

fn a_killed_worker_fails_its_waiter(host: &Host, vm: &mut Vm) {
    let said = vm.disturb("$CLIENT waits_until_it_fails", |_| {
        send("KILL", &host.workers()[0]);
    });
    assert!(said.contains(GONE), "{said}");
    vm.assert_healthy();
}

/// With `at_once`, the new backend finds the old epoch still running.
fn a_killed_backend_fails_its_waiter(host: &mut Host, vm: &mut Vm, at_once: bool) {
    let said = vm.disturb("$CLIENT waits_until_it_fails", |_| {
        let worker = format!("/proc/{}/exe", host.workers()[0]);
        host.kill_backend();
        eventually(|| fs::read_link(&worker).is_err());
        if at_once {
            host.restart_backend();
        }
    });
    assert!(said.contains(GONE), "{said}");
    if !at_once {
        host.restart_backend();
    }
    eventually(|| host.log().contains("a VMM has connected"));
    vm.assert_healthy();
}

/// The guest boots with the block driver first. This has ours go first, in both of its roles: with
/// the device already there, and with the device arriving later.
fn the_modules_load_in_any_order(vm: &mut Vm) {
    let script = "
        pci=$(basename $(readlink -f /sys/class/misc/margay0/device/..))
        bus=/sys/bus/pci/drivers/virtio-pci
        busybox rmmod margay virtio_blk
        echo $pci >$bus/unbind; echo $pci >$bus/bind
        $CLIENT works || true
        busybox insmod /run/margay/margay.ko
        busybox insmod /run/margay/virtio_blk.ko
        $CLIENT works

        $CLIENT waits_until_it_fails | {
            read ready
            busybox rmmod margay && exit 1
            echo $pci >$bus/unbind
            cat
        }
        $CLIENT works || true
        echo $pci >$bus/bind";
    let said = vm.run_as_root(script);
    for expected in [
        "modprobe margay",
        "ok works",
        "ok waits_until_it_fails",
        "margay attach",
    ] {
        assert!(said.contains(expected), "{expected}: {said}");
    }
    vm.assert_healthy();
}

fn leave_a_client_running(host: &Host, vm: &mut Vm) {
    vm.run("($CLIENT idles & echo $! >/tmp/idler) | head -n 1");
    assert_eq!(host.workers().len(), 1);
}

/// While the backend is frozen, a worker lives on and could still write to its client's pages.
fn pages_stay_pinned_until_the_host_lets_go(host: &Host, vm: &mut Vm) {
    const PINNED: &str = "cat /sys/class/misc/margay0/pinned_bytes";
    const TIMEOUT: &str = "/sys/module/margay/parameters/timeout";
    leave_a_client_running(host, vm);
    let before = vm.run_as_root(&format!("echo 600 >{TIMEOUT}; {PINNED}"));
    assert_ne!(before, "0\n");

    send("STOP", host.backend.id());
    // One waits for the worker's greeting, and must be killable all the same.
    vm.run("! timeout -sKILL 1 $CLIENT works");
    let kill = "kill -KILL $(cat /tmp/idler); while [ -e /proc/$(cat /tmp/idler)/exe ]; do :; done";
    assert_eq!(vm.run(&format!("{kill}; sleep 1; {PINNED}")), before);
    send("CONT", host.backend.id());

    vm.assert_healthy();
    eventually(|| host.workers().is_empty());
    vm.run_as_root(&format!("echo 4 >{TIMEOUT}"));
}

#[test]
fn on_linux_6_1() {
    let mut host = Host::new();
    let mut vm = Vm::boot(&host, "6.1", host.attach_options());
    vm.assert_healthy();
    vm.run("$MODULE");
    launches_are_batched_and_none_is_left_waiting(&host, &mut vm);
    // For longer than the guest waits for a silent backend.
    a_pause_loses_nothing(&host, &mut vm, Duration::from_secs(length(6, 60).into()));
    a_killed_worker_fails_its_waiter(&host, &mut vm);
    pages_stay_pinned_until_the_host_lets_go(&host, &mut vm);
    a_killed_backend_fails_its_waiter(&mut host, &mut vm, false);
    the_modules_load_in_any_order(&mut vm);
}

#[test]
fn on_linux_6_12_with_two_numa_nodes() {
    let mut host = Host::new();
    let mut vm = Vm::boot(
        &host,
        "6.12",
        host.config_options("margay-numa.cfg", |text| text),
    );
    vm.assert_healthy();
    vm.run("$MODULE");
    // More regions than the basic memory table holds, arriving under a running client.
    vm.disturb("$CLIENT loses_nothing", |monitor| {
        for dimm in 0..10 {
            monitor.run(&format!(
                "object_add memory-backend-memfd,id=m{dimm},size=128M,share=on"
            ));
            monitor.run(&format!("device_add pc-dimm,memdev=m{dimm}"));
        }
    });
    a_killed_backend_fails_its_waiter(&mut host, &mut vm, true);
    the_modules_load_in_any_order(&mut vm);
}

#[test]
fn a_reboot_and_the_vmms_exit_leave_nothing_behind() {
    let host = Host::new();
    let idle = host.holdings();
    let mut vm = Vm::boot(&host, "6.1", host.config_options("margay.cfg", |text| text));
    leave_a_client_running(&host, &mut vm);
    vm.monitor.run("system_reset");
    vm.guest.await_boot(None).unwrap();
    eventually(|| host.workers().is_empty());
    vm.assert_healthy();

    leave_a_client_running(&host, &mut vm);
    drop(vm);
    eventually(|| host.workers().is_empty() && host.holdings() == idle);
}
