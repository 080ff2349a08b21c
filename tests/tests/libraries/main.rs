//! The forwarding of NVIDIA's maths libraries.

mod behaviour;
mod headers;
mod recording;
mod samples;

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use margay_library_table::MAJORS;
use margay_tests::{Error, OnFile, Result, cache, run_trials, trial};
use tempfile::TempDir;

fn main() -> ExitCode {
    let mut trials = vec![
        trial(
            "headers::the_tables_invent_no_function",
            headers::nothing_is_invented,
        ),
        trial(
            "recording::each_argument_of_each_function_arrives",
            recording::each_argument_arrives,
        ),
    ];
    for major in MAJORS {
        trials.push(trial(
            format!("headers::the_tables_agree_with_cuda_{major}"),
            move || headers::agree(major),
        ));
    }
    trials.extend(behaviour::trials());
    trials.extend(samples::trials());
    run_trials(trials)
}

/// The folder of the libraries' headers. Without it, the test is skipped.
fn library_headers(major: u8) -> Result<PathBuf> {
    let folder = cache::library_headers_dir(major.into());
    let cure = "`cargo xtask setup` installs them where micromamba is on the PATH";
    let found = folder.exists().then_some(folder);
    found.ok_or_else(|| Error::Skipped(format!("no headers of the maths libraries: {cure}")))
}

/// Runs a compiler, and returns what it printed.
fn compile(command: &mut Command) -> Result<String> {
    let output = command.output().on_file(command.get_program())?;
    if !output.status.success() {
        return Err(Error::Failed(
            String::from_utf8_lossy(&output.stderr).into_owned(),
        ));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A folder of libraries that stand in for NVIDIA's on the host.
struct StandIns(TempDir);

impl StandIns {
    fn new() -> Result<Self> {
        let folder = TempDir::new().on_file("a temporary folder")?;
        // A worker may run as another user.
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).on_file(&folder)?;
        Ok(Self(folder))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Completes a `gcc` command that builds one library, which then goes by all of `sonames`.
    fn build(&self, gcc: &mut Command, sonames: &[&str]) -> Result<()> {
        gcc.args(["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o"]);
        compile(gcc.arg(self.path("stand-in.so")))?;
        for soname in sonames.iter().filter(|soname| !self.path(soname).exists()) {
            symlink("stand-in.so", self.path(soname)).on_file(soname)?;
        }
        Ok(())
    }

    /// The option that gives the folder to `margay run`.
    fn option(&self, major: u8) -> String {
        format!("--cuda-libraries={major}={}", self.0.path().display())
    }
}
