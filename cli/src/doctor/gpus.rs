//! The links towards the GPU: keys, adapter, locked memory, node and driver.

use std::path::{Path, PathBuf};
use std::{env, fs};

use margay_fabric::keys::NodeKeys;
use margay_fabric::{Keys, NodeAddress, RemoteSpec, Transport, survey};
use margay_node::{Config, Installation, Origin, Share};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::report::Report;
use super::trial;
use crate::network::{Choice, flag};
use crate::node_args::{SYSTEM_SOCKET, socket_from_environment};

/// What the host's package gives its node.
const PACKAGED_CONFIG: &str = "/etc/margay/margay.toml";
/// Below this, ordinary programs run out of pinned memory over RDMA.
const AMPLE_MEMLOCK: u64 = 1 << 30;

#[derive(Debug, clap::Args)]
#[group(id = "gpus")]
#[command(next_help_heading = "A host's GPUs, as given to `margay backend`")]
pub struct Args {
    /// A GPU to check [default: those of the node that runs here, or else auto]
    #[arg(long = "gpu", value_name = "SPEC")]
    specs: Vec<String>,
    /// The folder that holds client.pem
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
    /// The pool's etcd
    #[arg(long, value_name = "URL")]
    etcd: Option<String>,
    /// The socket of a `margay node`
    #[arg(long, value_name = "SOCKET")]
    node: Option<PathBuf>,
    /// The tenant's name at that node
    #[arg(long)]
    name: Option<String>,
    /// The node's configuration [default: /etc/margay/margay.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Args {
    pub fn is_given(&self) -> bool {
        let mut paths = [&self.keys, &self.node, &self.config].into_iter().flatten();
        !self.specs.is_empty() || self.etcd.is_some() || paths.next().is_some()
    }
}

/// With `looks_around`, also the node that this machine is set up to run.
pub fn check_host(
    report: &mut Report,
    installation: &Installation,
    args: &Args,
    looks_around: bool,
) {
    let before = report.faults();
    let usual = |path: PathBuf| Some(path).filter(|path| looks_around && path.exists());
    let file = (args.config.clone()).or_else(|| usual(PACKAGED_CONFIG.into()));
    let mut config = match file.as_deref().map(Config::load).transpose() {
        Ok(config) => config.unwrap_or_default(),
        Err(error) => return report.on("node").fault(error),
    };
    let settings = config.node.clone();
    if let Some(folder) = settings.keys.as_ref().filter(|_| settings.listen.is_some()) {
        match NodeKeys::load(folder) {
            Ok(_) => report
                .on("keys")
                .ok(format_args!("a node's, in {folder:?}")),
            Err(error) => report.on("keys").fault(error),
        }
    }
    let choice = Choice {
        gpus: args.specs.clone(),
        keys: args.keys.clone().or(settings.keys),
        etcd: (args.etcd.clone().or(env::var("MARGAY_ETCD").ok())).or(config.pool.etcd.take()),
    };
    let are_all_remote = check_remote(report, &choice, config);
    if report.faults() > before {
        return;
    }

    let socket = (args.node.clone().or_else(socket_from_environment))
        .or(settings.socket)
        .or_else(|| usual(crate::node::default_socket()))
        .or_else(|| usual(SYSTEM_SOCKET.into()));
    let mut others = Vec::from_iter(file.map(|file| flag("config", file)));
    others.extend(socket.iter().map(|socket| flag("node", socket)));
    others.extend(args.name.iter().map(|name| flag("name", name)));
    let mut link = report.on(match socket.is_some() || are_all_remote {
        true => "node",
        false => "driver",
    });
    let placement = match (choice.flags(others)).and_then(|flags| flags.open(Origin::Run)) {
        Ok(placement) => placement,
        Err(error) => return link.fault(error),
    };
    match socket {
        _ if are_all_remote => {}
        Some(socket) => link.ok(format_args!("it answers at {socket:?}")),
        None => link.ok("a worker loads it"),
    }
    if !are_all_remote {
        check_nvidia(report, choice.gpus.iter().all(|spec| spec == "auto"));
    }
    trial::check(report, installation, |command| {
        crate::run::host(&placement, command)
    });
}

