//! Far memory, and copies that go straight between nodes, over TCP on loopback.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use margay_fabric::Proxy;
use margay_far::{Error, FarMemory};
use margay_tests::{Dist, Ending, Job, Outcome, Place, RemoteNode, Runner, far};
use tempfile::TempDir;

const MIB: u64 = 1 << 20;
/// Only a hang reaches this.
const PATIENCE: Duration = Duration::from_secs(300);
const DETOUR: &str = "pass through this program";
const AMPLE: &[&str] = &["--lend-memory=1GiB"];

/// A node, behind a proxy that counts what the client's host exchanges with it. Other nodes dial the
/// node's own address, and so pass it by.
struct Watched {
    node: RemoteNode,
    proxy: Proxy,
    bytes: Arc<AtomicU64>,
}

impl Watched {
    fn start(keys: &Path, flags: &[&str]) -> Self {
        let node = RemoteNode::with_flags(keys, flags).unwrap();
        let bytes = Arc::new(AtomicU64::new(0));
        let count = Arc::clone(&bytes);
        let tap =
            move |_, piece: &mut [u8]| _ = count.fetch_add(piece.len() as u64, Ordering::Relaxed);
        let proxy = Proxy::tapped(node.address(), Duration::ZERO, tap).unwrap();
        Self { node, proxy, bytes }
    }

    fn spec(&self) -> String {
        format!("tcp://{}", self.proxy.address())
    }

    fn mebibytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed) / MIB
    }

    /// What its direct paths have read and written, once this many have ended.
    fn carried(&self, paths: usize) -> [u64; 2] {
        let deadline = std::time::Instant::now() + PATIENCE;
        let counts = loop {
            let log = self.node.log().unwrap();
            let lines = log.lines().filter_map(|line| line.split_once(" read "));
            let numbers = |(_, rest): (_, &str)| {
                rest.split(' ')
                    .filter_map(|word| word.parse().ok())
                    .collect()
            };
            let counts: Vec<Vec<u64>> = lines.map(numbers).collect();
            if counts.len() >= paths && log.ends_with('\n') {
                break counts;
            }
            assert!(std::time::Instant::now() < deadline, "{log}");
            std::thread::sleep(Duration::from_millis(20));
        };
        [0, 1].map(|way| counts.iter().map(|both| both[way]).sum())
    }

    /// The far memory that `margay ps` says it lends.
    fn lent(&self) -> serde_json::Value {
        let mut ps = Command::new(Dist::find().unwrap().margay());
        let output = ps
            .args(["ps", "--json", "--node"])
            .arg(self.node.socket())
            .output();
        serde_json::from_slice::<serde_json::Value>(&output.unwrap().stdout).unwrap()["far"].take()
    }
}

/// Two memory nodes, and nodes with a GPU each.
struct Cluster {
    lenders: [Watched; 2],
    hosts: Vec<Watched>,
    has_local_gpu: bool,
    /// The `--far` options.
    far: Vec<String>,
    keys: PathBuf,
    folder: TempDir,
}

impl Cluster {
    fn new(has_local_gpu: bool, hosts: usize) -> Self {
        Self::with(has_local_gpu, hosts, AMPLE, |_| {})
    }

    /// The first memory node gets `flags`, and `rekey` may change the keys' folder.
    fn with(has_local_gpu: bool, hosts: usize, flags: &[&str], rekey: impl Fn(&Path)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let keys = folder.path().join("keys");
        RemoteNode::make_keys(&keys).unwrap();
        rekey(&keys);
        let lender = |flags: &[&str]| Watched::start(&keys, &[&["--gpu=none"][..], flags].concat());
        let lenders = [flags, AMPLE].map(lender);
        // A CPU device's identity follows from its position on its host.
        let host = |index| Watched::start(&keys, &vec!["--gpu=cpu"; index + 2]);
        Self {
            far: lenders.iter().map(Watched::spec).collect(),
            lenders,
            hosts: (0..hosts).map(host).collect(),
            has_local_gpu,
            keys,
            folder,
        }
    }

