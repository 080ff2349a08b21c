//! A descriptor chain, checked and copied out of guest memory.

use margay_device_abi::virtio::{Header, MAGIC, MAX_RUNS, Run};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryMmap};

const MAX_READABLE: usize = size_of::<Header>() + MAX_RUNS * size_of::<Run>();

/// Why a chain is no message.
#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("it loops, is longer than its queue, or leads nowhere")]
    Unending,
    #[error("it has a readable buffer after a writable one")]
    Order,
    #[error("it is larger than any message")]
    TooLarge,
    #[error("it names memory that the guest does not have")]
    OutsideMemory,
    #[error("it does not start with a header")]
    NoHeader,
}

/// The writable part of a chain, and its place in the queue.
#[derive(Debug)]
pub struct Room {
    pub head: u16,
    buffers: Vec<(GuestAddress, usize)>,
}

impl Room {
    pub fn none(head: u16) -> Self {
        Self {
            head,
            buffers: Vec::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.buffers.iter().map(|(_, len)| len).sum()
    }

    /// Writes as much of `bytes` as fits, and returns how much that is.
    pub fn write(&self, memory: &GuestMemoryMmap, bytes: &[u8]) -> Result<usize, GuestMemoryError> {
        let mut written = 0;
        for &(address, len) in &self.buffers {
            let part = len.min(bytes.len() - written);
            memory.write_slice(&bytes[written..][..part], address)?;
            written += part;
        }
        Ok(written)
    }
}

/// A private copy of what the guest sent, which it can no longer change.
#[derive(Debug)]
pub struct Message {
    pub header: Header,
    pub payload: Vec<u8>,
    pub room: Room,
}

impl Message {
    /// Reads a whole chain. The iterator merely ends at a fault, so the chain is whole only if its
    /// last descriptor says that it is the last.
    pub fn read(
        memory: &GuestMemoryMmap,
        head: u16,
        descriptors: impl Iterator<Item = Descriptor>,
        queue_size: u16,
    ) -> Result<Self, Malformed> {
        let mut bytes = Vec::new();
        let mut room = Room::none(head);
        let mut has_ended = false;
        for descriptor in descriptors.take(queue_size.into()) {
            let (address, len) = (descriptor.addr(), descriptor.len() as usize);
            has_ended = !descriptor.has_next();
            if !memory.check_range(address, len) {
                return Err(Malformed::OutsideMemory);
            }
            if descriptor.is_write_only() {
                room.buffers.push((address, len));
            } else if !room.buffers.is_empty() {
                return Err(Malformed::Order);
            } else if len > MAX_READABLE - bytes.len() {
                return Err(Malformed::TooLarge);
            } else {
                let start = bytes.len();
                bytes.resize(start + len, 0);
                let read = memory.read_slice(&mut bytes[start..], address);
                read.map_err(|_| Malformed::OutsideMemory)?;
            }
        }
        if !has_ended {
            return Err(Malformed::Unending);
        }

        let header = bytes
            .get(..size_of::<Header>())
            .map(bytemuck::pod_read_unaligned::<Header>);
        let header = header
            .filter(|header| header.magic == MAGIC)
            .ok_or(Malformed::NoHeader)?;
        bytes.drain(..size_of::<Header>());
        Ok(Self {
            header,
            payload: bytes,
            room,
        })
    }
}
