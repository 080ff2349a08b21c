//! A node's stores, and its end of the leases and visits that use them.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use margay_control::Move;
use margay_node::{Borrower, Node};
use margay_wire::codec::{Malformed, Writer};
use margay_wire::far::{MAX_MOVE_LEN, Peer, Place};
use parking_lot::Mutex;

use super::meetings::Meetings;
use super::order::{self, Order, Talk, has_hung_up, kind};
use super::store::{Keeper, Store};
use super::{Introduction, Roads, Way, size};
use crate::keys::{Name, NodeKeys};
use crate::link::rdma::Door;
use crate::link::{LinkError, SILENCE_LIMIT};
use crate::opening::{Calling, LeaseTerms, Token};
use crate::{Setup, Transport};

/// The most processes that can have far memory at a node, or copy to its GPUs directly.
const MAX_STORES: usize = 16_384;

/// What all of a node's stores share.
pub struct Host {
    keys: NodeKeys,
    is_encrypted: bool,
    stores: Mutex<HashMap<Token, Arc<Store>>>,
}

/// A store that can be visited, until this is dropped.
pub struct Listing {
    host: Arc<Host>,
    token: Token,
    pub store: Arc<Store>,
    /// What leads another node to it, signed.
    pub introduction: Vec<u8>,
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.host.stores.lock().remove(&self.token);
        self.store.close();
    }
}

impl Host {
    pub fn new(keys: NodeKeys, is_encrypted: bool) -> Arc<Self> {
        Arc::new(Self {
            keys,
            is_encrypted,
            stores: Mutex::default(),
        })
    }

    /// Roads on which this node can travel for a client that has reached it by `transport`.
    pub fn roads(&self, client: &Name, transport: Transport) -> Roads {
        let keys = self.keys.for_dialling().clone();
        Roads::of_node(keys, client.clone(), transport, self.is_encrypted)
    }

    /// Opens a store to visitors. Its client has reached this node at `address`, by `transport`.
    pub fn list(
        self: &Arc<Self>,
        store: Store,
        (address, transport): (SocketAddr, Transport),
    ) -> Result<Listing, LinkError> {
        let (token, store) = (Token::random(), Arc::new(store));
        let introduction = Introduction {
            address,
            transport,
            token,
        };
        let introduction = introduction.seal(&self.keys)?;
        let mut stores = self.stores.lock();
        if stores.len() >= MAX_STORES {
            let reason =
                format!("the node holds memory for its limit of {MAX_STORES} processes: end some");
            return Err(LinkError::Failed(reason));
        }
        stores.insert(token, Arc::clone(&store));
        Ok(Listing {
            host: Arc::clone(self),
            token,
            store,
            introduction,
        })
    }

    /// Holds far memory for one process of a client's, for as long as the connection lasts.
    pub fn lease(
        self: &Arc<Self>,
        mut setup: Setup,
        (node, name): (&Node, Name),
        terms: &LeaseTerms,
    ) -> Result<(), LinkError> {
        setup.or_refuse(node.admit_borrower(name.as_str()))?;
        let borrower = Borrower {
            name: name.to_string(),
            group: terms.tenant.0,
            limit: terms.limit,
        };
        let keeper = Keeper::Lease(self.roads(&name, terms.transport));
        let listing = self.list(
            Store::new(name, keeper),
            (setup.local_addr(), terms.transport),
        );
        let listing = setup.or_refuse(listing)?;
        setup.send(&listing.introduction)?;
        let (peer, mut talk) = (setup.peer_addr(), Talk(setup.into_wire(true)));
        let Err(error) = serve_lease(&mut talk, &listing.store, node, &borrower);
        drop(listing);
        log::info!(
            "the far memory of {} at {peer} is free: {error}",
            borrower.name
        );
        Ok(())
    }

