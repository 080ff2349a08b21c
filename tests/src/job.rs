//! A command to run, and what came of it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Error, Result};

/// Only a hang should reach this, even in an emulated guest on a busy machine.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(180);
/// The status by which a program says that it was skipped, as in Automake.
const SKIPPED: i32 = 77;
/// How many of its last lines of output a failure quotes.
const QUOTED_LINES: usize = 60;

/// A command, to be run in a fresh folder with no input.
#[derive(Clone, Debug)]
pub struct Job {
    pub(crate) command: Vec<String>,
    pub(crate) environment: Vec<String>,
    pub(crate) files: Option<PathBuf>,
    pub(crate) timeout: Duration,
}

impl Job {
    /// Runs `program`.
    pub fn new(program: impl AsRef<Path>) -> Self {
        Self {
            command: vec![program.as_ref().to_string_lossy().into_owned()],
            environment: Vec::new(),
            files: None,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.command.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Has another command run it, such as `margay run --`.
    pub fn behind(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.command.splice(..0, words.into_iter().map(Into::into));
        self
    }

    /// Sets a variable for the program.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push(format!("{name}={value}"));
        self
    }

    /// Starts the job's folder as a copy of `folder`.
    pub fn with_files(mut self, folder: impl Into<PathBuf>) -> Self {
        self.files = Some(folder.into());
        self
    }

    /// Ends the program, and all that it started, after this long.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }
}

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// With a status; as in a shell, signal N is 128 + N.
    Status(i32),
    /// It was stopped at its time limit.
    TimedOut,
}

impl Ending {
    /// What the status of `timeout` means, after `time` of `limit`.
    pub(crate) fn of(status: i32, time: Duration, limit: Duration) -> Self {
        match status {
            124 | 137 if time >= limit => Self::TimedOut,
            _ => Self::Status(status),
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(status @ 129..=192) => write!(f, "ended by signal {}", status - 128),
            Self::Status(status) => write!(f, "exit status {status}"),
            Self::TimedOut => f.write_str("timed out"),
        }
    }
}

/// What came of a job.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// The command, for messages.
    pub command: String,
    /// How it ended.
    pub ending: Ending,
    /// What it wrote to standard output.
    pub stdout: String,
    /// What it wrote to standard error.
    pub stderr: String,
    /// How long it took, without a guest's boot.
    pub time: Duration,
}

impl Outcome {
    /// Succeeds if the program exited with 0; 77 is a skip.
    pub fn passed(self) -> Result<Self> {
        match self.ending {
            _ if self.stderr.contains("the sandbox denied") => {
                Err(self.failure("its worker made a call that the sandbox's policy lacks"))
            }
            Ending::Status(0) => Ok(self),
            Ending::Status(SKIPPED) => {
                let mut lines = self.stdout.lines();
                let reason = lines.find_map(|line| line.strip_prefix("skipping: "));
                Err(Error::Skipped(reason.unwrap_or("by the program").into()))
            }
            _ => Err(self.failure("it failed")),
        }
    }

    /// Succeeds if `text` is on standard output.
    pub fn printed(self, text: &str) -> Result<Self> {
        if self.stdout.contains(text) {
            Ok(self)
        } else {
            Err(self.failure(&format!("it did not print {text:?}")))
        }
    }

    /// An error that makes `complaint` about this outcome, and quotes it.
    pub fn failure(&self, complaint: &str) -> Error {
        Error::Failed(format!("{complaint}: {self}"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}\n{} after {:.1?}",
            self.command, self.ending, self.time
        )?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let left_out = text.lines().count().saturating_sub(QUOTED_LINES);
            if left_out > 0 {
                write!(f, "\n{name}| ({left_out} lines left out)")?;
            }
            for line in text.lines().skip(left_out) {
                write!(f, "\n{name}| {line}")?;
            }
        }
        Ok(())
    }
}
