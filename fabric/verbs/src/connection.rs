//! A reliable connection.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;
use std::{mem, ptr};

use rdma_sys::rdma_cm_event_type::RDMA_CM_EVENT_ESTABLISHED;
use rdma_sys::*;

use crate::error::{returns_errno, sets_errno};
use crate::{Domain, Endpoint, Error, Span, Token};

/// A packet is sent again after 4.096 µs × 2¹⁷, so with the retries a cut shows after some 4 s.
const ACK_TIMEOUT: u8 = 17;
const RETRIES: u8 = 7;
/// `RDMA_OPTION_ID` and `RDMA_OPTION_ID_ACK_TIMEOUT`, which rdma-sys leaves out.
const ACK_TIMEOUT_OPTION: (i32, i32) = (0, 3);
/// Asks for as many reads in flight as the adapters allow.
const MOST_READS: u8 = 0xff;
/// No query says how much an adapter can send inline, so these are tried in turn.
const INLINE_LENS: [u32; 3] = [220, 48, 0];

/// How much work a connection can hold.
#[derive(Clone, Copy, Debug)]
pub struct Depths {
    /// Sends, reads and writes, until a completion shows that they are done.
    pub send: u16,
    /// Buffers for messages.
    pub receive: u16,
}

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// How far into the region it is.
    pub offset: u64,
    /// The region's remote key.
    pub key: u32,
}

/// What an adapter can be asked to do.
#[derive(Clone, Copy, Debug)]
pub enum Operation<'a> {
    /// Sends a message and a tag.
    Send(Span, u32),
    /// The same, but the bytes go with the request. At most [`Connection::inline_len`] can.
    SendInline(&'a [u8], u32),
    /// Fills the span from the peer's memory.
    Read(Span, Remote),
    /// Fills the peer's memory from the span.
    Write(Span, Remote),
}

/// An operation, and the id to complete it with. Without one only its failure is reported.
pub type Work<'a> = (Operation<'a>, Option<u64>);

/// A queue pair. A message that finds no buffer posted ends it: senders must count credits.
///
/// As a descriptor, it is readable when [`has_ended`](Self::has_ended) is worth asking.
pub struct Connection {
    endpoint: Endpoint,
    inline_len: usize,
    _domain: Arc<Domain>,
}

