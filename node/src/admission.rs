//! Who asks for GPUs, and what the configuration grants them.

use std::fmt;
use std::net::SocketAddr;

use margay_abi::Uuid;
use serde::{Deserialize, Serialize};

use crate::launcher::{find, list};
use crate::text::{MAX_NAME_LEN, is_name};
use crate::{ClaimId, Config, Gpu, GpuOption, GpuSpec, Share};

/// How a tenant reaches the node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Origin {
    /// A VM on this host.
    Vm,
    /// A `margay run` on this host.
    Run,
    /// Another host, whose credential gives the tenant's name.
    Remote {
        /// The link, such as `tcp+tls` or `rdma`.
        transport: String,
        /// Where it connects from.
        peer: SocketAddr,
    },
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vm => f.write_str("vm"),
            Self::Run => f.write_str("run"),
            Self::Remote { transport, peer } => write!(f, "{transport} {peer}"),
        }
    }
}

/// Some of the GPUs that a tenant may use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Choice {
    /// All of them.
    All,
    /// The one at this position among them.
    Nth(usize),
    /// The one with this index on its host, or whose UUID starts so.
    Named(String),
}

/// What a tenant asks for. It can only lower a limit that the node sets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wish {
    /// Which GPUs.
    pub gpus: Choice,
    /// Its part of each.
    pub share: Share,
}

impl Wish {
    /// What `--gpu` options ask of a node.
    pub fn from_options(options: &[GpuOption]) -> Vec<Self> {
        let wish = |(position, option): (usize, &GpuOption)| Self {
            gpus: match &option.spec {
                GpuSpec::Auto | GpuSpec::Driver(_) | GpuSpec::None => Choice::All,
                GpuSpec::Cpu => Choice::Nth(position),
                GpuSpec::Nvidia(name) => Choice::Named(name.clone()),
            },
            share: option.share,
        };
        options.iter().enumerate().map(wish).collect()
    }

    /// The positions in `gpus` that it asks for.
    fn positions(&self, gpus: &[Gpu]) -> Option<Vec<usize>> {
        match &self.gpus {
            Choice::All => Some((0..gpus.len()).collect()),
            Choice::Nth(position) => (*position < gpus.len()).then(|| vec![*position]),
            Choice::Named(name) => Some(vec![find(name, gpus)?]),
        }
    }
}

/// One who asks to be a tenant. All that go by one name share its quotas and its weight.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applicant {
    /// The VM's name, or the credential's.
    pub name: String,
    /// How it reaches the node.
    pub origin: Origin,
    /// The GPUs that it wants, in order. None means all that it may use.
    pub wishes: Vec<Wish>,
    /// The claim of the pool's under which it comes.
    #[serde(default)]
    pub claim: Option<ClaimId>,
}

impl Applicant {
    /// One who wants all the GPUs that it may use.
    pub fn new(name: impl Into<String>, origin: Origin) -> Self {
        Self {
            name: name.into(),
            origin,
            wishes: Vec::new(),
            claim: None,
        }
    }

    /// The same, wanting only these GPUs, in this order.
    #[must_use]
    pub fn only(self, gpus: &[Uuid]) -> Self {
        let wish = |uuid: &Uuid| Wish {
            gpus: Choice::Named(uuid.to_string()),
            share: Share::default(),
        };
        let wishes = gpus.iter().map(wish).collect();
        Self { wishes, ..self }
    }
}

/// Why a tenant or a client is not admitted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    /// No tenant can have the name.
    #[error(
        "a tenant's name has 1 to {MAX_NAME_LEN} bytes, no control or invisible characters, and no space at either end"
    )]
    BadName,
    /// The node admits only those that it lists.
    #[error(
        "the node has no tenant {0:?}: give a name that it lists, or add [tenant.{0:?}] to its configuration"
    )]
    Unlisted(String),
    /// The name is another user's.
    #[error("the name {0:?} belongs to another user: give your own with --name")]
    WrongUser(String),
    /// It may use no GPU.
    #[error("the node gives {0:?} no GPU: see `gpus` in its configuration")]
    NoGpus(String),
    /// It asks for a GPU that it may not use, or that is not there.
    #[error("{0:?} asks for a GPU that the node does not give it: choose among {1}")]
    NoSuchGpu(String, String),
    /// The operator is emptying the node.
    #[error(
        "the node is draining and takes no new clients: use another, or end that with `margay drain --undo`"
    )]
    Draining,
    /// It has all the clients that it may.
    #[error(
        "{0:?} has reached its limit of {1} processes that use the GPU at once: end one, or raise `clients` in the node's configuration"
    )]
    TooManyClients(String, u32),
    /// The node has all the tenants that it can.
    #[error("the node has reached its limit of {0} VMs, runs and remote connections: end one")]
    TooManyTenants(usize),
    /// The host lacks something, or the node cannot be reached.
    #[error("{0}")]
    Failed(String),
}

impl From<std::io::Error> for Refusal {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<Refusal> for std::io::Error {
    fn from(refusal: Refusal) -> Self {
        Self::other(refusal)
    }
}

/// The node's GPUs that an applicant gets, by position, with what it asks of each.
pub(crate) type Grant = Vec<(usize, Share)>;

/// Decides on an applicant. `user` is that of a process that came by the node's socket.
pub(crate) fn grant(
    config: &Config,
    gpus: &[Gpu],
    Applicant { name, wishes, .. }: &Applicant,
    user: Option<u32>,
) -> Result<Grant, Refusal> {
    if !is_name(name) {
        return Err(Refusal::BadName);
    }
    if config.table(name).is_none() && !config.node.admit_unlisted {
        return Err(Refusal::Unlisted(name.clone()));
    }
    if let (Some(user @ 1..), Some(owner)) = (user, config.limit(name, |limits| limits.uid))
        && user != owner
    {
        return Err(Refusal::WrongUser(name.clone()));
    }
    let positions = config.gpus_of(name, gpus);
    if positions.is_empty() {
        return Err(Refusal::NoGpus(name.clone()));
    }
    let allowed: Vec<_> = positions.iter().map(|&at| gpus[at].clone()).collect();
    let all = [Wish {
        gpus: Choice::All,
        share: Share::default(),
    }];
    let mut grant = Grant::new();
    for wish in if wishes.is_empty() { &all[..] } else { wishes } {
        let missing = || Refusal::NoSuchGpu(name.clone(), list(&allowed));
        for position in wish.positions(&allowed).ok_or_else(missing)? {
            match grant.iter_mut().find(|(at, _)| *at == positions[position]) {
                Some((_, share)) => *share = share.least(wish.share),
                None => grant.push((positions[position], wish.share)),
            }
        }
    }
    Ok(grant)
}

/// The most that the configuration lets a tenant have of the GPU at `position`.
pub(crate) fn ceiling(config: &Config, gpus: &[Gpu], name: &str, position: usize) -> Share {
    let names_it = |wish: &Wish| {
        wish.positions(gpus)
            .is_some_and(|all| all.contains(&position))
    };
    let options = Wish::from_options(&config.node.gpus)
        .into_iter()
        .filter(names_it);
    let of_gpu = options.fold(Share::default(), |share, wish| share.least(wish.share));
    let own = config.table(name);
    Share {
        memory: own
            .and_then(|own| own.memory)
            .or(of_gpu.memory)
            .or(config.defaults.memory),
        weight: own
            .and_then(|own| own.weight)
            .or(of_gpu.weight)
            .or(config.defaults.weight),
    }
}
