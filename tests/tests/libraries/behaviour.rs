//! What programs see: deferral, refusals, and the host's choice of library.

use std::process::Command;

use margay_tests::{
    Dist, Job, Outcome, Place, Program, Result, Runner, Trial, cache, programs_dir, trial,
};

use crate::{StandIns, library_headers};

const GRAPH_CASES: [&str; 5] = [
    "a_host_scalar_is_read_when_the_plan_is_executed",
    "an_engine_that_is_not_supported_says_so_after_another_has_worked",
    "descriptors_that_the_library_fills_in_differ",
    "a_handle_comes_back_as_it_was_given",
    "an_address_of_the_hosts_never_reaches_the_library",
];

macro_rules! trials {
    ($($name:ident),*) => { vec![$(trial(concat!("behaviour::", stringify!($name)), $name)),*] };
}

pub fn trials() -> Vec<Trial> {
    trials![
        products_are_checked_and_keep_their_order,
        products_are_the_same_over_tcp,
        each_node_has_its_own_handles,
        a_loop_of_products_takes_no_wait,
        graphs_carry_their_descriptors_and_scalars,
        a_loop_of_graphs_waits_only_to_finalize,
        a_deferred_failure_is_named,
        a_program_gets_the_library_for_its_version_of_cuda,
        a_library_that_is_absent_is_named_once,
        a_function_that_is_lacking_is_named_once
    ]
}

fn program(source: &str) -> Result<Job> {
    library_headers(12)?;
    let program = Program::new(format!("libraries/{source}")).flags(["-cudart", "shared"]);
    program.build().map(Job::new)
}

/// A folder with small_dnn.c, which gives this version.
fn small_dnn(version: u32) -> Result<StandIns> {
    let (folder, mut gcc) = (StandIns::new()?, Command::new("gcc"));
    gcc.arg(programs_dir().join("libraries/small_dnn.c"));
    gcc.arg("-isystem").arg(library_headers(12)?);
    gcc.arg("-isystem").arg(cache::include_dir(12));
    gcc.arg(format!("-DVERSION={version}"));
    gcc.arg(Dist::find()?.libraries().join("libcuda.so.1"));
    folder.build(&mut gcc, &["libcudnn.so.9"])?;
    Ok(folder)
}

fn on_small_dnn(job: &Job) -> Result<Outcome> {
    let folder = small_dnn(1)?;
    Runner::new(Place::Margay, 1)?
        .options([folder.option(12)])
        .run(job)?
        .passed()
}

/// The name of each library call in a traced case's loop, and whether it waited.
fn loop_of(outcome: &Outcome) -> Vec<(&str, bool)> {
    let rounds = outcome.stderr.split("loop\n").nth(1).unwrap_or_default();
    let calls = rounds
        .lines()
        .filter_map(|line| line.strip_prefix("margay: ")?.split_once('('));
    calls
        .map(|(name, rest)| (name, !rest.ends_with(", waits: 0")))
        .collect()
}

fn one_line_has(outcome: &Outcome, words: &[&str]) -> Result<()> {
    let has_all = |line: &&str| words.iter().all(|word| line.contains(word));
    let is_said_once = outcome.stderr.lines().filter(has_all).count() == 1;
    is_said_once
        .then_some(())
        .ok_or_else(|| outcome.failure(&format!("expected one line with {words:?}")))
}

fn products_are_checked_and_keep_their_order() -> Result<()> {
    let outcome = Runner::new(Place::Margay, 1)?
        .run(&program("products.cpp")?)?
        .passed()?;
    one_line_has(&outcome, &["cublasSgemm_v2", "`A` runs past the end"])?;
    one_line_has(&outcome, &["cublasSscal_v2_64", "overflows"])
}

fn products_are_the_same_over_tcp() -> Result<()> {
    let job = program("products.cpp")?;
    Runner::new(Place::Margay, 1)?
        .over_tcp(&[&[0]])?
        .run(&job)?
        .passed()
        .map(drop)
}

fn each_node_has_its_own_handles() -> Result<()> {
    let job = program("products.cpp")?.args(["each_device_has_its_own_handle"]);
    Runner::new(Place::Margay, 2)?
        .over_tcp(&[&[1]])?
        .run(&job)?
        .passed()
        .map(drop)
}

fn a_loop_of_products_takes_no_wait() -> Result<()> {
    let job = program("products.cpp")?
        .args(["steady_loop"])
        .env("MARGAY_LOG", "trace");
    let outcome = Runner::new(Place::Margay, 1)?.run(&job)?.passed()?;
    let calls = loop_of(&outcome);
    let waited = calls.iter().find(|(_, waited)| *waited);
    assert_eq!((calls.len(), waited), (7 * 12, None));
    Ok(())
}

fn graphs_carry_their_descriptors_and_scalars() -> Result<()> {
    on_small_dnn(&program("graphs.cpp")?.args(GRAPH_CASES)).map(drop)
}

fn a_loop_of_graphs_waits_only_to_finalize() -> Result<()> {
    let outcome = on_small_dnn(
        &program("graphs.cpp")?
            .args(["steady_loop"])
            .env("MARGAY_LOG", "trace"),
    )?;
    let calls = loop_of(&outcome);
    assert_eq!(calls.len(), 9 * 5);
    for (name, waited) in calls {
        assert_eq!(waited, name == "cudnnBackendFinalize", "{name}");
    }
    Ok(())
}

fn a_deferred_failure_is_named() -> Result<()> {
    let outcome =
        on_small_dnn(&program("graphs.cpp")?.args(["a_deferred_call_that_fails_is_not_lost"]))?;
    one_line_has(
        &outcome,
        &["cudnnBackendExecute", "CUDNN_STATUS_EXECUTION_FAILED"],
    )
}

fn a_program_gets_the_library_for_its_version_of_cuda() -> Result<()> {
    let (old, new) = (small_dnn(1200)?, small_dnn(1300)?);
    let runner = Runner::new(Place::Margay, 1)?.options([old.option(12), new.option(13)]);
    let job = program("graphs.cpp")?.args(["version"]);
    runner.run(&job)?.printed("version 1200")?;
    runner
        .run(&job.env("LD_PRELOAD", "libcudart.so.13"))?
        .printed("version 1300")
        .map(drop)
}

fn a_library_that_is_absent_is_named_once() -> Result<()> {
    let other = small_dnn(1300)?;
    let runner = Runner::new(Place::Margay, 1)?.options([other.option(13)]);
    let outcome = runner
        .run(&program("graphs.cpp")?.args(["absent"]))?
        .passed()?;
    one_line_has(
        &outcome,
        &["cudnnCreate", "libcudnn.so.9", "--cuda-libraries 12="],
    )
}

fn a_function_that_is_lacking_is_named_once() -> Result<()> {
    let outcome = on_small_dnn(&program("graphs.cpp")?.args(["too_old", "not_forwarded"]))?;
    one_line_has(
        &outcome,
        &["cudnnCreateTensorDescriptor", "libcudnn.so.9", "too old"],
    )?;
    one_line_has(&outcome, &["cudnnCreateLRNDescriptor", "not supported"])
}
