//! Which functions the test programs call, read from their traces.

use std::collections::BTreeMap;

use anyhow::Result;
use margay_tests::{Compiler, Job, Place, Program, Runner};

use crate::samples::in_parallel;

/// How far the tests get with a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Never,
    /// It is called, and every call returns an error.
    ErrorsOnly,
    Succeeds,
}

/// The reach of each symbol that was called, with twins counted as the symbol itself.
#[derive(Debug, Default)]
pub struct Traces(BTreeMap<String, Reach>);

impl Traces {
    /// Runs the API's test programs through Margay. All of them must pass.
    pub fn gather() -> Result<Self> {
        let mut programs = Vec::new();
        // The driver calls that our runtime makes do not count: no test looks at those alone.
        for (folder, prefix) in [("driver", "cu"), ("runtime", "cuda"), ("compiler", "cuda")] {
            let all = Program::all_in(folder)?.into_iter();
            programs.extend(all.map(|program| (program, prefix)));
        }
        let versions = Program::new("runtime/versions.cpp").flags(["-cudart", "shared"]);
        programs.push((versions.compiler(Compiler::Nvcc(13)), "cuda"));

        let runner = Runner::new(Place::Margay, 2)?;
        let outcomes = in_parallel(&programs, |(program, _)| {
            let job = Job::new(program.build()?).env("MARGAY_LOG", "trace");
            runner.run(&job)?.passed()
        });
        let mut traces = Self::default();
        for ((_, prefix), outcome) in programs.iter().zip(outcomes) {
            traces.read(&outcome?.stderr, prefix);
        }
        Ok(traces)
    }

    fn read(&mut self, trace: &str, prefix: &str) {
        let calls = trace.lines().filter_map(parse_call);
        for (symbol, reach) in calls.filter(|(symbol, _)| symbol.starts_with(prefix)) {
            let known = self.0.entry(symbol.to_owned()).or_insert(reach);
            *known = reach.max(*known);
        }
    }

    pub fn of(&self, symbol: &str) -> Reach {
        self.0.get(symbol).copied().unwrap_or(Reach::Never)
    }
}

/// Reads `margay: NAME(ARGUMENTS) = RESULT ...`.
fn parse_call(line: &str) -> Option<(&str, Reach)> {
    let (symbol, rest) = line.strip_prefix("margay: ")?.split_once('(')?;
    let result = rest.rsplit_once(") = ")?.1.split([' ', ',']).next()?;
    let reach = match result {
        "SUCCESS" | "CUDA_SUCCESS" | "cudaSuccess" => Reach::Succeeds,
        _ => Reach::ErrorsOnly,
    };
    Some((
        symbol.trim_end_matches("_ptsz").trim_end_matches("_ptds"),
        reach,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_success_outweighs_errors_and_other_libraries_do_not_count() {
        let mut traces = Traces::default();
        let trace = "margay: cudaMemcpy_ptds(len: 4) = cudaSuccess in 1µs\n\
                     margay: cudaMemcpy(len: 9) = cudaErrorInvalidValue in 1µs\n\
                     margay: cudaFree(pointer: 0x1) = cudaErrorInvalidValue in 1µs\n\
                     margay: cuInit(flags: 0) = SUCCESS in 1ms\n";
        traces.read(trace, "cuda");
        assert_eq!(traces.of("cudaMemcpy"), Reach::Succeeds);
        assert_eq!(traces.of("cudaFree"), Reach::ErrorsOnly);
        assert_eq!(traces.of("cuInit"), Reach::Never);
    }
}
