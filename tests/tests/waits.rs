//! How often a program waits for the host, by its trace. Over a network each wait is a round trip.

use margay_tests::{Job, Place, Program, Result, Runner};

const MOST_WAITS_TO_THE_FIRST_RESULT: u32 = 12;

fn trace(source: &str, runtime: &str, case: &str) -> Result<String> {
    trace_on(&Runner::new(Place::Margay, 1)?, source, runtime, case)
}

fn trace_on(runner: &Runner, source: &str, runtime: &str, case: &str) -> Result<String> {
    let program = Program::new(format!("driver/margay/{source}")).flags(["-cudart", runtime]);
    let job = Job::new(program.build()?)
        .args([case])
        .env("MARGAY_LOG", "trace");
    Ok(runner.run(&job)?.passed()?.stderr)
}

/// The waits of each driver call in a trace.
fn waits(trace: &str) -> Vec<u32> {
    let counts = trace
        .lines()
        .filter_map(|line| line.rsplit_once(", waits: "));
    counts.map(|(_, count)| count.parse().unwrap()).collect()
}

#[test]
fn the_first_result_takes_few_waits() -> Result<()> {
    for (source, runtime) in [("client.cpp", "none"), ("first_kernel.cu", "shared")] {
        let trace = trace(source, runtime, "first_kernel")?;
        let total: u32 = waits(&trace).iter().sum();
        assert!(
            (1..=MOST_WAITS_TO_THE_FIRST_RESULT).contains(&total),
            "{total} waits:\n{trace}"
        );
    }
    Ok(())
}

#[test]
fn a_loop_of_launches_copies_and_events_takes_none() -> Result<()> {
    let trace = trace("client.cpp", "none", "steady_loop")?;
    let rounds = trace.split("loop\n").nth(1).unwrap();
    let waited = rounds.lines().find(|line| !line.ends_with(", waits: 0"));
    assert_eq!((waits(rounds).len(), waited), (999 * 8, None));
    Ok(())
}

#[test]
fn retaining_an_active_context_forgets_nothing() -> Result<()> {
    let trace = trace("client.cpp", "none", "retain_between_queries")?;
    let queries = trace.lines().filter(|line| line.contains("CtxGetState"));
    assert_eq!(queries.flat_map(waits).collect::<Vec<_>>(), [1, 0, 0]);
    Ok(())
}

#[test]
fn a_mirror_is_fetched_once_for_an_event_behind_its_copy() -> Result<()> {
    let remote = Runner::new(Place::Margay, 1)?.over_tcp(&[&[0]])?;
    let trace = trace_on(
        &remote,
        "client.cpp",
        "none",
        "events_behind_mirrored_copies",
    )?;
    let calls = trace
        .lines()
        .filter(|line| line.contains("EventSynchronize"));
    let waits: Vec<_> = calls.flat_map(waits).collect();
    // The first fetch also opens a queue to fetch through.
    assert!(matches!(waits[..], [2..=4, 1, 2, 1]), "{waits:?}");
    Ok(())
}
