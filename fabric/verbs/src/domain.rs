//! A protection domain, and the queue where its work completes.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use rdma_sys::{
    ibv_comp_channel, ibv_cq, ibv_pd, ibv_poll_cq, ibv_req_notify_cq, ibv_wc, ibv_wc_opcode,
    ibv_wc_status,
};

use crate::error::returns_errno;
use crate::library::{Library, text};
use crate::manager::Id;
use crate::{Error, Port};

/// How many completions one poll takes.
const BATCH: usize = 16;

/// Connections and regions of one adapter. A region's keys work on these connections alone.
///
/// As a descriptor, it is readable when work has completed since [`arm`](Self::arm).
pub struct Domain {
    pub(crate) library: &'static Library,
    pub(crate) protection: *mut ibv_pd,
    pub(crate) queue: *mut ibv_cq,
    channel: *mut ibv_comp_channel,
    _adapter: Arc<Id>,
}

// SAFETY: libibverbs's objects may be used from any thread.
unsafe impl Send for Domain {}
// SAFETY: it locks them itself.
unsafe impl Sync for Domain {}

/// Work that has succeeded.
#[derive(Clone, Copy, Debug)]
pub enum Completion {
    /// The signalled work of this id is done, and so is all that its connection had before it.
    Done(u64),
    /// A message has arrived.
    Received {
        /// What its buffer was posted with.
        id: u64,
        /// How much of the buffer it fills.
        len: usize,
        /// What the sender tagged it with.
        tag: u32,
    },
}

impl Domain {
    /// A domain on `port`'s adapter. `completions` must cover all its connections' depths.
    pub fn new(port: &Port, completions: u16) -> Result<Arc<Self>, Error> {
        let (library, context) = (port.id.library, port.id.context());
        let mut domain = Self {
            library,
            protection: ptr::null_mut(),
            queue: ptr::null_mut(),
            channel: ptr::null_mut(),
            _adapter: Arc::clone(&port.id),
        };
        // SAFETY: the port's id holds the context open, and each object is checked before its use.
        unsafe {
            domain.protection = (library.ibv_alloc_pd)(context);
            if domain.protection.is_null() {
                return Err(Error::last("make an RDMA protection domain"));
            }
            domain.channel = (library.ibv_create_comp_channel)(context);
            if domain.channel.is_null() || rustix::io::ioctl_fionbio(&domain, true).is_err() {
                return Err(Error::last("make an RDMA completion channel"));
            }
            domain.queue = (library.ibv_create_cq)(
                context,
                completions.into(),
                ptr::null_mut(),
                domain.channel,
                0,
            );
            if domain.queue.is_null() {
                return Err(Error::last_locking("make an RDMA completion queue"));
            }
        }
        Ok(Arc::new(domain))
    }

    /// Appends the completions that there are, without waiting or a system call.
    pub fn poll(&self, completions: &mut Vec<Completion>) -> Result<(), Error> {
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        loop {
            // SAFETY: the queue is live, and there is room for that many.
            let count = unsafe {
                ibv_poll_cq(
                    self.queue,
                    BATCH.try_into().unwrap_or(1),
                    batch.as_mut_ptr().cast(),
                )
            };
            let count =
                usize::try_from(count).map_err(|_| Error::Failed("its queue is broken".into()))?;
            for raw in &batch[..count] {
                // SAFETY: the adapter has written this one.
                completions.push(unsafe { self.interpret(raw.as_ptr()) }?);
            }
            if count < BATCH {
                return Ok(());
            }
        }
    }

    /// # Safety
    /// `raw` must have been polled. Only the fields that its status and opcode promise are read.
    unsafe fn interpret(&self, raw: *const ibv_wc) -> Result<Completion, Error> {
        // SAFETY: passed on to the caller.
        unsafe {
            if (*raw).status != ibv_wc_status::IBV_WC_SUCCESS {
                return Err(Error::Failed(text((self.library.ibv_wc_status_str)(
                    (*raw).status,
                ))));
            }
            if (*raw).opcode & ibv_wc_opcode::IBV_WC_RECV == 0 {
                return Ok(Completion::Done((*raw).wr_id));
            }
            if (*raw).wc_flags & rdma_sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 == 0 {
                return Err(Error::Failed("a message has no tag".into()));
            }
            Ok(Completion::Received {
                id: (*raw).wr_id,
                len: (*raw).byte_len as usize,
                tag: u32::from_be((*raw).imm_data_invalidated_rkey_union.imm_data),
            })
        }
    }

    /// Has the next completion make the descriptor readable. Poll once more before sleeping.
    pub fn arm(&self) -> Result<(), Error> {
        // SAFETY: the queue is live.
        returns_errno(
            unsafe { ibv_req_notify_cq(self.queue, 0) },
            "ask for RDMA completion events",
        )
    }

    /// Takes the event that made the descriptor readable, if there is one.
    pub fn clear(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and does not block. An event that is not acknowledged would
        // block the queue's destruction.
        unsafe {
            if (self.library.ibv_get_cq_event)(self.channel, &mut queue, &mut context) == 0 {
                (self.library.ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

impl AsFd for Domain {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: connections and regions hold the domain, so none is left.
        unsafe {
            if !self.queue.is_null() {
                (self.library.ibv_destroy_cq)(self.queue);
            }
            if !self.channel.is_null() {
                (self.library.ibv_destroy_comp_channel)(self.channel);
            }
            if !self.protection.is_null() {
                (self.library.ibv_dealloc_pd)(self.protection);
            }
        }
    }
}
