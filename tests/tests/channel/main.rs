//! What crosses a channel: what a real worker makes of raw commands, and what reaches its driver.

mod fuzz;
mod link;
mod log;
mod raw;
mod recorded;
mod worker;

use std::process::ExitCode;

use margay_tests::{Compiler, Dist, Job, Place, Result, Runner, run_trials, trial};

/// Its figures are not judged here, but it checks every result that it times.
fn the_benchmark_prints_each_figure() -> Result<()> {
    let job = Job::new(Dist::find()?.margay()).args(["bench", "--gpu", "cpu", "--quick"]);
    let outcome = Runner::new(Place::Native, 1)?.run(&job)?.passed()?;
    let rows = [
        "ping-pongs added",
        "a call that waits",
        "pinned, from the device, 1 MiB",
        "registered, to the device, 1 MiB",
        "clients: 16, cores: 2",
        "wake-ups in an idle second",
        "one more module",
        "plain TCP on loopback",
        "TLS on loopback",
        "a call that waits; raw sleeps",
        "ns for a byte",
        "1,000 launches and a wait",
    ];
    rows.into_iter()
        .try_fold(outcome, |outcome, row| outcome.printed(row))
        .map(drop)
}

fn main() -> ExitCode {
    macro_rules! trials {
        ($($test:path),* $(,)?) => { vec![$(trial(stringify!($test), $test)),*] };
    }
    let mut trials = trials![
        the_benchmark_prints_each_figure,
        link::access::each_refusal_has_its_cure_and_starts_no_worker,
        link::access::connections_that_say_nothing_keep_nobody_out,
        link::access::the_operator_sees_the_transport_and_an_evicted_client_is_told,
        link::access::a_node_does_not_listen_without_keys,
        link::faults::a_link_that_closes_mid_copy_fails_the_copy,
        link::faults::a_changed_byte_fails_the_copy,
        link::faults::a_killed_node_or_worker_ends_the_client,
        link::faults::silence_ends_a_link_unless_it_is_idle_or_paused,
        link::traffic::bytes_are_encrypted_unless_the_node_says_otherwise,
        link::traffic::one_copy_is_striped_over_every_lane,
        link::traffic::a_large_image_crosses_once_for_all_clients,
        link::traffic::delay_and_stalls_only_slow_a_copy,
        link::traffic::a_client_gets_the_gpus_that_it_chose,
        link::traffic::memory_is_shared_only_within_a_tenant,
        link::traffic::unmapped_memory_is_out_of_reach,
        link::traffic::a_relay_and_its_worker_end_with_their_client,
        fuzz::no_command_crashes_a_worker,
        fuzz::no_state_of_a_queue_crashes_a_worker,
        recorded::launch_attributes_arrive,
        recorded::a_deferred_failure_is_named_and_stays,
        recorded::margay_wait_gives_each_call_its_own_error,
        worker::a_peer_can_ask_which_calls_exist,
        worker::another_protocol_version_is_refused_with_the_cure,
        worker::a_malformed_command_ends_only_its_client,
        worker::no_truncated_command_crashes_a_worker,
        worker::no_driver_sees_a_memset_that_passes_the_last_address,
        worker::the_workers_own_memory_cannot_be_named,
        worker::an_ipc_handle_opens_only_within_its_tenant,
        worker::registered_memory_is_not_let_go,
        worker::a_paused_worker_starts_nothing,
        worker::a_worker_ends_with_its_client,
        worker::a_worker_is_confined,
        worker::a_frozen_worker_misses_its_pause_and_can_be_ended,
        worker::a_client_finds_no_bytes_of_an_earlier_one,
    ];
    for (name, compiler) in [
        ("clang", Compiler::Margay),
        ("nvcc_12", Compiler::Nvcc(12)),
        ("nvcc_13", Compiler::Nvcc(13)),
    ] {
        let name = format!("recorded::image_and_arguments_arrive_intact::{name}");
        trials.push(trial(name, move || {
            recorded::image_and_arguments_arrive_intact(compiler)
        }));
    }
    run_trials(trials)
}
