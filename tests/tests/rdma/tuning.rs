//! `margay tune`, and the profiles that it saves.

use std::fs;

use margay_tests::soft_roce::NODE;
use margay_tests::{Dist, Job, OnFile, Outcome, Place, Program, RemoteNode, Result, Runner};
use tempfile::TempDir;

use crate::SLOW;
use crate::rig::{Rig, ensure, refused};

/// Succeeds if a client, which logs, used the numbers that `tune` found.
fn used(tune: &Outcome, client: &Outcome) -> Result<()> {
    let best = tune
        .stdout
        .lines()
        .find(|line| line.starts_with("Best for "));
    let numbers = best.and_then(|line| line.rsplit(' ').next());
    let is_used = |numbers| {
        client
            .stderr
            .lines()
            .any(|line| line.contains("is tuned by") && line.ends_with(numbers))
    };
    ensure(numbers.is_some_and(is_used), &format!("{tune}\n{client}"))
}

pub fn works_over_tcp() -> Result<()> {
    let folder = TempDir::new().on_file("a folder")?;
    let (keys, profiles) = (folder.path().join("keys"), folder.path().join("profiles"));
    RemoteNode::make_keys(&keys)?;
    let node = RemoteNode::start(&keys, &["cpu".to_owned()])?;
    let (margay, here) = (Dist::find()?.margay(), Runner::new(Place::Native, 1)?);
    let run = |words: &[&str]| {
        let job = Job::new(&margay).args([words[0], &format!("--keys={}", keys.display())]);
        let job = job
            .args(words[1..].iter().copied())
            .env("MARGAY_LOG", "info");
        here.run(&job.env("MARGAY_PROFILES", &profiles.to_string_lossy()))
    };
    let program = Program::new("rdma/client.c")
        .flags(["-cudart", "none"])
        .build()?;
    let client = || {
        run(&[
            "run",
            "--gpu",
            &node.gpu(0),
            "--",
            &program.to_string_lossy(),
            "copies_once",
        ])
    };

    let tune = run(&["tune", "--quick", &node.gpu(0)])?.passed()?;
    let tune = tune
        .printed("Chunk size")?
        .printed("Pipeline depth")?
        .printed("Connections")?;
    used(&tune, &client()?.passed()?)?;

    for profile in fs::read_dir(&profiles).on_file(&profiles)?.flatten() {
        fs::write(profile.path(), "margay profile 2\n").on_file(profile.path())?;
    }
    refused(&client()?, &["run `margay tune` again"])
}

pub fn works_over_rdma(rig: &mut Rig) -> Result<()> {
    let run = |job: Job| {
        let job = job.env("MARGAY_PROFILES", "/run/profiles").timeout(SLOW);
        rig.pair.client.run(&job)?.passed()
    };
    let tune =
        Job::new("margay").args(["tune", "--quick", "--keys=keys", &format!("rdma://{NODE}")]);
    let tune = run(tune)?
        .printed("launches/ms")?
        .printed("Queue pairs a rail")?;
    used(
        &tune,
        &run(rig.case("copies_once").env("MARGAY_LOG", "info"))?,
    )
}
