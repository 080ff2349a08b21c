//! `margay node`: the authority over a host's GPUs.

use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::{env, io};

use anyhow::Result;
use margay_abi::Uuid;
use margay_node::{
    ClientCount, Config, GpuOption, Installation, Load, MetricsAddress, Node, Service,
    ServiceError, Size,
};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

use crate::listen::ListenArgs;
use crate::node_args::{ConfigArgs, socket_from_environment};
use crate::pool::MemberArgs;
use crate::{signals, systemd};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    local: LocalArgs,
    #[command(flatten)]
    remote: ListenArgs,
    #[command(flatten)]
    pool: MemberArgs,
    /// Only check the configuration and the GPUs, and exit
    #[arg(long)]
    check: bool,
}

#[derive(Clone, Debug, clap::Args)]
struct LocalArgs {
    /// A GPU to lend: auto, none, cpu, nvidia:INDEX, nvidia:GPU-UUID or driver:PATH, then any of
    /// ,memory=SIZE and ,weight=N, which hold for each tenant [default: auto]
    #[arg(long = "gpu", value_name = "SPEC")]
    gpus: Vec<GpuOption>,
    /// Where backends and runs reach the node [default: $MARGAY_NODE, or /run/margay/node for root
    /// and $XDG_RUNTIME_DIR/margay/node for others]
    #[arg(long, visible_alias = "node", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The most host memory that a tenant may pin
    #[arg(long, value_name = "SIZE")]
    pin_limit: Option<Size>,
    /// Lend this much host memory, as far memory, to clients on other hosts
    #[arg(long, value_name = "SIZE")]
    lend_memory: Option<Size>,
    /// The most far memory that a tenant may hold here
    #[arg(long, value_name = "SIZE")]
    far_limit: Option<Size>,
    /// The most processes of a tenant's that may use the GPUs at once [default: 1024]
    #[arg(long, value_name = "N")]
    client_limit: Option<ClientCount>,
    /// Serve Prometheus metrics at this port of loopback, or at ADDRESS:PORT
    #[arg(long, value_name = "[ADDRESS:]PORT")]
    metrics: Option<MetricsAddress>,
    #[command(flatten)]
    config: ConfigArgs,
}

impl LocalArgs {
    /// The file's configuration, under the flags.
    fn load(&self) -> Result<Config> {
        let mut config = self.config.load()?;
        let Config { node, defaults, .. } = &mut config;
        if !self.gpus.is_empty() {
            node.gpus.clone_from(&self.gpus);
        }
        node.socket = self
            .socket
            .clone()
            .or_else(socket_from_environment)
            .or(node.socket.take());
        node.metrics = self.metrics.or(node.metrics);
        node.lend_memory = self.lend_memory.or(node.lend_memory);
        defaults.far = self.far_limit.or(defaults.far);
        defaults.pinned = self.pin_limit.or(defaults.pinned);
        defaults.clients = self.client_limit.or(defaults.clients);
        Ok(config)
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    allow_all_descriptors()?;
    let mut signals = signals::catch(&[libc::SIGTERM, libc::SIGINT, libc::SIGHUP])?;
    let config = args.local.load()?;
    let settings = config.node.clone();
    let candidate = args.pool.prepare(&config, args.remote.keys.as_deref())?;
    let node = Node::start(Installation::current()?, config)?;
    if args.check {
        return Ok(ExitCode::SUCCESS);
    }
    let local = args.local.clone();
    let load: Load = Arc::new(move || match local.config.config {
        Some(_) => local.load().map_err(|error| format!("{error:#}")),
        None => Err("the node has no file to read: start it with --config".to_owned()),
    });
    let service = serve(&node, settings.socket.clone(), &load)?;
    if let Some(MetricsAddress(address)) = settings.metrics {
        eprintln!(
            "margay: metrics are at http://{}/metrics",
            service.serve_metrics(address)?
        );
    }
    let bound = args.remote.start(&node, &settings)?;
    let member = candidate.map(|it| it.join(&node, service.socket(), bound));
    let _member = member.transpose()?;
    systemd::report_ready();
    loop {
        let mut signal = [0];
        signals.read_exact(&mut signal)?;
        match signal[0].into() {
            libc::SIGHUP => service.reload(),
            _ => return Ok(ExitCode::SUCCESS),
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct MonitorArgs {
    /// The driver beside which NVML lies, in place of NVIDIA's
    #[arg(long)]
    driver: Option<PathBuf>,
    gpus: Vec<Uuid>,
}

/// `margay monitor`, which only a node starts.
pub fn monitor(args: &MonitorArgs) -> Result<ExitCode> {
    // It fails only when the node has gone, and then nobody is there to tell.
    let outcome = margay_node::serve_monitor(args.driver.as_deref(), &args.gpus);
    Ok(outcome.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn serve(node: &Node, socket: Option<PathBuf>, load: &Load) -> Result<Service, ServiceError> {
    let start = |socket: PathBuf| {
        Service::start(node, &socket, Arc::clone(load))
            .inspect(|_| eprintln!("margay: the node's socket is {socket:?}"))
    };
    match socket {
        Some(socket) => start(socket),
        // A host may have several nodes, each with GPUs of its own.
        None => start(default_socket()).or_else(|error| match error {
            ServiceError::Taken(usual) => {
                log::warn!("another node listens at {usual:?}; do not give the two the same GPU");
                start(usual.with_file_name(format!("node-{}", std::process::id())))
            }
            other => Err(other),
        }),
    }
}

/// Where a node of this user's listens unless it is told otherwise.
pub fn default_socket() -> PathBuf {
    let folder = |name| {
        env::var_os(name)
            .filter(|_| !geteuid().is_root())
            .map(PathBuf::from)
    };
    let home = || folder("HOME").map(|home| home.join(".cache"));
    let parent = folder("XDG_RUNTIME_DIR").or_else(home);
    parent.unwrap_or_else(|| "/run".into()).join("margay/node")
}

/// Raises the limit on open files as far as this user may.
pub fn allow_all_descriptors() -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}
