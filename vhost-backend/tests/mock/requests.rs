//! What a well-behaved guest can do.

use margay_device_abi::virtio::{EVENT_GONE, Header, MAGIC, VERSION, op, status};
use vhost::vhost_user::VhostUserFrontend;
use vhost::vhost_user::message::VhostUserConfigFlags;
use vm_memory::{Bytes, GuestAddress};

use crate::host::{FORBIDDEN, RUDE, SLOW};
use crate::vmm::{FREE, REGION, Vmm};
use crate::{AT, PAGE, PIN_LIMIT, Rig};

#[test]
fn the_configuration_is_an_empty_disk_with_the_magic_block_size() {
    let rig = Rig::new();
    let mut vmm = Vmm::connect(&rig.socket);
    let flags = VhostUserConfigFlags::WRITABLE;
    let (_, config) = vmm.frontend.get_config(0, 200, flags, &[0; 200]).unwrap();
    assert_eq!(config[..8], [0; 8]);
    assert_eq!(config[20..24], MAGIC.to_le_bytes());
    assert_eq!(config[34..36], [3, 0]);
}

#[test]
fn greetings_and_reasons_pass_through() {
    let rig = Rig::new();
    let mut vmm = rig.boot();
    let longest = "ab".repeat(2048);
    assert_eq!(vmm.open(1, longest.as_bytes()).text, "ba".repeat(2048));
    assert_eq!(vmm.open(2, &[0; 4097]).status, status::INVALID);
    let refusal = vmm.open(3, RUDE);
    assert_eq!(
        (refusal.status, &*refusal.text),
        (status::REFUSED, "no driver here")
    );
    assert_eq!([1, 2, 3].map(|client| vmm.close(client)), [status::OK; 3]);
}

#[test]
fn another_protocol_version_is_refused_with_both_numbers() {
    let rig = Rig::new();
    let mut vmm = Vmm::connect(&rig.socket);
    vmm.share_memory();
    vmm.boot(1, VERSION + 76);
    let refusal = vmm.open(1, b"");
    assert_eq!(refusal.status, status::VERSION);
    assert!(
        refusal
            .text
            .contains("protocol 77 and the host's backend speaks 1"),
        "{refusal:?}"
    );
    assert_eq!(vmm.close(1), status::OK);
    assert_eq!(rig.host.started(), 0);
}

#[test]
fn runs_appear_back_to_back_even_across_regions() {
    let rig = Rig::new();
    let mut vmm = rig.boot();
    for (byte, address) in (1u8..).zip([FREE + 9 * PAGE, REGION - PAGE, REGION, FREE]) {
        vmm.memory.write_obj(byte, GuestAddress(address)).unwrap();
    }
    vmm.open(1, b"");
    let runs = [
        (FREE + 9 * PAGE, PAGE),
        (REGION - PAGE, 3 * PAGE),
        (FREE, PAGE),
    ];
    assert_eq!(vmm.map(1, AT, &runs), status::OK);
    let worker = rig.host.worker(0);
    assert_eq!(
        worker.record().mapped,
        [
            (AT, PAGE, 1),
            (AT + PAGE, PAGE, 2),
            (AT + 2 * PAGE, 2 * PAGE, 3),
            (AT + 4 * PAGE, PAGE, 4)
        ]
    );
    assert_eq!(vmm.unmap(1, AT, PAGE), status::INVALID);
    assert_eq!(vmm.unmap(1, AT, 5 * PAGE), status::OK);
    assert_eq!(worker.record().mapped, []);
}

#[test]
fn a_map_that_fails_halfway_leaves_nothing() {
    let rig = Rig::new();
    let mut vmm = rig.boot();
    vmm.open(1, b"");
    assert_eq!(
        vmm.map(1, FORBIDDEN - PAGE, &[(REGION - PAGE, 2 * PAGE)]),
        status::REFUSED
    );
    assert_eq!(rig.host.worker(0).record().mapped, []);
    assert_eq!(
        vmm.map(1, FORBIDDEN - PAGE, &[(FREE, PIN_LIMIT)]),
        status::OK
    );
}

