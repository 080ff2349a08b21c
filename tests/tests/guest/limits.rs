//! One client that goes to extremes. These need no guest, but share its stress program.

use std::time::Duration;

use margay_tests::stress::length;
use margay_tests::{Job, Place, Result, Runner};

use crate::rig::program;

fn run(case: &str, variable: (&str, &str)) -> Result<()> {
    let job = Job::new(program("guest/stress.c")).args([case]);
    let job = job.env(variable.0, variable.1);
    let job = job.timeout(Duration::from_secs(length(600, 7200).into()));
    Runner::new(Place::Margay, 1)?.run(&job)?.passed().map(drop)
}

#[test]
fn no_wakeup_is_lost_around_the_threshold_of_sleep() -> Result<()> {
    let rounds = length(5000, 10_000_000).to_string();
    run("calls_as_the_worker_falls_asleep", ("ROUNDS", &rounds))
}

#[test]
#[ignore = "it starts two thousand threads"]
fn queues_run_out_and_come_back() -> Result<()> {
    run("runs_out_of_queues_and_recovers", ("MARGAY_WAIT", "0"))
}

#[test]
#[ignore = "it makes four million events"]
fn handles_run_out_and_come_back() -> Result<()> {
    run("runs_out_of_handles_and_recovers", ("MARGAY_WAIT", "0"))
}

#[test]
#[ignore = "it needs more than 4 GiB of memory"]
fn a_copy_may_exceed_4_gib() -> Result<()> {
    run(
        "copies_more_than_4_gib_at_once",
        ("MARGAY_CPU_MEMORY", "5GiB"),
    )
}
