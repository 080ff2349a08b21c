//! Seeded fuzzing of the virtqueues.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use margay_device_abi::virtio::{Header, Run, VERSION, VQ_COUNT, VQ_REQUEST, op, status};
use margay_tests::stress;
use vm_memory::{Bytes, GuestAddress};

use crate::vmm::{AVAILABLE, BUFFERS, FREE, QUEUE_SIZE, USED};
use crate::{AT, PAGE, Rig, eventually};

/// The start and length of a queue's descriptors, its two rings, and its first message.
const TARGETS: [(u64, u64); 5] = [
    (0, 16 * QUEUE_SIZE as u64),
    (0, 64),
    (AVAILABLE, 6 + 2 * QUEUE_SIZE as u64),
    (USED, 8),
    (BUFFERS, 64),
];

/// While honest messages flow on all three queues, another thread rewrites what the backend is
/// reading. It must go on answering the VMM, and after a reset hold nothing and work as before.
#[test]
fn no_state_of_the_virtqueues_outlasts_a_reset() {
    let rig = Rig::new();
    let mut vmm = rig.boot();
    let (mut random, mut broken, mut answered) = (stress::random(1), 0, 0);
    let rounds = stress::length(150, 20_000);
    for epoch in (2..).take(rounds as usize) {
        assert_eq!(vmm.open(1, b"olleh").text, "hello");
        let (memory, is_over) = (vmm.memory.clone(), AtomicBool::new(false));
        let mut scribbler = random.fork();
        let (start, len) = random.choice(TARGETS).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    let queue = scribbler.u64(..VQ_COUNT as u64) << 20;
                    let at = GuestAddress(queue + start + scribbler.u64(..len));
                    let byte = [0, 1, 2, 4, 0xff, scribbler.u8(..)][scribbler.usize(..6)];
                    memory.write_obj(byte, at).unwrap();
                    thread::sleep(Duration::from_micros(10));
                }
            });
            for _ in 0..40 {
                let header = Header {
                    object: random.u32(..3),
                    address: AT + random.u64(..3) * PAGE,
                    value: PAGE,
                    ..vmm.header(random.u32(op::CLOSE..=op::LISTEN), 1)
                };
                let run = Run {
                    address: FREE,
                    len: PAGE,
                };
                let queue = random.usize(..VQ_COUNT + 2) % VQ_COUNT;
                vmm.exchange(queue, header, bytemuck::bytes_of(&run));
                thread::sleep(Duration::from_micros(50));
            }
            is_over.store(true, Ordering::Relaxed);
        });
        vmm.stop();
        match vmm.unused(VQ_REQUEST) {
            0 => answered += 1,
            _ => broken += 1,
        }
        vmm.boot(epoch, VERSION);
        eventually(|| vmm.are_kicks_read().then_some(()));
        for index in 0..rig.host.started() {
            eventually(|| rig.host.worker(index).record().is_reaped.then_some(()));
        }
        rig.host.forget_workers();
    }
    assert_eq!(vmm.open(1, b"").status, status::OK);
    println!("of {rounds} rounds, {answered} left no request unanswered");
    assert!(
        answered > 0 && broken > 0,
        "the damage is too much or too little"
    );
}
