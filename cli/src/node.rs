//! `margay node`: the authority over a host's GPUs.

use std::io::Read;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, io};

use anyhow::Result;
use margay_node::{
    ClientCount, Config, GpuOption, Installation, Node, Service, ServiceError, Size,
};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};

use crate::listen::ListenArgs;
use crate::node_args::{ConfigArgs, socket_from_environment};
use crate::signals;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GPU to lend: auto, cpu, nvidia:INDEX, nvidia:GPU-UUID or driver:PATH, then any of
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
    /// The most processes of a tenant's that may use the GPUs at once [default: 1024]
    #[arg(long, value_name = "N")]
    client_limit: Option<ClientCount>,
    #[command(flatten)]
    config: ConfigArgs,
    #[command(flatten)]
    remote: ListenArgs,
}

impl Args {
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
        defaults.pinned = self.pin_limit.or(defaults.pinned);
        defaults.clients = self.client_limit.or(defaults.clients);
        Ok(config)
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    allow_all_descriptors()?;
    let mut signals = signals::catch(&[libc::SIGTERM, libc::SIGINT])?;
    let config = args.load()?;
    let settings = config.node.clone();
    let node = Node::start(Installation::current()?, config)?;
    let _service = serve(&node, settings.socket.clone())?;
    args.remote.start(&node, &settings)?;
    signals.read_exact(&mut [0])?;
    Ok(ExitCode::SUCCESS)
}

fn serve(node: &Node, socket: Option<PathBuf>) -> Result<Service, ServiceError> {
    let start = |socket: PathBuf| {
        Service::start(node, &socket)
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
