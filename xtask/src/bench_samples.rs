//! `cargo xtask bench-samples`: each sample's wall time through Margay, beside its time on the CPU
//! device alone.

use anyhow::Result;
use margay_tests::samples::Pace;
use margay_tests::{Compiler, Job, Outcome, Place, Program, Runner};

use crate::samples::{build_all, named_or_core, prepare};

/// The most that a sample may take, beyond start-up, as a multiple of its native time.
const TARGET: f64 = 1.02;
/// Start-up is short, so it can have more turns than the samples.
const START_UP_TURNS: u8 = 15;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// How often each side runs each sample
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    turns: u8,
    /// The samples [default: the quick core ones]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

/// The CPU device alone, and through Margay.
struct Sides([Runner; 2]);

impl Sides {
    /// Each side's least seconds, which are those that the rest of the machine disturbed least.
    fn time(
        &self,
        job: &Job,
        turns: u8,
        check: impl Fn(Outcome) -> margay_tests::Result<()>,
    ) -> Result<[f64; 2]> {
        let mut least = [f64::INFINITY; 2];
        for _ in 0..turns {
            for (runner, least) in self.0.iter().zip(&mut least) {
                let outcome = runner.run(job)?;
                *least = least.min(outcome.time.as_secs_f64());
                check(outcome)?;
            }
        }
        Ok(least)
    }

    /// What Margay adds to a program that runs one tiny kernel and ends.
    fn start_up(&self) -> Result<f64> {
        let program = Program::new("driver/margay/first_kernel.cu").flags(["-cudart", "shared"]);
        let job = Job::new(program.build()?).args(["first_kernel"]);
        let check = |outcome: Outcome| outcome.passed().map(drop);
        let [native, through] = self.time(&job, START_UP_TURNS, check)?;
        Ok(through - native)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let samples = named_or_core(&args.names, |sample| sample.pace <= Pace::Quick)?;
    prepare(&samples)?;
    let builds = build_all(&samples, Compiler::Margay);
    let sides = Sides([
        Runner::new(Place::Native, 2)?,
        Runner::new(Place::Margay, 2)?,
    ]);
    let start_up = sides.start_up()?;

    println!(
        "On the CPU device, which is not a GPU. Start-up adds {:.1} ms.",
        start_up * 1e3
    );
    println!(
        "{:36}{:>10}{:>10}{:>16}",
        "ms", "native", "Margay", "less start-up"
    );
    let (mut totals, mut met) = ([0.0; 2], 0);
    for (sample, build) in samples.iter().zip(builds) {
        let check = |outcome| sample.accept(&outcome);
        let [native, through] = sides.time(&sample.job(&build?), args.turns, check)?;
        let ratio = (through - start_up) / native;
        println!(
            "{:36}{:>10.1}{:>10.1}{ratio:>16.2}",
            sample.name,
            native * 1e3,
            through * 1e3
        );
        totals = [totals[0] + native, totals[1] + through - start_up];
        met += usize::from(ratio <= TARGET);
    }
    println!(
        "{met} of {} are within {TARGET} times native plus start-up. Together they take {:.3} times.",
        samples.len(),
        totals[1] / totals[0]
    );
    Ok(())
}
