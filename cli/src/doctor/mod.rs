//! `margay doctor`: each link between a program and its GPU, with the cure for those that fail.

mod elf;
mod gpus;
mod guest;
mod loader;
mod program;
mod report;
pub mod trial;
mod vms;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use margay_node::Installation;

use self::report::Report;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Say whether this program or library will run, in place of the other checks. It is not started
    program: Option<PathBuf>,
    /// Check this machine as a guest [default: if it has the module, the guest's package, or GPUs
    /// named for the network]
    #[arg(long, conflicts_with_all = ["host", "vms", "gpus"])]
    guest: bool,
    /// Check it as a host
    #[arg(long)]
    host: bool,
    #[command(flatten)]
    vms: vms::Args,
    #[command(flatten)]
    gpus: gpus::Args,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let installation = Installation::current()?;
    let is_told = args.vms.is_given() || args.gpus.is_given();
    let is_guest = args.guest || (!args.host && !is_told && guest::is_one(&installation));
    let mut report = Report::default();
    match &args.program {
        Some(path) => program::check(&mut report, &installation, path, is_guest)?,
        None if is_guest => guest::check(&mut report, &installation),
        None => {
            // What an option names is checked alone, and not beside the machine's own services.
            vms::check(&mut report, &args.vms, !is_told);
            gpus::check_host(&mut report, &installation, &args.gpus, !is_told);
        }
    }
    Ok(report.finish())
}
