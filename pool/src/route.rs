//! How this host reaches a node of the pool.

use std::net::IpAddr;
use std::path::PathBuf;

use margay_fabric::{Keys, NodeAddress, Transport};
use margay_node::{Gpu, Hold, Petition, Rejection};

use crate::{NodeRecord, Reach};

/// Where a node is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// At this socket of this host.
    Local(PathBuf),
    /// Across the network.
    Remote(NodeAddress),
}

impl Route {
    /// How good it is.
    pub fn reach(&self) -> Reach {
        match self {
            Self::Local(_) => Reach::Local,
            Self::Remote(node) if node.transport == Transport::Rdma => Reach::Rdma,
            Self::Remote(_) => Reach::Tcp,
        }
    }
}

/// What the processes of this host have in common, until it reboots.
pub fn this_host() -> String {
    let id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    id.map_or_else(|_| host_name(), |id| id.trim().to_owned())
}

pub fn host_name() -> String {
    let names = rustix::system::uname();
    names.nodename().to_string_lossy().into_owned()
}

/// What this process has for reaching nodes.
#[derive(Clone, Debug)]
pub struct Vantage {
    pub host: String,
    /// The sockets that the user or the defaults name. A socket shows no credential, so a record
    /// alone must not send a tenant's memory to one.
    pub sockets: Vec<PathBuf>,
    pub keys: Option<Keys>,
    pub has_rdma: bool,
}

impl Vantage {
    /// The best way to a node, or the one that is wanted.
    pub fn route(&self, node: &NodeRecord, wanted: Option<Reach>) -> Option<Route> {
        let allowed = Reach::ALL.into_iter();
        let mut allowed = allowed.filter(|&reach| wanted.is_none_or(|wanted| wanted == reach));
        allowed.find_map(|reach| self.route_by(node, reach))
    }

    pub fn route_by(&self, node: &NodeRecord, reach: Reach) -> Option<Route> {
        let is_here = node.host == self.host;
        match reach {
            Reach::Local if is_here && self.sockets.contains(&node.socket) => {
                return Some(Route::Local(node.socket.clone()));
            }
            Reach::Local => return None,
            Reach::Rdma if !self.has_rdma => return None,
            _ if self.keys.is_none() || !node.transports.iter().any(|it| it == reach.name()) => {
                return None;
            }
            _ => {}
        }
        let address: NodeAddress = [reach.name(), "://", &node.address].concat().parse().ok()?;
        let is_loopback = address.host == "localhost"
            || address
                .host
                .parse()
                .is_ok_and(|ip: IpAddr| ip.is_loopback());
        (is_here || !is_loopback).then_some(Route::Remote(address))
    }

    /// Asks a node for GPUs. Another host knows the tenant by its credential, not by `tenant`.
    pub fn hold(
        &self,
        route: &Route,
        tenant: &str,
        petition: &Petition,
    ) -> Result<(Hold, Vec<Gpu>), Rejection> {
        let (hold, gpus) = match (route, &self.keys) {
            (Route::Local(socket), _) => margay_node::hold(socket, tenant, petition),
            (Route::Remote(node), Some(keys)) => margay_fabric::hold(node, keys, petition),
            (Route::Remote(_), None) => Err(Rejection::for_good("it needs --keys")),
        }?;
        match gpus.iter().map(|gpu| &gpu.index).eq(&petition.gpus) {
            true => Ok((hold, gpus)),
            false => Err(Rejection::for_good(
                "it granted other GPUs than were asked for",
            )),
        }
    }
}
