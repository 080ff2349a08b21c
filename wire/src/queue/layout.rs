//! Where each part of a queue lies. What one side writes often shares no cache line with what
//! the other does.

use bytemuck::{Pod, Zeroable};

use super::{Position, ring_index};
use crate::command::{Header, ReplyHeader};

/// The size of a queue's memory.
pub const QUEUE_LEN: usize = 256 << 10;
/// The most argument bytes in one descriptor. A longer command is sent in fragments.
pub const MAX_FRAGMENT_LEN: usize = (48 << 10) - size_of::<Header>();
/// The most result bytes in the reply area. A longer reply is fetched in parts.
pub const MAX_REPLY_PART_LEN: usize = ARENA - REPLY_DATA;

pub const SIZE: usize = 512;
pub const CACHE_LINE: usize = 64;

/// Non-zero while the worker naps: it will look again soon, but a client that waits should ring.
pub const DOZING: usize = 0;

/// One past the position of the last command that the worker has begun, of those that are waited for.
pub const BEGUN: usize = 0x80;

pub const AVAILABLE: usize = 0x1000;
pub const AVAILABLE_INDEX: usize = AVAILABLE + 2;
pub const AVAILABLE_RING: usize = AVAILABLE + 4;
pub const USED_EVENT: usize = AVAILABLE_RING + 2 * SIZE;

pub const DESCRIPTORS: usize = 0x2000;

pub const USED: usize = 0x4000;
pub const USED_INDEX: usize = USED + 2;
pub const USED_RING: usize = USED + 4;
pub const AVAILABLE_EVENT: usize = USED_RING + 8 * SIZE;

/// One past the position of the command that the reply answers. It is written last.
pub const REPLY_STAMP: usize = 0x6000;
pub const REPLY_HEADER: usize = REPLY_STAMP + 8;
pub const REPLY_LEN: usize = REPLY_HEADER + size_of::<ReplyHeader>();
pub const REPLY_DATA: usize = REPLY_LEN + 8;

/// Commands lie from here to the end, each at the start of a cache line.
pub const ARENA: usize = 0x1_0000;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Descriptor {
    pub offset: usize,
    pub len: u32,
    pub flags: u16,
    pub next: u16,
}

/// The index of the descriptor and the ring entries that a command uses.
pub fn slot(position: Position) -> usize {
    usize::from(ring_index(position)) % SIZE
}

pub fn descriptor(position: Position) -> usize {
    DESCRIPTORS + slot(position) * size_of::<Descriptor>()
}
