//! A client that sends whatever it is told to.

use std::os::fd::AsFd;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::time::Duration;

use margay_abi::{Context, Result as CudaResult, Stream};
use margay_control::{Control, Extent, QueueBells};
use margay_node::{Applicant, GpuSpec, Installation, Node, Origin, Tenant, Worker};
use margay_tests::{Dist, Result};
use margay_wire::calls::{self, Call};
use margay_wire::codec::{Message, Reader};
use margay_wire::command::{Header, ReplyHeader};
use margay_wire::handshake::{Answer, Hello};
use margay_wire::queue::{Position, Producer, QUEUE_LEN, QueueMemory};
use margay_wire::window::Window;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// Only a hang reaches this.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Values back to back, as a call's arguments.
macro_rules! arguments {
    ($($value:expr),*) => { &[$(bytemuck::bytes_of(&$value)),*].concat() };
}
pub(crate) use arguments;

pub fn node() -> Result<Node> {
    crate::log::capture();
    Ok(Node::with_installation(Installation::of(Dist::find()?.margay()), &[GpuSpec::Cpu]).unwrap())
}

pub fn window() -> Window {
    Window::candidates().next().unwrap()
}

pub fn hello() -> Vec<u8> {
    let hello = Hello {
        window: window(),
        visible_devices: None,
        seat: None,
        process: 0,
        features: 0,
    };
    hello.to_bytes()
}

pub fn await_end(worker: &Worker) {
    let ended = poll(
        &mut [PollFd::new(worker, PollFlags::IN)],
        Some(&PATIENCE.try_into().unwrap()),
    );
    assert_eq!(ended, Ok(1), "the worker goes on");
}

/// A tenant with a name, and so an allowance of log lines, of its own.
pub fn stranger(node: &Node) -> Tenant {
    static ADMITTED: AtomicU32 = AtomicU32::new(0);
    let name = format!("tenant-{}", ADMITTED.fetch_add(1, Ordering::Relaxed));
    node.admit(Applicant::new(&name, Origin::Run)).unwrap()
}

/// What came of a command.
pub enum Fate {
    Reply(ReplyHeader, Vec<u8>),
    /// The worker has ended.
    Gone,
    Silence,
}

pub struct RawClient {
    pub worker: Worker,
    pub control: Control,
    pub producer: Producer,
    pub bells: QueueBells,
    pub context: Context,
    pub queue: Queue,
}

/// The bytes of a queue, which are unmapped on drop.
pub struct Queue(&'static [AtomicU8]);

impl Queue {
    pub fn bytes(&self) -> &[AtomicU8] {
        self.0
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the producer, its only other user, is dropped with it.
        unsafe { munmap(self.0.as_ptr().cast_mut().cast(), self.0.len()) }.unwrap();
    }
}

impl RawClient {
    /// A client with a current context. Its queue is at the start of the window, and a page follows.
    pub fn new(tenant: &Tenant) -> Self {
        let (worker, control) = tenant.start_worker().unwrap();
        Self::of(worker, control)
    }

    /// Likewise, of any process that acts as a worker.
    pub fn of(worker: Worker, control: Control) -> Self {
        let answer = control.hello(&hello()).unwrap();
        assert_eq!(
            Answer::decode(&mut Reader::new(&answer)),
            Ok(Answer::Welcome)
        );
        let (file, len) = (
            memfd_create(c"queue", MemfdFlags::CLOEXEC).unwrap(),
            QUEUE_LEN as u64 + 4096,
        );
        ftruncate(&file, len).unwrap();
        // SAFETY: the mapping is new, and is unmapped only when the client is dropped.
        let (memory, queue) = unsafe {
            let start = mmap(
                null_mut(),
                QUEUE_LEN,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                &file,
                0,
            );
            let start = NonNull::new(start.unwrap().cast()).unwrap();
            (
                QueueMemory::new(start),
                std::slice::from_raw_parts(start.as_ptr().cast(), QUEUE_LEN),
            )
        };
        let producer = Producer::new(memory);
        control
            .map(
                window().host().start,
                file.as_fd(),
                &[Extent { offset: 0, len }],
            )
            .unwrap();
        let bells = control.open_queue(window().host().start).unwrap();
        let mut client = Self {
            worker,
            control,
            producer,
            bells,
            context: Context::NULL,
            queue: Queue(queue),
        };
        client.call(calls::margayInit, arguments![0_u32]).unwrap();
        client.context = client
            .ask(calls::cuDevicePrimaryCtxRetain, arguments![1_u8, 0_i32])
            .unwrap();
        client
    }

    pub fn send(&mut self, call: u16, arguments: &[u8]) -> Position {
        assert_eq!(self.producer.obstacle(arguments.len()), None);
        let header = Header {
            call,
            context: self.context,
            ..Header::default()
        };
        let position = self.producer.push(&header, arguments);
        self.bells.doorbell.ring();
        position
    }

    pub fn await_answer(&mut self, position: Position, patience: Duration) -> Fate {
        self.producer.request_wakeup(position);
        while !self.producer.is_answered(position) {
            let mut watched = [
                PollFd::new(&self.bells.wakeup, PollFlags::IN),
                PollFd::new(&self.worker, PollFlags::IN),
            ];
            if poll(&mut watched, Some(&patience.try_into().unwrap())) == Ok(0) {
                return Fate::Silence;
            }
            if !self.bells.wakeup.clear() {
                return Fate::Gone;
            }
        }
        let mut results = Vec::new();
        Fate::Reply(self.producer.take_reply(&mut results), results)
    }

    /// The reply, or none if the worker ends instead.
    pub fn receive(&mut self, position: Position) -> Option<(ReplyHeader, Vec<u8>)> {
        match self.await_answer(position, PATIENCE) {
            Fate::Reply(reply, results) => Some((reply, results)),
            Fate::Gone => None,
            Fate::Silence => panic!("the worker hangs"),
        }
    }

    pub fn call(&mut self, call: Call, arguments: &[u8]) -> CudaResult<Vec<u8>> {
        let position = self.send(call.number, arguments);
        let (reply, results) = self.receive(position).expect("the worker has ended");
        reply.status.ok().map(|()| results)
    }

    /// Makes a call that returns one value.
    pub fn ask<T: bytemuck::Pod>(&mut self, call: Call, arguments: &[u8]) -> CudaResult<T> {
        self.call(call, arguments)
            .map(|results| bytemuck::pod_read_unaligned(&results))
    }

    pub fn allocate(&mut self) -> u64 {
        self.ask(calls::cuMemAlloc_v2, arguments![1_u8, 4096_usize])
            .unwrap()
    }
}

/// A client that has left something on the device.
pub struct Bystander(RawClient, u64);

impl Bystander {
    pub fn new(node: &Node) -> Self {
        Self::among(&stranger(node))
    }

    pub fn among(tenant: &Tenant) -> Self {
        let mut client = RawClient::new(tenant);
        let address = client.allocate();
        let upload = arguments![address, 4_usize, *b"kept", 4_usize, Stream::LEGACY, 1_u32];
        client.call(calls::margayUpload, upload).unwrap();
        Self(client, address)
    }

    #[track_caller]
    pub fn assert_unharmed(&mut self) {
        let download = arguments![4_usize, self.1, Stream::LEGACY, 1_u32];
        assert_eq!(self.0.ask(calls::margayDownload, download), Ok(*b"kept"));
    }
}
