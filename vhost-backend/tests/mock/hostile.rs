//! Bad input from the guest.

use margay_device_abi::virtio::{
    Header, MAX_QUEUES, Run, VERSION, VQ_DOORBELL, VQ_REQUEST, op, status,
};
use margay_tests::stress;
use margay_vhost_backend::limits;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress};

use crate::vmm::{FREE, INDIRECT, NEXT, QUEUE_SIZE, REGION, WRITE};
use crate::{AT, PAGE, Rig, eventually};

const HEADER: u32 = 40;

#[test]
fn malformed_chains_are_returned_empty_and_never_run() {
    type Build = fn(u16, [u64; 3]) -> [Descriptor; 3];
    fn d(address: u64, len: u32, flags: u16, next: u16) -> Descriptor {
        Descriptor::new(address, len, flags, next)
    }
    fn chain(head: u16, [out, room, _]: [u64; 3], last: Descriptor) -> [Descriptor; 3] {
        [
            d(out, HEADER, NEXT, head + 1),
            d(room, 64, WRITE | NEXT, head + 2),
            last,
        ]
    }
    let cases: [(&str, Build); 9] = [
        ("a loop", |h, b| {
            chain(h, b, d(b[2], 64, WRITE | NEXT, h + 1))
        }),
        ("a bad index", |h, b| {
            chain(h, b, d(b[2], 64, WRITE | NEXT, 9999))
        }),
        ("readable last", |h, b| chain(h, b, d(b[2], 64, 0, 0))),
        ("past the end", |h, b| {
            chain(h, b, d(2 * REGION - 1, 2, WRITE, 0))
        }),
        ("an overflow", |h, b| chain(h, b, d(u64::MAX, 2, WRITE, 0))),
        ("a nested table", |h, b| {
            chain(h, b, d(FREE, 16, INDIRECT, 0))
        }),
        ("a table outside memory", |h, b| {
            chain(h, b, d(1 << 40, 16, INDIRECT, 0))
        }),
        ("too large", |h, b| {
            [
                d(b[0], 1 << 20, NEXT, h + 1),
                d(b[1], 64, WRITE, 0),
                d(0, 0, 0, 0),
            ]
        }),
        ("half a header", |h, b| {
            [
                d(b[0], 39, NEXT, h + 1),
                d(b[1], 64, WRITE, 0),
                d(0, 0, 0, 0),
            ]
        }),
    ];

    let rig = Rig::new();
    let mut vmm = rig.boot();
    vmm.memory
        .write_obj(d(FREE, 16, INDIRECT, 0), GuestAddress(FREE))
        .unwrap();
    let open = vmm.header(op::OPEN, 1);
    for (name, build) in cases {
        vmm.offer(VQ_REQUEST, bytemuck::bytes_of(&open), build);
        assert_eq!(vmm.collect(VQ_REQUEST), b"", "{name}");
    }
    assert_eq!(rig.host.started(), 0);

    // Layout carries no meaning: the same request, split inside its header, is fine.
    vmm.offer(
        VQ_REQUEST,
        bytemuck::bytes_of(&open),
        |h, [out, room, _]| {
            [
                d(out, 7, NEXT, h + 2),
                d(room, 64, WRITE, 0),
                d(out + 7, HEADER - 7, NEXT, h + 1),
            ]
        },
    );
    assert_eq!(vmm.response().status, status::OK);
}

#[test]
fn an_impossible_index_breaks_the_queue_until_a_reset() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    vmm.advance(VQ_REQUEST, 30000);
    vmm.ring(1, 0);
    assert_eq!(vmm.used_index(VQ_REQUEST), 4);
    vmm.stop();
    vmm.boot(2, VERSION);
    assert_eq!(vmm.open(1, b"").status, status::OK);
}

#[test]
fn only_whole_pages_of_ram_are_mapped_and_only_at_free_addresses() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    let free = AT + PAGE;
    let cases: [(u64, &[(u64, u64)]); 10] = [
        (free, &[]),
        (free, &[(FREE, PAGE), (FREE, 0)]),
        (free, &[(FREE + 1, PAGE)]),
        (free, &[(FREE, 1), (FREE, PAGE - 1)]),
        (free, &[(2 * REGION - PAGE, 2 * PAGE)]),
        (free, &[(PAGE.wrapping_neg(), 2 * PAGE)]),
        (free, &[(FREE, 1 << 63), (FREE, 1 << 63), (FREE, PAGE)]),
        (free + 1, &[(FREE, PAGE)]),
        (PAGE.wrapping_neg(), &[(FREE, 2 * PAGE)]),
        (AT - PAGE, &[(FREE, 3 * PAGE)]),
    ];
    for (address, runs) in cases {
        assert_eq!(
            vmm.map(1, address, runs),
            status::INVALID,
            "{address:#x} {runs:x?}"
        );
    }
    assert_eq!(rig.host.worker(0).record().mapped.len(), 1);
}

