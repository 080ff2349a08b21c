//! How one node learns where another holds a client's memory.

use std::net::SocketAddr;

use margay_wire::codec::{Reader, Writer};

use crate::Transport;
use crate::keys::{Keys, NodeKeys};
use crate::link::LinkError;
use crate::opening::Token;

const VERSION: u32 = 1;

/// A node's word on where one of its stores is. It travels through the client, which may be a guest,
/// so the node signs it: no guest can make anyone dial an address of its own choosing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Introduction {
    /// The node's own address on the connection by which the client's host reached it.
    pub address: SocketAddr,
    /// What the client's host named it by.
    pub transport: Transport,
    /// The store.
    pub token: Token,
}

impl Introduction {
    /// The introduction, signed.
    pub fn seal(&self, keys: &NodeKeys) -> Result<Vec<u8>, LinkError> {
        let mut statement = Vec::new();
        statement.put(VERSION);
        statement.put_flag(self.transport == Transport::Rdma);
        statement.put(self.token.0);
        let address = SocketAddr::new(self.address.ip().to_canonical(), self.address.port());
        statement.put_list(address.to_string().as_bytes());
        Ok(keys.seal().close(&statement)?)
    }

    /// Reads one, if a node of the cluster has signed it.
    pub fn open(sealed: &[u8], keys: &Keys) -> Result<Self, LinkError> {
        let refuse = |reason: &str| LinkError::Failed(reason.to_owned());
        let statement = keys.notary().open(sealed);
        let statement =
            statement.ok_or_else(|| refuse("no node of this cluster signed the introduction"))?;
        let mut reader = Reader::new(statement);
        if reader.get::<u32>()? != VERSION {
            return Err(refuse("the other node's Margay is newer: upgrade this one"));
        }
        Ok(Self {
            transport: Transport::rdma_if(reader.flag()?),
            token: Token(reader.get()?),
            address: (reader.text()?.parse())
                .map_err(|_| refuse("the introduction has no address"))?,
        })
    }
}
