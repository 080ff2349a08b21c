//! NVML and `margay smi`, under the programs that use them.

use margay_tests::{Job, Place, Result, Runner, cache, programs_dir};

fn monitors() -> Job {
    let folders = ["cuda-bindings", "monitors"].map(|name| cache::cache_dir().join(name));
    let [bindings, monitors] = folders.map(|folder| folder.to_string_lossy().into_owned());
    Job::new("python3")
        .args([
            "-B".into(),
            programs_dir().join("python/monitors.py").to_string_lossy(),
        ])
        .env("PYTHONPATH", &format!("{bindings}:{monitors}"))
}

fn runner(place: Place) -> Result<Runner> {
    Runner::with_gpus(place, ["cpu,memory=256MiB", "cpu"].map(String::from).into())
}

#[test]
fn pynvml_nvitop_and_smi_work() -> Result<()> {
    runner(Place::Margay)?.run(&monitors())?.passed().map(drop)
}

#[test]
fn utilization_shows_without_a_quota() -> Result<()> {
    let job = monitors()
        .args(["kernels_show_as_utilization"])
        .env("UNMEASURED", "1");
    Runner::new(Place::Margay, 2)?.run(&job)?.passed().map(drop)
}

#[test]
#[ignore = "Python is slow in an emulated guest"]
fn processes_have_their_pids_in_the_guest() -> Result<()> {
    let job = monitors().args(["smi_prints_its_table_list_and_fields"]);
    runner(Place::Guest)?.run(&job)?.passed().map(drop)
}
