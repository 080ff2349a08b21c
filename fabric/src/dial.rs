//! Reaching a node, and saying what to do when that fails.

use std::io::ErrorKind;

use margay_wire::codec::{Message, Reader};
use rustls::AlertDescription;

use crate::keys::Keys;
use crate::link::{LinkError, rdma};
use crate::opening::{Offer, Opening, RemoteDevice};
use crate::setup::Setup;
use crate::{NodeAddress, Transport};

/// Why a node cannot be used, with the cure.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {node}: {}", explain(cause))]
pub struct Unreachable {
    /// The node.
    pub node: NodeAddress,
    /// What went wrong.
    pub cause: LinkError,
}

const WRONG_KEYS: &str =
    "give --keys a credential from the same `margay keys` folder as the node's";
const WRONG_PORT: &str = "check that the port is the one given to `margay node --listen`";

fn explain(cause: &LinkError) -> String {
    use AlertDescription::{BadCertificate, DecryptError, UnknownCA, UnsupportedCertificate};
    match cause {
        LinkError::Io(error) if error.kind() == ErrorKind::ConnectionRefused => {
            "nothing listens there: start `margay node --listen ADDRESS` on that host, with an \
             address that this one can reach (a node listens on loopback unless told otherwise)"
                .to_owned()
        }
        LinkError::Io(error) => {
            format!("{error}: check the host's name, the route to it, and any firewall between")
        }
        LinkError::Tls(rustls::Error::InvalidCertificate(_)) => {
            format!("its credential is not a node's of this cluster: {WRONG_KEYS}")
        }
        LinkError::Tls(rustls::Error::AlertReceived(
            BadCertificate | DecryptError | UnknownCA | UnsupportedCertificate,
        )) => format!("it refuses this client's credential: {WRONG_KEYS}"),
        LinkError::Failed(reason) => reason.clone(),
        _ => format!("{cause}; {WRONG_PORT}, and see the node's log"),
    }
}

/// Connects and authenticates, says why, and returns the connection with the node's answer.
pub(crate) fn dial(
    address: impl std::net::ToSocketAddrs,
    keys: &Keys,
    opening: &Opening,
) -> Result<(Setup, Vec<u8>), LinkError> {
    let mut setup = Setup::connect(address, keys)?;
    setup.send(&opening.to_bytes())?;
    let answer = setup.receive()?;
    Ok((setup, answer))
}

/// Asks a node which GPUs this credential may use. A spec's index counts among them.
pub fn survey(node: &NodeAddress, keys: &Keys) -> Result<Vec<RemoteDevice>, Unreachable> {
    dial((&*node.host, node.port), keys, &Opening::Survey)
        .and_then(|(_, answer)| Ok(Offer::decode(&mut Reader::new(&answer))?.0))
        .map_err(|cause| Unreachable {
            node: node.clone(),
            cause: match (&cause, node.transport) {
                // The node's address may be behind a port that is down, which is the better clue.
                (LinkError::Io(_) | LinkError::Silent, Transport::Rdma) => {
                    rdma::check().err().unwrap_or(cause)
                }
                _ => cause,
            },
        })
}
