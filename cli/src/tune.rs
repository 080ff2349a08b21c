//! `margay tune`: finds the numbers that suit the link to a node, and saves them.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use margay_bench::Plan;
use margay_fabric::{BadRemote, NodeAddress, Profile, RemoteSpec};
use margay_node::Installation;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The node: rdma://HOST[:PORT] or tcp://HOST[:PORT], then /INDEX to use another GPU than its first
    #[arg(value_name = "NODE", value_parser = gpu_of_node)]
    gpu: RemoteSpec,
    /// The folder that holds client.pem, from `margay keys`
    #[arg(long, value_name = "DIR")]
    keys: PathBuf,
    /// Show the curves, and save nothing
    #[arg(long)]
    dry_run: bool,
    /// Take one small sample of each setting, which is too rough to rely on
    #[arg(long)]
    quick: bool,
}

fn gpu_of_node(text: &str) -> Result<RemoteSpec, BadRemote> {
    match text.parse::<NodeAddress>() {
        Ok(node) => format!("{node}/0").parse(),
        Err(_) => text.parse(),
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (installation, node) = (Installation::current()?, args.gpu.node());
    // All of a sweep's settings hold their buffers at once, on both hosts.
    let (turns, largest_copy) = if args.quick {
        (1, 1 << 20)
    } else {
        (7, 128 << 20)
    };
    let tuning = margay_bench::tune(
        Plan {
            turns,
            largest_copy,
            largest_pin: 0,
        },
        node.transport,
        |tuning, len| {
            crate::bench::remote_side(
                installation.program(),
                &args.keys,
                &args.gpu,
                Some(tuning),
                len,
            )
        },
    )?;
    println!("\nBest for {node}: {tuning}");
    if !args.dry_run {
        let profile = Profile::own(node);
        profile.save(tuning)?;
        println!("Saved in {:?}, which later connections use", profile.path());
    }
    Ok(ExitCode::SUCCESS)
}
