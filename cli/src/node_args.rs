//! The flags that choose and configure a node, which several commands share.

use std::path::PathBuf;
use std::{env, process};

use anyhow::{Result, ensure};
use margay_node::{Applicant, Config, GpuOption, GpuSpec, Installation, Node, Origin, Wish};

use crate::pool::EtcdArgs;

/// The socket of the node that a package starts.
pub const SYSTEM_SOCKET: &str = "/run/margay/node";
/// The variable that stands in for `--node`.
const NODE_VARIABLE: &str = "MARGAY_NODE";

/// What configures a node, whether it is `margay node` or inside another command.
#[derive(Clone, Debug, clap::Args)]
pub struct ConfigArgs {
    /// Read the node's settings and its tenants' limits from this TOML file
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Do not confine workers
    #[arg(long)]
    no_sandbox: bool,
    /// Where NVIDIA's libraries are for one major version of CUDA, such as 12=/usr/local/cuda-12/lib64
    #[arg(long = "cuda-libraries", value_name = "VERSION=DIR", value_parser = library_folder)]
    libraries: Vec<(u32, PathBuf)>,
    #[command(flatten)]
    etcd: EtcdArgs,
}

fn library_folder(text: &str) -> Result<(u32, PathBuf), String> {
    let (version, folder) = text
        .split_once('=')
        .and_then(|(version, folder)| Some((version.parse().ok()?, folder)))
        .ok_or("write a major version and a folder, like 12=/usr/local/cuda-12/lib64")?;
    let folder = std::path::absolute(folder).map_err(|error| error.to_string())?;
    Ok((version, folder))
}

impl ConfigArgs {
    /// The file's configuration, under the flags.
    pub fn load(&self) -> Result<Config> {
        let mut config = self
            .config
            .as_deref()
            .map(Config::load)
            .transpose()?
            .unwrap_or_default();
        config.node.sandbox &= !self.no_sandbox;
        config.node.libraries.extend(self.libraries.iter().cloned());
        self.etcd.apply(&mut config);
        Ok(config)
    }
}

/// Where a tenant's local GPUs come from.
#[derive(Debug, clap::Args)]
pub struct NodeArgs {
    /// Use the `margay node` at this socket [default: $MARGAY_NODE, the configuration's socket, or
    /// else a node inside this process]
    #[arg(long, value_name = "SOCKET")]
    node: Option<PathBuf>,
    /// The tenant's name, by which the node finds its limits [default: run-PID or vm-PID]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    pub config: ConfigArgs,
}

/// The socket that the environment names.
pub fn socket_from_environment() -> Option<PathBuf> {
    env::var_os(NODE_VARIABLE)
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
}

impl NodeArgs {
    /// The tenant's name.
    pub fn name(&self, origin: &Origin) -> String {
        let own = || format!("{origin}-{}", process::id());
        self.name.clone().unwrap_or_else(own)
    }

    /// Where a pool's node on this host is looked for.
    pub fn sockets(&self, config: &Config) -> Vec<PathBuf> {
        let named = self.node.clone().or_else(socket_from_environment);
        match named.or(config.node.socket.clone()) {
            Some(socket) => vec![socket],
            None => vec![crate::node::default_socket(), SYSTEM_SOCKET.into()],
        }
    }

    /// The node that gives this tenant these local GPUs, or all that it may use if there are none.
    pub fn open(&self, mut config: Config, gpus: &[GpuOption], origin: Origin) -> Result<Node> {
        let applicant = Applicant {
            wishes: Wish::from_options(gpus),
            ..Applicant::new(self.name(&origin), origin)
        };
        let socket = self.node.clone().or_else(socket_from_environment);
        let node = match socket.or(config.node.socket.take()) {
            Some(socket) => {
                ensure!(
                    !self.config.no_sandbox && self.config.libraries.is_empty(),
                    "the node at {socket:?} starts the workers: give --no-sandbox and --cuda-libraries to `margay node`"
                );
                Node::connect(&socket, applicant)?
            }
            None => {
                if config.node.gpus.is_empty() {
                    config.node.gpus = gpus.iter().map(|gpu| gpu.spec.clone().into()).collect();
                }
                Node::start(Installation::current()?, config)?.serving(applicant)?
            }
        };
        gpus.iter()
            .try_for_each(|gpu| check_driver(&node, &gpu.spec))?;
        Ok(node)
    }
}

/// A node that is already configured may have another kind of device than the one asked for.
fn check_driver(node: &Node, spec: &GpuSpec) -> Result<()> {
    let driver = node.driver();
    let fits = match spec {
        GpuSpec::Auto | GpuSpec::None => true,
        GpuSpec::Nvidia(_) => driver.is_relative(),
        GpuSpec::Cpu => driver.ends_with("cpu/libcuda.so.1"),
        GpuSpec::Driver(path) => driver == std::path::absolute(path)?,
    };
    ensure!(
        fits,
        "the node's driver is {driver:?}, so it has no --gpu {spec}: leave that out, or write --gpu auto"
    );
    Ok(())
}
