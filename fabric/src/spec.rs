//! How a GPU on another host is named.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use margay_abi::{Uuid, visible_devices};
use margay_node::{ClaimId, Share};

/// The TCP port on which a node listens unless it is told another.
pub const DEFAULT_PORT: u16 = 7451;

/// What carries commands and data once both ends have authenticated over TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transport {
    /// TCP, encrypted unless the node's operator has turned that off.
    Tcp,
    /// InfiniBand or RoCE.
    Rdma,
}

impl Transport {
    pub(crate) fn rdma_if(is_rdma: bool) -> Self {
        if is_rdma { Self::Rdma } else { Self::Tcp }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
        })
    }
}

/// Text that names no node, or no GPU of one.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRemote {
    /// It is no [`NodeAddress`].
    #[error(
        "{0:?} names no node: write tcp://HOST[:PORT] or rdma://HOST[:PORT], with an IPv6 address in brackets"
    )]
    Node(String),
    /// It is no [`RemoteSpec`].
    #[error("{0:?} names no GPU of the node: end it with /INDEX or /GPU-UUID")]
    Device(String),
}

/// A node, and how to reach it: `tcp://HOST[:PORT]` or `rdma://HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeAddress {
    /// What carries commands and data.
    pub transport: Transport,
    /// A name in lower case, or an IP address without brackets.
    pub host: String,
    /// The TCP port on which the node listens, whatever the transport.
    pub port: u16,
}

/// Splits `HOST[:PORT]`, where an IPv6 host is in brackets.
pub(crate) fn host_and_port(text: &str) -> Option<(String, u16)> {
    let (host, rest) = if let Some(bracketed) = text.strip_prefix('[') {
        let (host, rest) = bracketed.split_once(']')?;
        (host.parse::<Ipv6Addr>().ok()?.to_string(), rest)
    } else {
        let (host, rest) = text.split_at(text.find(':').unwrap_or(text.len()));
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        // A bare number would be taken for an IPv4 address.
        let is_name = !host.chars().all(|c| c.is_ascii_digit()) && host.chars().all(is_allowed);
        (is_name.then(|| host.to_ascii_lowercase())?, rest)
    };
    let port = match rest {
        "" => DEFAULT_PORT,
        _ => rest.strip_prefix(':')?.parse().ok()?,
    };
    Some((host, port))
}

impl FromStr for NodeAddress {
    type Err = BadRemote;

    fn from_str(text: &str) -> Result<Self, BadRemote> {
        let bad = || BadRemote::Node(text.to_owned());
        let (transport, rest) = match text.split_once("://") {
            Some(("tcp", rest)) => (Transport::Tcp, rest),
            Some(("rdma", rest)) => (Transport::Rdma, rest),
            _ => return Err(bad()),
        };
        let address = host_and_port(rest).filter(|&(_, port)| port != 0);
        let (host, port) = address.ok_or_else(bad)?;
        Ok(Self {
            transport,
            host,
            port,
        })
    }
}

impl fmt::Display for NodeAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "{}://[{}]:{}", self.transport, self.host, self.port),
            false => write!(f, "{}://{}:{}", self.transport, self.host, self.port),
        }
    }
}

/// One GPU of a node: the node's address, then `/INDEX` or `/GPU-UUID`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RemoteSpec {
    node: NodeAddress,
    device: String,
}

impl RemoteSpec {
    /// The node, and how to reach it.
    pub fn node(&self) -> &NodeAddress {
        &self.node
    }

    /// The GPU's index among those that the node offers, or a prefix of its UUID.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The GPU that it names among those that the node offers, if it names exactly one.
    pub fn choose(&self, offered: &[Uuid]) -> Option<Uuid> {
        visible_devices::find(&self.device, offered).map(|index| offered[index])
    }
}

impl FromStr for RemoteSpec {
    type Err = BadRemote;

    fn from_str(text: &str) -> Result<Self, BadRemote> {
        let (node, device) = text
            .rsplit_once('/')
            .filter(|(node, _)| node.contains("://"))
            .unwrap_or((text, ""));
        let node = node.parse()?;
        let is_uuid = |rest: &str| rest.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        if device.parse::<u32>().is_err() && !device.strip_prefix("GPU-").is_some_and(is_uuid) {
            return Err(BadRemote::Device(text.to_owned()));
        }
        let device = device.to_owned();
        Ok(Self { node, device })
    }
}

impl fmt::Display for RemoteSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.node, self.device)
    }
}

/// A GPU that a client asks its node for, with limits that can only lower the node's own:
/// `GPU-UUID[,memory=SIZE][,weight=N][,claim=ID]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loan {
    /// The GPU.
    pub uuid: Uuid,
    /// The tenant's part of it.
    pub share: Share,
    /// The claim of the pool's under which it is asked for.
    pub claim: Option<ClaimId>,
}

impl From<Uuid> for Loan {
    fn from(uuid: Uuid) -> Self {
        let (share, claim) = (Share::default(), None);
        Self { uuid, share, claim }
    }
}

impl FromStr for Loan {
    type Err = Box<dyn std::error::Error + Send + Sync>;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (text, claim) = match text.split_once(",claim=") {
            Some((text, claim)) => (text, Some(claim.parse()?)),
            None => (text, None),
        };
        let (uuid, share) = Share::split(text)?;
        let uuid = uuid.parse()?;
        Ok(Self { uuid, share, claim })
    }
}

impl fmt::Display for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.uuid, self.share)?;
        self.claim.map_or(Ok(()), |id| write!(f, ",claim={id}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_parses_to_one_spelling() {
        for (text, spelling) in [
            ("tcp://GPU1.example/0", "tcp://gpu1.example:7451/0"),
            ("rdma://192.0.2.1:9/GPU-0a1b", "rdma://192.0.2.1:9/GPU-0a1b"),
            ("tcp://[0:0::1]/3", "tcp://[::1]:7451/3"),
            ("tcp://[::1]:80/3", "tcp://[::1]:80/3"),
        ] {
            let spec: RemoteSpec = text.parse().unwrap();
            assert_eq!(spec.to_string(), spelling);
            assert_eq!(spelling.parse(), Ok(spec));
        }
    }

    #[test]
    fn a_refusal_names_the_wrong_half() {
        for text in [
            "udp://a/0",
            "tcp:///0",
            "tcp://::1/0",
            "tcp://a:0/0",
            "tcp://a:99999/0",
            "tcp://a b/0",
            "tcp://a/b/0",
        ] {
            assert!(
                matches!(text.parse::<RemoteSpec>(), Err(BadRemote::Node(_))),
                "{text}"
            );
        }
        for text in ["tcp://a", "tcp://a/", "tcp://a/-1", "tcp://a/GPU-x"] {
            assert!(
                matches!(text.parse::<RemoteSpec>(), Err(BadRemote::Device(_))),
                "{text}"
            );
        }
    }
}