/// What `auto` and the sandbox take on trust about NVIDIA's modules.
fn check_nvidia(report: &mut Report, is_auto: bool) {
    let mut link = report.on("driver");
    if is_auto && !Path::new("/dev/nvidiactl").exists() {
        link.warning(
            "there is no /dev/nvidiactl, so `auto` means the CPU device: for a GPU, install and \
             load NVIDIA's driver, 550 or later",
        );
    }
    let hmm = fs::read_to_string("/sys/module/nvidia_uvm/parameters/uvm_disable_hmm");
    if hmm.is_ok_and(|is_off| matches!(is_off.trim(), "N" | "0")) {
        link.warning(
            "a guest's kernels may be able to rewrite their worker: put `options nvidia-uvm \
             uvm_disable_hmm=1` in /etc/modprobe.d/margay.conf, and reboot",
        );
    }
}

/// Checks the way to each GPU on another host. Returns whether there are only such GPUs.
pub fn check_remote(report: &mut Report, choice: &Choice, mut config: Config) -> bool {
    config.pool.etcd = choice.etcd.clone().filter(|urls| !urls.is_empty());
    let pool = crate::pool::open_to_read(&config, choice.keys.as_deref());
    match pool.and_then(|pool| Ok(pool.map(|pool| pool.census()).transpose()?)) {
        Ok(None) => {}
        Ok(Some(census)) => report.on("pool").ok(census),
        Err(error) => report.on("pool").fault(error),
    }
    let parse = |text: &String| Share::split(text).ok()?.0.parse::<RemoteSpec>().ok();
    let specs: Vec<_> = choice.gpus.iter().filter_map(parse).collect();
    let mut nodes: Vec<&NodeAddress> = Vec::new();
    for node in specs.iter().map(RemoteSpec::node) {
        nodes.extend((!nodes.contains(&node)).then_some(node));
    }
    let uses_rdma = nodes.iter().any(|node| node.transport == Transport::Rdma);
    let has_adapter = fs::read_dir("/sys/class/infiniband").is_ok_and(|all| all.count() > 0);
    if uses_rdma || has_adapter {
        check_rdma(report, uses_rdma);
    }
    if nodes.is_empty() {
        return choice.gpus.iter().any(|spec| spec.starts_with("pool:"));
    }
    if let Some(keys) = check_keys(report, choice.keys.as_deref()) {
        for node in nodes {
            match survey(node, &keys) {
                Ok(gpus) => {
                    (report.on("node")).ok(format_args!("{node} offers {} GPU(s)", gpus.len()))
                }
                Err(error) => report.on("node").fault(error),
            }
        }
    }
    specs.len() == choice.gpus.len()
}

fn check_keys(report: &mut Report, folder: Option<&Path>) -> Option<Keys> {
    let mut link = report.on("keys");
    let Some(folder) = folder else {
        link.fault("nodes serve nobody without credentials: give --keys DIR, from `margay keys`");
        return None;
    };
    Keys::load(folder)
        .inspect(|_| link.ok(format_args!("a client's, in {folder:?}")))
        .map_err(|error| link.fault(error))
        .ok()
}

fn check_rdma(report: &mut Report, is_used: bool) {
    match margay_fabric::link::check_rdma() {
        Ok(()) => report
            .on("adapter")
            .ok("an RDMA port is up, with an address"),
        Err(error) => report.on("adapter").trouble(is_used, error),
    }
    let is_exempt =
        capabilities(None).is_ok_and(|all| all.effective.contains(CapabilitySet::IPC_LOCK));
    let mut link = report.on("memlock");
    match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt) {
        None => link.ok("this user has no limit"),
        Some(limit) if limit >= AMPLE_MEMLOCK => link.ok(format_args!("{} MiB", limit >> 20)),
        Some(limit) => link.trouble(
            is_used,
            format_args!(
                "RDMA locks all pinned memory, and this user may lock {} KiB: raise that with \
                 `ulimit -l unlimited`, or LimitMEMLOCK=infinity in a systemd unit",
                limit >> 10
            ),
        ),
    }
}
