//! `cargo xtask stress`: the tests of containment, at length.

use anyhow::{Result, ensure};
use margay_tests::stress::{SCALE_VARIABLE, SEED_VARIABLE};

use crate::check::Steps;
use crate::process::{Run, cargo};
use crate::{dist, setup};

/// Each suite's name, its package, and its test target.
#[rustfmt::skip]
const SUITES: [(&str, &str, &str); 5] = [
    ("backend", "margay-vhost-backend", "mock"),
    ("worker", "margay-tests", "channel"),
    ("ptx", "margay-ptx-machine", "machine"),
    ("programs", "margay-tests", "random_programs"),
    ("guests", "margay-tests", "guest"),
];
/// The rounds of the PTX fuzzer at full length.
const PTX_ROUNDS: f64 = 2e6;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The fraction of the full length, which takes some hours
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Another seed for the random tests
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Only this suite
    #[arg(value_parser = SUITES.map(|(name, ..)| name))]
    suite: Option<String>,
    /// Only its tests whose names contain this
    filter: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        args.scale.is_finite() && args.scale > 0.0,
        "--scale must be above zero, like 0.05"
    );
    setup::tests(false)?;
    dist::refresh()?;
    let mut steps = Steps::default();
    for (name, package, target) in SUITES {
        if args.suite.as_ref().is_some_and(|wanted| wanted != name) {
            continue;
        }
        steps.run(name, || {
            cargo(&["test", "--package", package, "--test", target, "--"])
                .args(["--include-ignored", "--nocapture", "--test-threads=1"])
                .args(&args.filter)
                .env(SCALE_VARIABLE, args.scale.to_string())
                .env(SEED_VARIABLE, args.seed.to_string())
                .env(
                    "MARGAY_FUZZ_ROUNDS",
                    (PTX_ROUNDS * args.scale).ceil().to_string(),
                )
                .run()
        });
    }
    steps.finish()
}
