//! A claim on a node's GPUs, which lasts as long as its connection.

use std::os::fd::{AsFd, OwnedFd};

use margay_node::{Gpu, Hold, Node, Petition, Rejection, Verdict};
use margay_wire::codec::Malformed;

use crate::dial::{Unreachable, dial};
use crate::keys::{Keys, Name};
use crate::link::{LinkError, rdma};
use crate::opening::Opening;
use crate::{NodeAddress, Setup};

/// Whether this host has a port for RDMA that is up.
pub fn has_rdma() -> bool {
    rdma::check().is_ok()
}

/// Asks a node for GPUs, and returns them with the hold on them.
pub fn hold(
    node: &NodeAddress,
    keys: &Keys,
    petition: &Petition,
) -> Result<(Hold, Vec<Gpu>), Rejection> {
    let ask = || -> Result<(Setup, Verdict), LinkError> {
        let opening = Opening::Hold(petition.clone());
        let (setup, answer) = dial((&*node.host, node.port), keys, &opening)?;
        let verdict = serde_json::from_slice(&answer);
        Ok((
            setup,
            verdict.map_err(|_| Malformed::Impossible("verdict"))?,
        ))
    };
    let (setup, verdict) = ask().map_err(|cause| {
        let node = node.clone();
        Rejection::for_now(Unreachable { node, cause })
    })?;
    verdict.map(|gpus| (OwnedFd::from(setup.into_socket()).into(), gpus))
}

/// The node's end. The kernel's keep-alive finds a claimant whose host has died.
pub(crate) fn serve(
    node: &Node,
    mut setup: Setup,
    name: &Name,
    petition: Petition,
) -> Result<(), LinkError> {
    let reservation = node.reserve(name.as_str(), petition);
    let verdict = reservation.as_ref().map(|granted| granted.gpus());
    setup.send(&serde_json::to_vec(&verdict).map_err(std::io::Error::from)?)?;
    if let Ok(reservation) = reservation {
        reservation.keep_while(setup.into_socket().as_fd());
    }
    Ok(())
}
