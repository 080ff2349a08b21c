//! Remote GPUs over real verbs: two guests on Soft-RoCE, booted once for all the tests.

mod far;
mod faults;
mod keys;
mod rig;
mod tuning;

use std::process::{Command, ExitCode};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use margay_tests::samples;
use margay_tests::{Compiler, Dist, Error, Job, OnFile, Program, Result, Trial, run_trials, trial};
use rig::{Rig, ensure, margay_run};

/// The argument with which this program runs [`keys::check`] in a guest.
const IN_A_GUEST: &str = "--check-keys";
/// What `copies_once` moves in each direction.
const COPY_LEN: u64 = 3 << 20;

/// Cases of the test programs, one for each way in which bytes cross a link.
const CASES: &[(&str, &str)] = &[
    (
        "driver/copies.cpp",
        "each_directed_copy_takes_each_kind_of_host_memory",
    ),
    (
        "driver/copies.cpp",
        "pinned_memory_is_read_and_written_in_stream_order",
    ),
    (
        "driver/copies.cpp",
        "freeing_host_memory_waits_for_the_copy_that_reads_it",
    ),
    (
        "driver/host_memory.cpp",
        "a_callback_reads_and_writes_registered_memory_in_stream_order",
    ),
    ("driver/managed_memory.cpp", "host_and_kernels_take_turns"),
];
/// Run whole, with the ignored tests.
const PROGRAMS: &[&str] = &[
    "driver/copies.cpp",
    "driver/shaped_copies.cpp",
    "driver/streams.cpp",
    "runtime/copies.cpp",
];
const SAMPLES: &[&str] = &["vectorAdd", "simpleTexture"];
const MORE_SAMPLES: &[&str] = &[
    "simpleCallback",
    "simpleCudaGraphs",
    "simpleZeroCopy",
    "vectorAddMMAP",
];
/// Only a hang should reach this, even in a guest within a guest.
const SLOW: Duration = Duration::from_secs(1200);

type Test = fn(&mut Rig) -> Result<()>;

macro_rules! named {
    ($($test:path),* $(,)?) => { [$((stringify!($test), $test as Test)),*] };
}

/// The guests, which are booted for the first test, and again after one that fails.
#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Option<Rig>>>);

impl Shared {
    fn trial(
        &self,
        name: &str,
        test: impl FnOnce(&mut Rig) -> Result<()> + Send + 'static,
    ) -> Trial {
        let shared = self.clone();
        trial(name, move || {
            let mut slot = shared.0.lock().unwrap_or_else(PoisonError::into_inner);
            let mut rig = slot.take().map_or_else(Rig::boot, Ok)?;
            rig.forget_log();
            match test(&mut rig).and_then(|()| rig.await_idle_node()) {
                Err(Error::Failed(why)) => Err(Error::Failed(format!(
                    "{why}\nThe node's log:\n{}",
                    rig.log()
                ))),
                outcome => {
                    *slot = Some(rig);
                    outcome
                }
            }
        })
    }
}

fn main() -> ExitCode {
    if std::env::args().any(|argument| argument == IN_A_GUEST) {
        keys::check();
        return ExitCode::SUCCESS;
    }
    let shared = Shared::default();
    let mut trials = vec![trial(
        "only_margay_loads_verbs_and_only_when_asked",
        nothing_links_verbs,
    )];
    trials.push(trial("tuning::works_over_tcp", tuning::works_over_tcp));
    for (source, case) in CASES {
        trials.push(shared.trial(&format!("programs::{case}"), |rig| {
            program_passes(rig, source, Some(case))
        }));
    }
    for source in PROGRAMS {
        let test = shared.trial(&format!("programs::{source}"), |rig| {
            program_passes(rig, source, None)
        });
        trials.push(test.with_ignored_flag(true));
    }
    for name in SAMPLES.iter().chain(MORE_SAMPLES) {
        let test = shared.trial(&format!("samples::{name}"), |rig| sample_passes(rig, name));
        trials.push(test.with_ignored_flag(MORE_SAMPLES.contains(name)));
    }
    let usual = named![
        two_rails_share_each_copy,
        keys_and_tokens_open_nothing_else,
        far::bytes_between_nodes_go_one_sided,
        faults::another_clusters_credential_is_refused,
        faults::a_low_memlock_limit_is_named,
        faults::a_port_that_is_down_and_no_adapter_are_named,
        faults::a_stalled_receiver_stops_its_sender,
        faults::delay_and_loss_cost_only_time,
        faults::a_cut_link_fails_both_ends,
        faults::a_frozen_node_fails_its_clients,
        faults::a_dead_node_fails_its_clients,
    ];
    let slow = named![
        the_whole_chain_works,
        faults::a_cut_second_rail_fails_the_copy,
        tuning::works_over_rdma
    ];
    trials.extend(usual.map(|(name, test)| shared.trial(name, test)));
    trials.extend(slow.map(|(name, test)| shared.trial(name, test).with_ignored_flag(true)));
    run_trials(trials)
}

