//! `--far`, and `margay steward`, which looks after one client's far memory and is started as a
//! worker is.

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use margay_fabric::{Directory, Keys, Lender, NodeAddress, StewardOptions, TenantId};
use margay_hub::Placement;
use margay_node::{Config, Installation, Share, Size};

use crate::node_args::ConfigArgs;
use crate::pool;

const POOL: &str = "pool";

/// One `--far`.
#[derive(Clone, Debug)]
struct FarSpec {
    /// None for any of the pool's.
    node: Option<NodeAddress>,
    memory: Option<Size>,
}

impl FromStr for FarSpec {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (node, Share { memory, weight }) = Share::split(text)?;
        ensure!(weight.is_none(), "far memory has no weight: leave that out");
        let node = (node != POOL).then(|| node.parse()).transpose()?;
        Ok(Self { node, memory })
    }
}

impl fmt::Display for FarSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (memory, weight) = (self.memory, None);
        let node = (self.node.as_ref()).map_or_else(|| POOL.to_owned(), ToString::to_string);
        write!(f, "{node}{}", Share { memory, weight })
    }
}

impl FarSpec {
    fn lender(&self, node: NodeAddress) -> Lender {
        let limit = self.memory.map(Size::bytes);
        Lender { node, limit }
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct FarArgs {
    /// A node on which programs may allocate far memory: tcp://HOST[:PORT], rdma://HOST[:PORT], or
    /// pool for any of the pool's; then ,memory=SIZE to limit them at each
    #[arg(long = "far", value_name = "NODE")]
    specs: Vec<FarSpec>,
}

impl FarArgs {
    /// Gives each client of a placement a steward, if it needs one. Without a `tenant`, each
    /// admission is one.
    pub fn add_to(
        &self,
        placement: &mut Placement,
        config: &Config,
        config_file: Option<&Path>,
        tenant: Option<TenantId>,
    ) -> Result<()> {
        if self.specs.is_empty() && !placement.is_mixed() {
            return Ok(());
        }
        let keys = std::path::absolute(config.node.keys.as_ref().context(
            "nodes lend memory to nobody without credentials: give --keys DIR, from `margay keys`",
        )?)?;
        Keys::load(&keys)?;
        let mut arguments: Vec<OsString> = vec!["steward".into(), "--keys".into(), (&keys).into()];
        if self.specs.iter().any(|spec| spec.node.is_none()) {
            pool::open(config, Some(&keys))?.context(pool::NO_ETCD)?;
            arguments.extend(
                config
                    .pool
                    .etcd
                    .iter()
                    .map(|urls| format!("--etcd={urls}").into()),
            );
            if let Some(file) = config_file {
                arguments.extend(["--config".into(), std::path::absolute(file)?.into()]);
            }
        }
        arguments.extend(self.specs.iter().map(|spec| format!("--far={spec}").into()));
        let installation = Installation::current()?;
        let added = placement.add_steward(move || {
            let (program, arguments) = (installation.program().to_owned(), arguments.clone());
            let tenant = format!("--tenant={}", tenant.unwrap_or_else(TenantId::random));
            Box::new(move || {
                let mut steward = Command::new(&program);
                steward.args(&arguments).arg(&tenant).env_remove("LD_AUDIT");
                steward
            })
        });
        // With no room for one, copies to this host's GPUs pass through the program.
        ensure!(
            added.is_ok() || self.specs.is_empty(),
            "far memory takes the place of one of a program's nodes: use GPUs on one fewer"
        );
        Ok(())
    }
}

#[derive(Debug, clap::Args)]
pub struct StewardArgs {
    #[command(flatten)]
    far: FarArgs,
    #[command(flatten)]
    config: ConfigArgs,
    /// The folder of the client's credential
    #[arg(long)]
    keys: PathBuf,
    /// The same for all the clients that share a limit
    #[arg(long)]
    tenant: TenantId,
}

pub fn steward(args: StewardArgs) -> Result<ExitCode> {
    let (control, supervision) = crate::worker::take_sockets()?;
    let StewardArgs {
        far: FarArgs { specs },
        config,
        keys,
        tenant,
    } = args;
    let named = |spec: &FarSpec| Some(spec.lender(spec.node.clone()?));
    let pooled = specs.iter().find(|spec| spec.node.is_none()).cloned();
    let options = StewardOptions {
        keys: keys.clone(),
        tenant,
        lenders: specs.iter().filter_map(named).collect(),
        pool: pooled.map(|spec| directory(spec, config, keys)),
    };
    margay_fabric::serve_steward(options, control.into(), supervision.into())
}

/// Reaches etcd only when a program allocates, so that an outage stops nothing else.
fn directory(spec: FarSpec, config: ConfigArgs, keys: PathBuf) -> Directory {
    let list = move |bytes| -> Result<Vec<Lender>> {
        let pool = pool::open(&config.load()?, Some(&keys))?.context(pool::NO_ETCD)?;
        let nodes = pool.memory_nodes(bytes)?.into_iter();
        Ok(nodes.map(|node| spec.lender(node)).collect())
    };
    Box::new(move |bytes| list(bytes).map_err(|error| format!("{error:#}")))
}
