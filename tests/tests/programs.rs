//! Each self-checking program in tests/programs, on the CPU device alone, through Margay, and in
//! one guest that they all share.

use std::process::ExitCode;
use std::sync::Arc;

use margay_tests::{Job, Place, Program, Result, Runner, run_trials, trial};

fn main() -> Result<ExitCode> {
    let mut trials = Vec::new();
    for place in Place::ALL {
        let runner = Arc::new(Runner::new(place, 2)?);
        for folder in Program::SELF_CHECKING {
            for program in Program::all_in(folder)? {
                let name = format!("{}::{folder}::{}", place.name(), program.name());
                let runner = Arc::clone(&runner);
                trials.push(trial(name, move || {
                    runner.run(&Job::new(program.build()?))?.passed().map(drop)
                }));
            }
        }
    }
    Ok(run_trials(trials))
}
