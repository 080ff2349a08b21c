//! Links and nodes that fail, stall or refuse.

use std::thread;
use std::time::{Duration, Instant};

use margay_tests::soft_roce::NODE;
use margay_tests::{Job, Result};

use crate::rig::{LOST, Rig, ensure, margay_run, refused};

/// The promise is 10 s. Emulated guests on a busy machine are given three times that.
const NOTICE: Duration = Duration::from_secs(30);
/// Long enough for every queue to fill, and too short to be taken for a fault.
const STALL: Duration = Duration::from_secs(2);
/// Of both guests' adapters: how often a message found no buffer.
const NOT_READY: &str = "cat /sys/class/infiniband/*/ports/1/hw_counters/*_rnr_err";

fn noticed(who: &str, fault: Instant) -> Result<()> {
    let time = fault.elapsed();
    eprintln!("{who} noticed after {time:.1?}");
    ensure(time < NOTICE, &format!("{who} took {time:?} to notice"))
}

/// After a fault, a client that was copying fails, and one that was idle is told and then fails.
fn both_clients_fail(rig: &Rig, fault: Instant) -> Result<()> {
    rig.await_status("copies", LOST)?;
    rig.await_text("idles.out", |text| {
        text.contains(&format!("lost rdma://{NODE}"))
    })?;
    noticed("the clients", fault)?;
    rig.stop()?;
    rig.await_status("idles", LOST)
}

/// Has both guests mistreat what they send on these interfaces, without being told of it.
fn impair(rig: &Rig, interfaces: &str, how: &str) -> Result<()> {
    let script =
        format!("for link in {interfaces}; do tc qdisc add dev $link root netem {how}; done");
    rig.pair.on_both(&script)
}

fn mend(rig: &Rig, interfaces: &str) -> Result<()> {
    let script = format!("for link in {interfaces}; do tc qdisc del dev $link root; done");
    rig.pair.on_both(&script)
}

pub fn a_cut_link_fails_both_ends(rig: &mut Rig) -> Result<()> {
    rig.start("", &["idles", "copies"])?;
    impair(rig, "eth0 eth1", "loss 100%")?;
    let fault = Instant::now();
    both_clients_fail(rig, fault)?;
    rig.await_ends(2)?;
    noticed("the node", fault)?;
    mend(rig, "eth0 eth1")
}

pub fn a_cut_second_rail_fails_the_copy(rig: &mut Rig) -> Result<()> {
    rig.start("", &["copies"])?;
    impair(rig, "eth1", "loss 100%")?;
    let fault = Instant::now();
    rig.await_status("copies", LOST)?;
    noticed("the client", fault)?;
    rig.await_ends(1)?;

    // The next client cannot resolve it, and does without.
    rig.pair.client.sh("ip neighbour flush dev eth1")?;
    rig.forget_log();
    let outcome = rig.pair.client.run(&rig.case("copies_once"))?.passed()?;
    ensure(
        outcome
            .stderr
            .contains("doing without the rail from rxe1/1"),
        &outcome.to_string(),
    )?;
    let [first, second] = rig.await_ends(1)?;
    ensure(first[0] > 0 && second == [0, 0], &rig.log())?;
    mend(rig, "eth1")
}

pub fn a_frozen_node_fails_its_clients(rig: &mut Rig) -> Result<()> {
    rig.start("", &["idles", "copies"])?;
    rig.signal_node("STOP")?;
    both_clients_fail(rig, Instant::now())?;
    rig.signal_node("CONT")?;
    rig.await_ends(2).map(drop)
}

pub fn a_dead_node_fails_its_clients(rig: &mut Rig) -> Result<()> {
    rig.start("", &["idles", "copies"])?;
    rig.signal_node("KILL")?;
    both_clients_fail(rig, Instant::now())?;
    rig.start_node()
}

pub fn a_stalled_receiver_stops_its_sender(rig: &mut Rig) -> Result<()> {
    rig.start("MARGAY_TUNING=capacity=4", &["floods"])?;
    let seconds = STALL.as_secs();
    rig.pair.node.sh(&format!(
        "read node </run/node; kill -STOP $node; sleep {seconds}; kill -CONT $node"
    ))?;
    rig.stop()?;
    rig.await_status("floods", 0)?;
    for host in [&rig.pair.node, &rig.pair.client] {
        let counts = host.sh(NOT_READY)?;
        ensure(
            counts.lines().eq(["0"; 4]),
            &format!("messages found no buffer:\n{counts}"),
        )?;
    }
    Ok(())
}

pub fn delay_and_loss_cost_only_time(rig: &mut Rig) -> Result<()> {
    rig.start("", &["floods", "copies"])?;
    impair(rig, "eth0 eth1", "delay 1ms loss 0.2% limit 100000")?;
    let dropped = || -> Result<bool> {
        Ok(!rig
            .pair
            .node
            .sh("tc -s qdisc show dev eth0")?
            .contains("(dropped 0,"))
    };
    while !dropped()? && !rig.read("copies.out").contains("status ") {
        thread::sleep(Duration::from_millis(500));
    }
    rig.stop()?;
    rig.await_status("floods", 0)?;
    rig.await_status("copies", 0)?;
    mend(rig, "eth0 eth1")
}

pub fn another_clusters_credential_is_refused(rig: &mut Rig) -> Result<()> {
    rig.pair.make_keys("strangers")?;
    let job = Job::new(&rig.client)
        .args(["copies_once"])
        .behind(margay_run(&rig.pair, "strangers", 1));
    refused(
        &rig.pair.client.run(&job)?,
        &["credential", "`margay keys`"],
    )?;
    ensure(!rig.log().contains("rail "), &rig.log())?;
    rig.await_idle_node()
}

pub fn a_low_memlock_limit_is_named(rig: &mut Rig) -> Result<()> {
    const CURE: [&str; 2] = ["memlock limit of", "ulimit -l"];
    let run = |limit: u64, case| {
        let limit = format!("--memlock={}", limit << 10);
        let limited = ["prlimit", &limit, "setpriv", "--bounding-set=-ipc_lock"];
        rig.pair.client.run(&rig.case(case).behind(limited))
    };
    refused(&run(64, "copies_once")?, &CURE)?;
    let outcome = run(64 << 10, "outlives_a_refused_allocation")?.passed()?;
    ensure(
        CURE.iter().all(|text| outcome.stderr.contains(text)),
        &outcome.to_string(),
    )
}

pub fn a_port_that_is_down_and_no_adapter_are_named(rig: &mut Rig) -> Result<()> {
    let (client, job) = (&rig.pair.client, rig.case("copies_once"));
    // The node can still be reached over the first rail's interface, by TCP.
    client.sh("rdma link delete rxe0; busybox ip link set eth1 down")?;
    refused(&client.run(&job)?, &["rxe1/1 is DOWN", "check the cable"])?;
    // And now it cannot be reached at all.
    client.sh("busybox ip link set eth0 down")?;
    refused(&client.run(&job)?, &["rxe1/1 is DOWN", "check the cable"])?;
    client.sh("rdma link delete rxe1; busybox ip link set eth0 up; busybox ip link set eth1 up")?;
    refused(&client.run(&job)?, &["no RDMA adapter", "use tcp://"])?;
    client
        .sh("for rail in 0 1; do rdma link add rxe$rail type rxe netdev eth$rail; done")
        .map(drop)
}
