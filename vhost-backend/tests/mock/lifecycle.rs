//! Pauses, reboots, and the deaths of VMMs and backends.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use margay_device_abi::virtio::{EVENT_GONE, VERSION, VQ_REQUEST, op, status};
use vm_memory::{Bytes, GuestAddress};

use crate::host::{RESTLESS, SLOW};
use crate::vmm::{FREE, Vmm};
use crate::{AT, PAGE, PIN_LIMIT, Rig, eventually};

fn virtqueue_memory(vmm: &Vmm) -> Vec<u8> {
    let mut bytes = vec![0; FREE.try_into().unwrap()];
    vmm.memory.read_slice(&mut bytes, GuestAddress(0)).unwrap();
    bytes
}

#[test]
fn a_pause_leaves_memory_alone_and_loses_nothing() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    vmm.post(vmm.header(op::OPEN, 2), SLOW);
    let (first, second) = (rig.host.worker(0), rig.host.worker(1));
    vmm.stop();
    assert!(first.record().is_paused);

    let before = virtqueue_memory(&vmm);
    second.record().is_gate_open = true;
    first.record().bells[0].wakeup.ring();
    // Longer than a heartbeat.
    assert!(!first.dies_within(Duration::from_millis(1200)));
    assert!(before == virtqueue_memory(&vmm));

    vmm.start().unwrap();
    assert_eq!(vmm.events(), [(1, 0)]);
    assert_eq!(vmm.response().text, "wols");
    assert!(!first.record().is_paused);
    assert_eq!(vmm.unmap(1, AT, PAGE), status::OK);
}

#[test]
fn a_vmm_that_skips_the_first_buffers_loses_none() {
    let rig = Rig::new();
    let mut vmm = Vmm::connect(&rig.socket);
    vmm.share_memory();
    vmm.skips_offered = true;
    // Each boot starts the request queue at the index at which the last one left it.
    for epoch in 1..4 {
        vmm.boot(epoch, VERSION);
        vmm.stop();
    }
    vmm.boot(4, VERSION);
    assert_eq!(vmm.open(1, b"").status, status::OK);
}

#[test]
fn a_worker_that_will_not_pause_is_dead_before_the_vm_stops() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    vmm.open(2, RESTLESS);
    vmm.stop();
    assert!(rig.host.worker(1).dies_within(Duration::ZERO));
    vmm.start().unwrap();
    assert_eq!(vmm.events(), [(2, EVENT_GONE)]);
    assert_eq!(vmm.unmap(1, AT, PAGE), status::OK);
}

#[test]
fn a_reboot_ends_the_old_workers_without_resuming_or_answering_them() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    for boot in 0..20 {
        vmm.post(vmm.header(op::OPEN, 2), SLOW);
        let (idle, busy) = (rig.host.worker(2 * boot), rig.host.worker(2 * boot + 1));
        vmm.stop();
        vmm.boot(vmm.epoch + 1, VERSION);
        eventually(|| (idle.record().is_reaped && busy.record().is_reaped).then_some(()));
        assert!(idle.record().is_paused);

        assert_eq!(vmm.unmap(1, AT, PAGE), status::INVALID);
        assert_eq!(vmm.open(1, b"").status, status::OK);
        assert_eq!(vmm.map(1, AT, &[(FREE, PIN_LIMIT)]), status::OK);
        assert_eq!(vmm.used_index(VQ_REQUEST), 4);
    }
}

#[test]
fn when_the_vmm_goes_its_workers_go_and_the_next_is_served() {
    let rig = Rig::new();
    drop(rig.boot_with_client());
    UnixStream::connect(&rig.socket)
        .unwrap()
        .write_all(&[1, 0, 0])
        .unwrap();
    UnixStream::connect(&rig.socket)
        .unwrap()
        .write_all(&[0xff; 64])
        .unwrap();
    let mut unshared = Vmm::connect(&rig.socket);
    assert!(unshared.start().is_err());

    let _next = rig.boot_with_client();
    assert!(rig.host.worker(0).record().is_reaped);
}

#[test]
fn stopping_the_backend_ends_its_workers() {
    let rig = Rig::new();
    let _vmm = rig.boot_with_client();
    let worker = rig.host.worker(0);
    drop(rig);
    assert!(worker.record().is_reaped);
}

#[test]
fn a_new_backend_runs_nothing_of_the_old_epoch_and_says_so() {
    let old = Rig::new();
    let mut vmm = old.boot();
    let instance = vmm.batch().instance;
    assert_eq!(vmm.batch().instance, instance, "the heartbeat");
    vmm.post(vmm.header(op::OPEN, 1), SLOW);
    old.host.worker(0);
    drop(old);

    let new = Rig::new();
    vmm.reconnect(&new.socket);
    eventually(|| (vmm.batch().instance == 0).then_some(()));
    assert_eq!((vmm.used_index(VQ_REQUEST), new.host.started()), (1, 0));

    vmm.stop();
    vmm.boot(2, VERSION);
    assert!(![0, instance].contains(&vmm.batch().instance));
    assert_eq!(vmm.open(1, b"").status, status::OK);
}