/// `margay` must start where there is no rdma-core, and guests' libraries never need it.
fn nothing_links_verbs() -> Result<()> {
    let dist = Dist::find()?;
    let libraries = std::fs::read_dir(dist.libraries()).on_file(dist.libraries())?;
    let libraries = libraries.flatten().map(|entry| entry.path());
    let files = libraries
        .filter(|path| path.to_string_lossy().contains(".so"))
        .chain([dist.margay()]);
    let output = Command::new("readelf")
        .arg("--dynamic")
        .args(files)
        .output()
        .on_file("readelf")?;
    let needed = String::from_utf8_lossy(&output.stdout);
    ensure(
        needed.contains("libc.so") && !needed.contains("ibverbs") && !needed.contains("rdmacm"),
        &needed,
    )
}

fn program_passes(rig: &mut Rig, source: &str, case: Option<&str>) -> Result<()> {
    let job = Job::new(Program::new(source).build()?)
        .args(case)
        .timeout(SLOW);
    rig.pair
        .client
        .run(&job.behind(margay_run(&rig.pair, "keys", 2)))?
        .passed()
        .map(drop)
}

fn sample_passes(rig: &mut Rig, name: &str) -> Result<()> {
    let sample = samples::find(name)?;
    let job = sample.job(&sample.build(Compiler::Margay)?);
    let outcome = rig
        .pair
        .client
        .run(&job.behind(margay_run(&rig.pair, "keys", 1)))?;
    sample.accept(&outcome)
}

fn two_rails_share_each_copy(rig: &mut Rig) -> Result<()> {
    let job = rig.case("copies_once").env("MARGAY_TUNING", "lanes=2");
    let outcome = rig.pair.client.run(&job)?.passed()?;
    ensure(outcome.stderr.is_empty(), &outcome.to_string())?;
    let [first, second] = rig.await_ends(1)?;
    for direction in [0, 1] {
        let shares = [first[direction], second[direction]];
        let is_shared = shares[0] + shares[1] == COPY_LEN && shares.iter().all(|&share| share > 0);
        ensure(
            is_shared,
            &format!("the rails carried {shares:?} of {COPY_LEN} bytes"),
        )?;
    }

    rig.forget_log();
    rig.pair
        .client
        .run(&job.env("MARGAY_RAILS", "rxe0"))?
        .passed()?;
    ensure(
        rig.await_ends(1)? == [[COPY_LEN; 2], [0; 2]],
        "the second rail was used unasked",
    )
}

fn keys_and_tokens_open_nothing_else(rig: &mut Rig) -> Result<()> {
    let program = std::env::current_exe().on_file("this test")?;
    rig.pair
        .client
        .run(&Job::new(program).args([IN_A_GUEST]))?
        .passed()
        .map(drop)
}

/// A guest, its virtqueues, a backend, RDMA and a node. The backend must run where there is an
/// adapter, so that guest runs inside the client's.
fn the_whole_chain_works(rig: &mut Rig) -> Result<()> {
    let accel = if rig.pair.allow_nesting()? {
        "--accel=kvm"
    } else {
        "--accel=tcg"
    };
    let mut run = margay_run(&rig.pair, "keys", 1);
    run.splice(2..2, ["--vm", "--memory=256M", accel].map(String::from));
    let script = r#"test -c /dev/margay0 && test ! -e /dev/infiniband && exec "$0" copies_once"#;
    // The inner guest's user is not root, and may be unable to enter the cache.
    let client = rig.pair.folder().join("client");
    std::fs::copy(&rig.client, &client).on_file(&client)?;
    let job = Job::new(client)
        .behind(["sh", "-c", script])
        .behind(run)
        .timeout(SLOW);
    rig.pair.client.run(&job)?.passed()?;
    let [first, second] = rig.await_ends(1)?;
    ensure(
        [first[0] + second[0], first[1] + second[1]] == [COPY_LEN; 2],
        "the copies took another way",
    )
}
