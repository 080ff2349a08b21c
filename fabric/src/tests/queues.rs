//! A relay's and a gateway's hot threads, between queues whose other ends the test holds.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use margay_control::{Bell, QueueBells, sealed_file};
use margay_wire::command::{Header, ReplyHeader};
use margay_wire::queue::{
    Consumer, MAX_FRAGMENT_LEN, Position, Producer, QUEUE_LEN, QueueMemory, ReadAhead, Rest,
};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

use super::{Dice, wires};
use crate::frame::Frame;
use crate::gateway::pump::{GatewayPump, News};
use crate::gateway::queue::{Queue, QueueMapping};
use crate::line::{Line, Pump};
use crate::link::{LinkError, Wire, sleep_on};
use crate::mailbox::mailbox;
use crate::relay::pump::{Errand, RelayPump};

/// Only a lost wake-up reaches this.
const STUCK: Duration = Duration::from_secs(60);

/// Two views of a new queue, of which the second is never unmapped.
fn queue_memory() -> (QueueMapping, QueueMemory) {
    let file = sealed_file("queue", QUEUE_LEN as u64).unwrap();
    let map = || QueueMapping::new(file.as_fd(), 0).unwrap();
    // SAFETY: the mapping is whole pages, and is leaked.
    let view = unsafe { QueueMemory::new(Box::leak(Box::new(map())).span().start()) };
    (map(), view)
}

fn twin(bell: &Bell) -> Bell {
    bell.as_fd().try_clone_to_owned().unwrap().into()
}

fn wait_for(bell: &Bell) {
    sleep_on(&mut [PollFd::new(bell, PollFlags::IN)], Some(STUCK)).unwrap();
    assert!(bell.clear(), "nobody rang");
}

/// One of a client's threads. It never polls, so every wait crosses the sleep handshakes.
struct Lane {
    producer: Producer,
    bells: QueueBells,
}

impl Lane {
    fn make_room(&mut self, len: usize) {
        while let Some(position) = self.producer.obstacle(len) {
            self.await_finish(position);
        }
    }

    fn push(&mut self, sequence: u64, flags: u16, arguments: &[u8]) -> Position {
        let header = Header {
            sequence,
            flags,
            ..Header::default()
        };
        let position = self.producer.push(&header, arguments);
        if self.producer.worker_sleeps() {
            self.bells.doorbell.ring();
        }
        position
    }

    fn await_finish(&mut self, position: Position) {
        if self.producer.worker_dozes() {
            self.bells.doorbell.ring();
        }
        self.producer.request_wakeup(position);
        while !self.producer.is_finished(position) {
            wait_for(&self.bells.wakeup);
        }
    }
}

fn relay<const QUEUES: usize>(wire: Wire) -> (RelayPump, [Lane; QUEUES]) {
    let ((postbox, mailbox), doorbell) = (mailbox().unwrap(), Bell::new().unwrap());
    let lanes = std::array::from_fn(|id| {
        let (memory, wakeup) = (queue_memory().1, Bell::new().unwrap());
        let commands = ReadAhead::new(memory);
        postbox.post(Errand::Open(
            id.try_into().unwrap(),
            commands,
            twin(&wakeup),
        ));
        let doorbell = twin(&doorbell);
        Lane {
            producer: Producer::new(memory),
            bells: QueueBells { doorbell, wakeup },
        }
    });
    let line = Line::new(Box::new(wire), None);
    (RelayPump::new(line, mailbox, doorbell), lanes)
}

/// A worker of one thread.
struct Worker {
    queues: Vec<(Consumer, Bell)>,
    doorbell: Bell,
    /// Stands for its process, and rings when it is dropped.
    death: Bell,
}

impl Worker {
    fn await_command(&mut self) {
        while self
            .queues
            .iter_mut()
            .all(|(queue, _)| queue.announce(Rest::Sleep))
        {
            wait_for(&self.doorbell);
        }
    }

    /// Serves a queue's next command, whose results are the start of its arguments.
    fn serve(&mut self, id: usize) -> Vec<u8> {
        let ((queue, wakeup), mut arguments) = (&mut self.queues[id], Vec::new());
        assert!(queue.has_command());
        if !queue.read(&mut arguments).unwrap().has(Header::DEFERRED) {
            queue.reply(
                ReplyHeader::default(),
                &arguments[..arguments.len().min(100)],
            );
        }
        if queue.finish() {
            wakeup.ring();
        }
        arguments
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.death.ring();
    }
}

fn gateway(wire: Wire, queues: u16) -> (JoinHandle<LinkError>, Worker) {
    let ((postbox, mailbox), doorbell) = (mailbox().unwrap(), Bell::new().unwrap());
    let open = |id| {
        let ((mapping, memory), wakeup) = (queue_memory(), Bell::new().unwrap());
        let bells = QueueBells {
            doorbell: twin(&doorbell),
            wakeup: twin(&wakeup),
        };
        postbox.post(News::Opened(
            id,
            Queue::new(Producer::new(memory), bells, mapping),
        ));
        (Consumer::new(memory), wakeup)
    };
    let (queues, death) = ((0..queues).map(open).collect(), Bell::new().unwrap());
    let process = twin(&death);
    let gateway = thread::spawn(move || {
        let (mut line, is_paused) = (Line::new(Box::new(wire), None), AtomicBool::new(false));
        let servers = [(); 2].map(|()| mpsc::channel().0);
        GatewayPump::new(&mut line, mailbox, servers, process.as_fd(), &is_paused).run()
    });
    let worker = Worker {
        queues,
        doorbell,
        death,
    };
    (gateway, worker)
}

