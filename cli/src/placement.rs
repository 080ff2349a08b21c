//! The flags that say where a tenant's GPUs are, which `run` and `backend` share.

use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use margay_abi::Uuid;
use margay_fabric::{Keys, Loan, NodeAddress, RelayOptions, RemoteSpec, TenantId, survey};
use margay_hub::{Placement, Source};
use margay_node::{
    Applicant, Config, GpuOption, Installation, Node, Origin, Share, inert, is_name,
};
use margay_pool::{Claim, Claimant, Request, Route};

use crate::far::FarArgs;
use crate::node_args::NodeArgs;
use crate::pool;

/// One `--gpu`.
#[derive(Clone, Debug)]
enum Wanted {
    Local(GpuOption),
    Remote(RemoteSpec, Share),
    Pool(Request),
}

impl FromStr for Wanted {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.split([':', ',']).next() == Some("pool") {
            return Ok(Self::Pool(text.parse()?));
        }
        let (spec, share) = Share::split(text)?;
        Ok(match spec.contains("://") && !spec.starts_with("driver:") {
            true => Self::Remote(spec.parse()?, share),
            false => Self::Local(text.parse()?),
        })
    }
}

impl Wanted {
    /// Its node, or none for this host's.
    fn node(&self) -> Option<&NodeAddress> {
        match self {
            Self::Local(_) | Self::Pool(_) => None,
            Self::Remote(spec, _) => Some(spec.node()),
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct PlacementArgs {
    /// A GPU to use: auto, cpu, nvidia:INDEX, nvidia:GPU-UUID, driver:PATH, tcp://HOST[:PORT]/INDEX
    /// or rdma://HOST[:PORT]/INDEX, then any of ,memory=SIZE and ,weight=N; or pool:COUNT, then also
    /// ,model=NAME ,exclusive ,shared ,pack ,spread ,wait[=SECONDS] ,node=NAME ,transport=NAME [default: auto]
    #[arg(long = "gpu", value_name = "SPEC")]
    gpus: Vec<Wanted>,
    /// The folder that holds client.pem, from `margay keys`, for GPUs on other hosts
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
    #[command(flatten)]
    node: NodeArgs,
    /// The SLURM license under which the pool's GPUs are claimed
    #[arg(long, hide = true)]
    license: Option<String>,
    /// What other processes are known by too, if remote nodes are to take them for one tenant.
    #[arg(skip)]
    pub tenant: Option<TenantId>,
    #[command(flatten)]
    far: FarArgs,
}

impl PlacementArgs {
    /// Finds each GPU, and checks that its node will lend it.
    pub fn open(&self, origin: Origin) -> Result<Placement> {
        let mut config = self.node.config.load()?;
        config.node.keys = self.keys.clone().or(config.node.keys);
        let search = Search { args: self, config };
        let mut placement = search.find_gpus(origin)?;
        let file = self.node.config.config.as_deref();
        (self.far).add_to(&mut placement, &search.config, file, self.tenant)?;
        Ok(placement)
    }
}

/// The flags, with the configuration as it was when they were acted on.
struct Search<'a> {
    args: &'a PlacementArgs,
    config: Config,
}

impl Search<'_> {
    fn find_gpus(&self, origin: Origin) -> Result<Placement> {
        let gpus = &self.args.gpus;
        if let [Wanted::Pool(request)] = &gpus[..] {
            return self.open_pooled(request, origin);
        }
        ensure!(
            !gpus.iter().any(|gpu| matches!(gpu, Wanted::Pool(_))),
            "--gpu pool: claims all the GPUs at once, and takes no other --gpu: give one with a count, like pool:2"
        );
        if gpus.iter().all(|gpu| gpu.node().is_none()) {
            return Ok(self.open_local(origin)?.into());
        }
        let mut nodes: Vec<_> = Vec::new();
        for node in gpus.iter().map(Wanted::node) {
            nodes.extend((!nodes.contains(&node)).then_some(node));
        }
        let (mut sources, mut devices) = (Vec::new(), Vec::new());
        for (index, &node) in nodes.iter().enumerate() {
            let (source, uuids) = match node {
                Some(node) => self.open_remote(node)?,
                None => {
                    let node = self.open_local(origin.clone())?;
                    let uuids = node.devices().to_vec();
                    (Source::Local(node), uuids)
                }
            };
            // A spec such as `auto` stands for several GPUs, which all take its place.
            let positions = (0..gpus.len()).filter(|&at| gpus[at].node() == node);
            let last = positions.clone().next_back().unwrap_or_default();
            let positions = positions.chain(std::iter::repeat(last));
            devices.extend(positions.zip(uuids).map(|(at, uuid)| (at, (index, uuid))));
            sources.push(source);
        }
        devices.sort_by_key(|&(position, _)| position);
        let devices = devices.into_iter().map(|(_, device)| device).collect();
        Ok(Placement::new(sources, devices)?)
    }

    fn open_local(&self, origin: Origin) -> Result<Node> {
        let local = |gpu: &Wanted| match gpu {
            Wanted::Local(option) => Some(option.clone()),
            Wanted::Remote(..) | Wanted::Pool(_) => None,
        };
        let options: Vec<_> = self.args.gpus.iter().filter_map(local).collect();
        self.args.node.open(self.config.clone(), &options, origin)
    }

    fn open_pooled(&self, request: &Request, origin: Origin) -> Result<Placement> {
        let claimant = Claimant {
            name: self.args.node.name(&origin),
            license: self.args.license.clone(),
            sockets: self.args.node.sockets(&self.config),
        };
        ensure!(is_name(&claimant.name), margay_node::Refusal::BadName);
        let pool = pool::open(&self.config, None)?.context(pool::NO_ETCD)?;
        let claim = pool.claim(request, &claimant)?;
        let applicant = Applicant::new(claimant.name, origin);
        Ok(self.place(&claim, &applicant)?.keeping(claim))
    }

    fn place(&self, claim: &Claim, applicant: &Applicant) -> Result<Placement> {
        let (id, mut sources, mut devices) = (Some(claim.id()), Vec::new(), Vec::new());
        for (index, part) in claim.parts().iter().enumerate() {
            let uuids: Vec<_> = part.gpus.iter().map(|gpu| gpu.uuid).collect();
            let (node, by) = (&part.node, part.route.reach().name());
            log::info!(
                "claim {} has {} of node {node}, by {by}",
                claim.id(),
                uuids.len()
            );
            devices.extend(uuids.iter().map(|&uuid| (index, uuid)));
            sources.push(match &part.route {
                Route::Local(socket) => {
                    let applicant = Applicant {
                        claim: id,
                        ..applicant.clone().only(&uuids)
                    };
                    Source::Local(Node::connect(socket, applicant)?)
                }
                Route::Remote(node) => {
                    let loan = |&uuid: &Uuid| Loan {
                        claim: id,
                        ..uuid.into()
                    };
                    self.relays(node, uuids.iter().map(loan).collect())?
                }
            });
        }
        Ok(Placement::new(sources, devices)?)
    }

    fn keys_for(&self, node: &NodeAddress) -> Result<PathBuf> {
        let keys = self.config.node.keys.as_ref();
        Ok(std::path::absolute(keys.with_context(|| {
            format!("{node} serves nobody without credentials: give --keys DIR, from `margay keys`")
        })?)?)
    }

    fn open_remote(&self, node: &NodeAddress) -> Result<(Source, Vec<Uuid>)> {
        let loans = self.choose(node, &Keys::load(&self.keys_for(node)?)?)?;
        let uuids = loans.iter().map(|loan| loan.uuid).collect();
        Ok((self.relays(node, loans)?, uuids))
    }

    fn relays(&self, node: &NodeAddress, loans: Vec<Loan>) -> Result<Source> {
        let keys = self.keys_for(node)?;
        let (node, installation) = (node.clone(), Installation::current()?);
        let tenant = self.args.tenant;
        let admit = move || {
            let options = RelayOptions {
                node: node.clone(),
                keys: keys.clone(),
                tenant: tenant.unwrap_or_else(TenantId::random),
                devices: loans.clone(),
                tuning: None,
            };
            let program = installation.program().to_owned();
            Box::new(move || {
                let mut relay = Command::new(&program);
                relay.args(options.arguments()).env_remove("LD_AUDIT");
                relay
            }) as _
        };
        Ok(Source::Remote(Box::new(admit)))
    }

    /// The GPUs that the specs name on one node.
    fn choose(&self, node: &NodeAddress, keys: &Keys) -> Result<Vec<Loan>> {
        let offered = survey(node, keys)?;
        let uuids: Vec<_> = offered.iter().map(|device| device.uuid).collect();
        let mut loans: Vec<Loan> = Vec::new();
        for gpu in self.args.gpus.iter().filter(|gpu| gpu.node() == Some(node)) {
            let &Wanted::Remote(ref spec, share) = gpu else {
                continue;
            };
            let uuid = spec.choose(&uuids).with_context(|| {
                let named = (0..).zip(&offered).map(|(index, device)| {
                    format!("{index} ({}, {})", inert(&device.name), device.uuid)
                });
                let named = named.collect::<Vec<_>>().join(", ");
                format!("{spec} is not one of the GPUs that the node offers this client: {named}")
            })?;
            ensure!(
                loans.iter().all(|loan| loan.uuid != uuid),
                "{spec} is given twice: keep one"
            );
            loans.push(Loan {
                share,
                ..uuid.into()
            });
        }
        Ok(loans)
    }
}
