//! `cargo xtask`: sets up, builds and tests Margay.

mod dist;
mod process;
mod samples;
mod setup;

use anyhow::Result;
use clap::Parser;

/// Sets up, builds and tests Margay.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what building and testing need and this machine lacks
    Setup,
    /// Build the release, and lay it out in target/dist
    Dist {
        /// Refresh only what these packages make ("guest": the guest images)
        #[arg(value_name = "PACKAGE")]
        only: Vec<String>,
    },
    /// Build and run NVIDIA's CUDA samples
    Samples(samples::Args),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Setup => setup::everything(),
        Task::Dist { only } => dist::build(&only),
        Task::Samples(args) => samples::run(&args),
    }
}