fn link<const QUEUES: usize>() -> ([Lane; QUEUES], Worker) {
    let [near, far] = wires();
    let (mut pump, lanes) = relay(near);
    thread::spawn(move || pump.run());
    (lanes, gateway(far, QUEUES.try_into().unwrap()).1)
}

fn payload(sequence: u64) -> Vec<u8> {
    let mut dice = Dice(sequence.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let len = match dice.below(500) {
        0 => MAX_FRAGMENT_LEN,
        _ => dice.below(300),
    };
    vec![sequence.to_le_bytes()[0]; len]
}

/// The first queue's indices wrap around.
#[test]
fn commands_reach_the_worker_whole_and_in_their_order_across_queues() {
    const COUNTS: [u64; 3] = [70_000, 5000, 5000];
    let ((lanes, mut worker), sequence) = (link::<3>(), &Mutex::new(0));
    let client = |(mut lane, count): (Lane, u64)| {
        for round in 1..=count {
            lane.make_room(MAX_FRAGMENT_LEN);
            let (waits, mut last) = (round % 1000 < 20, sequence.lock());
            *last += 1;
            let arguments = payload(*last);
            let flags = if waits { 0 } else { Header::DEFERRED };
            let position = lane.push(*last, flags, &arguments);
            drop(last);
            if waits {
                let mut results = Vec::new();
                lane.await_finish(position);
                assert!(lane.producer.is_answered(position));
                lane.producer.take_reply(&mut results);
                assert_eq!(results, arguments[..arguments.len().min(100)]);
            }
        }
    };
    thread::scope(|scope| {
        for lane in lanes.into_iter().zip(COUNTS) {
            scope.spawn(move || client(lane));
        }
        for expected in 1..=COUNTS.iter().sum() {
            // Once any command is here, so is every earlier one.
            worker.await_command();
            let holds_it = |(queue, _): &mut (Consumer, Bell)| {
                queue.has_command() && queue.read(&mut Vec::new()).unwrap().sequence == expected
            };
            let id = worker.queues.iter_mut().position(holds_it);
            assert_eq!(
                worker.serve(id.expect("a command was overtaken")),
                payload(expected)
            );
        }
    });
}

#[test]
fn a_full_queue_crosses_unanswered_and_each_finish_comes_back_though_the_next_blocks() {
    let ([mut lane], mut worker) = link();
    for sequence in 1..=512 {
        lane.push(sequence, Header::DEFERRED, &[]);
    }
    let (backlog, deadline) = (worker.queues[0].0.backlog(), Instant::now() + STUCK);
    while !backlog.any_before(u64::MAX, |header| header.sequence == 512) {
        assert!(Instant::now() < deadline);
        thread::sleep(Duration::from_millis(1));
    }
    for position in 0..20 {
        assert!(!lane.producer.is_finished(position));
        // Now at once, and now after the gateway has gone to sleep.
        thread::sleep(Duration::from_millis(position % 2 * 5));
        worker.serve(0);
        lane.await_finish(position);
    }
}

#[test]
fn a_run_of_deferred_commands_rings_once_and_then_the_relay_sleeps() {
    let [near, _far] = wires();
    let (mut pump, [mut lane]) = relay(near);
    let mut rings = 0;
    for sequence in 1..=50 {
        lane.push(sequence, Header::DEFERRED, &[]);
        rings += usize::from(lane.bells.doorbell.clear());
        assert!(pump.step().unwrap());
        pump.rest().unwrap();
    }
    assert!(rings == 1 && lane.producer.worker_dozes());
    let mut naps = (0..1000).map(|_| {
        // The bell only cuts the last, long sleep short.
        lane.bells.doorbell.ring();
        pump.rest().unwrap();
        lane.producer.worker_dozes()
    });
    assert!(naps.any(|dozes| !dozes));
    lane.push(51, Header::DEFERRED, &[]);
    assert!(lane.bells.doorbell.clear());
}

fn send(wire: &mut Wire, frames: impl IntoIterator<Item = Frame<'static>>) {
    let mut bytes = Vec::new();
    frames
        .into_iter()
        .for_each(|frame| frame.encode(&mut bytes));
    wire.send_all(&bytes).unwrap();
}

#[test]
fn a_relay_that_overruns_a_queue_or_names_none_is_ended() {
    for (queue, count) in [(0, 513), (1, 1)] {
        let [mut near, far] = wires();
        let (gateway, _worker) = gateway(far, 1);
        let command = Frame::Command {
            queue,
            header: Header::default(),
            arguments: &[],
        };
        send(&mut near, vec![command; count]);
        assert!(matches!(gateway.join(), Ok(LinkError::Malformed(_))));
    }
}

#[test]
fn a_gateway_that_finishes_what_was_never_sent_is_ended() {
    for end in [0, 2, u64::MAX] {
        let [near, mut far] = wires();
        let (mut pump, [mut lane]) = relay(near);
        lane.push(1, 0, &[]);
        let (queue, reply) = (0, None);
        send(&mut far, [Frame::Finished { queue, end, reply }]);
        assert!(matches!(pump.run(), LinkError::Malformed(_)));
        assert!(!lane.producer.is_finished(0));
    }
}
