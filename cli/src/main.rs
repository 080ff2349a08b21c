//! The `margay` command.

mod cc;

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
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Cc(args) => cc::run(&args),
    };
    result.unwrap_or_else(|error| {
        eprintln!("margay: {error:#}");
        ExitCode::FAILURE
    })
}
