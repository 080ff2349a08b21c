//! `cargo xtask lint`, `test` and `demo`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use margay_tests::samples;
use margay_tests::{Compiler, Place, Runner, repository};

use crate::process::{Run, cargo};
use crate::samples::Args as SampleArgs;
use crate::{dist, gpu_kit, setup};

const LINTERS: &[&str] = &["mypy==2.5.0", "ruff==0.17.8"];
const DEMONSTRATED: [&str; 3] = ["deviceQuery", "vectorAdd", "bandwidthTest"];

/// Runs steps one after another, so that one failure does not hide the others.
#[derive(Default)]
pub struct Steps {
    failed: Vec<&'static str>,
}

impl Steps {
    pub fn run(&mut self, name: &'static str, step: impl FnOnce() -> Result<()>) {
        eprintln!("\n== {name}");
        let start = std::time::Instant::now();
        if let Err(error) = step() {
            eprintln!("{error:#}");
            self.failed.push(name);
        }
        eprintln!("== {name} took {} s", start.elapsed().as_secs());
    }

    pub fn finish(self) -> Result<()> {
        ensure!(
            self.failed.is_empty(),
            "these failed: {}",
            self.failed.join(", ")
        );
        Ok(())
    }
}

pub fn lint() -> Result<()> {
    setup::linters()?;
    let mut steps = Steps::default();
    steps.run("rustfmt", || cargo(&["fmt", "--all", "--check"]).run());
    steps.run("clippy", || {
        cargo(&[
            "clippy",
            "--workspace",
            "--all-targets",
            "--",
            "-D",
            "warnings",
        ])
        .run()
    });
    steps.run("shellcheck", || {
        in_repository("shellcheck")
            .args(scripts(&["sh", "bash"], "sh")?)
            .run()
    });
    steps.run("ruff and mypy", lint_python);
    steps.finish()
}

fn lint_python() -> Result<()> {
    let files = scripts(&["python3"], "py")?;
    let tool = |arguments: &[&str], files: &[String]| {
        if files.is_empty() {
            return Ok(());
        }
        let mut python = in_repository("python3");
        python.env("PYTHONPATH", setup::python_packages("linters", LINTERS)?);
        python.arg("-m").args(arguments).args(files).run()
    };
    tool(&["ruff", "check", "--no-cache"], &files)?;
    tool(&["ruff", "format", "--no-cache", "--check"], &files)?;
    let is_test = |path: &String| Path::new(path).iter().any(|part| part == "tests");
    let typed: Vec<_> = files.into_iter().filter(|path| !is_test(path)).collect();
    tool(&["mypy", "--strict", "--cache-dir=target/mypy"], &typed)
}

/// The repository's files that have the extension, or whose first line names an interpreter.
fn scripts(interpreters: &[&str], extension: &str) -> Result<Vec<String>> {
    let mut git = in_repository("git");
    let listing = git
        .args([
            "ls-files",
            "-z",
            "--cached",
            "--others",
            "--exclude-standard",
        ])
        .read()?;
    let is_script = |path: &&str| {
        let Ok(text) = fs::read_to_string(repository().join(path)) else {
            return false;
        };
        let shebang = text.lines().next().and_then(|line| line.strip_prefix("#!"));
        let interpreter = shebang.and_then(|line| line.rsplit(['/', ' ']).next());
        interpreter.is_some_and(|name| interpreters.contains(&name))
            || Path::new(path)
                .extension()
                .is_some_and(|each| each == extension)
    };
    Ok(listing
        .split_terminator('\0')
        .filter(is_script)
        .map(str::to_owned)
        .collect())
}

fn in_repository(program: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(repository());
    command
}

pub fn test(full: bool) -> Result<()> {
    setup::tests(full)?;
    dist::refresh()?;
    let mut steps = Steps::default();
    steps.run("cargo test", || {
        let mut command = cargo(&["test", "--workspace", "--no-fail-fast"]);
        command
            .args(if full {
                &["--", "--include-ignored"][..]
            } else {
                &[]
            })
            .run()
    });
    for (name, vm) in [("samples", false), ("samples in a guest", true)] {
        steps.run(name, || {
            crate::samples::report(&SampleArgs::for_tests(vm, !full))
        });
    }
    steps.run("samples over TCP", || {
        crate::samples::report(&SampleArgs::for_tests(false, true).over_tcp())
    });
    steps.run("the coverage page", crate::coverage::check);
    steps.run("rehearsal of the GPU kit", gpu_kit::rehearse);
    steps.finish()
}

pub fn demo() -> Result<()> {
    setup::base()?;
    dist::refresh()?;
    let guest = Runner::with_gpus(Place::Guest, Vec::new())?;
    for name in DEMONSTRATED {
        let sample = samples::find(name)?;
        println!("\n== {name} in a QEMU guest");
        let outcome = guest.run(&sample.job(&sample.build(Compiler::Margay)?))?;
        print!("{}{}", outcome.stdout, outcome.stderr);
        let (verdict, reason) = sample.judge(&outcome);
        ensure!(verdict.is_pass(), "{name} failed: {reason}");
    }
    println!("\nTo run a program of your own: target/dist/bin/margay run --vm -- PROGRAM");
    Ok(())
}
