//! A command queue: one client thread's split virtqueue, in memory that its worker shares.
//!
//! The rings are those of the virtio specification (2.7), used in order and with event indices.
//! A descriptor's address is an offset into the queue's own memory, so it can name nothing else.
//! Each command is one descriptor. A thread waits for one reply at a time, so replies have one
//! fixed place.

mod consumer;
mod layout;
mod memory;
mod producer;
mod read_ahead;
#[cfg(test)]
mod tests;

pub use consumer::{Backlog, Consumer, Rest};
pub use layout::{MAX_FRAGMENT_LEN, MAX_REPLY_PART_LEN, QUEUE_LEN};
pub use memory::QueueMemory;
pub use producer::Producer;
pub use read_ahead::ReadAhead;

/// How many commands a queue has carried before this one. The rings hold its low 16 bits.
pub type Position = u64;

#[expect(clippy::cast_possible_truncation, reason = "ring indices wrap")]
fn ring_index(position: Position) -> u16 {
    position as u16
}

/// Whether the queue at `start` shares a byte with the `len` at `address`.
pub fn overlaps(start: u64, address: u64, len: u64) -> bool {
    start < address.saturating_add(len) && address < start.saturating_add(QUEUE_LEN as u64)
}
