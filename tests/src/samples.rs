//! NVIDIA's CUDA samples: the project's list of them, their builds, and the verdict on a run.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::shell::quote;
use crate::{Compiler, Dist, Ending, Error, Job, OnFile, Outcome, Result, cache};

const LIST: &str = include_str!("../samples.tsv");

/// The samples that between them use each basic kind of call. The first two have no kernel.
pub const BASIC: [&str; 8] = [
    "deviceQuery",
    "bandwidthTest",
    "vectorAdd",
    "vectorAddDrv",
    "matrixMul",
    "simpleStreams",
    "simpleZeroCopy",
    "scan",
];

/// The slowest samples take minutes on two cores.
pub const TIMEOUT: Duration = Duration::from_secs(1800);

/// The samples' `EXIT_WAIVED`.
const WAIVED: i32 = 2;

/// When the tests run a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pace {
    /// Always, with and without a guest.
    Guest,
    /// Always, without a guest.
    Quick,
    /// In the full tests only.
    Slow,
}

/// How a sample reports on its own result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Check {
    None,
    Status,
    Prints(&'static str),
}

/// One line of the list.
#[derive(Clone, Debug)]
pub struct Sample {
    /// Its folder under `Samples`.
    pub path: &'static str,
    /// The name of its folder and its program.
    pub name: &'static str,
    /// `core` if it needs only the driver and the runtime.
    pub group: &'static str,
    /// When the tests run it.
    pub pace: Pace,
    /// The options that it is run with.
    pub options: &'static str,
    check: Check,
}

/// What became of a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It checked its result, and found it right.
    Verified,
    /// It ended well, and checks no result.
    Ran,
    /// It found its result wrong, met an error, or did not end.
    Failed,
    /// It declined to run on this device.
    Waived,
    /// It did not compile or link.
    NotBuilt,
}

impl Verdict {
    /// Whether the sample counts as having passed.
    pub fn is_pass(self) -> bool {
        matches!(self, Self::Verified | Self::Ran)
    }
}

/// Every sample on the list.
pub fn all() -> impl Iterator<Item = Sample> {
    let lines = LIST.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| Sample::parse(line).unwrap_or_else(|| panic!("samples.tsv has {line:?}")))
}

/// The sample with this name or path.
pub fn find(name: &str) -> Result<Sample> {
    let found = all().find(|sample| sample.name == name || sample.path == name);
    found.ok_or_else(|| Error::Failed(format!("tests/samples.tsv lists no sample named {name}")))
}

impl Sample {
    fn parse(line: &'static str) -> Option<Self> {
        let mut columns = line.split('\t');
        let path = columns.next()?;
        Some(Self {
            path,
            name: path.split_once('/')?.1,
            group: columns.next()?,
            pace: match columns.next()? {
                "guest" => Pace::Guest,
                "quick" => Pace::Quick,
                "slow" => Pace::Slow,
                _ => return None,
            },
            check: match columns.next()? {
                "-" => Check::None,
                "status" => Check::Status,
                text => Check::Prints(text),
            },
            options: columns.next().unwrap_or_default(),
        })
    }

    /// Builds the sample with its own Makefile, in a cached copy of its folder, and returns that.
    pub fn build(&self, compiler: Compiler) -> Result<PathBuf> {
        self.build_variant(compiler, "", &[])
    }

    /// The same with `variables` in make's environment, in a copy that `suffix` keeps apart.
    pub fn build_variant(
        &self,
        compiler: Compiler,
        suffix: &str,
        variables: &[(&str, &OsStr)],
    ) -> Result<PathBuf> {
        let nvcc: Vec<_> = compiler
            .command_line()?
            .iter()
            .map(|word| quote(word))
            .collect();
        let (tree, flags) = match compiler {
            Compiler::Margay => (format!("margay-cc-{}", margay_cc::REVISION), ""),
            Compiler::Nvcc(major) => (format!("nvcc-{major}"), "-cudart shared"),
        };
        let tree = cache::cache_dir().join("built-samples").join(tree + suffix);
        let folder = tree.join("Samples").join(self.path);
        let _lock = cache::lock(&folder)?;
        self.copy_sources(&tree, &folder)?;
        let libraries = Dist::find()?.libraries();
        self.discard_stale_program(&folder, &libraries.join("libcudart_static.a"))?;

        let mut make = Command::new("nice");
        make.args(["make", "--silent", "--keep-going", "SMS=80"])
            .current_dir(&folder);
        make.arg(format!("NVCC={}", nvcc.join(" ")));
        // Optimised, for the sake of emulated guests; the samples' own checks overflow integers.
        make.arg(format!("EXTRA_NVCCFLAGS=-O2 -Xcompiler -fwrapv {flags}"));
        make.arg(format!("CUDALIB={}", libraries.display()));
        // For a Makefile that links with another compiler than nvcc.
        make.env("LIBRARY_PATH", &libraries)
            .env("LD_LIBRARY_PATH", &libraries);
        make.envs(variables.iter().copied());
        let output = make.output().on_file("make")?;
        if output.status.success() && folder.join(self.name).exists() {
            return Ok(folder);
        }
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        Err(Error::Failed(format!("{stderr}{stdout}")))
    }