    /// Serves one visit. `name` is the visitor's if it is a client, and none if it is a node.
    pub fn receive(
        &self,
        mut setup: Setup,
        name: Option<Name>,
        calling: &Calling,
    ) -> Result<(), LinkError> {
        let is_owner = name.is_some();
        let client = name.or_else(|| calling.client.clone());
        let store = self.stores.lock().get(&calling.token).cloned();
        let store = store.filter(|store| Some(&store.owner) == client.as_ref());
        let store = setup.or_refuse(store.ok_or("the node has no such memory of this client's"))?;
        if matches!(&store.keeper, Keeper::Worker(meetings) if meetings.has_lost(calling.own)) {
            return setup.or_refuse(Err("an earlier copy between the two was given up"));
        }
        let listed = store.sockets.add(setup.socket());
        let _listed = setup.or_refuse(listed)?;
        let is_encrypted = self.is_encrypted || calling.wants_encryption;
        let mut answer = Vec::new();
        answer.put_flag(is_encrypted);
        setup.send(&answer)?;
        let door = match calling.transport {
            Transport::Tcp => None,
            Transport::Rdma => {
                let door = store.doors.accept(&mut setup);
                Some(setup.or_refuse(door)?)
            }
        };
        let mut guest = Reception {
            talk: Talk(setup.into_wire(is_encrypted)),
            store: &store,
            visitor: calling.own,
            is_owner,
            door,
            claimed: None,
        };
        match guest.serve() {
            Err(LinkError::Closed | LinkError::Silent) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

fn serve_lease(
    talk: &mut Talk,
    store: &Store,
    node: &Node,
    borrower: &Borrower,
) -> Result<Infallible, LinkError> {
    let allocate = |len: u64| {
        let loan = node
            .lend(borrower, len)
            .map_err(|error| error.to_string())?;
        (store.allocate(size(len), loan))
            .map_err(|error| format!("the node cannot map it: {error}"))
    };
    loop {
        let Order { kind, words } = talk.next_order()?;
        match kind {
            kind::ALLOCATE => talk.reply(&allocate(words[0]))?,
            kind::FREE => talk.reply(&store.free(words[0]))?,
            _ => talk.reply::<()>(&Err(order::unknown(kind).to_string()))?,
        }
    }
}

/// The node's end of one visit.
struct Reception<'a> {
    talk: Talk,
    store: &'a Store,
    /// The number by which the store's worker knows the visitor.
    visitor: Peer,
    /// Whether the visitor is the client's own host, and not a node.
    is_owner: bool,
    door: Option<Door>,
    /// The worker's chunk that the visitor is moving.
    claimed: Option<Move>,
}

impl Reception<'_> {
    fn serve(&mut self) -> Result<Infallible, LinkError> {
        let store = self.store;
        loop {
            let Order { kind, words } = self.talk.next_order()?;
            let [offset, len, other] = words;
            match (kind, &store.keeper) {
                (kind::READ, _) => self.read(offset, len)?,
                (kind::WRITE, _) => self.write(offset, len)?,
                (kind::EXPOSE, _) => {
                    let door = self.door.as_ref().ok_or(Malformed::Impossible("order"))?;
                    self.talk.reply(&store.expose(offset, door))?;
                }
                (kind::MEET, Keeper::Worker(meetings)) if self.claimed.is_none() => {
                    self.meet(meetings, words)?;
                }
                (kind::PART, Keeper::Worker(meetings)) => {
                    let chunk = self.claimed.take().ok_or(Malformed::Impossible("order"))?;
                    meetings.finish(chunk, true);
                }
                (kind::CONNECT, Keeper::Lease(roads)) if self.is_owner => {
                    let (peer, sealed) = (Peer::new(offset)?, self.talk.attachment(len)?);
                    self.talk.reply(&roads.connect(&sealed, peer, peer))?;
                }
                (kind::FETCH, Keeper::Lease(roads)) if self.is_owner => {
                    self.talk
                        .reply(&fetch(store, roads, [offset, len], Place(other)))?;
                }
                (kind::SHIFT, Keeper::Lease(_)) => self.talk.reply(&shift(store, words))?,
                _ => return Err(order::unknown(kind)),
            }
        }
    }

    fn read(&mut self, offset: u64, len: u64) -> Result<(), LinkError> {
        match self.store.hold(offset, len) {
            Ok(held) => {
                self.talk.reply(&Ok(()))?;
                // SAFETY: the bytes are held, and only copied.
                self.talk.0.send_all(unsafe { held.span.bytes() })
            }
            Err(reason) => self.talk.reply::<()>(&Err(reason)),
        }
    }

    fn write(&mut self, offset: u64, len: u64) -> Result<(), LinkError> {
        if size(len) > MAX_MOVE_LEN {
            return Err(Malformed::TooLong.into());
        }
        let (held, limit) = (self.store.hold(offset, len), Some(SILENCE_LIMIT));
        match &held {
            // SAFETY: as in `read`.
            Ok(held) => self.talk.receive(unsafe { held.span.bytes() }, limit)?,
            Err(_) => self.talk.receive(&mut vec![0; size(len)], limit)?,
        }
        self.talk.reply(&held.map(drop))
    }

    fn meet(&mut self, meetings: &Meetings, [key, len, way]: [u64; 3]) -> Result<(), LinkError> {
        let place = Place::meeting(self.visitor, key);
        self.claimed = meetings.claim(place, || has_hung_up(self.talk.0.socket()));
        let chunk = self.claimed.ok_or(LinkError::Closed)?;
        // What one end writes, the other must read.
        if u64::from(chunk.len) != len || Way::of(chunk.to_client) as u64 == way {
            return Err(Malformed::Impossible("meeting").into());
        }
        self.talk.reply(&Ok(chunk.offset))
    }
}

impl Drop for Reception<'_> {
    fn drop(&mut self) {
        // First, so that no write of the visitor's can land in a chunk that the worker has back.
        self.door = None;
        if let Keeper::Worker(meetings) = &self.store.keeper {
            (self.claimed.into_iter()).for_each(|chunk| meetings.finish(chunk, false));
            meetings.give_up(Some(self.visitor));
        }
    }
}

fn fetch(
    store: &Store,
    roads: &Roads,
    [offset, len]: [u64; 2],
    source: Place,
) -> Result<(), String> {
    let held = store.hold(offset, len)?;
    let source = Place::memory(source.peer(), source.offset());
    (roads.transfer(source, held.span.into(), Way::Read)).map_err(|error| error.to_string())
}

fn shift(store: &Store, [to, len, from]: [u64; 3]) -> Result<(), String> {
    let (to, from) = (store.hold(to, len)?, store.hold(from, len)?);
    // SAFETY: both ranges are held, and no reference to either exists.
    unsafe { to.span.start().copy_from(from.span.start(), to.span.len()) };
    Ok(())
}
