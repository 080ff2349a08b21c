//! `cargo xtask`: sets up, builds and tests Margay.

mod bench_cpu;
mod bench_pool;
mod bench_remote;
mod bench_samples;
mod check;
mod coverage;
mod dist;
mod gpu_kit;
mod libraries;
mod old_glibc;
mod process;
mod pytorch;
mod samples;
mod setup;
mod stress;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Sets up, builds and tests Margay.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what building and testing need and this machine lacks
    Setup,
    /// Build the release, and lay it out in target/dist, and package it in target/packages
    Dist {
        /// Refresh only what these packages make ("guest": the guest images; "packages": Debian's
        /// packages and the tarball)
        #[arg(value_name = "PACKAGE")]
        only: Vec<String>,
    },
    /// Make the archive of libraries that `cargo install` builds into the command
    #[command(hide = true)]
    Bundle { archive: PathBuf },
    /// Build and run NVIDIA's CUDA samples
    Samples(samples::Args),
    /// Boot a guest and run three of NVIDIA's samples in it
    Demo,
    /// Time the CPU device beside PoCL and Intel's OpenCL runtime
    BenchCpu,
    /// Time a placement among 1,000 nodes beside a plain transaction, in a real etcd
    BenchPool,
    /// Time remote GPUs over loopback TCP, and over Soft-RoCE between two guests
    BenchRemote {
        /// Take few samples, to check that it all works
        #[arg(long)]
        quick: bool,
    },
    /// Time NVIDIA's samples through Margay, and on the CPU device alone
    BenchSamples(bench_samples::Args),
    /// Run the tests
    Test {
        /// Run the slow ones too
        #[arg(long)]
        full: bool,
    },
    /// Run the fuzzers and the tests of containment at full length
    Stress(stress::Args),
    /// Write docs/coverage.md from the call tables and a traced run of the test programs
    Coverage,
    /// Run rustfmt, clippy, shellcheck, ruff and mypy
    Lint,
    /// Install PyTorch's stock wheel, and check it on the CPU device
    Pytorch(pytorch::Args),
    /// Assemble target/gpu-kit, which tests Margay on a machine with an NVIDIA GPU
    GpuKit {
        /// Run a small kit on the CPU device instead
        #[arg(long)]
        rehearse: bool,
    },
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Setup => setup::linters().and_then(|()| setup::tests(true)),
        Task::Dist { only } => dist::build(&only),
        Task::Bundle { archive } => dist::bundle(&archive),
        Task::Samples(args) => samples::run(&args),
        Task::BenchCpu => bench_cpu::run(),
        Task::BenchPool => bench_pool::run(),
        Task::BenchRemote { quick } => bench_remote::run(quick),
        Task::BenchSamples(args) => bench_samples::run(&args),
        Task::Demo => check::demo(),
        Task::Test { full } => check::test(full),
        Task::Stress(args) => stress::run(&args),
        Task::Coverage => setup::tests(false)
            .and_then(|()| dist::refresh())
            .and_then(|()| coverage::write()),
        Task::Lint => check::lint(),
        Task::Pytorch(args) => pytorch::run(&args),
        Task::GpuKit { rehearse } => gpu_kit::run(rehearse),
    }
}
