//! The stores that one ferry, steward or memory node can reach for its client.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use margay_wire::far::{Peer, Place};
use parking_lot::Mutex;

use super::order::has_hung_up;
use super::store::Sockets;
use super::visit::Visit;
use super::{Introduction, Near, Way};
use crate::Transport;
use crate::keys::{Keys, Name};
use crate::link::LinkError;
use crate::opening::Calling;

/// The way to one store: as many visits as there have been transfers at once.
pub struct Road {
    address: SocketAddr,
    keys: Keys,
    calling: Calling,
    idle: Mutex<Vec<Visit>>,
    sockets: Sockets,
    /// Why it is closed for good.
    loss: OnceLock<String>,
    /// By [`Way`].
    carried: [AtomicU64; 2],
}

impl Road {
    /// Makes the first visit.
    pub fn open(
        address: SocketAddr,
        keys: &Keys,
        calling: Calling,
    ) -> Result<Arc<Self>, LinkError> {
        let sockets = Sockets::default();
        Ok(Arc::new(Self {
            idle: Mutex::new(vec![Visit::open(address, keys, &calling, &sockets)?]),
            address,
            keys: keys.clone(),
            calling,
            sockets,
            loss: OnceLock::new(),
            carried: Default::default(),
        }))
    }

    /// Fails if it is closed.
    pub fn check(&self) -> Result<(), LinkError> {
        (self.loss.get()).map_or(Ok(()), |loss| Err(LinkError::Failed(loss.clone())))
    }

    /// Ends all its visits, so that nothing more waits for the node. Returns whether it was open.
    pub fn close(&self, reason: &dyn std::fmt::Display) -> bool {
        let was_open = self.loss.set(reason.to_string()).is_ok();
        self.sockets.close();
        self.idle.lock().clear();
        was_open
    }

    /// Uses a visit. Any failure but a refusal closes the road.
    pub fn with_visit<T>(
        &self,
        work: impl FnOnce(&mut Visit) -> Result<T, LinkError>,
    ) -> Result<T, LinkError> {
        self.check()?;
        let idle = self.idle.lock().pop();
        let open = || Visit::open(self.address, &self.keys, &self.calling, &self.sockets);
        let outcome = idle.map_or_else(open, Ok).and_then(|mut visit| {
            let outcome = work(&mut visit);
            if let Ok(_) | Err(LinkError::Failed(_)) = outcome {
                self.idle.lock().push(visit);
            }
            outcome
        });
        outcome.inspect_err(|error| {
            if !matches!(error, LinkError::Failed(_)) {
                self.lose(error);
            }
        })
    }

    fn lose(&self, error: &LinkError) {
        if self.close(error) {
            log::warn!("lost the direct path to {}: {error}", self.address);
        }
    }

    /// Moves bytes to or from a place at the store, and returns once they have landed.
    pub fn transfer(&self, place: Place, near: Near, way: Way) -> Result<(), LinkError> {
        match place.is_meeting() {
            // Only a closed connection tells the other worker that its chunk has failed.
            true => (self.with_visit(|visit| visit.meet(place.offset(), near, way)))
                .inspect_err(|error| self.lose(error))?,
            false => self.with_visit(|visit| visit.transfer(place.offset(), near, way))?,
        }
        self.carried[way as usize].fetch_add(near.span.len() as u64, Ordering::Relaxed);
        Ok(())
    }
}

impl Drop for Road {
    fn drop(&mut self) {
        let (transport, address) = (self.calling.transport, self.address);
        let [read, written] = self.carried.each_mut().map(|count| *count.get_mut());
        log::info!(
            "the direct path to {transport}://{address} read {read} bytes and wrote {written}"
        );
    }
}

/// All the roads of one traveller, by the numbers that its client has given them.
pub struct Roads {
    keys: Keys,
    /// Whom a node travels for. A client's own credential says that itself.
    client: Option<Name>,
    /// Whether the client's host has named this end by RDMA, or is this end.
    may_use_rdma: bool,
    wants_encryption: bool,
    /// None once they are closed.
    by_peer: Mutex<Option<HashMap<Peer, Arc<Road>>>>,
}

impl Roads {
    /// Those of a node, which a client has reached by `transport`.
    pub fn of_node(keys: Keys, client: Name, transport: Transport, is_encrypted: bool) -> Self {
        Self {
            client: Some(client),
            may_use_rdma: transport == Transport::Rdma,
            wants_encryption: is_encrypted,
            ..Self::of_client(keys)
        }
    }

    /// Those of the client's own host.
    pub fn of_client(keys: Keys) -> Self {
        Self {
            keys,
            client: None,
            may_use_rdma: true,
            wants_encryption: false,
            by_peer: Mutex::new(Some(HashMap::new())),
        }
    }

    /// The road to a peer, if there is one.
    pub fn get(&self, peer: Peer) -> Option<Arc<Road>> {
        self.by_peer.lock().as_ref()?.get(&peer).cloned()
    }

    /// Opens a road to a store by exactly the transport that is given, as `peer`.
    pub fn open(&self, store: Introduction, peer: Peer, own: Peer) -> Result<Arc<Road>, LinkError> {
        let calling = Calling {
            token: store.token,
            transport: store.transport,
            wants_encryption: self.wants_encryption,
            own,
            client: self.client.clone(),
        };
        let road = Road::open(store.address, &self.keys, calling)?;
        let mut all = self.by_peer.lock();
        let place = all.as_mut().ok_or(LinkError::Closed)?.entry(peer);
        Ok(Arc::clone(place.or_insert(road)))
    }

    /// Opens a road to the store that a node has introduced, unless there is one.
    pub fn connect(&self, sealed: &[u8], peer: Peer, own: Peer) -> Result<(), String> {
        if let Some(road) = self.get(peer) {
            let probe = |visit: &mut Visit| match has_hung_up(visit.talk.0.socket()) {
                true => Err(LinkError::Closed),
                false => Ok(()),
            };
            return road.with_visit(probe).map_err(|error| error.to_string());
        }
        let store = Introduction::open(sealed, &self.keys).map_err(|error| error.to_string())?;
        let address = store.address;
        if store.transport == Transport::Rdma && self.may_use_rdma {
            match self.open(store, peer, own) {
                Ok(_) => return Ok(()),
                Err(error) => log::warn!("no RDMA to {address}, so trying TCP: {error}"),
            }
        }
        let transport = Transport::Tcp;
        let opened = self.open(Introduction { transport, ..store }, peer, own);
        (opened.map(drop)).map_err(|error| format!("{address} cannot be reached: {error}"))
    }

    /// Moves bytes to or from a place at a peer.
    pub fn transfer(&self, place: Place, near: Near, way: Way) -> Result<(), LinkError> {
        let unknown = || LinkError::Failed("no node has that number".to_owned());
        (self.get(place.peer()).ok_or_else(unknown)?).transfer(place, near, way)
    }

    /// Closes the roads to other sites.
    pub fn sever(&self) {
        let all = self.by_peer.lock();
        for (_, road) in all.iter().flatten().filter(|(peer, _)| peer.is_site()) {
            road.close(&"an earlier copy between the two was given up");
        }
    }

    /// Closes them all, and refuses later ones.
    pub fn close(&self) {
        let all = self.by_peer.lock().take();
        for road in all.into_iter().flat_map(HashMap::into_values) {
            road.close(&"the client has ended");
        }
    }
}