    fn copy_sources(&self, tree: &Path, folder: &Path) -> Result<()> {
        let sources = cache::samples_dir();
        if !sources.exists() {
            return Err(Error::Skipped(
                "no CUDA samples: `cargo xtask setup` installs them".into(),
            ));
        }
        if !folder.exists() {
            // Another sample's build may have made the link.
            let _ = symlink(sources.join("Common"), tree.join("Common"));
            let partial = folder.with_added_extension("partial");
            crate::runner::copy_folder(&sources.join("Samples").join(self.path), &partial)?;
            fs::rename(&partial, folder).on_file(folder)?;
        }
        Ok(())
    }

    /// Makefiles do not know that a program depends on the static runtime that it links.
    fn discard_stale_program(&self, folder: &Path, runtime: &Path) -> Result<()> {
        let (makefile, program) = (folder.join("Makefile"), folder.join(self.name));
        let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
        let is_older = modified(&program).is_some_and(|built| Some(built) < modified(runtime));
        if is_older
            && fs::read_to_string(&makefile)
                .on_file(&makefile)?
                .contains("cudart_static")
        {
            fs::remove_file(&program).on_file(&program)?;
        }
        Ok(())
    }

    /// The job that runs the sample as built in `folder`.
    pub fn job(&self, folder: &Path) -> Job {
        let job = Job::new(format!("./{}", self.name)).with_files(folder);
        job.args(self.options.split_whitespace()).timeout(TIMEOUT)
    }

    /// What it prints when it finds its result right, if its exit status does not say.
    pub fn text_when_right(&self) -> Option<&'static str> {
        match self.check {
            Check::Prints(text) => Some(text),
            Check::None | Check::Status => None,
        }
    }

    /// The verdict on a run, and the reason for it.
    pub fn judge(&self, outcome: &Outcome) -> (Verdict, String) {
        let lines = || {
            outcome
                .stdout
                .lines()
                .chain(outcome.stderr.lines())
                .map(str::trim)
        };
        let last_line = lines().rfind(|line| !line.is_empty()).unwrap_or_default();
        // Some samples waive themselves with a status of 0.
        let waiver = lines().find(|line| line.to_lowercase().contains("waiv"));
        match (outcome.ending, self.check, waiver) {
            (Ending::Status(0 | WAIVED), _, Some(line)) => (Verdict::Waived, line.to_owned()),
            (Ending::Status(WAIVED), ..) => (Verdict::Waived, last_line.to_owned()),
            (Ending::Status(0), Check::None, _) => (Verdict::Ran, "it checks no result".into()),
            (Ending::Status(0), Check::Status, _) => {
                (Verdict::Verified, "by its exit status".into())
            }
            (Ending::Status(0), Check::Prints(text), _) if outcome.stdout.contains(text) => {
                (Verdict::Verified, format!("it printed {text:?}"))
            }
            (Ending::Status(0), Check::Prints(text), _) => {
                (Verdict::Failed, format!("it did not print {text:?}"))
            }
            (ending, ..) => (Verdict::Failed, format!("{ending}: {last_line}")),
        }
    }

    /// Succeeds if the run is verified or ran.
    pub fn accept(&self, outcome: &Outcome) -> Result<()> {
        match self.judge(outcome) {
            (verdict, _) if verdict.is_pass() => Ok(()),
            (_, reason) => Err(outcome.failure(&reason)),
        }
    }

    /// Builds and runs the sample, and succeeds if it is verified or ran.
    pub fn passes(&self, compiler: Compiler, runner: &crate::Runner) -> Result<()> {
        self.accept(&runner.run(&self.job(&self.build(compiler)?))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(name: &str, status: i32, stdout: &str) -> Verdict {
        let outcome = Outcome {
            command: String::new(),
            ending: Ending::Status(status),
            stdout: stdout.to_owned(),
            stderr: String::new(),
            time: Duration::ZERO,
        };
        find(name).unwrap().judge(&outcome).0
    }

    #[test]
    fn the_list_has_the_102_core_samples() {
        assert_eq!(all().filter(|sample| sample.group == "core").count(), 102);
    }

    #[test]
    fn a_status_of_zero_alone_does_not_verify_a_sample_that_prints_its_result() {
        assert_eq!(verdict("matrixMul", 0, "Result = PASS"), Verdict::Verified);
        assert_eq!(verdict("matrixMul", 0, "Result = FAIL"), Verdict::Failed);
        assert_eq!(verdict("matrixMul", 1, "Result = PASS"), Verdict::Failed);
    }

    #[test]
    fn a_sample_that_checks_nothing_or_waives_itself_is_not_verified() {
        assert_eq!(verdict("clock", 0, ""), Verdict::Ran);
        assert_eq!(verdict("scan", 0, "Waiving test"), Verdict::Waived);
        assert_eq!(verdict("scan", WAIVED, ""), Verdict::Waived);
    }
}
