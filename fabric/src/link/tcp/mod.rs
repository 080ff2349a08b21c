//! The TCP link. Frames stay on the connection that set it up, and bulk data has connections of its
//! own for each direction, so that no call waits behind a chunk.
//!
//! Every connection authenticates by TLS. Only then, and only if the node says so, does it go on
//! unencrypted.

mod carrier;
mod porter;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use margay_wire::codec::{Reader, Writer};
use parking_lot::Mutex;

use super::{GatewayEnd, LinkError, RelayEnd};
use crate::Tuning;
use crate::dial::dial;
use crate::keys::{Keys, Name};
use crate::opening::{Opening, Token};
use crate::relay::ClientMemory;
use crate::setup::Setup;

/// What a gateway sends on a data connection for each move. A delivery's bytes follow it, and are
/// answered with one byte once they have landed. A fetch is answered with its bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Order {
    address: u64,
    len: u32,
    is_delivery: u32,
}

/// What all of a node's TCP links share.
#[derive(Debug)]
pub struct TcpTerms {
    is_encrypted: bool,
    /// The links that are waiting for their data connections.
    waiting: Mutex<HashMap<(Name, Token), mpsc::SyncSender<Setup>>>,
}

impl TcpTerms {
    pub fn new(is_encrypted: bool) -> Self {
        Self {
            is_encrypted,
            waiting: Mutex::default(),
        }
    }

    pub fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    /// Hands a connection to the link of the same client that has this token, or refuses it.
    pub fn join(&self, client: Name, token: Token, mut setup: Setup) -> Result<(), LinkError> {
        let link = self.waiting.lock().get(&(client, token)).cloned();
        let link = link.ok_or("no link of this client's is waiting for that connection");
        // If the link has all that it wants, the connection is closed.
        let _ = setup.or_refuse(link)?.try_send(setup);
        Ok(())
    }
}

pub fn connect(
    mut setup: Setup,
    keys: &Keys,
    tuning: Tuning,
    memory: &Arc<ClientMemory>,
) -> Result<RelayEnd, LinkError> {
    let terms = setup.receive()?;
    let mut terms = Reader::new(&terms);
    let (is_encrypted, token) = (terms.flag()?, Token(terms.get()?));
    if !is_encrypted {
        log::info!("the node at {} does not encrypt", setup.peer_addr());
    }
    for _ in 0..2 * tuning.lanes() {
        let (lane, _) = dial(setup.peer_addr(), keys, &Opening::Join(token))?;
        porter::spawn(lane.into_wire(is_encrypted), Arc::clone(memory))?;
    }
    Ok(RelayEnd {
        stream: Box::new(setup.into_wire(is_encrypted)),
        exposure: Box::new(porter::AlreadyExposed),
    })
}

pub fn accept(
    mut setup: Setup,
    client: &Name,
    tuning: Tuning,
    node: &TcpTerms,
) -> Result<GatewayEnd, LinkError> {
    let is_encrypted = node.is_encrypted;
    let (token, (sender, arrivals)) = (Token::random(), mpsc::sync_channel(1));
    let key = (client.clone(), token);
    node.waiting.lock().insert(key.clone(), sender);
    let mut terms = Vec::new();
    terms.put_flag(is_encrypted);
    terms.put(token.0);
    let lanes: Result<Vec<_>, LinkError> = setup.send(&terms).and_then(|()| {
        let next = |_| {
            let left = setup.deadline().saturating_duration_since(Instant::now());
            let mut lane: Setup = arrivals.recv_timeout(left).map_err(|_| LinkError::Silent)?;
            lane.send(&[])?;
            Ok(lane.into_wire(is_encrypted))
        };
        (0..2 * tuning.lanes()).map(next).collect()
    });
    node.waiting.lock().remove(&key);
    Ok(GatewayEnd {
        carrier: Box::new(carrier::Lanes(lanes?)),
        stream: Box::new(setup.into_wire(is_encrypted)),
    })
}
