//! Memory behind a legacy IPC handle: a System V segment with a header that says what it is.
//!
//! A handle is plain bytes, so it cannot carry a descriptor. A segment is found by its number alone,
//! within one IPC namespace, and the kernel frees it when its last user is gone, even if killed.

use std::{mem, ptr};

use margay_abi::{HostPtr, Pod, Result, Status, Uuid, Zeroable};
use rustix::rand::{GetRandomFlags, getrandom};

use super::mapping::{Mapping, whole_pages};
use super::shared::Token;
use crate::check::{convert, ensure, given, valid};
use crate::device::{self, Device};

/// Where the memory starts, which suits every size of page.
const HEADER_BYTES: usize = 64 << 10;

/// What a segment's memory is for. A new format gets new numbers.
#[derive(Clone, Copy)]
pub enum Contents {
    /// An allocation.
    Allocation = 1,
    /// The state of an interprocess event.
    Event = 2,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    contents: u64,
    token: Token,
    device: Uuid,
}

/// The bytes of a legacy IPC handle: where another process finds a segment, and proof that it may.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ticket {
    /// The segment's secret.
    pub token: Token,
    /// The length of what it names.
    pub len: u64,
    process: u32,
    segment: i32,
    unused: [u8; 32],
}

/// An attached segment.
pub struct Segment {
    id: i32,
    header: Header,
    memory: Mapping,
}

/// Attaches a segment, and parts its header from its memory.
fn attach(id: i32) -> Option<(Mapping, Mapping)> {
    // SAFETY: zeroes are a valid `shmid_ds`. A new mapping at no fixed address disturbs nothing.
    // While it is attached, the number cannot pass to a segment of another size.
    unsafe {
        let start = libc::shmat(id, ptr::null(), 0);
        if start.addr() == usize::MAX {
            return None;
        }
        let mut status: libc::shmid_ds = mem::zeroed();
        if libc::shmctl(id, libc::IPC_STAT, &mut status) != 0 || status.shm_segsz <= HEADER_BYTES {
            libc::shmdt(start);
            return None;
        }
        let len = whole_pages(status.shm_segsz).ok()? - HEADER_BYTES;
        Some((
            Mapping::adopt(start, HEADER_BYTES),
            Mapping::adopt(start.byte_add(HEADER_BYTES), len),
        ))
    }
}

fn header_in(mapping: &Mapping) -> *mut Header {
    HostPtr::at(mapping.start()).cast()
}

impl Segment {
    /// A segment with `len` bytes of zeroed memory.
    pub fn new(contents: Contents, len: usize, device: &Device) -> Result<Self> {
        let mut token = Token::default();
        getrandom(&mut token, GetRandomFlags::empty()).or(Err(Status::OPERATING_SYSTEM))?;
        let header = Header {
            contents: contents as u64,
            token,
            device: device.uuid(),
        };
        let size = given(len.checked_add(HEADER_BYTES))?;
        // SAFETY: the call touches no memory.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, size, libc::SHM_NORESERVE | 0o600) };
        ensure(id >= 0, Status::OUT_OF_MEMORY)?;
        let attached = attach(id);
        // Linux lets others attach a removed segment for as long as anyone has it attached.
        // SAFETY: the call touches no memory.
        unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
        let (front, memory) = attached.ok_or(Status::OUT_OF_MEMORY)?;
        // SAFETY: the mapping is aligned, writable and larger than a header.
        unsafe { header_in(&front).write(header) };
        Ok(Self { id, header, memory })
    }

    /// Attaches the segment that a ticket from another process names.
    pub fn redeem(ticket: &Ticket, contents: Contents) -> Result<Self> {
        let id = ticket.segment;
        let (front, memory) = given(attach(id))?;
        // SAFETY: the mapping is aligned and larger than a header, and any bytes are a valid one.
        let header = unsafe { header_in(&front).read_volatile() };
        valid(header.contents == contents as u64 && header.token == ticket.token)?;
        valid(convert::<usize>(ticket.len)? <= memory.len())?;
        ensure(
            ticket.process != std::process::id(),
            Status::INVALID_CONTEXT,
        )?;
        Ok(Self { id, header, memory })
    }

    /// A ticket for `len` bytes, good while any process has the memory.
    pub fn ticket(&self, len: usize) -> Ticket {
        Ticket {
            token: self.header.token,
            len: len as u64,
            process: std::process::id(),
            segment: self.id,
            unused: [0; 32],
        }
    }

    /// The device that holds its memory, if this process sees it.
    pub fn device(&self) -> Option<&'static Device> {
        let is_it = |device: &&Device| device.uuid() == self.header.device;
        device::all().iter().find(is_it)
    }

    /// Its memory.
    pub fn memory(&self) -> &Mapping {
        &self.memory
    }

    /// Its memory, which keeps it alive.
    pub fn into_memory(self) -> Mapping {
        self.memory
    }
}