#[test]
fn a_client_can_name_only_what_is_its_own() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    vmm.open(2, b"");
    assert_eq!(vmm.unmap(2, AT, PAGE), status::INVALID);
    assert_eq!(vmm.open_queue(2, 0, AT), status::INVALID);
    assert_eq!(vmm.open_queue(1, 0, AT), status::INVALID);
    assert_eq!(vmm.open_queue(1, 1, AT + PAGE), status::INVALID);
    assert_eq!(vmm.open_queue(1, MAX_QUEUES, AT), status::INVALID);
    assert_eq!(vmm.open(1, b"").status, status::INVALID);
    assert_eq!(vmm.map(3, AT, &[(FREE, PAGE)]), status::INVALID);
    assert_eq!(vmm.call(vmm.header(99, 1), &[]).status, status::UNSUPPORTED);
}

#[test]
fn clients_past_the_limit_are_refused_until_one_closes() {
    let rig = Rig::new();
    let mut vmm = rig.boot();
    let limit = u32::try_from(limits::CLIENTS).unwrap();
    for client in 0..limit {
        assert_eq!(vmm.open(client, b"").status, status::OK);
    }
    assert_eq!(vmm.open(limit, b"").status, status::LIMIT);
    assert_eq!(vmm.close(0), status::OK);
    assert_eq!(vmm.open(limit, b"").status, status::OK);
}

#[test]
fn random_requests_are_all_answered_and_spare_a_bystander() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    let mut random = stress::random(0);
    let mut pick = |choices: &[u64]| choices[random.usize(..choices.len())];
    let addresses = [
        0,
        1,
        AT,
        AT,
        AT + PAGE,
        FREE,
        FREE,
        REGION - PAGE,
        PAGE.wrapping_neg(),
    ];
    let lengths = [0, 1, PAGE, PAGE, PAGE, 2 * PAGE, 1 << 63, u64::MAX];
    let mut successes = 0;
    for _ in 0..stress::length(2000, 200_000) {
        let small = [
            &[2, 2, 3, 4, 4, 4, 5, 5, 6, 7, 8, 9, 10][..],
            &[2, 3],
            &[0, 1, 2, 1024],
        ];
        let [op, client, object] = small.map(|choices| u32::try_from(pick(choices)).unwrap());
        let (address, value) = (pick(&addresses), pick(&lengths));
        let run = Run {
            address: pick(&addresses),
            len: pick(&lengths),
        };
        let header = Header {
            object,
            address,
            value,
            ..vmm.header(op, client)
        };
        let status = vmm.call(header, bytemuck::bytes_of(&run)).status;
        successes += u32::from(status == status::OK && op == op::MAP);
    }
    assert!(
        successes > 10,
        "{successes} maps are too few to have tested much"
    );
    assert_eq!(rig.host.worker(0).record().mapped, [(AT, PAGE, 0)]);
    assert_eq!(vmm.unmap(1, AT, PAGE), status::OK);
}

#[test]
fn a_flood_that_is_never_read_queues_nothing_and_the_vm_still_stops() {
    let rig = Rig::new();
    let mut vmm = rig.boot_with_client();
    let worker = rig.host.worker(0);
    let doorbell = vmm.header(op::RING, 1);
    // This takes the one buffer for events, and no other is offered.
    worker.record().bells[0].wakeup.ring();
    for _ in 0..stress::length(20_000, 10_000_000) {
        while vmm.unused(VQ_DOORBELL) >= QUEUE_SIZE / 4 {
            std::thread::yield_now();
        }
        vmm.exchange(VQ_DOORBELL, doorbell, &[]);
        worker.record().bells[0].wakeup.ring();
    }
    vmm.stop();
    assert!(worker.record().is_paused);
    vmm.start().unwrap();
    // Each kind of news was kept once, however often it came.
    let events: Vec<_> = (0..2).flat_map(|_| vmm.batch_events()).collect();
    assert!(events.len() <= 2 && events.contains(&(1, 0)), "{events:?}");
    assert_eq!(vmm.unmap(1, AT, PAGE), status::OK);
}

#[test]
fn a_kick_that_is_gone_when_it_is_read_stops_no_later_one() {
    let rig = Rig::new();
    let mut vmm = rig.boot();
    vmm.stop();
    vmm.share_one_kick();
    vmm.start().unwrap();
    for client in 1..=3 {
        assert_eq!(vmm.open(client, b"").status, status::OK);
        eventually(|| vmm.are_kicks_read().then_some(()));
    }
}
