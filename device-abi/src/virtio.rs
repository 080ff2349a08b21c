//! Between the module and the backend: `virtio_margay.h`.

use bytemuck::{Pod, Zeroable};

/// The version that [`op::START`] announces.
pub const VERSION: u64 = 1;
/// Opens every message, and is the block size that no disk has.
pub const MAGIC: u32 = u32::from_le_bytes(*b"MRGY");
/// Where the block size is in the configuration space.
pub const MAGIC_OFFSET: usize = 20;

/// The virtqueue of requests and their replies.
pub const VQ_REQUEST: usize = 0;
/// The virtqueue of [`op::RING`].
pub const VQ_DOORBELL: usize = 1;
/// The virtqueue of [`op::LISTEN`].
pub const VQ_EVENT: usize = 2;
/// How many virtqueues there are.
pub const VQ_COUNT: usize = 3;

/// The most bytes in a greeting or a reason.
pub const MAX_TEXT: usize = 4096;
/// The most runs in one [`op::MAP`].
pub const MAX_RUNS: usize = 16384;
/// Command queues are numbered below this.
pub const MAX_QUEUES: u32 = 1024;
/// The most events in one buffer.
pub const MAX_EVENTS: usize = 30;
/// In place of a queue's number: the client's worker has ended.
pub const EVENT_GONE: u32 = u32::MAX;

/// Values of [`Header::op`].
pub mod op {
    /// Begins an epoch, and ends the last. `value` is the version.
    pub const START: u32 = 1;
    /// Starts `client`'s worker. The payload and the reply's text are the greetings.
    pub const OPEN: u32 = 2;
    /// Ends `client`'s worker, and is answered once it is dead.
    pub const CLOSE: u32 = 3;
    /// Maps the payload's runs back to back at `address`.
    pub const MAP: u32 = 4;
    /// Undoes the map of `value` bytes at `address`.
    pub const UNMAP: u32 = 5;
    /// Serves the command queue at `address`, as number `object`.
    pub const OPEN_QUEUE: u32 = 6;
    /// Keeps the descriptor with the ticket `value`, as number `object`.
    pub const EXPORT: u32 = 7;
    /// Gives the worker descriptor `object`. The reply's value is its ticket.
    pub const IMPORT: u32 = 8;
    /// Closes descriptor `object`.
    pub const FORGET: u32 = 9;
    /// The doorbell of queue `object`.
    pub const RING: u32 = 10;
    /// Offers room for [`super::Events`].
    pub const LISTEN: u32 = 11;
}

/// Values of [`Reply::status`].
pub mod status {
    /// Done.
    pub const OK: u32 = 0;
    /// The request makes no sense.
    pub const INVALID: u32 = 1;
    /// This backend has no such operation.
    pub const UNSUPPORTED: u32 = 2;
    /// It would exceed one of the backend's limits.
    pub const LIMIT: u32 = 3;
    /// The node or the worker would not do it.
    pub const REFUSED: u32 = 4;
    /// The worker is dead or dying.
    pub const GONE: u32 = 5;
    /// The epoch was started with a version that this backend lacks.
    pub const VERSION: u32 = 6;
}

/// Opens every buffer on every virtqueue. Fields that an operation does not name are zero.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// [`MAGIC`].
    pub magic: u32,
    /// One of [`op`].
    pub op: u32,
    /// Chosen at random by the guest each time it resets the device.
    pub epoch: u64,
    /// Chosen by the guest.
    pub client: u32,
    /// A queue or a descriptor, numbered by the guest.
    pub object: u32,
    /// An address in the worker.
    pub address: u64,
    /// A version, a length or a ticket.
    pub value: u64,
}

/// Physically contiguous guest memory.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    /// Its guest-physical address.
    pub address: u64,
    /// Its size.
    pub len: u64,
}

/// The answer to a request.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Reply {
    /// One of [`status`].
    pub status: u32,
    /// The bytes that follow: a greeting, or the reason for a failure.
    pub text_len: u32,
    /// A ticket.
    pub value: u64,
}

/// A wake-up, or a worker's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    /// Whose.
    pub client: u32,
    /// A queue's number, or [`EVENT_GONE`].
    pub queue: u32,
}

/// What the backend writes on the event virtqueue. With no events, it is a heartbeat.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Events {
    /// Names the backend that serves the buffer's epoch; 0 if this one does not.
    pub instance: u64,
    /// How many of `events` there are.
    pub count: u32,
    /// Zero.
    pub reserved: u32,
    /// The events.
    pub events: [Event; MAX_EVENTS],
}