impl Connection {
    /// A connection that is not yet made, to which buffers can be posted.
    pub fn new(endpoint: Endpoint, domain: &Arc<Domain>, depths: Depths) -> Result<Self, Error> {
        let (library, id) = (endpoint.id.library, endpoint.id.raw.as_ptr());
        let ((level, option), mut timeout) = (ACK_TIMEOUT_OPTION, ACK_TIMEOUT);
        // SAFETY: the id is live, and the option is one byte.
        let result =
            unsafe { (library.rdma_set_option)(id, level, option, (&raw mut timeout).cast(), 1) };
        sets_errno(result, "set an RDMA connection's timeout")?;
        for max_inline_data in INLINE_LENS {
            let mut attributes = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: domain.queue,
                recv_cq: domain.queue,
                srq: ptr::null_mut(),
                cap: ibv_qp_cap {
                    max_send_wr: depths.send.into(),
                    max_recv_wr: depths.receive.max(1).into(),
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the connection keeps the domain. The library refuses one of another adapter.
            if unsafe { (library.rdma_create_qp)(id, domain.protection, &mut attributes) } == 0 {
                let inline_len = attributes.cap.max_inline_data as usize;
                return Ok(Self {
                    endpoint,
                    inline_len,
                    _domain: Arc::clone(domain),
                });
            }
        }
        Err(Error::last_locking("make an RDMA queue pair"))
    }

    /// Calls the listener that the endpoint was resolved to, and returns the token of its answer.
    pub fn connect(&self, token: &Token, deadline: Instant) -> Result<Token, Error> {
        self.establish(self.endpoint.id.library.rdma_connect, token, deadline)
    }

    /// Answers the caller that the endpoint came from.
    pub fn accept(&self, token: &Token, deadline: Instant) -> Result<(), Error> {
        self.establish(self.endpoint.id.library.rdma_accept, token, deadline)
            .map(drop)
    }

    fn establish(
        &self,
        start: unsafe extern "C" fn(*mut rdma_cm_id, *mut rdma_conn_param) -> i32,
        token: &Token,
        deadline: Instant,
    ) -> Result<Token, Error> {
        let mut parameters = rdma_conn_param {
            private_data: token.as_ptr().cast(),
            private_data_len: token.len().try_into().unwrap_or(0),
            responder_resources: MOST_READS,
            initiator_depth: MOST_READS,
            flow_control: 0,
            retry_count: RETRIES,
            rnr_retry_count: 0,
            srq: 0,
            qp_num: 0,
        };
        // SAFETY: the id is live, and the token is copied before the call returns.
        let started = unsafe { start(self.endpoint.id.raw.as_ptr(), &mut parameters) };
        self.endpoint
            .finish(started, RDMA_CM_EVENT_ESTABLISHED, deadline)
    }

    /// The longest message that can be sent inline.
    pub fn inline_len(&self) -> usize {
        self.inline_len
    }

    fn pair(&self) -> *mut ibv_qp {
        // SAFETY: the id is live.
        unsafe { (*self.endpoint.id.raw.as_ptr()).qp }
    }

    /// Offers `buffer` for one message.
    pub fn post_buffer(&self, id: u64, buffer: Span) -> Result<(), Error> {
        let mut element = buffer.into();
        let mut request = ibv_recv_wr {
            wr_id: id,
            next: ptr::null_mut(),
            sg_list: &mut element,
            num_sge: 1,
        };
        // SAFETY: the request is copied before the call returns, and the adapter checks its key.
        let result = unsafe { ibv_post_recv(self.pair(), &mut request, &mut ptr::null_mut()) };
        returns_errno(result, "post an RDMA buffer")
    }

    /// Starts `work`, in order, with one ring of the adapter's doorbell.
    pub fn post<const COUNT: usize>(&self, work: [Work<'_>; COUNT]) -> Result<(), Error> {
        const { assert!(COUNT > 0) };
        let mut requests = work.map(|(operation, id)| request(operation, id));
        let first = requests.as_mut_ptr();
        // SAFETY: the pointers stay within the array, which is copied before the call returns, as
        // are inline bytes. The adapter checks the keys of all others.
        let result = unsafe {
            for index in 0..COUNT {
                let each = first.add(index);
                (*each).0.sg_list = &raw mut (*each).1;
                if index + 1 < COUNT {
                    (*each).0.next = &raw mut (*each.add(1)).0;
                }
            }
            ibv_post_send(self.pair(), &raw mut (*first).0, &mut ptr::null_mut())
        };
        returns_errno(result, "post RDMA work")
    }

    /// Whether the peer has closed it, or its adapter is gone. It does not wait.
    pub fn has_ended(&self) -> bool {
        self.endpoint.has_ended()
    }

    /// Stops all work in both directions, and tells the peer.
    pub fn disconnect(&self) {
        // SAFETY: the id is live. It fails only if there is no connection.
        unsafe { (self.endpoint.id.library.rdma_disconnect)(self.endpoint.id.raw.as_ptr()) };
    }
}

/// A request and its one element, not yet linked.
fn request(operation: Operation<'_>, id: Option<u64>) -> (ibv_send_wr, ibv_sge) {
    use ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND_WITH_IMM};

    // SAFETY: it holds only numbers and raw pointers.
    let mut request: ibv_send_wr = unsafe { mem::zeroed() };
    let (opcode, element): (_, ibv_sge) = match operation {
        Operation::Send(span, _) => (IBV_WR_SEND_WITH_IMM, span.into()),
        Operation::SendInline(bytes, _) => {
            request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
            let addr = bytes.as_ptr().expose_provenance() as u64;
            let length = bytes.len().try_into().unwrap_or(u32::MAX);
            (
                IBV_WR_SEND_WITH_IMM,
                ibv_sge {
                    addr,
                    length,
                    lkey: 0,
                },
            )
        }
        Operation::Read(span, _) => (IBV_WR_RDMA_READ, span.into()),
        Operation::Write(span, _) => (IBV_WR_RDMA_WRITE, span.into()),
    };
    match operation {
        Operation::Send(_, tag) | Operation::SendInline(_, tag) => {
            request.imm_data_invalidated_rkey_union.imm_data = tag.to_be();
        }
        Operation::Read(_, remote) | Operation::Write(_, remote) => {
            request.wr.rdma = rdma_t {
                remote_addr: remote.offset,
                rkey: remote.key,
            };
        }
    }
    if let Some(id) = id {
        request.wr_id = id;
        request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
    }
    request.opcode = opcode;
    // Some adapters take an element's length of zero for 2 GiB.
    request.num_sge = (element.length > 0).into();
    (request, element)
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.endpoint.id.as_fd()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.disconnect();
        // SAFETY: the id is live and has a queue pair, which nothing uses any more.
        unsafe { (self.endpoint.id.library.rdma_destroy_qp)(self.endpoint.id.raw.as_ptr()) };
    }
}
