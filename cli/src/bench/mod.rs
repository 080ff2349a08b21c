//! `margay bench`: each figure beside the same work on the driver alone or on the raw link, from one run.

mod remote;

use std::ffi::CString;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;
use margay_abi::visible_devices;
use margay_bench::{LARGEST_COPY, Plan, Sides, compare_calls, compare_copies};
use margay_fabric::{DEFAULT_PORT, RemoteSpec};
use margay_node::{GpuSpec, Installation, Node};
pub use remote::side as remote_side;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Part {
    /// A GPU of this host, beside the driver alone
    Local,
    /// The same GPU behind TCP on loopback, beside raw TCP and TLS
    Loopback,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The GPU for the copies: auto, cpu, nvidia:INDEX, nvidia:GPU-UUID or driver:PATH
    #[arg(long, value_name = "SPEC", default_value = "auto")]
    gpu: GpuSpec,
    /// Measure only one part
    #[arg(long, value_name = "PART")]
    only: Option<Part>,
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
    let (turns, largest_copy) = if args.quick {
        (1, 1 << 20)
    } else {
        (15, LARGEST_COPY)
    };
    let plan = Plan {
        turns,
        largest_copy,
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
        Args { gpu, only, .. } => {
            if *only != Some(Part::Loopback) {
                compare(plan, gpu)?;
            }
            if *only != Some(Part::Local) {
                remote::measure_loopback(plan, gpu)?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The command for a side that `margay run` gives this GPU.
fn through_margay(program: &Path, gpu: &str, keys: Option<&Path>) -> Command {
    let mut command = Command::new(program);
    command.args(["run", "--gpu", gpu]);
    if let Some(keys) = keys {
        command.arg("--keys").arg(keys);
    }
    command
        .arg("--")
        .arg(program)
        .args(["bench", "--serve", "libcuda.so.1"]);
    command.env_remove(visible_devices::VARIABLE);
    command
}

fn compare(plan: Plan, gpu: &GpuSpec) -> Result<()> {
    let installation = Installation::current()?;
    let margay = |arguments: &[&str]| {
        let mut command = Command::new(installation.program());
        command.args(arguments);
        command
    };
    let sides = |gpu: &GpuSpec| -> Result<(Node, Sides)> {
        let node = Node::new(std::slice::from_ref(gpu))?;
        let mut native = margay(&["bench", "--serve"]);
        native.arg(node.driver()).envs(
            node.devices()
                .first()
                .map(|uuid| (visible_devices::VARIABLE, uuid.to_string())),
        );
        let through = through_margay(installation.program(), &gpu.to_string(), None);
        Ok((
            node,
            Sides {
                native,
                margay: through,
            },
        ))
    };
    let echoer = || margay(&["bench", "--echo"]);

    println!("Calls, on a driver that only counts launches");
    compare_calls(
        plan,
        sides(&GpuSpec::Driver(installation.counting_driver()))?.1,
        echoer,
    )?;
    let (node, on_gpu) = sides(gpu)?;
    if node.driver() == installation.cpu_driver() {
        // Its kernels would compete with the two ends for the cores, so its calls are not timed.
        println!("\nCopies, on the CPU device, which is not a GPU");
    } else {
        println!("\nCalls, on {}", node.driver().display());
        compare_calls(plan, sides(gpu)?.1, echoer)?;
        println!("\nCopies, on {}", node.driver().display());
    }
    Ok(compare_copies(plan, on_gpu)?)
}
