//! Margay's CUDA runtime, in the ways that tests/programs/runtime alone does not show: as CUDA 13's,
//! linked statically, without a driver, traced, and in place of a bundled copy.

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};

use margay_tests::{
    Compiler, Dist, Job, OnFile, Outcome, Place, Program, Result, Runner, run_trials, trial,
};
use tempfile::TempDir;

fn run(place: Place, job: &Job) -> Result<Outcome> {
    Runner::new(place, 2)?.run(job)?.passed()
}

fn text(path: impl AsRef<Path>) -> String {
    path.as_ref().to_string_lossy().into_owned()
}

/// Succeeds if exactly one line on standard error has `words` in it.
fn says_once(outcome: &Outcome, words: &str) -> Result<()> {
    match outcome
        .stderr
        .lines()
        .filter(|line| line.contains(words))
        .count()
    {
        1 => Ok(()),
        count => Err(outcome.failure(&format!("{count} lines have {words:?}"))),
    }
}

fn refusals(case: &str) -> Result<Job> {
    let program = Program::new("runtime/margay/refusals.c").flags(["-cudart", "shared"]);
    Ok(Job::new(program.build()?).args([case]))
}

fn cuda_13s_forms_work(place: Place) -> Result<()> {
    let program = Program::new("runtime/versions.cpp").compiler(Compiler::Nvcc(13));
    let outcome = run(
        place,
        &Job::new(program.flags(["-cudart", "shared"]).build()?),
    )?;
    outcome.printed("ok pools_are_named_by_location").map(drop)
}

fn the_static_library_works() -> Result<()> {
    let program = Program::new("runtime/per_thread.cu").flags(["-cudart", "static"]);
    let only_the_driver = text(Dist::find()?.libraries().join("cpu"));
    let job = Job::new(program.build()?).env("LD_LIBRARY_PATH", &only_the_driver);
    run(Place::Native, &job).map(drop)
}

fn kernels_come_and_go_with_their_shared_object(place: Place) -> Result<()> {
    let flags = ["-shared", "-Xcompiler", "-fPIC", "-cudart", "shared"];
    let plugin = Program::new("runtime/margay/plugin.cu")
        .flags(flags)
        .build()?;
    let host = Program::new("runtime/margay/plugins.c").flags(["-cudart", "none"]);
    run(place, &Job::new(host.build()?).env("PLUGIN", &text(plugin))).map(drop)
}

fn an_unsupported_call_is_named_once() -> Result<()> {
    let outcome = run(
        Place::Native,
        &refusals("an_unsupported_call_fails_each_time")?,
    )?;
    says_once(
        &outcome,
        "cudaGraphicsUnregisterResource is not supported, because graphics",
    )
}

fn the_trace_shows_arguments_and_results() -> Result<()> {
    let job = refusals("an_unsupported_call_fails_each_time")?.env("MARGAY_LOG", "trace");
    let outcome = run(Place::Native, &job)?;
    says_once(&outcome, "cudaGetLastError() = cudaErrorNotSupported in ")?;
    says_once(&outcome, "cudaFree(address: 0x0) = cudaSuccess in ")
}

fn a_missing_driver_is_explained_once() -> Result<()> {
    let folder = TempDir::new().on_file("a temporary folder")?;
    let runtime = Dist::find()?.libraries().join("libcudart.so.12");
    fs::copy(&runtime, folder.path().join("libcudart.so.12")).on_file(&runtime)?;
    // This hides a driver that the machine may have.
    let not_a_driver = folder.path().join("libcuda.so.1");
    fs::write(&not_a_driver, "").on_file(&not_a_driver)?;
    let job = refusals("a_missing_driver_is_an_error")?.env("LD_LIBRARY_PATH", &text(&folder));
    says_once(
        &run(Place::Native, &job)?,
        "start the program with `margay run`",
    )
}

/// A program that finds a bundled runtime by its RPATH, and opens it again by its full path.
const BUNDLING: &str = r#"
echo 'int cudaRuntimeGetVersion(int *version) { *version = 1; return 0; }' >bundled.c
cc -shared -fPIC bundled.c -o libcudart.so.13 -Wl,-soname,libcudart.so.13,--default-symver
cat >program.c <<'END'
#include <dlfcn.h>
#include <stdio.h>
int cudaRuntimeGetVersion(int *);
int main(void) {
    int linked, opened;
    int (*get)(int *) = dlsym(dlopen(BUNDLED, RTLD_NOW), "cudaRuntimeGetVersion");
    return cudaRuntimeGetVersion(&linked) || get(&opened) || !printf("%d %d\n", linked, opened);
}
END
cc program.c -DBUNDLED="\"$PWD/libcudart.so.13\"" libcudart.so.13 -o program \
    -Wl,--disable-new-dtags,-rpath,"$PWD" -ldl
"#;

fn the_audit_library_beats_a_bundled_runtime() -> Result<()> {
    let folder = TempDir::new().on_file("a temporary folder")?;
    let built = Command::new("sh")
        .args(["-ec", BUNDLING])
        .current_dir(&folder)
        .status();
    assert!(built.on_file("sh")?.success());
    let job = Job::new(folder.path().join("program"));
    let audit = text(Dist::find()?.libraries().join("libmargay-audit.so"));
    run(Place::Native, &job)?.printed("1 1\n")?;
    run(Place::Native, &job.clone().env("LD_AUDIT", &audit))?.printed("13000 13000\n")?;
    run(Place::Margay, &job)?.printed("13000 13000\n").map(drop)
}

fn main() -> ExitCode {
    macro_rules! trials {
        ($($test:ident),*) => { vec![$(trial(stringify!($test), $test)),*] };
    }
    let mut trials = trials![
        the_static_library_works,
        an_unsupported_call_is_named_once,
        the_trace_shows_arguments_and_results,
        a_missing_driver_is_explained_once,
        the_audit_library_beats_a_bundled_runtime
    ];
    for place in [Place::Native, Place::Margay] {
        let name = |test: &str| format!("{}::{test}", place.name());
        trials.extend([
            trial(name("cuda_13s_forms_work"), move || {
                cuda_13s_forms_work(place)
            }),
            trial(
                name("kernels_come_and_go_with_their_shared_object"),
                move || kernels_come_and_go_with_their_shared_object(place),
            ),
        ]);
    }
    run_trials(trials)
}
