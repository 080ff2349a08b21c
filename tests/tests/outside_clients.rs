//! Other projects' clients of the driver API, through Margay.

use std::time::Duration;

use margay_tests::{Job, Place, Result, Runner, cache, programs_dir};

/// cudarc's tests that compare times, which say nothing on the CPU device.
const TIMED: [&str; 3] = [
    "test_default_pinned_host_reads_are_faster_than_write_combined",
    "test_par_launch",
    "test_pinned_copy_is_faster",
];

#[test]
fn a_python_program_on_cuda_bindings_passes() -> Result<()> {
    let packages = cache::cache_dir().join("cuda-bindings");
    let program = programs_dir().join("python/bindings.py");
    let job = Job::new("python3")
        .args([program.to_string_lossy()])
        .env("PYTHONPATH", &packages.to_string_lossy());
    Runner::new(Place::Margay, 1)?.run(&job)?.passed().map(drop)
}

/// Each runs in a process of its own, so that those which cudarc ignores for needing one run too.
/// None needs a cubin: NVRTC gives them PTX.
#[test]
#[ignore = "it needs NVRTC and a build of cudarc's tests, which only the full setup installs"]
fn cudarcs_driver_tests_pass() -> Result<()> {
    let runner = Runner::new(Place::Margay, 2)?;
    let run = |arguments: &[&str]| {
        // NVRTC's folder goes after the folder that `margay run` has put on the path.
        let script = r#"LD_LIBRARY_PATH="$LD_LIBRARY_PATH:$0" exec "$@""#;
        let paths = [
            cache::nvrtc_dir().join("lib"),
            cache::cudarc_dir().join("tests"),
        ];
        let job = Job::new("sh")
            .args(["-c", script])
            .args(paths.iter().map(|path| path.to_string_lossy()))
            .args(arguments.iter().copied());
        runner.run(&job.timeout(Duration::from_secs(120)))?.passed()
    };
    let listing = run(&["--list", "driver::"])?.stdout;
    let names = listing
        .lines()
        .filter_map(|line| line.strip_suffix(": test"));
    let (timed, others): (Vec<_>, Vec<_>) =
        names.partition(|name| TIMED.iter().any(|timed| name.ends_with(timed)));
    assert_eq!((timed.len(), others.len()), (TIMED.len(), 43));

    let failure = |name: &&str| {
        let outcome = run(&["--include-ignored", "--exact", name]);
        let error = outcome
            .and_then(|outcome| outcome.printed("1 passed"))
            .err()?;
        Some(format!("{name}: {error}"))
    };
    let failures: Vec<_> = others.iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
