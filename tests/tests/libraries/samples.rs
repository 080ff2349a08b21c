//! NVIDIA's samples that use the libraries, on the CPU device's routines.

use margay_tests::samples::{self, Pace, Sample};
use margay_tests::{Compiler, Place, Result, Runner, Trial, trial};

use crate::library_headers;

/// What the estimates of pi print, before they end well, if they are out by more than 1%.
const COMPLAINT: &str = "does not match";

pub fn trials() -> Vec<Trial> {
    let is_chosen = |sample: &Sample| sample.group == "library" && sample.pace <= Pace::Quick;
    let both_ways = |sample: Sample| {
        [("margay", false), ("tcp", true)].map(|(place, is_remote)| {
            let sample = sample.clone();
            trial(format!("samples::{place}::{}", sample.name), move || {
                passes(&sample, is_remote)
            })
        })
    };
    samples::all()
        .filter(is_chosen)
        .flat_map(both_ways)
        .collect()
}

fn passes(sample: &Sample, is_remote: bool) -> Result<()> {
    library_headers(12)?;
    let job = sample.job(&sample.build(Compiler::Margay)?);
    let runner = Runner::new(Place::Margay, 1)?;
    let runner = if is_remote {
        runner.over_tcp(&[&[0]])?
    } else {
        runner
    };
    let outcome = runner.run(&job)?;
    if outcome.stdout.contains(COMPLAINT) {
        return Err(outcome.failure("its result is wrong"));
    }
    sample.accept(&outcome)
}
