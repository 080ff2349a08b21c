//! What a program and its user are told when the host's side is missing, too old, dead or stuck.

use std::os::fd::AsFd;
use std::process::Command;
use std::thread;

use margay_abi::Status;
use margay_control::Listener;
use margay_tests::{Dist, Ending, Job, Outcome, Place, Program, Result, Runner, programs_dir};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

fn client(case: &str) -> Result<Job> {
    let program = Program::new("driver/margay/client.cpp").flags(["-cudart", "none"]);
    Ok(Job::new(program.build()?).args([case]))
}

/// Runs a case of the client on `odd_driver.c`.
fn on_odd_driver(version: i32, trouble: &str, case: &str) -> Result<Outcome> {
    let (folder, cpu) = (
        TempDir::new().unwrap(),
        Dist::find()?.libraries().join("cpu"),
    );
    let driver = folder.path().join("odd.so");
    let mut build = Command::new("gcc");
    build.args(["-shared", "-fPIC", "-Wl,--no-as-needed,--disable-new-dtags"]);
    build.args([
        format!("-DVERSION={version}"),
        format!("-DTROUBLE={trouble}"),
    ]);
    build.arg(format!("-Wl,-rpath,{}", cpu.display()));
    build.args([
        programs_dir().join("driver/margay/odd_driver.c"),
        cpu.join("libcuda.so.1"),
    ]);
    assert!(build.arg("-o").arg(&driver).status().unwrap().success());
    let gpus = vec![format!("driver:{}", driver.display())];
    Runner::with_gpus(Place::Margay, gpus)?.run(&client(case)?)
}

#[track_caller]
fn assert_one_line_has(outcome: &Outcome, words: &[&str]) {
    let has_all = |line: &&str| words.iter().all(|word| line.contains(word));
    let count = outcome.stderr.lines().filter(has_all).count();
    assert_eq!(count, 1, "lines with {words:?} in:\n{}", outcome.stderr);
}

#[test]
fn a_newer_driver_works() -> Result<()> {
    on_odd_driver(99_010, "pause()", "first_kernel")?
        .passed()
        .map(drop)
}

#[test]
fn a_driver_that_is_too_old_is_refused_with_both_versions() -> Result<()> {
    let outcome = on_odd_driver(11_080, "pause()", "first_kernel")?;
    assert!(matches!(outcome.ending, Ending::Status(1..)));
    assert_one_line_has(&outcome, &["11.8", "12.4"]);
    Ok(())
}

#[test]
fn a_dead_driver_fails_every_waiter_and_every_later_call() -> Result<()> {
    let outcome = on_odd_driver(13_000, "_exit(1)", "the_driver_dies_in_a_call")?.passed()?;
    assert_one_line_has(&outcome, &["connection to the GPU is lost"]);
    Ok(())
}

#[test]
fn what_a_worker_writes_is_bounded_and_inert_in_the_log() -> Result<()> {
    let flood = r#"({ for (int i = 0; i < 5000; i++) if (write(2, "\033[2Jnoise\n", 10) < 0) break; _exit(1); })"#;
    let outcome = on_odd_driver(13_000, flood, "the_driver_dies_in_a_call")?.passed()?;
    let lines = outcome.stderr.matches("\u{fffd}[2Jnoise").count();
    assert!(
        (1..100).contains(&lines) && !outcome.stderr.contains('\x1b'),
        "{outcome}"
    );
    assert_one_line_has(&outcome, &["more lines are dropped"]);
    Ok(())
}

#[test]
fn a_stalled_call_holds_up_no_other_process_and_its_caller_can_be_ended() -> Result<()> {
    on_odd_driver(13_000, "pause()", "the_driver_stalls_in_a_call")?
        .passed()
        .map(drop)
}

#[test]
fn initialization_fails_with_its_cause() -> Result<()> {
    let libraries = Dist::find()?.libraries();
    let unserved = client("initialize")?.env("LD_LIBRARY_PATH", &libraries.to_string_lossy());
    let stopped = unserved.clone().env("MARGAY_SOCKET", "no-such-socket");
    for (job, status, cause) in [
        (unserved, Status::NO_DEVICE, "/dev/margay0"),
        (stopped, Status::SYSTEM_NOT_READY, "no-such-socket"),
    ] {
        let outcome = Runner::new(Place::Native, 1)?.run(&job)?;
        let outcome = outcome.printed(&format!("cuInit: {}\n", status.0))?;
        assert_one_line_has(&outcome, &["margay: ", cause]);
    }
    Ok(())
}

/// The test stands in for systemd, which holds the socket and starts the service for a client.
#[test]
fn a_service_that_cannot_start_tells_the_client_that_waits_for_it() -> Result<()> {
    let (dist, folder) = (Dist::find()?, TempDir::new().unwrap());
    let socket = folder.path().join("socket");
    let listener = Listener::bind(&socket).unwrap();
    let job = client("initialize")?
        .env("LD_LIBRARY_PATH", &dist.libraries().to_string_lossy())
        .env("MARGAY_SOCKET", &socket.to_string_lossy());
    let client = thread::spawn(move || Runner::new(Place::Native, 1)?.run(&job));
    let minute = Timespec {
        tv_sec: 60,
        tv_nsec: 0,
    };
    assert_eq!(
        poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&minute)),
        Ok(1)
    );

    let mut service = Command::new(dist.margay());
    service.args(["serve", "--fd", "0", "--node"]);
    service.arg(folder.path().join("no-such-node"));
    service.stdin(listener.as_fd().try_clone_to_owned().unwrap());
    assert!(!service.output().unwrap().status.success());

    let refused = format!("cuInit: {}\n", Status::DEVICE_UNAVAILABLE.0);
    let outcome = client.join().unwrap()?.printed(&refused)?;
    assert_one_line_has(&outcome, &["cannot reach the node", "no-such-node"]);
    Ok(())
}
