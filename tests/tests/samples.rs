//! NVIDIA's samples in a guest that is like a real one, and programs as nvcc builds them.

use std::process::ExitCode;
use std::sync::Arc;

use margay_tests::samples::{self, BASIC};
use margay_tests::{
    Compiler, Job, OnFile, Place, Program, Result, Runner, Trial, run_trials, trial,
};
use tempfile::NamedTempFile;

const DISK_LABEL: &str = "a real disk";

/// Shows who the user is, and what the disk begins with.
const INSPECT: &str = "id -u; head -c 11 /dev/vda";

fn main() -> Result<ExitCode> {
    let disk = NamedTempFile::new().on_file("a disk image")?;
    std::fs::write(&disk, DISK_LABEL).on_file(&disk)?;
    disk.as_file().set_len(1 << 20).on_file(&disk)?;
    let disk_option = format!("--disk={}", disk.path().display());
    let guest = Arc::new(Runner::new(Place::Guest, 1)?.options([disk_option]));
    let margay = Arc::new(Runner::new(Place::Margay, 1)?);

    let mut trials = Vec::new();
    for name in BASIC {
        trials.push(on(&guest, &format!("guest::{name}"), move |guest| {
            samples::find(name)?.passes(Compiler::Margay, guest)
        }));
    }
    trials.push(on(
        &guest,
        "guest::the_user_is_unprivileged_and_the_disk_works",
        |guest| {
            let outcome = guest
                .run(&Job::new("sh").args(["-ec", INSPECT]))?
                .passed()?;
            match outcome.stdout.split_once('\n') {
                Some((user, DISK_LABEL)) if user != "0" => Ok(()),
                _ => Err(outcome.failure("expected a user other than root, and the disk's label")),
            }
        },
    ));
    for (place, runner) in [("margay", &margay), ("guest", &guest)] {
        for name in ["deviceQuery", "bandwidthTest"] {
            trials.push(on(
                runner,
                &format!("{place}::nvcc_12::{name}"),
                move |runner| samples::find(name)?.passes(Compiler::Nvcc(12), runner),
            ));
        }
        trials.push(on(
            runner,
            &format!("{place}::nvcc_13::properties_and_copies"),
            |runner| {
                let program = by_nvcc("nvcc/properties_and_copies.cu", 13, "shared")?;
                runner.run(&program)?.passed().map(drop)
            },
        ));
    }
    for major in [12, 13] {
        let name = format!("margay::nvcc_{major}::nvidias_static_runtime_gets_one_message");
        trials.push(on(&margay, &name, move |margay| {
            advises_relinking(margay, major)
        }));
    }
    Ok(run_trials(trials))
}

fn on(
    runner: &Arc<Runner>,
    name: &str,
    test: impl FnOnce(&Runner) -> Result<()> + Send + 'static,
) -> Trial {
    let runner = Arc::clone(runner);
    trial(name, move || test(&runner))
}

fn by_nvcc(source: &str, major: u32, runtime: &str) -> Result<Job> {
    let program = Program::new(source).compiler(Compiler::Nvcc(major));
    program.flags(["-cudart", runtime]).build().map(Job::new)
}

fn advises_relinking(margay: &Runner, major: u32) -> Result<()> {
    let outcome = margay.run(&by_nvcc("nvcc/count_devices.cu", major, "static")?)?;
    let messages: Vec<_> = outcome
        .stderr
        .lines()
        .filter(|line| line.starts_with("margay"))
        .collect();
    match messages[..] {
        [message] if message.contains("-cudart shared") && outcome.clone().passed().is_err() => {
            Ok(())
        }
        _ => Err(outcome.failure("expected it to fail, with one message on relinking")),
    }
}
