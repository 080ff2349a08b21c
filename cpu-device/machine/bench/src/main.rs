//! Times five kernels on the PTX machine and on OpenCL runtimes, on one core and on all.
//!
//! `margay-ptx-bench [NAME=LIBRARY]...` names each runtime and its OpenCL driver library. Each
//! measurement is a process of its own, since runtimes size their thread pools when they start.

mod runtime;
mod workload;

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::runtime::{Machine, OpenCl, Runtime};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const MACHINE: &str = "Margay";
/// Each kernel runs at least this often and for this long. Its fastest run counts.
const LEAST_RUNS: usize = 5;
const LEAST_TIME: Duration = Duration::from_secs(1);

/// Prints each workload's rate on a line, after checking its results.
fn measure(runtime: &dyn Runtime) -> Result {
    for workload in workload::all() {
        let [a, b, expected] = workload.data();
        let mut fastest = Duration::MAX;
        let output = runtime.run(
            &workload,
            [&a, &b, &vec![-1.0; expected.len()]],
            &mut |launch| {
                let (start, mut runs) = (Instant::now(), 0);
                while runs < LEAST_RUNS || start.elapsed() < LEAST_TIME {
                    let before = Instant::now();
                    launch()?;
                    (fastest, runs) = (fastest.min(before.elapsed()), runs + 1);
                }
                Ok(())
            },
        )?;
        if output != expected {
            return Err(format!("{} gave wrong results", workload.kernel).into());
        }
        println!("{}", workload.work / fastest.as_secs_f64());
    }
    Ok(())
}

/// The rates of a runtime in a child process that may use only `cores`.
fn rates(library: Option<&str>, cores: &CpuSet) -> Result<Vec<f64>> {
    sched_setaffinity(None, cores)?;
    let mut child = Command::new(std::env::current_exe()?);
    child.arg(if library.is_some() {
        "--opencl"
    } else {
        "--machine"
    });
    // Debian's loader reads the first of these, and the one that Intel brings the second.
    for variable in ["OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"] {
        child.envs(library.map(|library| (variable, library)));
    }
    // A runtime that is not installed on the system has its dependencies beside it.
    let folder = library.and_then(|library| library.rsplit_once('/'));
    child.envs(folder.map(|(folder, _)| ("LD_LIBRARY_PATH", folder)));
    // PoCL counts the host's cores, not those that it may use.
    child.env("POCL_MAX_PTHREAD_COUNT", cores.count().to_string());
    let output = child.stderr(Stdio::inherit()).output()?;
    if !output.status.success() {
        return Err(format!("measuring {} failed", library.unwrap_or(MACHINE)).into());
    }
    String::from_utf8(output.stdout)?
        .lines()
        .map(|line| Ok(line.parse()?))
        .collect()
}

fn compare(arguments: &[String]) -> Result {
    let mut runtimes = vec![(MACHINE, None)];
    for argument in arguments {
        let (name, library) = argument.split_once('=').ok_or("usage: [NAME=LIBRARY]...")?;
        runtimes.push((name, Some(library)));
    }
    let (all, mut one) = (sched_getaffinity(None)?, CpuSet::new());
    one.set(
        (0..CpuSet::MAX_CPU)
            .rfind(|&core| all.is_set(core))
            .unwrap_or(0),
    );
    let measure = |&(_, library)| Ok([rates(library, &one)?, rates(library, &all)?]);
    let results = runtimes.iter().map(measure).collect::<Result<Vec<_>>>()?;

    let cores = all.count();
    println!(
        "| Kernel | Runtime | 1 core | {cores} cores | Scaling | {MACHINE}'s ratio, 1 and {cores} cores |"
    );
    println!("|---|---|--:|--:|--:|--:|");
    for (position, workload) in workload::all().iter().enumerate() {
        let of = |runtime: usize| results[runtime].each_ref().map(|rates| rates[position]);
        for (runtime, (name, _)) in runtimes.iter().enumerate() {
            let ([one, all], ours) = (of(runtime), of(0));
            let ratios = format!("{:.2}, {:.2}", ours[0] / one, ours[1] / all);
            let (kernel, unit, scaling) = (workload.kernel, workload.unit, all / one);
            let ratios = if runtime == 0 { "" } else { &ratios };
            println!(
                "| {kernel}, {unit} | {name} | {one:.3} | {all:.3} | {scaling:.2} | {ratios} |"
            );
        }
    }
    Ok(())
}

fn main() -> Result {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.first().map(String::as_str) {
        Some("--machine") => measure(&Machine::new()?),
        Some("--opencl") => measure(&OpenCl::new()?),
        _ => compare(&arguments),
    }
}
