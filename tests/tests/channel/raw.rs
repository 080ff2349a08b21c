//! A client that sends whatever it is told to.

use std::os::fd::AsFd;
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use margay_abi::{Context, Result as CudaResult};
use margay_control::{Control, Extent, QueueBells};
use margay_node::{GpuSpec, Installation, Node, Tenant, Worker};
use margay_tests::{Dist, Result};
use margay_wire::calls::{self, Call};
use margay_wire::codec::{Message, Reader};
use margay_wire::command::{Header, ReplyHeader};
use margay_wire::handshake::{Answer, Hello};
use margay_wire::queue::{Position, Producer, QUEUE_LEN, QueueMemory};
use margay_wire::window::Window;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap};

/// Only a hang reaches this.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Values back to back, as a call's arguments.
macro_rules! arguments {
    ($($value:expr),*) => { &[$(bytemuck::bytes_of(&$value)),*].concat() };
}
pub(crate) use arguments;

pub fn node() -> Result<Node> {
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

/// Waits for a worker to end, and returns its exit status, or none if a signal ended it.
pub fn exit_status(worker: &Worker) -> Option<i32> {
    await_end(worker);
    worker.exit_code()
}

pub struct RawClient {
    pub worker: Worker,
    pub control: Control,
    pub producer: Producer,
    bells: QueueBells,
    context: Context,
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
        // SAFETY: the mapping is new, and is never unmapped.
        let memory = unsafe {
            let start = mmap(
                null_mut(),
                QUEUE_LEN,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                &file,
                0,
            );
            QueueMemory::new(NonNull::new(start.unwrap().cast()).unwrap())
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
        };
        client.call(calls::margayInit, arguments![0_u32]).unwrap();
        client.context = client
            .ask(calls::cuDevicePrimaryCtxRetain, arguments![1_u8, 0_i32])
            .unwrap();
        client
    }

    pub fn send(&mut self, call: u16, arguments: &[u8]) -> Position {
        assert_eq!(self.producer.obstacle(arguments.len()), None);
        let position = self.producer.push(
            &Header {
                call,
                context: self.context,
                ..Header::default()
            },
            arguments,
        );
        self.bells.doorbell.ring();
        position
    }

    /// The reply, or none if the worker ends instead.
    pub fn receive(&mut self, position: Position) -> Option<(ReplyHeader, Vec<u8>)> {
        self.producer.request_wakeup(position);
        while !self.producer.is_answered(position) {
            let mut watched = [
                PollFd::new(&self.bells.wakeup, PollFlags::IN),
                PollFd::new(&self.worker, PollFlags::IN),
            ];
            assert_ne!(
                poll(&mut watched, Some(&PATIENCE.try_into().unwrap())),
                Ok(0),
                "the worker hangs"
            );
            if !self.bells.wakeup.clear() {
                return None;
            }
        }
        let mut results = Vec::new();
        Some((self.producer.take_reply(&mut results), results))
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
