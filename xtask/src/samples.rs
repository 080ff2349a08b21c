//! `cargo xtask samples`: builds and runs NVIDIA's samples, and tabulates what became of each.

use std::fs;
use std::io::{IsTerminal, stderr};
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use margay_tests::samples::{self, Pace, Sample, Verdict};
use margay_tests::{Compiler, Place, Runner, repository};

use crate::{dist, setup};

/// How many of the core samples must be verified or have run.
const CORE_TARGET: usize = 90;
/// A reason is cut to this many characters; the sample's log has it all.
const REASON_WIDTH: usize = 100;

/// Samples in which the host and a running kernel change the same memory, though a remote device
/// says that it cannot do that. They run over TCP only when named.
const NEED_LIVE_HOST_MEMORY: &[&str] = &["systemWideAtomics"];

const VERDICTS: [(Verdict, &str); 5] = [
    (Verdict::Verified, "verified"),
    (Verdict::Ran, "ran"),
    (Verdict::Failed, "failed"),
    (Verdict::Waived, "waived"),
    (Verdict::NotBuilt, "not built"),
];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run them in a QEMU guest
    #[arg(long)]
    vm: bool,
    /// Run them on the CPU device alone, without Margay's channel and worker
    #[arg(long, conflicts_with_all = ["vm", "gpus"])]
    native: bool,
    /// Put the GPUs on a node that is reached over TCP, on loopback
    #[arg(long, conflicts_with = "native")]
    tcp: bool,
    /// A GPU to run them on, as for `margay run` [default: two CPU devices]
    #[arg(long = "gpu", value_name = "SPEC")]
    gpus: Vec<String>,
    /// Only those that `cargo xtask test` runs
    #[arg(long, conflicts_with = "names")]
    quick: bool,
    /// Stop a sample after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = samples::TIMEOUT.as_secs())]
    timeout: u64,
    /// The samples [default: the core group]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
}

impl Args {
    /// The core samples, or the quick ones, through Margay on the CPU device.
    pub fn for_tests(vm: bool, quick: bool) -> Self {
        Self {
            vm,
            quick,
            native: false,
            tcp: false,
            gpus: Vec::new(),
            timeout: samples::TIMEOUT.as_secs(),
            names: Vec::new(),
        }
    }

    /// The same, on a node that is reached over TCP.
    pub fn over_tcp(self) -> Self {
        Self { tcp: true, ..self }
    }

    fn place(&self) -> Place {
        match (self.vm, self.native) {
            (true, _) => Place::Guest,
            (_, true) => Place::Native,
            _ => Place::Margay,
        }
    }

    fn samples(&self) -> Result<Vec<Sample>> {
        let slowest = match (self.quick, self.vm) {
            (true, true) => Pace::Guest,
            (true, false) => Pace::Quick,
            (false, _) => Pace::Slow,
        };
        named_or_core(&self.names, |sample| {
            let cannot_pass = self.tcp && NEED_LIVE_HOST_MEMORY.contains(&sample.name);
            sample.pace <= slowest && !cannot_pass
        })
    }
}

/// The samples of these names, or if there are none, the core ones that are wanted.
pub fn named_or_core(names: &[String], is_wanted: impl Fn(&Sample) -> bool) -> Result<Vec<Sample>> {
    if !names.is_empty() {
        return names.iter().map(|name| Ok(samples::find(name)?)).collect();
    }
    let core = samples::all().filter(|sample| sample.group == "core");
    Ok(core.filter(is_wanted).collect())
}

/// Installs what the samples need, and builds the distribution that they run on.
pub fn prepare(samples: &[Sample]) -> Result<()> {
    setup::samples(samples.iter().any(|sample| sample.pace == Pace::Slow))?;
    dist::refresh()
}

struct Row {
    sample: Sample,
    verdict: Verdict,
    reason: String,
    time: Option<Duration>,
}

pub fn run(args: &Args) -> Result<()> {
    prepare(&args.samples()?)?;
    report(args)
}

