//! One client that goes to extremes. These need no guest, but share its stress program.

use std::process::Command;

use margay_tests::Dist;
use margay_tests::stress::length;

use crate::rig::program;

fn run(case: &str, variables: &[(&str, &str)]) {
    let status = Command::new("timeout")
        .args(["-sKILL", &length(900, 7200).to_string()])
        .arg(Dist::find().unwrap().margay())
        .args(["run", "--gpu=cpu", "--"])
        .arg(program("guest/stress.c"))
        .arg(case)
        .envs(variables.iter().copied())
        .status();
    assert!(status.unwrap().success());
}

#[test]
fn no_wakeup_is_lost_around_the_threshold_of_sleep() {
    let rounds = length(5000, 10_000_000).to_string();
    run("calls_as_the_worker_falls_asleep", &[("ROUNDS", &rounds)]);
}

#[test]
#[ignore = "it starts two thousand threads"]
fn queues_run_out_and_come_back() {
    run("runs_out_of_queues_and_recovers", &[]);
}

#[test]
#[ignore = "it makes four million events"]
fn handles_run_out_and_come_back() {
    run("runs_out_of_handles_and_recovers", &[]);
}

#[test]
#[ignore = "it needs more than 4 GiB of memory"]
fn a_copy_may_exceed_4_gib() {
    run(
        "copies_more_than_4_gib_at_once",
        &[("MARGAY_CPU_MEMORY", "5GiB")],
    );
}
