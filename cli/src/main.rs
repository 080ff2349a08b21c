//! The `margay` command.

mod attach;
mod backend;
mod cc;
mod signals;
mod size;
mod vm;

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
    /// Build CUDA source with clang, from nvcc's flags
    Cc(cc::Args),
    /// Be the vhost-user device for one VM
    Backend(backend::Args),
    /// Print what to add to a VM's definition
    Attach(attach::Args),
    #[command(hide = true)]
    GuestAgent,
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Cc(args) => cc::run(&args),
        Command::Backend(args) => backend::run(&args),
        Command::Attach(args) => attach::run(&args),
        Command::GuestAgent => vm::agent(),
    };
    result.unwrap_or_else(|error| {
        eprintln!("margay: {error:#}");
        ExitCode::FAILURE
    })
}
