//! `cargo install --git`, of this checkout's last commit.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use margay_tests::{Result, repository};

use crate::{output, runs_its_sample};

pub fn check() -> Result<()> {
    let work = tempfile::tempdir().unwrap();
    let commit = ["rev-parse", "HEAD"];
    let commit = output(Command::new("git").args(commit).current_dir(repository()))?;
    let mut install = Command::new(env!("CARGO"));
    install.args(["install", "--locked", "margay", "--rev", commit.trim()]);
    install.arg(format!("--git=file://{}", repository().display()));
    install.arg("--root").arg(work.path());
    let builds = Path::new(env!("CARGO_TARGET_TMPDIR")).join("install");
    install.arg("--target-dir").arg(builds);
    install.args(env::var_os("MARGAY_UNOPTIMIZED").map(|_| "--debug"));
    // A user has none of the checkout's settings.
    install.env_remove("MARGAY_BUNDLE");
    output(install.env_remove("LIBCLANG_PATH").current_dir(&work))?;

    let cache = work.path().join("cache");
    // The second run finds the libraries unpacked.
    for _ in 0..2 {
        let mut margay = Command::new(work.path().join("bin/margay"));
        runs_its_sample(margay.env("MARGAY_CACHE", &cache).current_dir("/"))?;
    }
    assert_eq!(fs::read_dir(cache.join("installed")).unwrap().count(), 1);
    Ok(())
}
