//! A node that a test reaches over loopback.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::{Dist, Error, OnFile, Result};

/// Only a hang reaches this.
const PATIENCE: Duration = Duration::from_secs(60);

/// A `margay node --listen` of the test's own, which is killed when this is dropped.
#[derive(Debug)]
pub struct RemoteNode {
    process: Child,
    folder: TempDir,
    keys: PathBuf,
    address: SocketAddr,
}

impl RemoteNode {
    /// Makes a cluster's keys in a new folder.
    pub fn make_keys(folder: &Path) -> Result<()> {
        let margay = Dist::find()?.margay();
        let output = Command::new(&margay).arg("keys").arg(folder).output();
        let output = output.on_file(margay)?;
        (output.status.success().then_some(()))
            .ok_or_else(|| Error::Failed(String::from_utf8_lossy(&output.stderr).into_owned()))
    }

    /// Starts a node with these `--gpu` specs, on a port of the system's choice.
    pub fn start(keys: &Path, gpus: &[String]) -> Result<Self> {
        Self::launch(Some(keys), gpus.iter().map(|gpu| format!("--gpu={gpu}")))
    }

    /// Starts a node with these flags of `margay node`.
    pub fn with_flags(keys: &Path, flags: &[&str]) -> Result<Self> {
        Self::launch(Some(keys), flags.iter().map(ToString::to_string))
    }

    /// Starts the only node of a new cluster, with these flags of `margay node`.
    pub fn alone(flags: &[&str]) -> Result<Self> {
        Self::launch(None, flags.iter().map(ToString::to_string))
    }

    fn launch(keys: Option<&Path>, flags: impl Iterator<Item = String>) -> Result<Self> {
        let margay = Dist::find()?.margay();
        let folder = tempfile::tempdir().on_file("a temporary folder")?;
        let own_keys = folder.path().join("keys");
        if keys.is_none() {
            Self::make_keys(&own_keys)?;
        }
        let keys = keys.map_or(own_keys, Path::to_owned);
        let log = folder.path().join("log");
        let process = Command::new(&margay)
            .args(["node", "--listen", ":0", "--keys"])
            .arg(&keys)
            .arg("--socket")
            .arg(folder.path().join("node"))
            .args(flags)
            .env("MARGAY_LOG", "info")
            // What a killed node leaves behind then goes with the folder.
            .env("TMPDIR", folder.path())
            .stdin(Stdio::null())
            .stderr(File::create(&log).on_file(&log)?)
            .spawn()
            .on_file(&margay)?;
        let mut node = Self {
            process,
            folder,
            keys,
            address: ([0; 4], 0).into(),
        };
        let line = node.await_log("the node listens at ")?;
        let address = line.rsplit(' ').next().and_then(|word| word.parse().ok());
        node.address = address.ok_or(Error::Failed(line))?;
        Ok(node)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The cluster's folder, for `--keys`.
    pub fn keys(&self) -> PathBuf {
        self.keys.clone()
    }

    /// The `--gpu` spec of one of its GPUs.
    pub fn gpu(&self, index: usize) -> String {
        format!("tcp://{}/{index}", self.address)
    }

    /// Its Unix socket, for `margay ps` and the like.
    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("node")
    }

    /// The process's id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// What it has logged so far.
    pub fn log(&self) -> Result<String> {
        let path = self.folder.path().join("log");
        fs::read_to_string(&path).on_file(path)
    }

    /// Waits for a whole line of its log that holds `text`, and returns the last such.
    pub fn await_log(&self, text: &str) -> Result<String> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let log = self.log()?;
            let mut lines = log
                .split_inclusive('\n')
                .filter_map(|line| line.strip_suffix('\n'));
            if let Some(line) = lines.rfind(|line| line.contains(text)) {
                return Ok(line.to_owned());
            }
            if Instant::now() > deadline {
                return Err(Error::Failed(format!(
                    "the node never logged {text:?}:\n{log}"
                )));
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for RemoteNode {
    fn drop(&mut self) {
        // Both fail only if it has already been ended.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
