//! A node that a test reaches over loopback.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;

use crate::{Dist, Error, OnFile, Result};

const LISTENING: &str = "the node listens at ";

/// A `margay node --listen` of the test's own, which is killed when this is dropped.
#[derive(Debug)]
pub struct RemoteNode {
    process: Child,
    address: String,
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
        let margay = Dist::find()?.margay();
        let sockets = tempfile::tempdir_in(keys).on_file(keys)?.keep();
        let mut process = Command::new(&margay)
            .args(["node", "--listen", "127.0.0.1:0", "--keys"])
            .arg(keys)
            .arg("--socket")
            .arg(sockets.join("node"))
            .args(gpus.iter().map(|gpu| format!("--gpu={gpu}")))
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .on_file(margay)?;
        let log = process.stderr.take().map(|log| BufReader::new(log).lines());
        let mut lines = log.into_iter().flatten().map_while(|line| line.ok());
        let (mut node, mut said) = (
            Self {
                process,
                address: String::new(),
            },
            String::new(),
        );
        while node.address.is_empty() {
            let ended = || Error::Failed(format!("the node did not start: {said}"));
            let line = lines.next().ok_or_else(ended)?;
            node.address
                .extend(line.split_once(LISTENING).map(|(_, address)| address));
            said += &line;
        }
        // Read on, or the node would block once the pipe was full.
        thread::spawn(|| lines.for_each(drop));
        Ok(node)
    }

    /// The `--gpu` spec of one of its GPUs.
    pub fn gpu(&self, index: usize) -> String {
        format!("tcp://{}/{index}", self.address)
    }
}

impl Drop for RemoteNode {
    fn drop(&mut self) {
        // These fail only if it has already ended.
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
