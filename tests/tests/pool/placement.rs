//! Who gets which GPUs.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use margay_tests::etcd::Etcd;
use rustix::process::{Pid, Signal, kill_process};

use crate::cluster::{Cluster, LONG_LEASE, SHORT_LEASE};
use crate::node::{Client, assert_has, eventually, failed, margay, passed};

const OUT_OF_MEMORY: i64 = 2;

#[test]
fn claims_prefer_a_local_node_and_otherwise_pack_or_spread() {
    let cluster = Cluster::new(&[4, 2, 1], LONG_LEASE);
    let placed = |gpu: &str, local: Option<usize>, claims: &[&str]| {
        let mut run = cluster.run("x", gpu);
        run.envs(local.map(|at| ("MARGAY_NODE", cluster.nodes[at].socket())));
        let mut client = Client::start(&mut run).unwrap();
        assert_eq!(cluster.claims(), claims, "{gpu}");
        assert_eq!(client.ask("devices", 0).to_string(), gpu[5..6]);
        assert_eq!(client.ask("work", 1), 0);
        assert_eq!(client.finish(), "");
        assert_eq!(cluster.claims(), [""; 0]);
        cluster.await_holders(0);
    };
    placed("pool:1", None, &["x c[0] tcp"]);
    placed("pool:2", None, &["x b[0,1] tcp"]);
    placed("pool:5", None, &["x a[0,1,2,3] tcp", "x c[0] tcp"]);
    placed(
        "pool:3,spread",
        None,
        &["x a[0] tcp", "x b[0] tcp", "x c[0] tcp"],
    );
    placed("pool:1", Some(0), &["x a[0] local"]);
    placed("pool:3", Some(1), &["x b[0,1] local", "x c[0] tcp"]);
    placed("pool:1,transport=tcp", Some(0), &["x c[0] tcp"]);
    placed("pool:1,model=cpu,memory=4G,node=b", None, &["x b[0] tcp"]);
}

#[test]
fn parts_of_a_gpu_have_quotas_of_their_own_and_a_claim_waits_or_fails_as_asked() {
    let cluster = Cluster::new(&[1], LONG_LEASE);
    let mut large = cluster.client("large", "pool:1,memory=4032M");
    let mut small = cluster.client("small", "pool:1,memory=64M");
    assert_eq!([large.ask("total", 0), small.ask("total", 0)], [4032, 64]);
    assert_eq!(small.ask("allocate", 65), OUT_OF_MEMORY);
    for gpu in ["pool:1", "pool:1,shared", "pool:1,memory=1M"] {
        let stock = "1 of \"Margay CPU device\" with 4GiB (0 free)";
        assert_has(
            &cluster.refusal(gpu),
            &["cannot give 1 ", "add ,wait", stock],
        );
    }
    assert_has(
        &cluster.refusal("pool:1,wait=1"),
        &["waiting for", "wait for longer"],
    );

    let waiting = |mut command: std::process::Command| {
        let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let mut stderr = BufReader::new(process.stderr.as_mut().unwrap()).lines();
        assert_has(
            &stderr.next().unwrap().unwrap(),
            &["waiting for 1 exclusive GPU"],
        );
        process
    };
    let mut backend = cluster.command("backend");
    backend
        .args(["--gpu=pool:1,wait", "--socket-path"])
        .arg(cluster.etcd.keys().join("vm"));
    let mut backend = waiting(backend);
    kill_process(Pid::from_child(&backend), Signal::TERM).unwrap();
    backend.wait().unwrap();

    let mut run = cluster.run("patient", "pool:1,wait");
    run.args(["echo", "at last"]);
    let mut patient = waiting(run);
    drop(large);
    assert_eq!(cluster.claims(), ["small a[0] tcp"]);
    assert_eq!(patient.try_wait().unwrap(), None);
    drop(small);
    assert_eq!(passed(patient.wait_with_output().unwrap()), "at last\n");
    assert_eq!(cluster.claims(), [""; 0]);
}

