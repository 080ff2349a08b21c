//! Each self-checking program in tests/programs: on the CPU device alone, through Margay, in one
//! guest that they all share, and on a node that is reached over TCP. Those that use two devices
//! also run with the devices on different nodes.

use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use margay_tests::{Error, Job, Place, Program, Result, Runner, cache, run_trials, trial};

/// Where programs run, with two devices.
struct Setting {
    name: &'static str,
    place: Place,
    /// The devices of each node that is reached over TCP.
    remote: &'static [&'static [usize]],
    /// The programs that run there, or none for all.
    only: &'static [&'static str],
}

/// The folders of the programs for the CPU device's maths libraries.
const MATHS: [&str; 2] = ["maths", "maths/margay"];

const ACROSS: &[&str] = &["devices", "peers", "two_devices"];

#[rustfmt::skip]
const SETTINGS: [Setting; 8] = [
    Setting { name: "native", place: Place::Native, remote: &[], only: &[] },
    Setting { name: "margay", place: Place::Margay, remote: &[], only: &[] },
    Setting { name: "guest", place: Place::Guest, remote: &[], only: &[] },
    Setting { name: "tcp", place: Place::Margay, remote: &[&[0, 1]], only: &[] },
    Setting { name: "local_and_tcp", place: Place::Margay, remote: &[&[1]], only: ACROSS },
    Setting { name: "tcp_and_local", place: Place::Margay, remote: &[&[0]], only: ACROSS },
    Setting { name: "two_nodes", place: Place::Margay, remote: &[&[0], &[1]], only: ACROSS },
    Setting { name: "guest_over_tcp", place: Place::Guest, remote: &[&[0]], only: &["host_memory", "pinned_copies", "two_devices"] },
];

impl Setting {
    fn start(&self) -> Result<Runner> {
        let runner = Runner::new(self.place, 2)?;
        match self.remote {
            [] => Ok(runner),
            groups => runner.over_tcp(groups),
        }
    }
}

fn main() -> Result<ExitCode> {
    let mut trials = Vec::new();
    for setting in &SETTINGS {
        let runner = Arc::new(OnceLock::new());
        for folder in Program::SELF_CHECKING.into_iter().chain(MATHS) {
            for program in Program::all_in(folder)? {
                if !setting.only.is_empty() && !setting.only.contains(&&*program.name()) {
                    continue;
                }
                let name = format!("{}::{folder}::{}", setting.name, program.name());
                let runner = Arc::clone(&runner);
                trials.push(trial(name, move || {
                    if MATHS.contains(&folder) && !cache::library_headers_dir(12).exists() {
                        let reason = "no headers of the maths libraries: they need micromamba";
                        return Err(Error::Skipped(reason.into()));
                    }
                    let runner = runner.get_or_init(|| setting.start()).as_ref();
                    let runner = runner.map_err(|error| Error::Failed(error.to_string()))?;
                    runner.run(&Job::new(program.build()?))?.passed().map(drop)
                }));
            }
        }
    }
    Ok(run_trials(trials))
}