    fn runner(&self, place: Place) -> Runner {
        let local = self.has_local_gpu.then(|| "cpu".to_owned());
        let remote = (1..)
            .zip(&self.hosts)
            .map(|(index, host)| format!("{}/{index}", host.spec()));
        let runner = Runner::with_gpus(place, local.into_iter().chain(remote).collect()).unwrap();
        let far = self.far.iter().map(|spec| format!("--far={spec}"));
        runner.options(far.chain([format!("--keys={}", self.keys.display())]))
    }

    fn describe(&self, job: Job) -> Job {
        let [first, second] = &self.lenders;
        job.env("FAR_1", &first.proxy.address().to_string())
            .env("FAR_2", &second.spec())
            .env("FAR_1_PROCESS", &first.node.id().to_string())
            .env("ROUND_MIB", "9")
            .timeout(PATIENCE)
    }

    fn run(&self, job: Job) -> Outcome {
        self.runner(Place::Margay).run(&self.describe(job)).unwrap()
    }

    fn play(&self, scene: &str) -> Outcome {
        self.run(Job::new(far::build("far/scenes.cpp").unwrap()).args([scene]))
    }
}

#[track_caller]
fn passed(outcome: Outcome) -> Outcome {
    outcome.passed().unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn assert_says(outcome: &Outcome, text: &str) {
    assert!(outcome.stderr.contains(text), "no {text:?} in {outcome}");
}

#[test]
fn copies_join_any_two_places() {
    let outcome = passed(Cluster::new(true, 2).run(Job::new(far::build("far/copies.cu").unwrap())));
    assert!(!outcome.stderr.contains(DETOUR), "{outcome}");
}

#[test]
fn bytes_between_nodes_pass_the_client_by() {
    let cluster = Cluster::new(false, 2);
    let outcome = passed(cluster.play("makes_a_round"));
    assert_eq!(outcome.stderr, "");
    let ([first, second], [a, b]) = (&cluster.lenders, [&cluster.hosts[0], &cluster.hosts[1]]);
    assert_eq!([first, second, a, b].map(Watched::mebibytes), [18, 0, 0, 0]);
    let carried = [second.carried(1), a.carried(2), b.carried(1)];
    assert_eq!(carried, [[9 * MIB, 0], [9 * MIB; 2], [0, 9 * MIB]]);
}

/// Has nodes and the client trust each other, while no node trusts another.
fn estrange_nodes(keys: &Path) {
    let other = keys.join("other");
    RemoteNode::make_keys(&other).unwrap();
    let parts = |path: PathBuf| -> Vec<String> {
        let text = fs::read_to_string(path).unwrap();
        text.split("-----BEGIN").map(str::to_owned).collect()
    };
    let (mut node, mut client) = (
        parts(keys.join("node.pem")),
        parts(other.join("client.pem")),
    );
    // After the first line and the holder's certificate comes the authority's.
    std::mem::swap(&mut node[2], &mut client[2]);
    fs::write(keys.join("node.pem"), node.join("-----BEGIN")).unwrap();
    fs::write(keys.join("client.pem"), client.join("-----BEGIN")).unwrap();
}

#[test]
fn nodes_that_cannot_connect_copy_through_the_client_which_says_so() {
    let cluster = Cluster::with(false, 2, AMPLE, estrange_nodes);
    let outcome = passed(cluster.play("makes_a_round"));
    assert_eq!(outcome.stderr.matches(DETOUR).count(), 4, "{outcome}");
    let nodes = cluster.lenders.iter().chain(&cluster.hosts);
    assert_eq!(
        nodes.map(Watched::mebibytes).collect::<Vec<_>>(),
        [36, 18, 18, 18]
    );
}

#[test]
fn each_quota_holds_and_a_killed_program_leaks_nothing() {
    for (flags, option, cure) in [
        (&["--lend-memory=3MiB"][..], "", "--lend-memory"),
        (
            &["--lend-memory=1GiB", "--far-limit=3MiB"],
            "",
            "`far` in the node's",
        ),
        (AMPLE, ",memory=3MiB", "memory= on this host's --far"),
    ] {
        let mut cluster = Cluster::with(true, 0, flags, |_| {});
        cluster.far[0] += option;
        let outcome = cluster.play("fills_its_quota");
        assert_eq!(outcome.ending, Ending::Status(128 + 9), "{outcome}");
        assert_says(&outcome, "only 1048576 bytes are left");
        assert_says(&outcome, cure);
        for lender in &cluster.lenders {
            lender.node.await_log("is free").unwrap();
            assert_eq!(lender.lent(), serde_json::json!({}));
        }
    }
}

#[test]
fn a_program_cannot_have_its_host_dial_an_address_of_its_own() {
    let cluster = Cluster::new(true, 0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let job = Job::new(far::build("far/scenes.cpp").unwrap()).args(["names_another_node"]);
    let job = (cluster.describe(job)).env(
        "FAR_2",
        &format!("tcp://{}", listener.local_addr().unwrap()),
    );
    let outcome = passed(cluster.runner(Place::Margay).run(&job).unwrap());
    assert_says(&outcome, "is not a memory node that the host's --far gives");
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn without_far_memory_the_cure_is_named() {
    let job = Job::new(far::build("far/scenes.cpp").unwrap()).args(["has_none"]);
    let run = |place| passed(Runner::new(place, 1).unwrap().run(&job).unwrap());
    assert_says(&run(Place::Margay), "start it with --far");
    run(Place::Native);
}

#[test]
fn a_lost_node_fails_the_next_copy_and_spares_the_rest() {
    for scene in ["loses_a_node", "loses_a_node_under_a_queued_copy"] {
        for hosts in [0, 1] {
            let cluster = Cluster::new(hosts == 0, hosts);
            assert_says(&passed(cluster.play(scene)), "is lost");
        }
    }
}

#[test]
fn a_frozen_node_fails_the_copy_that_waits_for_it() {
    let outcome = passed(Cluster::new(false, 1).play("has_a_node_freeze_under_a_queued_copy"));
    assert_says(&outcome, "a queued copy lost the node at its other end");
}

#[test]
fn the_rust_interface_allocates_copies_and_frees() {
    let Ok(node) = std::env::var("FAR_2") else {
        let cluster = Cluster::new(true, 0);
        let job = Job::new(std::env::current_exe().unwrap());
        let outcome =
            cluster.run(job.args(["--exact", "the_rust_interface_allocates_copies_and_frees"]));
        return drop(passed(outcome).printed("1 passed").unwrap());
    };
    let mut far = FarMemory::on(&node, 600 << 20).unwrap();
    assert_eq!((far.node(), far.len()), (Ok(node.clone()), 600 << 20));
    far.write(far.len() - 4, b"rows").unwrap();
    let mut bytes = [1; 6];
    far.read(far.len() - 6, &mut bytes).unwrap();
    assert_eq!(&bytes, b"\0\0rows");
    assert_eq!(far.read(far.len() - 5, &mut bytes), Err(Error::Invalid));
    assert_eq!(
        FarMemory::on(&node, 600 << 20).err(),
        Some(Error::OutOfMemory)
    );
    drop(far);
    FarMemory::on(&node, 600 << 20).unwrap();
    assert_eq!(FarMemory::new(0).err(), Some(Error::Invalid));
}

/// Runs the example in a guest with 256 MiB, and returns what it printed.
fn join_in_a_guest(mebibytes: u64) -> String {
    let cluster = Cluster::with(true, 0, &["--lend-memory=2GiB"], |_| {});
    let disk = cluster.folder.path().join("disk");
    fs::File::create(&disk)
        .unwrap()
        .set_len(mebibytes * MIB)
        .unwrap();
    let options = [
        "--memory=256M".to_owned(),
        format!("--disk={}", disk.display()),
    ];
    let job = Job::new(far::build(far::folder().join("examples/join.cu")).unwrap());
    let job = job
        .args([mebibytes.to_string(), "/dev/vda".to_owned()])
        .timeout(PATIENCE);
    let outcome = passed(
        cluster
            .runner(Place::Guest)
            .options(options)
            .run(&job)
            .unwrap(),
    );
    assert_eq!(outcome.stdout.matches(": right, ").count(), 2, "{outcome}");
    assert!(!outcome.stdout.contains(" 0 urgent"), "{outcome}");
    outcome.stdout
}

#[test]
fn the_example_joins_in_a_guest() {
    join_in_a_guest(32);
}

#[test]
#[ignore = "it makes 1 GiB of rows in an emulated guest"]
fn the_example_joins_tables_larger_than_the_guests_ram() {
    print!("{}", join_in_a_guest(1024));
}
