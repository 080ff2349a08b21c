//! Rails: pairs of a port here and a port there, across which copies are striped.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fmt};

use bytemuck::{Pod, Zeroable};
use margay_verbs::{Depths, Domain, Endpoint, Listener, Port};

use crate::Tuning;
use crate::link::{Grant, LinkError};

/// A [`Grant`] has a key for each.
pub const MAX_RAILS: usize = size_of::<Grant>() / size_of::<u64>();
/// Lists the adapters, ports or interfaces to use, where not all should be.
const VARIABLE: &str = "MARGAY_RAILS";
/// How long a rail is tried before the client does without it.
const PATIENCE: Duration = Duration::from_secs(3);

/// The ports that this process may use.
pub fn ports() -> Result<Vec<Port>, LinkError> {
    let mut ports = Port::all()?;
    if let Some(names) = env::var(VARIABLE).ok().filter(|names| !names.is_empty()) {
        let all: Vec<_> = ports.iter().map(Port::to_string).collect();
        ports.retain(|port| names.split(',').any(|name| port.is_named(name)));
        if ports.is_empty() {
            return Err(LinkError::Failed(format!(
                "{VARIABLE} is {names:?}, which names none of the RDMA ports that are up: {}",
                all.join(", ")
            )));
        }
    }
    Ok(ports)
}

/// One address at which a node awaits a client's queue pairs.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Offer {
    ip: [u8; 16],
    number: u16,
    /// The same for all addresses of one port.
    port: u16,
}

impl Offer {
    /// An offer for each port and its listener.
    pub fn all(ports: &[Port], listeners: &[Listener]) -> Vec<Self> {
        let offer = |(port, listener): (&Port, &Listener)| Self {
            ip: match port.address() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                IpAddr::V6(ip) => ip.octets(),
            },
            number: listener.address().port(),
            port: (0..)
                .zip(ports)
                .find(|(_, other)| other.is_same_as(port))
                .map_or(0, |(index, _)| index),
        };
        ports.iter().zip(listeners).map(offer).collect()
    }

    pub fn address(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.number)
    }
}

/// Pairs our ports with the indices of offers, using no port twice.
///
/// A pair is on one subnet, or is the two ends of the authenticated connection, which comes first
/// and may be routed.
pub fn choose(
    mut ports: Vec<Port>,
    offers: &[Offer],
    ends: [SocketAddr; 2],
) -> Result<(Vec<Port>, Vec<usize>), LinkError> {
    let [ours, theirs] = ends.map(|end| end.ip().to_canonical());
    ports.sort_by_key(|port| port.address() != ours);
    let mut candidates: Vec<_> = offers.iter().enumerate().collect();
    candidates.sort_by_key(|(_, offer)| offer.address().ip() != theirs);

    let (mut near, mut far, mut failure) = (Vec::<Port>::new(), Vec::<usize>::new(), None);
    for (index, offer) in candidates {
        let address = offer.address();
        let suits = |port: &&Port| {
            !near.iter().any(|taken| taken.is_same_as(port))
                && (port.is_beside(address.ip())
                    || (port.address(), address.ip()) == (ours, theirs))
        };
        let is_free =
            far.len() < MAX_RAILS && far.iter().all(|&taken| offers[taken].port != offer.port);
        let Some(port) = ports.iter().find(suits).filter(|_| is_free) else {
            continue;
        };
        match Endpoint::resolve(port, address, Instant::now() + PATIENCE) {
            Ok(_) => {
                near.push(port.clone());
                far.push(index);
            }
            Err(error) => {
                log::warn!("doing without the rail from {port}: {error}");
                failure = Some(error.into());
            }
        }
    }
    if near.is_empty() {
        let ours: Vec<_> = ports.iter().map(Port::address).collect();
        let theirs: Vec<_> = offers.iter().map(|offer| offer.address().ip()).collect();
        return Err(failure.unwrap_or_else(|| LinkError::Failed(format!(
            "none of the node's RDMA ports {theirs:?} is on a subnet of this host's {ours:?}: if RDMA is routed between them, name the node by its port's address"
        ))));
    }
    Ok((near, far))
}

/// This end's ports, and the domains of their lanes.
pub struct Rails {
    /// Each with the index of its domain.
    ports: Vec<(Port, usize)>,
    /// One for each adapter, so that its ports share registrations.
    domains: Vec<Arc<Domain>>,
}

impl Rails {
    pub fn new(ports: Vec<Port>, tuning: Tuning, depths: Depths) -> Result<Self, LinkError> {
        let (mut placed, mut domains) = (Vec::<(Port, usize)>::new(), Vec::new());
        for port in &ports {
            let is_sibling = |other: &Port| other.adapter() == port.adapter();
            let domain = match placed.iter().find(|(other, _)| is_sibling(other)) {
                Some(&(_, domain)) => domain,
                None => {
                    let lanes =
                        ports.iter().filter(|other| is_sibling(other)).count() * tuning.lanes();
                    let completions = lanes * usize::from(depths.send);
                    domains.push(Domain::new(
                        port,
                        completions.try_into().unwrap_or(u16::MAX),
                    )?);
                    domains.len() - 1
                }
            };
            placed.push((port.clone(), domain));
        }
        Ok(Self {
            ports: placed,
            domains,
        })
    }

    pub fn count(&self) -> usize {
        self.ports.len()
    }

    pub fn port(&self, rail: usize) -> &Port {
        &self.ports[rail].0
    }

    pub fn domains(&self) -> &[Arc<Domain>] {
        &self.domains
    }

    /// Where a rail's domain is in [`domains`](Self::domains).
    pub fn domain_index(&self, rail: usize) -> usize {
        self.ports[rail].1
    }

    pub fn domain(&self, rail: usize) -> &Arc<Domain> {
        &self.domains[self.domain_index(rail)]
    }
}

impl fmt::Display for Rails {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self
            .ports
            .iter()
            .map(|(port, _)| port.to_string())
            .collect();
        f.write_str(&names.join(" and "))
    }
}
