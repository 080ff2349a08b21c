//! A node of the test's own, and tenants that do as they are told.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use margay_node::{Operator, Survey, TenantRow};
use margay_tests::{Dist, Program};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Only a hang should reach this.
const PATIENCE: Duration = Duration::from_secs(120);

pub static TENANT: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Program::new("node/tenant.cpp").flags(["-cudart", "none"]);
    program.build().unwrap()
});

pub fn margay() -> Command {
    let mut command = Command::new(Dist::find().unwrap().margay());
    for name in ["MARGAY_ETCD", "MARGAY_LOG", "MARGAY_NODE"] {
        command.env_remove(name);
    }
    command
}

/// Runs cases of `tenant.cpp` under `margay run`, and returns what they printed.
#[track_caller]
pub fn run_cases(run: &mut Command, cases: &[&str]) -> String {
    passed(run.arg(&*TENANT).args(cases).output().unwrap())
}

#[track_caller]
pub fn passed(output: Output) -> String {
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout
}

#[track_caller]
pub fn failed(output: Output) -> String {
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "{parts:?} in:\n{text}"
    );
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(20));
    }
}

/// A `margay node` with a configuration file, killed on drop.
pub struct Host {
    process: Child,
    command: Command,
    pub folder: TempDir,
}

impl Host {
    /// It has one CPU device, and the file is `tables`.
    pub fn new(tables: &str) -> Self {
        Self::with(tables, |node| node.arg("--gpu=cpu"))
    }

    pub fn with(config: &str, prepare: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let folder = TempDir::with_prefix("margay-node.").unwrap();
        fs::write(
            folder.path().join("node.toml"),
            format!("version = 1\n{config}"),
        )
        .unwrap();
        let mut command = margay();
        command
            .args(["node", "--socket=node", "--config=node.toml"])
            .current_dir(&folder);
        command.env("TMPDIR", folder.path());
        command.stderr(File::create(folder.path().join("log")).unwrap());
        let process = prepare(&mut command).spawn().unwrap();
        let mut host = Self {
            process,
            command,
            folder,
        };
        host.await_start(1);
        host
    }

    fn await_start(&mut self, starts: usize) {
        eventually(|| {
            assert_eq!(self.process.try_wait().unwrap(), None, "{}", self.log());
            self.log().matches("the node's socket is").count() == starts
        });
    }

    pub fn kill_and_restart(&mut self) {
        self.process
            .kill()
            .and_then(|()| self.process.wait())
            .unwrap();
        self.process = self.command.spawn().unwrap();
        self.await_start(2);
    }

    /// Stops it as a service manager does, and returns the names that it leaves in its folder.
    pub fn stop(&mut self) -> Vec<String> {
        self.signal(Signal::TERM);
        assert!(self.process.wait().unwrap().success());
        let entries = fs::read_dir(&self.folder).unwrap().flatten();
        let mut names: Vec<_> = entries
            .map(|entry| entry.file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("node")
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub fn rewrite(&self, config: &str) {
        fs::write(self.folder.path().join("node.toml"), config).unwrap();
    }

    /// A `margay` command that is aimed at this node.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = margay();
        command.env("MARGAY_NODE", self.socket()).args(words);
        command
    }

    pub fn operate(&self, words: &[&str]) -> Output {
        self.command(words).output().unwrap()
    }

    pub fn survey(&self) -> Survey {
        Operator::of(&self.socket()).survey().unwrap()
    }

    pub fn tenant(&self, name: &str) -> TenantRow {
        let mut tenants = self.survey().tenants.into_iter();
        tenants.find(|tenant| tenant.name == name).unwrap()
    }

    /// A new process of a tenant's, or what it was told when it was refused.
    pub fn try_client(&self, name: &str, options: &[&str]) -> Result<Client, String> {
        Client::start(self.command(&["run", "--name", name]).args(options))
    }

    #[track_caller]
    pub fn client(&self, name: &str) -> Client {
        self.try_client(name, &[]).unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The case `obey` of `tenant.cpp`. It ends with its input.
#[derive(Debug)]
pub struct Client {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Client {
    /// Starts it under a `margay run`, or returns what that said when it failed.
    pub fn start(run: &mut Command) -> Result<Self, String> {
        let run = run
            .arg(&*TENANT)
            .arg("obey")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut process = run.spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut client = Self { process, answers };
        match client.answer() {
            Some(0) => Ok(client),
            _ => Err(client.finish()),
        }
    }

    /// Kills its `margay run`.
    #[allow(dead_code, reason = "only the tests of the pool do")]
    pub fn kill(&mut self) {
        self.process.kill().unwrap();
    }

    pub fn tell(&mut self, verb: &str, number: u64) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{verb} {number}").unwrap();
    }

    pub fn answer(&mut self) -> Option<i64> {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        line.trim().parse().ok()
    }

    #[track_caller]
    pub fn ask(&mut self, verb: &str, number: u64) -> i64 {
        self.tell(verb, number);
        let answer = self.answer();
        answer.unwrap_or_else(|| panic!("no answer to {verb}: {}", self.finish()))
    }

    /// Ends it, and returns its standard error.
    pub fn finish(&mut self) -> String {
        self.process.wait().unwrap();
        std::io::read_to_string(self.process.stderr.take().unwrap()).unwrap()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}
