//! Holders, nodes and etcd that die.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use margay_tests::etcd::free_port;
use rustix::process::Signal;

use crate::cluster::{Cluster, LONG_LEASE, SHORT_LEASE};
use crate::node::{Client, TENANT, assert_has, eventually, passed};

#[test]
fn a_dead_holders_claim_expires() {
    let cluster = Cluster::new(&[1], SHORT_LEASE);
    let mut holder = cluster.client("doomed", "pool:1,wait");
    assert_eq!(cluster.claims(), ["doomed a[0] tcp"]);
    holder.kill();
    let mut heir = cluster.client("heir", "pool:1,wait");
    assert_eq!(heir.ask("work", 1), 0);
    assert_eq!(cluster.claims(), ["heir a[0] tcp"]);
}

#[test]
fn a_dead_node_is_passed_over_and_then_leaves_the_pool() {
    let mut cluster = Cluster::new(&[1, 2, 3], SHORT_LEASE);
    let mut victim = cluster.client("victim", "pool:1,node=b,wait");
    // Its record, which packing prefers, is still there.
    cluster.nodes[0].signal(Signal::KILL);
    cluster.nodes[1].signal(Signal::KILL);
    let mut next = cluster.client("next", "pool:1,wait");
    assert_eq!(cluster.claims(), ["next c[0] tcp", "victim b[0] tcp"]);
    eventually(|| victim.ask("allocate", 1) != 0);
    assert_eq!(next.ask("work", 1), 0);

    eventually(|| cluster.node_names() == ["c"]);
    assert_has(
        &passed(cluster.command("ps").output().unwrap()),
        &["b (lost)"],
    );
    assert_has(&victim.finish(), &["has lost node b"]);
    assert_eq!(cluster.claims(), ["next c[0] tcp"]);
    // One that is stopped does not wait for its lease.
    cluster.nodes[2].stop();
    assert_eq!(cluster.node_names(), [""; 0]);
}

#[test]
fn a_restarted_node_gets_its_name_and_its_claims_back() {
    let mut cluster = Cluster::new(&[1], LONG_LEASE);
    let mut run = cluster.run("lasting", "pool:1");
    run.args([
        "sh",
        "-c",
        r#"echo started; read -r _; echo work 1 | "$0" obey"#,
    ]);
    let run = run.arg(&*TENANT).stdin(Stdio::piped());
    let mut run = run
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(run.stdout.as_mut().unwrap()).lines().next();

    cluster.nodes[0].kill_and_restart();
    let mut log = BufReader::new(run.stderr.as_mut().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("has node a again")));
    eventually(|| cluster.nodes[0].log().matches("in the pool as a").count() == 2);
    assert_has(
        &cluster.nodes[0].try_client("other", &[]).unwrap_err(),
        &["exclusive"],
    );
    run.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    assert!(passed(run.wait_with_output().unwrap()).starts_with("0\n0\n"));
}

#[test]
fn an_outage_of_etcd_stops_only_new_placements() {
    let mut cluster = Cluster::new(&[1, 1, 1], SHORT_LEASE);
    let mut running = cluster.client("running", "pool:2,wait");
    let before = cluster.claims();
    let census = cluster.census();
    let is_free = |name: &&str| !before.iter().any(|it| it.contains(&format!(" {name}[")));
    let free = ["a", "b", "c"].into_iter().find(is_free).unwrap();
    let address = format!(
        "tcp://{}/0",
        census["nodes"][free]["address"].as_str().unwrap()
    );

    cluster.etcd.stop();
    let refusal = cluster.refusal("pool:1,wait");
    assert_has(
        &refusal,
        &[
            "cannot use etcd at https://127.0.0.1:",
            "check that it is running",
        ],
    );
    let has_noticed = |node: &crate::node::Host| node.log().contains("work goes on");
    eventually(|| cluster.nodes.iter().all(has_noticed));
    assert_eq!(running.ask("work", 1), 0);
    assert_eq!(cluster.client("explicit", &address).ask("work", 1), 0);

    cluster.etcd.restart().unwrap();
    eventually(|| cluster.claims() == before && cluster.node_names().len() == 3);
    assert_has(&cluster.refusal("pool:2"), &["give 2 exclusive GPUs"]);
    // One dead member among several is no outage.
    let members = format!("127.0.0.1:{},{}", free_port().unwrap(), cluster.etcd.url());
    let mut later = cluster.run("later", "pool:1,wait");
    let _later = Client::start(later.args(["--etcd", &members])).unwrap();
    assert!(cluster.claims().contains(&format!("later {free}[0] tcp")));
    assert_eq!(running.ask("work", 1), 0);
}
