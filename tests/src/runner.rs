//! Running jobs on the CPU device alone, through Margay, or in a guest.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use tempfile::TempDir;

use crate::shell::{Shell, quote};
use crate::{Dist, Ending, Error, Job, OnFile, Outcome, RemoteNode, Result};

/// Where a program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the CPU device alone, under our runtime: no channel and no worker.
    Native,
    /// Under `margay run`.
    Margay,
    /// Under `margay run --vm`.
    Guest,
}

impl Place {
    /// The word for it in the names of tests.
    pub fn name(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Margay => "margay",
            Self::Guest => "guest",
        }
    }
}

/// Runs jobs in one place. A guest is booted for the first job, and serves the others in turn.
#[derive(Debug)]
pub struct Runner {
    place: Place,
    dist: Dist,
    gpus: Vec<String>,
    options: Vec<String>,
    guest: Mutex<Option<Shell>>,
    nodes: Vec<RemoteNode>,
    /// Holds each job's folder. It is the one folder that a guest can write to.
    scratch: TempDir,
}

impl Runner {
    /// A runner whose programs see `devices` CPU devices.
    pub fn new(place: Place, devices: usize) -> Result<Self> {
        Self::with_gpus(place, vec!["cpu".to_owned(); devices])
    }

    /// A runner with a `--gpu` for each of `gpus`. [`Place::Native`] only counts them.
    pub fn with_gpus(place: Place, gpus: Vec<String>) -> Result<Self> {
        Ok(Self {
            place,
            dist: Dist::find()?,
            gpus,
            options: Vec::new(),
            guest: Mutex::default(),
            nodes: Vec::new(),
            scratch: TempDir::with_prefix("margay-tests.").on_file(std::env::temp_dir())?,
        })
    }

    /// How many `--gpu` options it gives.
    pub fn device_count(&self) -> usize {
        self.gpus.len()
    }

    /// Moves GPUs to nodes that are reached over TCP. Each group is the positions of one node's.
    pub fn over_tcp(mut self, groups: &[&[usize]]) -> Result<Self> {
        let keys = self.scratch.path().join("keys");
        RemoteNode::make_keys(&keys)?;
        let mut taken = self.gpus.len() - groups.iter().map(|group| group.len()).sum::<usize>();
        for group in groups {
            // A CPU device's identity follows from its position on its host, so each node leaves
            // unused the positions that the local host and earlier nodes have taken.
            let are_cpus = group.iter().all(|&at| self.gpus[at] == "cpu");
            let unused = if are_cpus { taken } else { 0 };
            taken += group.len();
            let mut gpus = vec!["cpu".to_owned(); unused];
            gpus.extend(group.iter().map(|&at| self.gpus[at].clone()));
            let node = RemoteNode::start(&keys, &gpus)?;
            for (index, &at) in group.iter().enumerate() {
                self.gpus[at] = node.gpu(unused + index);
            }
            self.nodes.push(node);
        }
        Ok(self.options([format!("--keys={}", keys.display())]))
    }

    /// Passes further options to `margay run`.
    pub fn options(mut self, options: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.extend(options.into_iter().map(Into::into));
        self
    }

    /// Runs a job to its end or its time limit.
    pub fn run(&self, job: &Job) -> Result<Outcome> {
        let folder = TempDir::new_in(&self.scratch).on_file(&self.scratch)?;
        let folder = folder.path();
        if let Some(files) = &job.files {
            copy_folder(files, folder)?;
        }

        let command = self.command_line(job);
        let mut script = format!("cd {}", quote(&folder.to_string_lossy()));
        script += " && exec </dev/null >.stdout 2>.stderr";
        if self.place == Place::Guest && job.files.is_some() {
            // Some samples bind a socket beside their files, which a shared folder cannot hold.
            script += " && rm -rf /dev/shm/job && cp -r . /dev/shm/job && cd /dev/shm/job";
        }
        // `timeout` gives the job a process group, which it also ends when the shell is interrupted.
        let seconds = job.timeout.as_secs_f32();
        script += &format!(" && exec setpriv --pdeathsig TERM timeout -k 5 {seconds} {command}");
        let mut own_shell = None;
        let mut guest;
        let slot = if self.place == Place::Guest {
            guest = self.guest.lock().unwrap_or_else(PoisonError::into_inner);
            &mut *guest
        } else {
            &mut own_shell
        };
        // A shell that fails is not put back, so the next job gets a fresh guest.
        let mut shell = slot.take().map_or_else(|| self.start_shell(), Ok)?;
        let start = Instant::now();
        let status = shell.run(&script, job.timeout)?;
        let time = start.elapsed();
        *slot = Some(shell);

        Ok(Outcome {
            command,
            ending: Ending::of(status, time, job.timeout),
            stdout: read_text(&folder.join(".stdout"))?,
            stderr: read_text(&folder.join(".stderr"))?,
            time,
        })
    }

    fn command_line(&self, job: &Job) -> String {
        let mut words = match self.place {
            Place::Native => vec![
                "env".to_owned(),
                format!(
                    "LD_LIBRARY_PATH={}",
                    self.dist.native_library_path().display()
                ),
                format!("MARGAY_CPU_DEVICES={}", self.gpus.len()),
            ],
            Place::Margay => self.margay_run(),
            Place::Guest => Vec::new(),
        };
        if !job.environment.is_empty() || !self.nodes.is_empty() {
            words.push("env".to_owned());
        }
        words.extend((!self.nodes.is_empty()).then(|| "MARGAY_TEST_REMOTE=1".to_owned()));
        let words = words.iter().chain(&job.environment).chain(&job.command);
        words.map(|word| quote(word)).collect::<Vec<_>>().join(" ")
    }

    fn margay_run(&self) -> Vec<String> {
        let margay = self.dist.margay().to_string_lossy().into_owned();
        let mut words = vec![margay, "run".to_owned()];
        words.extend((self.place == Place::Guest).then(|| "--vm".to_owned()));
        words.extend(self.gpus.iter().map(|gpu| format!("--gpu={gpu}")));
        words.extend(self.options.iter().cloned());
        words.push("--".to_owned());
        words
    }

    fn start_shell(&self) -> Result<Shell> {
        let launcher = match self.place {
            Place::Guest => self.margay_run(),
            Place::Native | Place::Margay => Vec::new(),
        };
        Shell::start(&launcher, self.scratch.path())
    }
}

fn read_text(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path).on_file(path)?).into_owned())
}

pub(crate) fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    let status = Command::new("cp").arg("-rT").arg(from).arg(to).status();
    let copied = status.on_file("cp")?.success().then_some(());
    copied.ok_or_else(|| Error::Failed(format!("cannot copy {}", from.display())))
}
