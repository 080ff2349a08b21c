//! The nodes that lend a client memory: which are asked, and what it holds of each.

use std::collections::HashMap;
use std::net::TcpStream;
use std::sync::Arc;

use margay_abi::Status;
use margay_node::{Throttle, inert};
use margay_wire::codec::Writer;
use margay_wire::far::{Denial, Errand, Peer, Place};
use parking_lot::Mutex;

use super::StewardOptions;
use crate::NodeAddress;
use crate::dial::{Unreachable, dial};
use crate::far::order::{SLOW, Talk, has_hung_up, kind};
use crate::far::{Introduction, Road, Roads};
use crate::keys::Keys;
use crate::link::LinkError;
use crate::opening::{LeaseTerms, Opening};

/// How many of the pool's nodes are asked for one allocation.
const MAX_TRIES: usize = 8;
/// The longest name of a node that is repeated in a message.
const MAX_NAME_LEN: usize = 300;

/// A node whose memory the client may borrow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lender {
    /// Where it is.
    pub node: NodeAddress,
    /// The most bytes that all the tenant's processes may hold there.
    pub limit: Option<u64>,
}

impl Lender {
    /// Whether a program means this one by `HOST`, `HOST:PORT` or its whole address.
    fn is_called(&self, name: &str) -> bool {
        let whole = self.node.to_string();
        let with_port = whole.split_once("://").map_or("", |(_, rest)| rest);
        [&*self.node.host, with_port, &whole]
            .iter()
            .any(|it| it.eq_ignore_ascii_case(name))
    }
}

/// Lists the pool's memory nodes, the best for so many bytes first.
pub type Directory = Box<dyn Fn(u64) -> Result<Vec<Lender>, String> + Send + Sync>;

/// What the client holds at one node. The node frees it all when the connection ends.
struct Lease {
    peer: Peer,
    node: NodeAddress,
    talk: Mutex<Talk>,
    socket: TcpStream,
    introduction: Vec<u8>,
    road: Arc<Road>,
}

impl Lease {
    /// Fails once the node is lost, and then lets it free what it may still hold.
    fn check(&self) -> Result<(), Denial> {
        if has_hung_up(&self.socket) {
            self.road.close(&"it has ended, or the link to it is cut");
        }
        self.road.check().map_err(|error| {
            // It fails only if the connection is already over.
            let _ = self.socket.shutdown(std::net::Shutdown::Both);
            let reason = format!("the far memory at {} is lost: {error}", self.node);
            Denial::new(Status::DEVICE_UNAVAILABLE, reason)
        })
    }

    fn ask<T: bytemuck::Pod>(&self, kind: u64, word: u64) -> Result<T, LinkError> {
        let mut talk = self.talk.lock();
        let outcome = (talk.order(kind, [word, 0, 0], &[])).and_then(|()| talk.answer(Some(SLOW)));
        outcome.inspect_err(|error| {
            if !matches!(error, LinkError::Failed(_)) {
                self.road.close(error);
            }
        })
    }
}

pub struct Leases {
    options: StewardOptions,
    keys: Keys,
    roads: Arc<Roads>,
    /// Lost ones stay, since their numbers may not be used again.
    by_peer: Mutex<HashMap<Peer, Arc<Lease>>>,
    /// Held while a node is being looked for.
    allocating: Mutex<()>,
    complaints: Mutex<Throttle>,
}

impl Leases {
    pub fn new(options: StewardOptions, keys: Keys, roads: Arc<Roads>) -> Self {
        Self {
            options,
            keys,
            roads,
            by_peer: Mutex::default(),
            allocating: Mutex::default(),
            complaints: Mutex::default(),
        }
    }

    pub fn complain(&self, error: &LinkError) {
        if let Some(line) = self
            .complaints
            .lock()
            .pass(format_args!("a copy of far memory failed: {error}"))
        {
            log::warn!("{line}");
        }
    }

    pub fn carry_out(&self, errand: Errand) -> Result<Vec<u8>, Denial> {
        match errand {
            Errand::Allocate { len, node } => return self.allocate(len as u64, &node),
            Errand::Introduce(peer) => return Ok(self.live(peer)?.introduction.clone()),
            Errand::Check(peer) => drop(self.live(peer)?),
            Errand::Free(place) => {
                // What a lost node held is free.
                if let Ok(lease) = self.live(place.peer())
                    && let Err(LinkError::Failed(reason)) =
                        lease.ask::<()>(kind::FREE, place.offset())
                {
                    return Err(Denial::new(Status::INVALID_VALUE, reason));
                }
            }
            Errand::Copy { to, from, len } => self.copy(to, from, len as u64)?,
            Errand::Connect { .. } | Errand::Sever => {
                return Err(Denial::new(
                    Status::INVALID_VALUE,
                    "that errand is a ferry's",
                ));
            }
        }
        Ok(Vec::new())
    }

    fn live(&self, peer: Peer) -> Result<Arc<Lease>, Denial> {
        let lease = self.by_peer.lock().get(&peer).cloned();
        let lease =
            lease.ok_or_else(|| Denial::new(Status::INVALID_VALUE, "no node has that number"))?;
        lease.check().map(|()| lease)
    }

