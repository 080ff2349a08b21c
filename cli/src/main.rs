//! The `margay` command.

use clap::Parser;

/// Lends NVIDIA GPUs to virtual machines.
#[derive(Debug, Parser)]
#[command(version)]
struct Cli {}

fn main() {
    Cli::parse();
}