#[test]
fn the_node_has_the_last_word() {
    let mut cluster = Cluster::new(&[1], LONG_LEASE);
    let named = |gpu| cluster.nodes[0].try_client("named", &["--gpu", gpu]);
    let mut holder = cluster.client("holder", "pool:1");
    assert_has(
        &named("auto,memory=1M").unwrap_err(),
        &["has claimed GPU 0 (exclusive)"],
    );

    // Now every record says that the GPU is free.
    cluster.await_holders(1);
    let key = "/margay/default/nodes/a";
    let record = cluster
        .etcd
        .control(&["get", "--print-value-only", key])
        .unwrap();
    let stale = record.replace("\"claimed\"", "\"forgotten\"");
    cluster
        .etcd
        .control(&["del", "--prefix", "/margay/default/claims/"])
        .unwrap();
    cluster
        .etcd
        .control(&["put", "--ignore-lease", key, &stale])
        .unwrap();
    assert_has(
        &cluster.refusal("pool:1"),
        &["Node a: GPU 0 is taken (exclusive)"],
    );
    assert_eq!(cluster.claims(), [""; 0]);
    assert_eq!(holder.ask("work", 1), 0);
    drop(holder);

    // A tenant that names the GPU counts with its quota, or with all of it.
    let part = named("auto,memory=3G").unwrap();
    assert_has(&cluster.refusal("pool:1,memory=2G"), &["cannot give"]);
    drop(cluster.client("fits", "pool:1,memory=1G,wait"));
    let whole = (drop(part), named("auto").unwrap());
    assert_has(&cluster.refusal("pool:1,memory=1M"), &["cannot give"]);

    let limits = "[defaults]\ngpus = [1]\nmemory = \"1G\"\nclaims = 1";
    cluster.nodes.push(cluster.node("b", 2, limits));
    eventually(|| cluster.node_names().len() == 2);
    let refusal = cluster.refusal("pool:1,node=b,memory=2G,wait");
    assert_has(&refusal, &["could ever give", "at most 1024MiB of GPU 1"]);
    let _first = cluster.client("first", "pool:1,memory=1G");
    assert_eq!(cluster.claims(), ["first b[1] tcp"]);
    assert_has(
        &cluster.refusal("pool:1,memory=1G"),
        &["its limit of 1 claims"],
    );
    drop(whole);
}