    /// Asks the operator's nodes in turn, and then the pool's. `name` only selects among those.
    fn allocate(&self, len: u64, name: &str) -> Result<Vec<u8>, Denial> {
        let StewardOptions { lenders, pool, .. } = &self.options;
        if lenders.is_empty() && pool.is_none() {
            return Err(Denial::unsupported(
                "the host gives this program none: start it with --far",
            ));
        }
        let _turn = self.allocating.lock();
        let pooled =
            pool.iter()
                .flat_map(|list| match list(if name.is_empty() { len } else { 0 }) {
                    Ok(all) => all.into_iter().map(Ok).collect(),
                    Err(reason) => vec![Err(reason)],
                });
        let is_meant = |lender: &Result<Lender, String>| {
            (lender.as_ref().ok()).is_none_or(|lender| name.is_empty() || lender.is_called(name))
        };
        let candidates = lenders
            .iter()
            .cloned()
            .map(Ok)
            .chain(pooled)
            .filter(is_meant);
        let mut refusals = Vec::new();
        for lender in candidates.take(lenders.len() + MAX_TRIES) {
            match lender.and_then(|lender| self.allocate_at(&lender, len)) {
                Ok(result) => return Ok(result),
                Err(reason) => refusals.push(reason),
            }
        }
        Err(match (&refusals[..], name) {
            ([], "") => Denial::new(Status::OUT_OF_MEMORY, "no node of the pool lends memory"),
            ([], _) => {
                let name = inert(&name[..name.floor_char_boundary(MAX_NAME_LEN)]);
                let reason =
                    format!("{name} is not a memory node that the host's --far gives this program");
                Denial::new(Status::INVALID_VALUE, reason)
            }
            _ => Denial::new(Status::OUT_OF_MEMORY, refusals.join("; ")),
        })
    }

    /// Returns the place, and then the node's address.
    fn allocate_at(&self, lender: &Lender, len: u64) -> Result<Vec<u8>, String> {
        let node = &lender.node;
        let leases = self.by_peer.lock().clone();
        let known = leases
            .values()
            .find(|lease| lease.node == *node && lease.check().is_ok());
        let (lease, offset) = match known {
            Some(lease) => {
                (lease.ask(kind::ALLOCATE, len)).map(|offset| (Arc::clone(lease), offset))
            }
            None => {
                let peer = Peer::lenders().find(|peer| !leases.contains_key(peer));
                let most = Peer::lenders().len();
                self.open(
                    lender,
                    peer.ok_or(format!("a process can use {most} memory nodes in its life"))?,
                    len,
                )
            }
        }
        .map_err(|cause| {
            let node = node.clone();
            Unreachable { node, cause }.to_string()
        })?;
        let mut result = Vec::new();
        result.put(Place::memory(lease.peer, offset).0);
        result.put_list(node.to_string().as_bytes());
        Ok(result)
    }

    /// Takes a lease with its first allocation, so that a node which has no room costs no number.
    fn open(&self, lender: &Lender, peer: Peer, len: u64) -> Result<(Arc<Lease>, u64), LinkError> {
        let Lender { node, limit } = lender.clone();
        let terms = LeaseTerms {
            transport: node.transport,
            tenant: self.options.tenant,
            limit,
        };
        let (setup, introduction) =
            dial((&*node.host, node.port), &self.keys, &Opening::Lease(terms))?;
        // This host may know the node by another address than its own.
        let store = Introduction {
            address: setup.peer_addr(),
            ..Introduction::open(&introduction, &self.keys)?
        };
        let (socket, mut talk) = (setup.socket().try_clone()?, Talk(setup.into_wire(true)));
        talk.order(kind::ALLOCATE, [len, 0, 0], &[])?;
        let offset = talk.answer(Some(SLOW))?;
        let lease = Arc::new(Lease {
            road: self.roads.open(store, peer, peer)?,
            peer,
            node,
            talk: Mutex::new(talk),
            socket,
            introduction,
        });
        self.by_peer.lock().insert(peer, Arc::clone(&lease));
        log::info!("a client has far memory at {}", lease.node);
        Ok((lease, offset))
    }

    /// Has the destination's node get the bytes.
    fn copy(&self, to: Place, from: Place, len: u64) -> Result<(), Denial> {
        let (destination, source) = (self.live(to.peer())?, self.live(from.peer())?);
        let order = |kind, words, bytes: &[u8], status| {
            let outcome = destination.road.with_visit(|visit| {
                visit.talk.order(kind, words, bytes)?;
                visit.talk.answer::<()>(Some(SLOW))
            });
            outcome.or_else(|error| {
                destination.check().and(source.check())?;
                Err(Denial::new(
                    status,
                    format!("at {}: {error}", destination.node),
                ))
            })
        };
        let failed = Status::DEVICE_UNAVAILABLE;
        if to.peer() == from.peer() {
            return order(kind::SHIFT, [to.offset(), len, from.offset()], &[], failed);
        }
        let words = [from.peer().number(), source.introduction.len() as u64, 0];
        order(
            kind::CONNECT,
            words,
            &source.introduction,
            Status::NOT_SUPPORTED,
        )?;
        order(kind::FETCH, [to.offset(), len, from.0], &[], failed)
    }
}
