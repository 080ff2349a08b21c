//! The ways to install Margay: Debian's packages, the tarball, and `cargo install`.

mod cargo_install;
mod contents;
mod debian;
mod old_glibc;

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fs, thread};

use margay_tests::{Dist, Error, OnFile, Result, repository, run_trials, trial};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

fn main() -> std::process::ExitCode {
    let slow = |name, test: fn() -> Result<()>| trial(name, test).with_ignored_flag(true);
    run_trials(vec![
        trial("the_packages_hold_what_each_side_needs", contents::check),
        trial("nothing_asks_for_a_newer_glibc", old_glibc::symbols),
        trial("a_sample_runs_on_the_oldest_glibc", old_glibc::sample),
        slow("debian_hosts_and_guests_work", debian::check),
        slow("cargo_install_works_anywhere", cargo_install::check),
    ])
}

/// Packages the distribution under test into `folder`.
fn build_packages(folder: &Path) -> Result<()> {
    let mut build = Command::new(repository().join("packaging/build"));
    output(build.arg(Dist::find()?.root()).arg(folder)).map(drop)
}

/// The file in `folder` whose name starts and ends so.
fn find(folder: &Path, start: &str, end: &str) -> Result<PathBuf> {
    let mut entries = fs::read_dir(folder).on_file(folder)?.flatten();
    let found = entries.find(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with(start) && name.ends_with(end)
    });
    let missing = || Error::Failed(format!("{folder:?} has no {start}*{end}"));
    found.map(|entry| entry.path()).ok_or_else(missing)
}

/// What a command that must succeed prints.
fn output(command: &mut Command) -> Result<String> {
    // cargo points it at its own build folder.
    command.env_remove("LD_LIBRARY_PATH");
    let output = command.output().on_file(command.get_program())?;
    let [stdout, stderr] = [output.stdout, output.stderr];
    let [stdout, stderr] = [&stdout, &stderr].map(|text| String::from_utf8_lossy(text));
    match output.status.success() {
        true => Ok(stdout.into_owned()),
        false => Err(Error::Failed(format!(
            "{command:?} failed\n{stdout}{stderr}"
        ))),
    }
}

/// Checks that `margay` can run the sample that comes with it.
fn runs_its_sample(margay: &mut Command) -> Result<()> {
    let said = output(margay.args(["run", "--gpu=cpu", "--gpu=cpu", "margay-sample"]))?;
    assert_eq!(said.matches("PASSED").count(), 2, "{said}");
    Ok(())
}

/// `margay backend` or `margay serve` with a CPU device, until it is dropped.
struct Server {
    process: Child,
    _folder: TempDir,
}

impl Server {
    /// Returns it with its socket, once that exists.
    fn start(command: &str) -> Result<(Self, PathBuf)> {
        let (margay, folder) = (Dist::find()?.margay(), TempDir::new().unwrap());
        let socket = folder.path().join("socket");
        let mut server = Command::new(&margay);
        server.args([command, "--gpu=cpu", "--socket-path"]);
        let server = Self {
            process: server.arg(&socket).spawn().on_file(margay)?,
            _folder: folder,
        };
        let deadline = Instant::now() + Duration::from_secs(60);
        while !socket.exists() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
        Ok((server, socket))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
        let _ = self.process.wait();
    }
}
