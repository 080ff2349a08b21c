//! One-sided transfers between a visitor and a store, on one queue pair of the first rail.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use margay_verbs::{
    Access, Buffer, Completion, Connection, Depths, Domain, Endpoint, Operation, Region, Remote,
};
use margay_wire::codec::{Malformed, Reader, Writer};
use margay_wire::patience::Patience;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

use super::rails::{self, Offer};
use super::{Tokens, deadline, offer_ports};
use crate::Setup;
use crate::far::{Near, Way};
use crate::link::{LinkError, sleep_on};
use crate::memory::Span;

/// A write, and the read that shows that it has landed. The store's end posts nothing.
const DEPTHS: Depths = Depths {
    send: 2,
    receive: 0,
};
/// The most bytes of one operation, each of which has the silence limit to finish in.
const LONGEST: u32 = 2 << 20;

/// A store's protection domains, one for each adapter. No other client's connection is in them.
#[derive(Default)]
pub struct Doors(Mutex<HashMap<String, Arc<Domain>>>);

/// The store's end of a visitor's queue pair.
pub struct Door {
    _connection: Connection,
    domain: Arc<Domain>,
}

impl Doors {
    /// Lets in the visitor at the other end of `setup`.
    pub fn accept(&self, setup: &mut Setup) -> Result<Door, LinkError> {
        let (ports, listeners) = offer_ports(setup)?;
        let plan = setup.receive()?;
        let mut plan = Reader::new(&plan);
        let (chosen, tokens): (usize, Tokens) = (plan.get()?, plan.get()?);
        let port = ports
            .get(chosen)
            .ok_or(Malformed::Impossible("choice of rails"))?;
        let domain = match self.0.lock().entry(port.adapter().to_owned()) {
            Entry::Occupied(domain) => Arc::clone(domain.get()),
            Entry::Vacant(place) => Arc::clone(place.insert(Domain::new(port, DEPTHS.send)?)),
        };
        let endpoint = listeners[chosen].await_caller(&tokens.call, deadline())?;
        let connection = Connection::new(endpoint, &domain, DEPTHS)?;
        connection.accept(&tokens.answer, deadline())?;
        Ok(Door {
            _connection: connection,
            domain,
        })
    }
}

/// The registrations of one area of a store, by the addresses of their domains and first bytes.
#[derive(Default)]
pub struct Pins(Mutex<HashMap<[usize; 2], Region>>);

impl Pins {
    /// The key that opens a part of the area to a door's visitor.
    ///
    /// # Safety
    /// The part must stay mapped until this is dropped.
    pub unsafe fn key(&self, door: &Door, part: Span) -> Result<u32, LinkError> {
        let name = [Arc::as_ptr(&door.domain).addr(), part.start().addr().get()];
        Ok(match self.0.lock().entry(name) {
            Entry::Occupied(region) => region.get().remote_key(),
            Entry::Vacant(place) => {
                // SAFETY: the caller's promise, and the node decides nothing by what it holds.
                let region =
                    unsafe { Region::new(&door.domain, part.start(), part.len(), Access::Remote) };
                place.insert(region?).remote_key()
            }
        })
    }
}

/// The visitor's end of a queue pair.
pub struct Reach {
    // Dropped first, which stops all work.
    connection: Connection,
    /// The buffers that have been used, by their first addresses.
    buffers: HashMap<usize, Region>,
    scratch: Buffer,
    domain: Arc<Domain>,
    longest: u32,
    patience: Patience,
}

impl Reach {
    /// Connects to the store at the other end of `setup`.
    pub fn connect(setup: &mut Setup) -> Result<Self, LinkError> {
        let ports = rails::ports()?;
        let offers: Vec<Offer> = Reader::new(&setup.receive()?).list()?;
        let (ports, chosen) =
            rails::choose(ports, &offers, [setup.local_addr(), setup.peer_addr()])?;
        let (port, chosen, tokens) = (&ports[0], chosen[0], Tokens::deal()?);
        let domain = Domain::new(port, DEPTHS.send)?;
        let endpoint = Endpoint::resolve(port, offers[chosen].address(), deadline())?;
        let reach = Self {
            connection: Connection::new(endpoint, &domain, DEPTHS)?,
            buffers: HashMap::new(),
            scratch: Buffer::new(&domain, 1, Access::Local)?,
            domain,
            longest: port.longest_message().clamp(1, LONGEST),
            patience: Patience::default(),
        };
        let mut plan = Vec::new();
        plan.put(chosen);
        plan.put(tokens);
        setup.send(&plan)?;
        tokens.call(&reach.connection)?;
        Ok(reach)
    }

    /// Moves bytes to or from an offset in the store's region with a key, and waits until they have
    /// landed. [`LinkError::Failed`] means that nothing was started, and the connection is good.
    pub fn transfer(
        &mut self,
        near: Near,
        (key, offset): (u32, u64),
        way: Way,
    ) -> Result<(), LinkError> {
        let whole = near.buffer.unwrap_or(near.span);
        let start = whole.start().addr().get();
        let region = match near.buffer.and_then(|_| self.buffers.remove(&start)) {
            Some(region) => region,
            None => {
                // SAFETY: the caller keeps a buffer for longer than this visit, and other bytes for
                // longer than this call, at whose end their region is dropped.
                unsafe { Region::new(&self.domain, whole.start(), whole.len(), Access::Local) }?
            }
        };
        for done in (0..near.span.len()).step_by(self.longest as usize) {
            let left = u32::try_from(near.span.len() - done).unwrap_or(u32::MAX);
            let len = left.min(self.longest);
            let offset = offset + done as u64;
            let (here, there) = (region.span(done, len), Remote { offset, key });
            let posted = match way {
                Way::Read => self
                    .connection
                    .post([(Operation::Read(here, there), Some(0))]),
                Way::Write => {
                    // Another visitor may read the bytes next, so they must be past the node's bus.
                    let offset = offset + u64::from(len) - 1;
                    let flush =
                        Operation::Read(self.scratch.region().span(0, 1), Remote { offset, key });
                    (self.connection)
                        .post([(Operation::Write(here, there), None), (flush, Some(0))])
                }
            };
            posted.map_err(broken)?;
            self.await_completion()?;
        }
        self.buffers.extend(near.buffer.map(|_| (start, region)));
        Ok(())
    }

    fn await_completion(&mut self) -> Result<(), LinkError> {
        let (domain, deadline) = (&*self.domain, deadline());
        let (mut completions, mut polled) = (Vec::<Completion>::new(), Ok(()));
        let mut is_over = || {
            polled = domain.poll(&mut completions);
            polled.is_err() || !completions.is_empty()
        };
        if !self.patience.poll(&mut is_over) {
            loop {
                domain.clear();
                domain.arm().map_err(broken)?;
                if is_over() {
                    break;
                }
                let left = deadline.checked_duration_since(Instant::now());
                let left = left.ok_or(LinkError::Silent)?;
                sleep_on(&mut [PollFd::new(domain, PollFlags::IN)], Some(left))?;
            }
        }
        polled.map_err(broken)
    }
}

/// An error after which the queue pair is of no more use.
fn broken(error: margay_verbs::Error) -> LinkError {
    LinkError::Io(io::Error::other(error.to_string()))
}