#[test]
fn the_pin_limit_covers_all_clients_and_is_refunded() {
    let rig = Rig::new();
    let mut vmm = rig.boot();
    vmm.open(1, b"");
    vmm.open(2, b"");
    assert_eq!(vmm.map(1, AT, &[(FREE, PIN_LIMIT)]), status::OK);
    assert_eq!(vmm.map(2, AT, &[(FREE, PAGE)]), status::LIMIT);
    assert_eq!(vmm.unmap(1, AT, PIN_LIMIT), status::OK);
    assert_eq!(vmm.map(2, AT, &[(FREE, PIN_LIMIT)]), status::OK);
    assert_eq!(vmm.map(1, AT, &[(FREE, PAGE)]), status::LIMIT);
    assert_eq!(vmm.close(2), status::OK);
    assert_eq!(vmm.map(1, AT, &[(FREE, PIN_LIMIT)]), status::OK);
}

#[test]
fn doorbells_and_wakeups_reach_their_own_queue_until_it_is_unmapped() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    assert_eq!(vmm.open_queue(1, 7, AT + 64), status::OK);
    let worker = rig.host.worker(0);
    let has_rung = |queue: usize| worker.record().bells[queue].doorbell.clear();
    for (client, queue) in [(1, 7), (2, 0), (1, 1)] {
        vmm.ring(client, queue);
    }
    assert_eq!([has_rung(0), has_rung(1)], [false, true]);

    worker.record().bells[1].wakeup.ring();
    assert_eq!(vmm.events(), [(1, 7)]);

    assert_eq!(vmm.unmap(1, AT, PAGE), status::OK);
    vmm.ring(1, 7);
    assert!(!has_rung(1));
}

#[test]
fn a_stalled_client_holds_up_no_other_and_can_be_closed() {
    let rig = Rig::new();
    let mut vmm = rig.boot();
    vmm.post(vmm.header(op::OPEN, 1), SLOW);
    let stalled = rig.host.worker(0);
    assert_eq!(vmm.open(2, b"olleh").text, "hello");
    assert_eq!(vmm.map(1, AT, &[(FREE, PAGE)]), status::INVALID);

    vmm.post(vmm.header(op::CLOSE, 1), &[]);
    assert_eq!(
        [vmm.response().status, vmm.response().status],
        [status::GONE, status::OK]
    );
    assert!(stalled.record().is_reaped);
    assert_eq!(vmm.map(2, AT, &[(FREE, PAGE)]), status::OK);
}

#[test]
fn a_worker_that_dies_ends_its_own_client_only() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    vmm.open(2, b"");
    rig.host.worker(0).kill();
    assert_eq!(vmm.events(), [(1, EVENT_GONE)]);
    assert_eq!(vmm.unmap(1, AT, PAGE), status::GONE);
    assert_eq!(vmm.map(2, AT, &[(FREE, PIN_LIMIT)]), status::OK);
    assert_eq!(vmm.close(1), status::OK);
}

#[test]
fn a_descriptor_outlives_its_exporter_but_not_its_epoch() {
    let rig = Rig::new();
    let mut vmm = rig.boot();
    let transfer = |vmm: &mut Vmm, op, client, object, value| {
        let response = vmm.call(
            Header {
                object,
                value,
                ..vmm.header(op, client)
            },
            &[],
        );
        (response.status, response.value)
    };
    vmm.open(1, b"");
    vmm.open(2, b"");
    assert_eq!(
        transfer(&mut vmm, op::EXPORT, 1, 5, u64::MAX).0,
        status::REFUSED
    );
    assert_eq!(transfer(&mut vmm, op::EXPORT, 1, 5, 1234).0, status::OK);
    assert_eq!(transfer(&mut vmm, op::EXPORT, 1, 5, 99).0, status::INVALID);
    assert_eq!(transfer(&mut vmm, op::EXPORT, 1, 6, 99).0, status::OK);
    vmm.close(1);
    assert_eq!(transfer(&mut vmm, op::IMPORT, 2, 5, 0), (status::OK, 1234));
    assert_eq!(transfer(&mut vmm, op::FORGET, 0, 5, 0).0, status::OK);
    assert_eq!(transfer(&mut vmm, op::IMPORT, 2, 5, 0).0, status::INVALID);

    vmm.stop();
    vmm.boot(2, VERSION);
    vmm.open(2, b"");
    assert_eq!(transfer(&mut vmm, op::IMPORT, 2, 6, 0).0, status::INVALID);
}
