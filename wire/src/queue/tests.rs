use std::ptr::NonNull;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::layout::{self, Descriptor};
use super::*;
use crate::codec::Malformed;
use crate::command::{Header, ReplyHeader};

fn queue() -> (&'static GuestMemoryMmap, QueueMemory, Producer, Consumer) {
    let ram: &GuestMemoryMmap = Box::leak(Box::new(
        GuestMemoryMmap::from_ranges(&[(GuestAddress(0), QUEUE_LEN)]).unwrap(),
    ));
    let start = NonNull::new(ram.get_host_address(GuestAddress(0)).unwrap()).unwrap();
    // SAFETY: the mapping is leaked, so it lasts.
    let memory = unsafe { QueueMemory::new(start) };
    (ram, memory, Producer::new(memory), Consumer::new(memory))
}

fn header(sequence: u64, flags: u16) -> Header {
    Header {
        sequence,
        flags,
        ..Header::default()
    }
}

#[test]
fn an_independent_virtqueue_implementation_reads_the_rings() {
    let (ram, _, mut producer, _) = queue();
    let mut device = Queue::new(layout::SIZE.try_into().unwrap()).unwrap();
    device
        .try_set_desc_table_address(GuestAddress(layout::DESCRIPTORS as u64))
        .unwrap();
    device
        .try_set_avail_ring_address(GuestAddress(layout::AVAILABLE as u64))
        .unwrap();
    device
        .try_set_used_ring_address(GuestAddress(layout::USED as u64))
        .unwrap();
    device.set_event_idx(true);
    device.set_ready(true);
    for round in 0..2000_u32 {
        device.enable_notification(ram).unwrap();
        assert_eq!(producer.obstacle(4), None);
        let position = producer.push(&header(1, 0), &round.to_le_bytes());
        assert!(producer.worker_sleeps() && !producer.is_finished(position));
        let mut chain = device.pop_descriptor_chain(ram).unwrap();
        let arguments = chain.next().unwrap().addr().0 + size_of::<Header>() as u64;
        assert_eq!(ram.read_obj::<u32>(GuestAddress(arguments)).unwrap(), round);
        device.add_used(ram, chain.head_index(), 0).unwrap();
        assert!(producer.is_finished(position));
    }
}

/// Neither side polls here, so every command crosses the sleep handshake, past index wraparound.
#[test]
fn no_wakeup_or_byte_is_lost() {
    const COMMANDS: u64 = 70_000;
    const STUCK: Duration = Duration::from_secs(60);
    let payload = |n: u64| {
        let len = if n.is_multiple_of(997) {
            MAX_FRAGMENT_LEN
        } else {
            usize::try_from(n * 31 % 700).unwrap()
        };
        vec![n.to_le_bytes()[0]; len]
    };
    let (_, _, mut producer, mut consumer) = queue();
    let (ring, doorbell) = mpsc::channel();
    let (wake, wakeup) = mpsc::channel();
    let worker = thread::spawn(move || {
        for n in 0..COMMANDS {
            while !consumer.has_command() && consumer.announce(Rest::Sleep) {
                doorbell.recv_timeout(STUCK).unwrap();
            }
            let mut arguments = Vec::new();
            let header = consumer.read(&mut arguments).unwrap();
            assert_eq!((header.sequence, arguments), (n, payload(n)));
            if !header.has(Header::DEFERRED) {
                consumer.reply(ReplyHeader::default(), &n.to_le_bytes());
            }
            if consumer.finish() {
                wake.send(()).unwrap();
            }
        }
        doorbell
    });
    let await_finish = |producer: &mut Producer, position| {
        producer.request_wakeup(position);
        while !producer.is_finished(position) {
            wakeup.recv_timeout(STUCK).unwrap();
        }
    };
    for n in 0..COMMANDS {
        let (arguments, waits) = (payload(n), n % 4000 < 20);
        while let Some(position) = producer.obstacle(arguments.len()) {
            await_finish(&mut producer, position);
        }
        let position = producer.push(
            &header(n, if waits { 0 } else { Header::DEFERRED }),
            &arguments,
        );
        if producer.worker_sleeps() {
            ring.send(()).unwrap();
        }
        if waits {
            await_finish(&mut producer, position);
            let mut results = Vec::new();
            assert!(producer.is_answered(position));
            producer.take_reply(&mut results);
            assert_eq!(results, n.to_le_bytes());
        }
    }
    worker.join().unwrap();
}

#[test]
fn a_descriptor_can_name_only_the_arena() {
    for (offset, len, flags) in [
        (0, 64, 0),
        (QUEUE_LEN - 64, 65, 0),
        (usize::MAX - 63, 128, 0),
        (layout::ARENA, u32::MAX, 0),
        (layout::ARENA, 3, 0),
        (layout::ARENA + 1, 64, 0),
        (layout::ARENA, 64, 1),
    ] {
        let (_, memory, mut producer, mut consumer) = queue();
        producer.push(&header(1, 0), &[]);
        memory.write(
            layout::DESCRIPTORS,
            Descriptor {
                offset,
                len,
                flags,
                next: 0,
            },
        );
        assert!(consumer.has_command());
        assert_eq!(
            consumer.read(&mut Vec::new()),
            Err(Malformed::Impossible("descriptor"))
        );
    }
}

#[test]
fn an_index_that_jumps_is_refused() {
    let (_, memory, _, mut consumer) = queue();
    memory.write(layout::AVAILABLE_INDEX, 513_u16);
    assert!(consumer.has_command());
    assert_eq!(
        consumer.read(&mut Vec::new()),
        Err(Malformed::Impossible("available index"))
    );
}

#[test]
fn a_backlog_holds_only_earlier_unfinished_deferred_commands() {
    let (_, _, mut producer, mut consumer) = queue();
    producer.push(&header(3, Header::DEFERRED), &[]);
    producer.push(&header(5, 0), &[]);
    let backlog = consumer.backlog();
    assert!(backlog.any_before(4, |_| true));
    assert!(
        !backlog.any_before(2, |_| true) && !backlog.any_before(9, |header| header.sequence == 5)
    );
    consumer.finish();
    assert!(!backlog.any_before(9, |_| true));
}
