//! A node in one guest, and clients in the other.

use std::fs;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use margay_tests::soft_roce::{NODE, Pair};
use margay_tests::{Ending, Error, Job, OnFile, Outcome, Program, Result};

/// Only a hang should reach this.
const PATIENCE: Duration = Duration::from_secs(180);
/// The status by which `rdma/client.c` says that a call failed.
pub const LOST: i32 = 3;

pub struct Rig {
    pub pair: Pair,
    /// `rdma/client.c`.
    pub client: PathBuf,
    /// How much of the node's log is earlier tests'.
    log_start: usize,
}

/// The command that runs a program on the node's first `gpus` GPUs.
pub fn margay_run(pair: &Pair, keys: &str, gpus: usize) -> Vec<String> {
    let keys = format!("--keys={}", pair.folder().join(keys).display());
    let gpus = (0..gpus).map(|index| format!("--gpu=rdma://{NODE}/{index}"));
    let words = ["margay".to_owned(), "run".to_owned(), keys].into_iter();
    words.chain(gpus).chain(["--".to_owned()]).collect()
}

impl Rig {
    pub fn boot() -> Result<Self> {
        let client = Program::new("rdma/client.c")
            .flags(["-cudart", "none"])
            .build()?;
        let pair = Pair::boot(1)?;
        pair.make_keys("keys")?;
        let mut rig = Self {
            pair,
            client,
            log_start: 0,
        };
        rig.start_node()?;
        Ok(rig)
    }

    pub fn start_node(&mut self) -> Result<()> {
        self.forget_log();
        self.pair.node.sh(&format!(
            "MARGAY_LOG=info setsid margay node --listen={NODE} --keys=keys --gpu=cpu --gpu=cpu >>node.log 2>&1 &
             echo $! >/run/node"
        ))?;
        self.await_text("node.log", |log| log[self.log_start..].contains(NODE))
    }

    pub fn signal_node(&self, signal: &str) -> Result<()> {
        self.pair
            .node
            .sh(&format!("kill -{signal} $(cat /run/node)"))
            .map(drop)
    }

    /// A file of the shared folder.
    pub fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.pair.folder().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// What the node has logged in this test.
    pub fn log(&self) -> String {
        self.read("node.log").split_off(self.log_start)
    }

    pub fn forget_log(&mut self) {
        self.log_start = self.read("node.log").len();
    }

    pub fn await_text(&self, name: &str, is_done: impl Fn(&str) -> bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !is_done(&self.read(name)) {
            if Instant::now() > deadline {
                return Err(Error::Failed(format!(
                    "{name} stopped at:\n{}",
                    self.read(name)
                )));
            }
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    /// Waits until the node has ended this many clients' links in this test, and returns what each
    /// rail carried for them, in each direction.
    pub fn await_ends(&self, clients: usize) -> Result<[[u64; 2]; 2]> {
        let mark = "rail rxe0/1 carried";
        self.await_text("node.log", |log| {
            log[self.log_start..].matches(mark).count() >= clients
        })?;
        // The other rail's line, and the release of all that was the client's, come just after.
        self.await_idle_node()?;
        let log = self.log();
        Ok([0, 1].map(|rail| {
            let mark = format!("rail rxe{rail}/1 carried ");
            let mut sums = [0; 2];
            for (_, rest) in log.lines().filter_map(|line| line.split_once(&mark)) {
                let counts = rest.split(' ').filter_map(|word| word.parse::<u64>().ok());
                sums.iter_mut()
                    .zip(counts)
                    .for_each(|(sum, count)| *sum += count);
            }
            sums
        }))
    }

    /// Waits until the node has no worker, no queue pair and no registered memory.
    pub fn await_idle_node(&self) -> Result<()> {
        let script = r#"node=$(cat /run/node)
            workers() {
                for child in $(cat /proc/$node/task/*/children); do
                    grep -qzx monitor /proc/$child/cmdline || echo $child
                done
            }
            until [ -z "$(workers; rdma resource show qp pid $node)" ] &&
                grep -q 'VmPin:\s*0 kB' /proc/$node/status; do sleep 0.2; done"#;
        self.pair.node.sh(script).map(drop)
    }

    /// A case of the client, on one remote GPU.
    pub fn case(&self, name: &str) -> Job {
        Job::new(&self.client)
            .args([name])
            .behind(margay_run(&self.pair, "keys", 1))
    }

    /// Starts cases of the client with these variables, and waits until all are at work.
    pub fn start(&self, variables: &str, cases: &[&str]) -> Result<()> {
        let (run, client) = (
            margay_run(&self.pair, "keys", 1).join(" "),
            self.client.display(),
        );
        let mut script = "rm -f stop *.out\n".to_owned();
        for case in cases {
            let command = format!("{variables} {run} {client} {case}; echo status $?");
            script += &format!("setsid sh -c '{command}' >{case}.out 2>&1 &\n");
        }
        self.pair.client.sh(&script)?;
        for case in cases {
            let name = format!("{case}.out");
            self.await_text(&name, |text| {
                text.contains("ready\n") || text.contains("status ")
            })?;
            ensure(self.read(&name).contains("ready\n"), &self.read(&name))?;
        }
        Ok(())
    }

    /// Tells the cases that were started to finish.
    pub fn stop(&self) -> Result<()> {
        let path = self.pair.folder().join("stop");
        fs::write(&path, "").on_file(&path)
    }

    /// Waits for a case to end, which must be with `status`.
    pub fn await_status(&self, case: &str, status: i32) -> Result<()> {
        let name = format!("{case}.out");
        self.await_text(&name, |text| {
            text.contains("status ") && text.ends_with('\n')
        })?;
        let text = self.read(&name);
        ensure(
            text.contains(&format!("status {status}\n")),
            &format!("{case} should end with {status}:\n{text}"),
        )
    }
}

pub fn ensure(condition: bool, complaint: &str) -> Result<()> {
    condition
        .then_some(())
        .ok_or_else(|| Error::Failed(complaint.to_owned()))
}

/// Succeeds if the program failed, and said all of `texts`.
pub fn refused(outcome: &Outcome, texts: &[&str]) -> Result<()> {
    let has_failed = matches!(outcome.ending, Ending::Status(1..=127));
    match has_failed && texts.iter().all(|text| outcome.stderr.contains(text)) {
        true => Ok(()),
        false => Err(outcome.failure(&format!("expected a failure that says {texts:?}"))),
    }
}
