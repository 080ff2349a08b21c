//! What can be done to a guest's machine while its clients are at work.

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use margay_tests::stress::length;
use margay_tests::{Dist, cache};

use crate::rig::{Host, Monitor, Vm, eventually, send};

/// A client that is at work until it loses its GPU, and fails if it ends in any other way.
const DOOMED: &str = "$STRESS churns || [ $? = 3 ]";
const DEVICE: &str =
    "vhost-user-blk-pci,id=margay,chardev=margay,num-queues=3,queue-size=256,disable-legacy=on";

fn kernel_files() -> String {
    cache::cache_dir().join("kernels/6.1").display().to_string()
}

/// With a balloon, virtio-mem, and the device in a slot from which it can be pulled.
fn boot_with_moving_parts(host: &Host) -> Vm {
    let slot =
        "[device \"bay\"]\n  driver = \"pcie-root-port\"\n\n[device \"margay\"]\n  bus = \"bay\"";
    let mut options = host.config_options("margay-numa.cfg", |text| {
        text.replace("[device \"margay\"]", slot)
    });
    let more = "-device virtio-balloon-pci -object memory-backend-memfd,id=more,size=1G,share=on \
        -device virtio-mem-pci,id=vmem,memdev=more,node=0";
    options.extend(more.split_whitespace().map(OsString::from));
    let mut vm = Vm::boot(host, "6.1", options);
    vm.run_as_root(&format!(
        "echo online_kernel >/sys/devices/system/memory/auto_online_blocks
         cd '{}'/tree/lib/modules/*/kernel/drivers/virtio
         busybox insmod virtio_balloon.ko; busybox insmod virtio_mem.ko",
        kernel_files()
    ));
    vm
}

/// With a bare machine, since the test guest's shared folders would be refused first.
#[test]
fn migration_is_refused_with_a_reason() {
    let host = Host::new();
    let mut qemu = Command::new(env::var_os("MARGAY_QEMU").unwrap_or("qemu-system-x86_64".into()))
        .args(["-S", "-nodefaults", "-display", "none", "-monitor", "stdio"])
        .args(host.attach_options())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let monitor = qemu.stdin.as_mut().unwrap();
    monitor.write_all(b"migrate exec:true\nquit\n").unwrap();
    let said = io::read_to_string(qemu.stdout.take().unwrap()).unwrap();
    assert!(qemu.wait().unwrap().success());
    let reason = "Migration disabled: vhost-user backend lacks";
    assert!(said.contains(reason), "{said}");
}

fn a_killed_client_writes_to_no_freed_page(vm: &mut Vm) {
    let (size, rounds) = (length(16, 1024).min(1024), length(3, 30));
    vm.run(&format!(
        "MIB={size} ROUNDS={rounds} $STRESS a_killed_client_writes_to_no_freed_page"
    ));
}

/// An endless kernel is left alone, until its VM has to stop.
fn a_stop_ends_the_workers_that_cannot_rest(host: &Host, vm: &mut Vm) {
    let script = "$STRESS runs_an_endless_kernel | {
        read ready
        $CLIENT waits_until_it_fails | { read ready; $STRESS churns <&3; cat; }; cat; } ";
    let said = vm.disturb(&format!("exec 3<&0; {script}"), |monitor| {
        sleep(Duration::from_secs(length(0, 30).into()));
        let workers = host.workers_by_age();
        assert_eq!(workers.len(), 3);
        send("STOP", &workers[1]);
        monitor.run("stop");
        eventually(|| host.workers() == workers[2..]);
        monitor.run("cont");
    });
    for case in ["runs_an_endless_kernel", "waits_until_it_fails", "churns"] {
        assert!(said.contains(&format!("ok {case}")), "{said}");
    }
}

fn inflate(monitor: &mut Monitor, mib: u32) {
    monitor.run(&format!("balloon {mib}"));
    eventually(|| monitor.hear("info balloon").contains(&format!("={mib}\\r")));
}

fn plugged_bytes(monitor: &mut Monitor) -> u64 {
    let said = monitor.hear("qom-get vmem size");
    said.replace(|c: char| !c.is_ascii_digit(), "")
        .parse()
        .unwrap()
}

/// Both give pages back to the host without a word to the backend, which are then used again.
fn memory_comes_and_goes_under_a_client(vm: &mut Vm) {
    const PLUGGED: u64 = 256 << 20;
    for _ in 0..length(1, 20) {
        vm.disturb("$STRESS churns", |monitor| {
            inflate(monitor, 2048 - length(128, 1024).min(1024));
            inflate(monitor, 2048);
        });
    }
    for _ in 0..length(1, 20) {
        vm.monitor
            .run(&format!("qom-set vmem requested-size {PLUGGED}"));
        eventually(|| plugged_bytes(&mut vm.monitor) == PLUGGED);
        // The guest prefers its highest memory, so this client's lands there.
        vm.disturb("$STRESS churns", |monitor| {
            monitor.run("qom-set vmem requested-size 0");
            eventually(|| plugged_bytes(monitor) < PLUGGED);
            sleep(Duration::from_millis(500));
            assert!(
                plugged_bytes(monitor) >= 16 << 20,
                "pinned pages were unplugged"
            );
        });
    }
}

fn the_driver_is_rebound_under_load(vm: &mut Vm) {
    let script = format!(
        "pci=$(basename $(readlink -f /sys/class/misc/margay0/device/..))
         cd /sys/bus/pci/drivers/virtio-pci
         {{ {DOOMED} && echo lost; }} | {{ read ready; echo $pci >unbind; cat; }}
         busybox rmmod margay; echo $pci >bind; busybox insmod /run/margay/margay.ko; echo ready"
    );
    for _ in 0..length(1, 100) {
        let said = vm.disturb_as_root(&script, |_| {});
        assert!(
            said.contains("lost\n") && !said.contains("ok churns"),
            "{said}"
        );
    }
}

fn the_device_is_pulled_and_put_back(host: &Host, vm: &mut Vm) {
    let said = vm.disturb(DOOMED, |monitor| {
        monitor.run("device_del margay");
        eventually(|| !monitor.hear("info pci").contains(r#"id \"margay\""#));
        eventually(|| host.workers().is_empty());
    });
    assert!(!said.contains("ok churns"), "{said}");
    vm.run_as_root("until busybox rmmod margay; do sleep 0.1; done");
    vm.run_as_root("busybox insmod /run/margay/margay.ko");
    // QEMU first tries the old connection, and reports that it has to make a new one.
    vm.monitor.hear(&format!("device_add {DEVICE},bus=bay"));
    vm.run("until [ -e /dev/margay0 ]; do sleep 0.1; done");
}

#[test]
fn under_load() {
    let host = Host::new();
    let mut vm = boot_with_moving_parts(&host);
    vm.assert_healthy();
    let idle = host.at_rest();
    the_device_is_pulled_and_put_back(&host, &mut vm);
    the_driver_is_rebound_under_load(&mut vm);
    vm.run("$STRESS odd_ranges_are_copied");
    a_killed_client_writes_to_no_freed_page(&mut vm);
    a_stop_ends_the_workers_that_cannot_rest(&host, &mut vm);
    memory_comes_and_goes_under_a_client(&mut vm);
    vm.assert_healthy();
    host.assert_back_at(idle);
}

fn restart_under_load(restart: impl Fn(&mut Vm)) {
    let host = Host::new();
    let mut vm = Vm::boot(&host, "6.1", host.attach_options());
    vm.assert_healthy();
    let idle = host.at_rest();
    for _ in 0..length(1, 100) {
        vm.run("(sleep 999 | $STRESS churns &) 2>&1 | head -n 1");
        assert_eq!(host.workers().len(), 1);
        restart(&mut vm);
        vm.guest.await_boot(None).unwrap();
        eventually(|| host.workers().is_empty());
        vm.assert_healthy();
    }
    host.assert_back_at(idle);
}

#[test]
#[ignore = "a guest is booted twice"]
fn reboots_under_load() {
    restart_under_load(|vm| vm.monitor.run("system_reset"));
}

#[test]
#[ignore = "a guest is booted twice, and decompresses its own kernel"]
fn kexecs_under_load() {
    let initramfs = Dist::find()
        .unwrap()
        .libraries()
        .join("guest/6.1/initramfs");
    let script = format!(
        "KERNEL='{}/bzImage' INITRAMFS='{}' $STRESS kexec >/tmp/said 2>&1 || ! cat /tmp/said",
        kernel_files(),
        initramfs.display()
    );
    restart_under_load(|vm| drop(vm.run_as_root(&script)));
}