/// Runs the samples on the distribution as it is. All must pass, but of the whole core group only
/// as many as the target.
pub fn report(args: &Args) -> Result<()> {
    let samples = args.samples()?;
    let place = args.place();
    let mut runner = match args.gpus.as_slice() {
        [] => Runner::new(place, 2)?,
        gpus => Runner::with_gpus(place, gpus.to_vec())?,
    };
    let mut logs = repository().join("target/samples").join(place.name());
    if args.tcp {
        let all: Vec<_> = (0..runner.device_count()).collect();
        runner = runner.over_tcp(&[&all])?;
        logs.set_extension("tcp");
    }
    fs::create_dir_all(&logs)?;

    let mut rows = Vec::new();
    let builds = build_all(&samples, Compiler::Margay);
    let progress = Progress::new("Running", samples.len());
    for (sample, build) in samples.into_iter().zip(builds) {
        progress.start(sample.name);
        let timeout = Duration::from_secs(args.timeout);
        let outcome = build.map(|folder| runner.run(&sample.job(&folder).timeout(timeout)));
        let ((verdict, reason), time, log) = match outcome {
            Ok(Ok(outcome)) => {
                let log = format!("{}\n{}{}", outcome.command, outcome.stdout, outcome.stderr);
                (sample.judge(&outcome), Some(outcome.time), log)
            }
            Ok(Err(error)) => ((Verdict::Failed, gist(&error)), None, error.to_string()),
            Err(error) => ((Verdict::NotBuilt, gist(&error)), None, error.to_string()),
        };
        fs::write(logs.join(sample.name).with_added_extension("log"), log)?;
        rows.push(Row {
            sample,
            verdict,
            reason,
            time,
        });
    }
    drop(progress);

    print_table(&rows);
    println!("Each sample's output is in {}", logs.display());
    let good = rows.iter().filter(|row| row.verdict.is_pass()).count();
    let needed = if args.names.is_empty() && !args.quick {
        CORE_TARGET
    } else {
        rows.len()
    };
    ensure!(
        good >= needed,
        "{good} samples were verified or ran, and {needed} should"
    );
    Ok(())
}

/// Builds the samples on all cores, and returns their folders in order.
pub fn build_all(samples: &[Sample], compiler: Compiler) -> Vec<margay_tests::Result<PathBuf>> {
    let progress = Progress::new("Building", samples.len());
    in_parallel(samples, |sample| {
        progress.start(sample.name);
        sample.build(compiler)
    })
}

/// Maps `items` with a thread for each core.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let queue = Mutex::new(items.iter().enumerate());
    let results = Mutex::new(Vec::new());
    let take = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some((index, item)) = take() {
                    let result = work(item);
                    results
                        .lock()
                        .expect("a push cannot panic")
                        .push((index, result));
                }
            });
        }
    });
    let mut results = results.into_inner().expect("a push cannot panic");
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// The line of a long message that most likely names the cause.
fn gist(error: &margay_tests::Error) -> String {
    let message = error.to_string();
    let marks = [
        "error: ",
        "undefined reference",
        "*** ",
        "WARNING - ",
        "margay: ",
    ];
    let cause = message.lines().find_map(|line| {
        marks
            .iter()
            .find_map(|mark| line.find(mark))
            .map(|start| &line[start..])
    });
    cause
        .or(message.lines().next())
        .unwrap_or_default()
        .to_owned()
}

fn print_table(rows: &[Row]) {
    let width = rows
        .iter()
        .map(|row| row.sample.name.len())
        .max()
        .unwrap_or(0);
    let mut counts = Vec::new();
    for (verdict, word) in VERDICTS {
        let rows = rows.iter().filter(|row| row.verdict == verdict);
        counts.push(format!("{} {word}", rows.clone().count()));
        for Row {
            sample,
            reason,
            time,
            ..
        } in rows
        {
            let time = time.map_or_else(String::new, |time| format!("{:.1} s", time.as_secs_f32()));
            let printable = reason.chars().filter(|c| !c.is_control());
            let mut note: String = printable.take(REASON_WIDTH).collect();
            if !sample.options.is_empty() {
                note += &format!(" [{}]", sample.options);
            }
            println!("{:width$}  {word:9} {time:>8}  {note}", sample.name);
        }
    }
    println!("\nOf {}: {}", rows.len(), counts.join(", "));
}

/// A count on standard error: one line that is rewritten on a terminal, and else a line a step.
struct Progress {
    verb: &'static str,
    total: usize,
    started: Mutex<usize>,
}

impl Progress {
    const ERASE_LINE: &str = "\r\x1b[K";

    fn new(verb: &'static str, total: usize) -> Self {
        let started = Mutex::default();
        Self {
            verb,
            total,
            started,
        }
    }

    fn start(&self, name: &str) {
        let Ok(mut started) = self.started.lock() else {
            return;
        };
        *started += 1;
        let line = format!("{} {started}/{}: {name}", self.verb, self.total);
        if stderr().is_terminal() {
            eprint!("{}{line}", Self::ERASE_LINE);
        } else {
            eprintln!("{line}");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if stderr().is_terminal() {
            eprint!("{}", Self::ERASE_LINE);
        }
    }
}