#[test]
fn a_hundred_racing_claims_never_over_commit() {
    let cluster = Cluster::new(&[2, 2, 2], LONG_LEASE);
    let specs = [
        "pool:1,memory=1G",
        "pool:2,memory=1G,spread",
        "pool:1",
        "pool:1,memory=512M",
    ];
    // Each starts when its first line comes, and holds its GPUs until its input ends.
    let gate = r#"read -r _; exec "$@" sh -c 'echo won; read -r _; true'"#;
    let start = |number: usize| {
        let run = cluster.run(&format!("racer-{number}"), specs[number % specs.len()]);
        let mut racer = std::process::Command::new("sh");
        racer
            .args(["-c", gate, "sh"])
            .arg(run.get_program())
            .args(run.get_args());
        racer.envs(
            run.get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        racer.env("MARGAY_LOG", "info").stdin(Stdio::piped());
        racer
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut racers: Vec<_> = (0..100).map(start).collect();
    for racer in &mut racers {
        std::io::Write::write_all(racer.stdin.as_mut().unwrap(), b"\n").unwrap();
    }
    let has_won = |racer: &mut std::process::Child| {
        BufReader::new(racer.stdout.as_mut().unwrap())
            .lines()
            .next()
            .is_some()
    };
    let winners = racers.iter_mut().map(has_won).filter(|&won| won).count();

    let (census, mut booked) = (cluster.census(), BTreeMap::new());
    let claims = census["claims"].as_object().unwrap();
    for (node, part) in claims.values().flat_map(|parts| parts.as_object().unwrap()) {
        for gpu in part["gpus"].as_array().unwrap() {
            let bytes = part["booking"]["memory"].as_u64().unwrap_or(4 << 30);
            *booked.entry(format!("{node}/{gpu}")).or_insert(0) += bytes;
        }
    }
    assert_eq!(claims.len(), winners);
    // Nobody was turned away while there was room, and no GPU is more than full.
    let is_full = |bytes: &&u64| (3584 << 20..=4096 << 20).contains(*bytes);
    assert_eq!(booked.values().filter(is_full).count(), 6, "{booked:?}");
    for racer in racers {
        let output = racer.wait_with_output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() || stderr.contains("cannot give"),
            "{stderr}"
        );
        // The transactions alone kept them apart.
        assert!(!stderr.contains("is taken"), "{stderr}");
    }
    assert_eq!(cluster.claims(), [""; 0]);
}

#[test]
fn ps_and_top_show_the_whole_pool_and_skip_false_records() {
    let cluster = Cluster::new(&[1, 1, 1], SHORT_LEASE);
    let mut alice = cluster.client("alice", "pool:1,memory=64M,node=b,wait");
    assert_eq!(alice.ask("allocate", 32), 0);
    passed(cluster.nodes[2].operate(&["drain"]));
    let odd = r#"{"version":1,"later":0,"gpus":[{"indices":[0],"model":"\u001b[2J","memory":1}]}"#;
    for (key, value) in [
        ("nodes/odd", odd),
        ("nodes/newer", r#"{"version":2}"#),
        ("nodes/junk", "junk"),
        ("claims/a/1", "{"),
    ] {
        let key = format!("/margay/default/{key}");
        cluster.etcd.control(&["put", &key, value]).unwrap();
    }
    let shows = |words: &[&str], parts: &[&str]| {
        eventually(|| {
            let text = passed(
                cluster
                    .command(words[0])
                    .args(&words[1..])
                    .output()
                    .unwrap(),
            );
            assert!(!text.contains('\x1b'));
            let text = text
                .split(' ')
                .filter(|word| !word.is_empty())
                .collect::<Vec<_>>();
            parts.iter().all(|part| text.join(" ").contains(part))
        });
    };
    let summary =
        "Nodes: 4. GPUs: 4, 3 free. Claims: 1. Records that are damaged, or of a later release: 3.";
    let booked = "/4G shared by 1, with 64MiB";
    shows(
        &["ps"],
        &[
            summary,
            booked,
            " draining\n",
            " b 0 64M tcp\n",
            " alice b 0 32M/64M 1\n",
        ],
    );
    shows(&["top", "-n1"], &[summary, " alice b 0 0 32M/64M 1 0 0\n"]);
    let _bob = cluster.client("bob", "pool:1,wait");
    assert_has(
        &cluster.refusal("pool:1"),
        &["reach", "draining: 1", "later release: 2"],
    );
}

#[test]
fn a_guest_runs_on_the_pools_gpus_and_gives_them_back() {
    let cluster = Cluster::new(&[1, 1], LONG_LEASE);
    let mut run = cluster.run("guest", "pool:2");
    let mut guest = Client::start(run.args(["--vm", "--memory=512M"])).unwrap();
    assert_eq!([guest.ask("devices", 0), guest.ask("work", 1)], [2, 0]);
    assert_eq!(cluster.claims(), ["guest a[0] tcp", "guest b[0] tcp"]);
    drop(guest);
    assert_eq!(cluster.claims(), [""; 0]);
}

#[test]
fn bad_requests_fail_clearly_and_leave_no_claim() {
    let cluster = Cluster::new(&[1, 2], LONG_LEASE);
    let stock = "The pool's 2 nodes have 3 of \"Margay CPU device\" with 4GiB (3 free)";
    for gpu in [
        "pool:4",
        "pool:1,memory=5G,wait",
        "pool:1,model=H100",
        "pool:1,node=z",
    ] {
        assert_has(&cluster.refusal(gpu), &["no nodes could ever give", stock]);
    }
    let with = |flags: &[&str]| {
        let mut run = cluster.run("x", "pool:1");
        failed(run.args(flags).arg("true").output().unwrap())
    };
    let stranger = cluster.etcd.keys().join("stranger");
    margay_tests::RemoteNode::make_keys(&stranger).unwrap();
    let plain = cluster.etcd.url().replace("https", "http");
    assert_has(
        &with(&["--keys", stranger.to_str().unwrap()]),
        &["certificate", "the same folder"],
    );
    assert_has(
        &with(&["--etcd", &plain]),
        &["cannot use etcd", "https or http"],
    );
    assert_has(&with(&["--etcd", "tcp://a"]), &["no URL of etcd's"]);
    assert_has(&with(&["--gpu=cpu"]), &["takes no other --gpu"]);
    let bare = margay().args(["run", "--gpu=pool:1", "true"]).output();
    assert_has(&failed(bare.unwrap()), &["give --etcd URL"]);
    assert_eq!(cluster.claims(), [""; 0]);
    assert_has(
        &cluster.etcd.control(&["lease", "list"]).unwrap(),
        &["found 2 leases"],
    );

    let twin = cluster.node("a", 4, "");
    eventually(|| twin.log().contains("another node is called \"a\""));
    assert_has(&cluster.refusal("pool:4"), &[stock]);
}

#[test]
fn the_benchmark_runs_and_cleans_up() {
    let etcd = Etcd::start().unwrap();
    let mut bench = margay();
    bench.args(["bench", "--quick", "--pool", &etcd.url(), "--keys"]);
    let report = passed(bench.arg(etcd.keys()).output().unwrap());
    assert_has(&report, &["Nodes: 1000.", "a placement"]);
    assert_eq!(
        etcd.control(&["get", "--prefix", "--limit=1", "/"])
            .unwrap(),
        ""
    );
}
