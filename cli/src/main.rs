//! The `margay` command.

mod attach;
mod backend;
mod bench;
mod bench_pool;
mod bench_shares;
mod bundle;
mod cc;
mod clients;
mod connect;
mod doctor;
mod far;
mod keys;
mod listen;
mod logger;
mod manual;
mod network;
mod node;
mod node_args;
mod operate;
mod placement;
mod pool;
mod pool_tables;
mod relay;
mod run;
mod serve;
mod signals;
mod slurm;
mod smi;
mod socket;
mod systemd;
mod tables;
mod tune;
mod vm;
mod vmm;
mod worker;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Lends NVIDIA GPUs to virtual machines.
#[derive(Debug, Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run a program on Margay, here or in a fresh guest
    Run(run::Args),
    /// Build CUDA source with clang, from nvcc's flags
    Cc(cc::Args),
    /// Be the vhost-user device for one VM
    Backend(backend::Args),
    /// Give GPUs to the programs that connect to a socket, as those in containers do
    Serve(serve::Args),
    /// Lend this host's GPUs, with quotas and shares
    Node(node::Args),
    #[command(flatten)]
    Operate(operate::Command),
    /// Give GPUs of the pool's to SLURM's jobs
    #[command(subcommand)]
    Slurm(slurm::Command),
    /// Make a cluster's credentials, or add to them
    Keys(keys::Args),
    /// Print what to add to a VM's definition
    Attach(attach::Args),
    /// Check each link between a program and its GPU, on a host or in a guest
    Doctor(doctor::Args),
    /// Show this guest's GPUs and their processes, as nvidia-smi does
    Smi(smi::Args),
    /// Measure what Margay adds to the same work on the driver alone
    Bench(bench::Args),
    /// Find the numbers that suit the link to a node, and save them
    Tune(tune::Args),
    /// Print the completions for a shell
    Completions(manual::CompletionsArgs),
    #[command(hide = true)]
    Manual(manual::PagesArgs),
    #[command(hide = true)]
    Connect,
    #[command(hide = true)]
    Trial,
    #[command(hide = true)]
    GuestAgent,
    #[command(hide = true)]
    Monitor(node::MonitorArgs),
    #[command(hide = true)]
    Worker(worker::Args),
    #[command(hide = true)]
    Relay(relay::Args),
    #[command(hide = true)]
    Steward(far::StewardArgs),
}

fn main() -> ExitCode {
    logger::install();
    let result = bundle::hand_over().and_then(|()| run(Cli::parse_from(smi::arguments()).command));
    result.unwrap_or_else(|error| {
        eprintln!("margay: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run(args) => run::run(&args),
        Command::Cc(args) => cc::run(&args),
        Command::Backend(args) => backend::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Node(args) => node::run(&args),
        Command::Slurm(command) => slurm::run(command),
        Command::Keys(args) => keys::run(&args),
        Command::Relay(args) => relay::run(args),
        Command::Steward(args) => far::steward(args),
        Command::Operate(command) => operate::run(command),
        Command::Monitor(args) => node::monitor(&args),
        Command::Attach(args) => attach::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Trial => doctor::trial::run(),
        Command::Connect => connect::run(),
        Command::Bench(args) => bench::run(&args),
        Command::Smi(args) => smi::run(&args),
        Command::Tune(args) => tune::run(&args),
        Command::Completions(args) => manual::completions(&args),
        Command::Manual(args) => manual::pages(&args),
        Command::GuestAgent => vm::agent(),
        Command::Worker(args) => worker::run(args),
    }
}
