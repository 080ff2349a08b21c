//! The process on a client's host that looks after its far memory.
//!
//! To the hub it is one more site, which has no GPU: it maps the client's memory, serves command
//! queues, can be paused, and is killed to end it. It is also the ferry of a worker on this host.

mod lenders;
mod queue;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::error::Error;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use lenders::Leases;
pub use lenders::{Directory, Lender};
use margay_control::{Incoming, Reply, Request, Socket};
use margay_wire::codec::Message;
use margay_wire::handshake::Answer;
use margay_wire::queue::overlaps;
use parking_lot::RwLock;
use queue::Queue;

use crate::far::{Roads, ferry};
use crate::keys::Keys;
use crate::opening::TenantId;
use crate::relay::{ClientMemory, answer_and_end, answer_hello, await_hello, end, refusal};

/// As many as a worker serves.
const MAX_QUEUES: usize = crate::frame::MAX_QUEUES as usize;

type Failure = Box<dyn Error>;

/// Whose memory a steward may borrow, and as whom. None of it comes from the client.
pub struct StewardOptions {
    /// The folder of the client's credential.
    pub keys: PathBuf,
    /// The same for all the clients that share a [`Lender::limit`].
    pub tenant: TenantId,
    /// The nodes that the operator has named, in the order in which they are tried.
    pub lenders: Vec<Lender>,
    /// Finds more, if the operator allows the pool's.
    pub pool: Option<Directory>,
}

struct Steward {
    memory: ClientMemory,
    roads: Arc<Roads>,
    leases: Leases,
    /// Shared while bytes move to or from the client's memory.
    moving: RwLock<()>,
}

/// Serves one client until it or its starter hangs up.
pub fn serve(options: StewardOptions, control: Socket, supervision: Socket) -> ! {
    let (control, supervision) = (Incoming::new(control), Incoming::new(supervision));
    await_hello(&control, &supervision).unwrap_or_else(|error| end(Err(error)));
    let steward = Steward::start(options, supervision)
        .unwrap_or_else(|error| answer_and_end(&control, &refusal(error)));
    end(answer_hello(&control, &Answer::Welcome.to_bytes()).and_then(|()| steward.serve(&control)))
}

impl Steward {
    fn start(options: StewardOptions, supervision: Incoming) -> Result<&'static Self, Failure> {
        let keys = Keys::load(&options.keys)?;
        let roads = Arc::new(Roads::of_client(keys.clone()));
        let steward: &Self = Box::leak(Box::new(Self {
            memory: ClientMemory::new().map_err(|error| {
                format!(
                    "the steward cannot reserve its addresses; lift the host's `ulimit -v`: {error}"
                )
            })?,
            leases: Leases::new(options, keys, Arc::clone(&roads)),
            roads,
            moving: RwLock::default(),
        }));
        let thread = thread::Builder::new().name("supervision".to_owned());
        thread.spawn::<_, ()>(move || end(steward.supervise(&supervision)))?;
        Ok(steward)
    }

    fn supervise(&self, socket: &Incoming) -> Result<Infallible, margay_control::Error> {
        let mut pause = None;
        loop {
            match socket.next()? {
                Request::Quiesce => _ = pause.get_or_insert_with(|| self.moving.write()),
                _ => pause = None,
            }
            socket.answer(Ok(Reply::default()))?;
        }
    }

    fn serve(&'static self, socket: &Incoming) -> Result<Infallible, margay_control::Error> {
        let mut queues = BTreeMap::new();
        loop {
            let outcome = self.carry_out(&mut queues, socket.next()?);
            socket.answer(outcome.map_err(|error| error.to_string()))?;
        }
    }

    fn carry_out(
        &'static self,
        queues: &mut BTreeMap<u64, Queue>,
        request: Request,
    ) -> Result<Reply, Failure> {
        let mut reply = Reply::default();
        match request {
            Request::Map {
                address,
                file,
                extents,
            } => _ = self.memory.map(address, file.as_fd(), &extents)?,
            Request::Unmap { address, len } => {
                let regions = self.memory.within(address, len)?;
                queues.retain(|&start, _| !overlaps(start, address, len));
                // An adapter holds on to the pages of a move, whatever is mapped in their place.
                let _still = self.moving.write();
                regions
                    .iter()
                    .try_for_each(|region| self.memory.unmap(region))?;
            }
            Request::OpenQueue { address } => {
                if queues.len() >= MAX_QUEUES || queues.contains_key(&address) {
                    return Err(format!(
                        "at most {MAX_QUEUES} threads of a process can use far memory at once"
                    )
                    .into());
                }
                let (queue, bells) = Queue::open(self, address)?;
                queues.insert(address, queue);
                reply.fds = bells.into();
            }
            Request::OpenFerry(errands) => ferry::start(errands, Arc::clone(&self.roads), None)?,
            _ => return Err("a steward has no GPU".into()),
        }
        Ok(reply)
    }
}
