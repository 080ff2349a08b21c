//! `margay bench`: each figure beside the same work on the driver alone or on the raw link, from one run.

mod local;
mod remote;

use std::ffi::{CString, OsStr};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;
use margay_abi::visible_devices;
use margay_bench::{LARGEST_COPY, Plan};
use margay_fabric::{DEFAULT_PORT, RemoteSpec};
use margay_node::GpuSpec;
pub use remote::side as remote_side;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    /// A GPU of this host, beside the driver alone: calls, copies, load and upkeep
    Local,
    /// What a call costs
    Calls,
    /// The speed of copies
    Copies,
    /// What a call costs when the cores are too few
    Load,
    /// What starting, idling and many objects cost
    Upkeep,
    /// Doorbells, interrupts and copies in a guest, and pinning 8 GiB there. It runs only if named
    Guest,
    /// The same GPU behind TCP on loopback, beside raw TCP and TLS
    Loopback,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The GPU for the copies: auto, cpu, nvidia:INDEX, nvidia:GPU-UUID or driver:PATH
    #[arg(long, value_name = "SPEC", default_value = "auto")]
    gpu: GpuSpec,
    /// Measure only these parts
    #[arg(long, value_name = "PART", value_delimiter = ',', default_values = ["local", "loopback"])]
    only: Vec<Part>,
    /// Draw the speed of copies against their size in this SVG file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["link", "shares"])]
    plot: Option<PathBuf>,
    /// Take few samples and skip the largest copies, to check that it all works
    #[arg(long)]
    quick: bool,
    /// Measure instead the link to rdma://HOST[:PORT]/INDEX or tcp://HOST[:PORT]/INDEX, whose host
    /// also runs `margay bench --peer`
    #[arg(long, value_name = "SPEC", requires = "keys", group = "link", conflicts_with_all = ["gpu", "only"])]
    remote: Option<RemoteSpec>,
    /// The port of that peer
    #[arg(long, value_name = "PORT", requires = "remote", default_value_t = DEFAULT_PORT + 1)]
    peer_port: u16,
    /// On a node's host, be the far end of the raw stream and round trips
    #[arg(long, value_name = "ADDRESS:PORT", requires = "keys", group = "link", conflicts_with_all = ["gpu", "only"])]
    peer: Option<SocketAddr>,
    /// As a peer, do not encrypt: give this if the node has it
    #[arg(long, requires = "peer")]
    plaintext: bool,
    /// The folder that holds client.pem, or for a peer node.pem
    #[arg(long, value_name = "DIR", requires = "link")]
    keys: Option<PathBuf>,
    /// Measure how two busy tenants with weights 1 and 3 divide the GPU
    #[arg(long, conflicts_with_all = ["only", "link"])]
    shares: bool,
    /// Measure a placement among 1,000 nodes' records, in a pool of its own in this etcd
    #[arg(long, value_name = "URL", group = "link", conflicts_with_all = ["gpu", "only"])]
    pool: Option<String>,
    /// Be one of those tenants, on this driver
    #[arg(long, hide = true)]
    contend: Option<CString>,
    /// Be one side of a comparison, on this driver
    #[arg(long, hide = true)]
    serve: Option<String>,
    /// The size of that side's buffers
    #[arg(long, hide = true, default_value_t = LARGEST_COPY)]
    largest_copy: usize,
    /// Be the far side of the ping-pong
    #[arg(long, hide = true)]
    echo: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let plan = match args.quick {
        true => Plan {
            turns: 1,
            largest_copy: 1 << 20,
            largest_pin: 64 << 20,
        },
        false => Plan {
            turns: 15,
            largest_copy: LARGEST_COPY,
            largest_pin: 8 << 30,
        },
    };
    match args {
        Args {
            serve: Some(driver),
            ..
        } => {
            // SAFETY: the user chose this library as the driver.
            unsafe { margay_bench::serve(&CString::new(driver.as_str())?, args.largest_copy) }?;
        }
        Args {
            contend: Some(driver),
            ..
        } => {
            // SAFETY: likewise.
            unsafe { margay_bench::contend(driver) }?;
        }
        Args { shares: true, .. } => crate::bench_shares::compare(&args.gpu, args.quick)?,
        Args {
            pool: Some(etcd),
            keys,
            ..
        } => crate::bench_pool::compare(etcd, keys.as_deref(), args.quick)?,
        Args { echo: true, .. } => margay_bench::echo()?,
        Args {
            peer: Some(address),
            keys: Some(keys),
            ..
        } => remote::be_peer(*address, keys, !args.plaintext)?,
        Args {
            remote: Some(gpu),
            keys: Some(keys),
            ..
        } => remote::measure_link(plan, gpu, keys, args.peer_port)?,
        Args { only, .. } => only
            .iter()
            .try_for_each(|&part| measure(plan, args, part))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn measure(plan: Plan, args: &Args, part: Part) -> Result<()> {
    let gpu = &args.gpu;
    match part {
        Part::Local => [Part::Calls, Part::Copies, Part::Load, Part::Upkeep]
            .into_iter()
            .try_for_each(|part| measure(plan, args, part)),
        Part::Calls => local::calls(plan, gpu),
        Part::Copies => local::copies(plan, gpu, args.plot.as_deref()),
        Part::Load => local::load(plan),
        Part::Upkeep => local::upkeep(plan, gpu),
        Part::Guest => local::guest(plan, gpu),
        Part::Loopback => remote::measure_loopback(plan, gpu),
    }
}

/// The command for a side that `margay run` starts with these options.
fn through_margay(program: &Path, options: &[&OsStr]) -> Command {
    let mut command = Command::new(program);
    command.arg("run").args(options).arg("--").arg(program);
    command.args(["bench", "--serve", "libcuda.so.1"]);
    command.env_remove(visible_devices::VARIABLE);
    command
}
