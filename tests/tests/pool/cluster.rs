//! An etcd, and nodes that are in its pool.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use margay_tests::etcd::{Etcd, free_port};
use serde_json::Value;

use crate::node::{Client, Host, eventually, failed, margay, passed};

/// No load on the machine makes a lease this long run out.
pub const LONG_LEASE: &str = "lease = 120";
/// For the tests that wait for one to.
pub const SHORT_LEASE: &str = "lease = 6";

pub struct Cluster {
    /// They are named `a`, `b` and so on, and are stopped before etcd.
    pub nodes: Vec<Host>,
    pub etcd: Etcd,
    settings: String,
}

impl Cluster {
    /// Starts a node for each count of CPU devices. `settings` follow `[pool]` in every host's file.
    pub fn new(gpus: &[usize], settings: &str) -> Self {
        let etcd = Etcd::start().unwrap();
        let (url, keys) = (etcd.url(), etcd.keys());
        let settings = format!("[node]\nkeys = {keys:?}\n[pool]\netcd = {url:?}\n{settings}\n");
        let mut cluster = Self {
            nodes: Vec::new(),
            etcd,
            settings,
        };
        fs::write(cluster.config(), &cluster.settings).unwrap();
        for (name, &gpus) in ('a'..).zip(gpus) {
            cluster
                .nodes
                .push(cluster.node(&name.to_string(), gpus, ""));
        }
        eventually(|| cluster.node_names().len() == gpus.len());
        cluster
    }

    /// Starts one more, with these tables in its file.
    pub fn node(&self, name: &str, gpus: usize, tables: &str) -> Host {
        Host::with(&format!("{}{tables}", self.settings), |node| {
            node.args(vec!["--gpu=cpu"; gpus]).args(["--name", name]);
            node.arg(format!("--listen=:{}", free_port().unwrap()))
        })
    }

    /// Starts one that has no GPU, and lends this much memory.
    pub fn lender(&self, name: &str, size: &str) -> Host {
        Host::with(&self.settings, |node| {
            node.args(["--gpu=none", "--lend-memory", size, "--name", name]);
            node.arg(format!("--listen=:{}", free_port().unwrap()))
        })
    }

    /// The file of a host that has no GPU.
    pub fn config(&self) -> PathBuf {
        self.etcd.keys().join("client.toml")
    }

    /// A `margay` command on such a host.
    pub fn command(&self, verb: &str) -> Command {
        let mut command = margay();
        command.arg(verb).arg("--config").arg(self.config());
        // Whatever node this machine itself may have is not the test's.
        command.env("MARGAY_NODE", self.etcd.keys().join("no-node"));
        command
    }

    pub fn run(&self, name: &str, gpu: &str) -> Command {
        let mut run = self.command("run");
        run.args(["--name", name, "--gpu", gpu]);
        run
    }

    /// A program that has its GPUs.
    #[track_caller]
    pub fn client(&self, name: &str, gpu: &str) -> Client {
        Client::start(&mut self.run(name, gpu)).unwrap()
    }

    /// Why a request fails.
    #[track_caller]
    pub fn refusal(&self, gpu: &str) -> String {
        failed(self.run("refused", gpu).arg("true").output().unwrap())
    }

    pub fn census(&self) -> Value {
        let ps = self.command("ps").arg("--json").output().unwrap();
        serde_json::from_str(&passed(ps)).unwrap()
    }

    pub fn node_names(&self) -> Vec<String> {
        let census = self.census();
        census["nodes"]
            .as_object()
            .unwrap()
            .keys()
            .cloned()
            .collect()
    }

    /// Each part of each claim, as in `alice b[0,1] tcp`, in order.
    pub fn claims(&self) -> Vec<String> {
        let census = self.census();
        let claims = census["claims"].as_object().unwrap().values();
        let line = |(node, part): (&String, &Value)| {
            let [holder, by] = ["holder", "transport"].map(|key| part[key].as_str().unwrap());
            format!("{holder} {node}{} {by}", part["gpus"])
        };
        let mut lines: Vec<_> = (claims.flat_map(|parts| parts.as_object().unwrap()))
            .map(line)
            .collect();
        lines.sort();
        lines
    }

    /// Waits until the nodes' own records show this many holders of GPUs between them.
    pub fn await_holders(&self, count: u64) {
        eventually(|| {
            let census = self.census();
            let nodes = census["nodes"].as_object().unwrap().values();
            let groups = nodes.flat_map(|node| node["gpus"].as_array().unwrap());
            let holders = groups.map(|group| {
                let each = ["claimed", "unclaimed"].map(|key| group[key]["holders"].as_u64());
                let gpus = group["indices"].as_array().unwrap().len() as u64;
                gpus * each.into_iter().flatten().sum::<u64>()
            });
            holders.sum::<u64>() == count
        });
    }
}
