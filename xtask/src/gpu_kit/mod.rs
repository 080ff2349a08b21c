//! `cargo xtask gpu-kit`: one folder that tries Margay on a machine with a GPU and no network.
//!
//! The kit holds NVIDIA's samples and runtime, so it is for carrying there, not for publishing.

mod libraries;
mod samples;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use margay_tests::{Dist, Program, cache, programs_dir, repository};

use crate::process::{Run, cargo};
use crate::samples::in_parallel;
use crate::{dist, setup};

const MAX_KIT_BYTES: u64 = 58 << 20;

/// A rehearsal tries the kit's script, not the product, so it takes this many of each kind of test.
const REHEARSED: usize = 3;

pub fn run(rehearse_it: bool) -> Result<()> {
    setup::tests(!rehearse_it)?;
    dist::refresh()?;
    if rehearse_it {
        return rehearse();
    }
    let kit = Kit::assemble("target/gpu-kit", false)?;
    println!(
        "Copy {} to the GPU's machine, and start `run` in it.",
        kit.root.display()
    );
    Ok(())
}

/// Assembles a kit with a few of each kind of test, and runs it on the CPU device.
pub fn rehearse() -> Result<()> {
    let kit = Kit::assemble("target/gpu-kit-rehearsal", true)?;
    let toolkit = cache::toolkit_dir(13).join("bin");
    let path = std::env::var("PATH").unwrap_or_default();
    let mut script = Command::new(kit.root.join("run"));
    script.env("PATH", format!("{}:{path}", toolkit.display()));
    script.env_remove("LD_LIBRARY_PATH");
    script.arg("--rehearse").current_dir(&kit.root).run()
}

/// Runs only the kit's PyTorch section, on the CPU backend of the PyTorch in `packages`.
pub fn rehearse_pytorch(packages: &Path) -> Result<()> {
    let kit = Kit::begin("target/gpu-kit-pytorch", true)?;
    symlink(Dist::find()?.root(), kit.root.join("dist"))?;
    let mut script = Command::new(kit.root.join("run"));
    script
        .env("PYTHONPATH", packages)
        .env_remove("LD_LIBRARY_PATH");
    script
        .args(["--rehearse", "pytorch"])
        .current_dir(&kit.root)
        .run()
}

struct Kit {
    root: PathBuf,
    rehearsal: bool,
}

impl Kit {
    /// A kit that has only its scripts.
    fn begin(folder: &str, rehearsal: bool) -> Result<Self> {
        let root = repository().join(folder);
        if root.exists() {
            fs::remove_dir_all(&root)?;
        }
        let kit = Self { root, rehearsal };
        for script in ["run", "workloads.py"] {
            kit.add(&repository().join("tests/gpu-kit").join(script), script)?;
        }
        let mut git = Command::new("git");
        let revision = git
            .args(["describe", "--always", "--dirty"])
            .current_dir(repository())
            .read();
        fs::write(
            kit.root.join("revision"),
            revision.unwrap_or("an unknown revision".into()),
        )?;
        Ok(kit)
    }

    fn assemble(folder: &str, rehearsal: bool) -> Result<Self> {
        let kit = Self::begin(folder, rehearsal)?;
        kit.add_dist()?;
        kit.add_programs()?;
        kit.add_ptx_tests()?;
        kit.add_samples()?;
        kit.compress()?;

        let size = size_of_tree(&kit.root)?;
        eprintln!("The kit has {:.1} MiB", size as f64 / f64::from(1 << 20));
        ensure!(
            size < MAX_KIT_BYTES,
            "that is over its limit of {} MiB",
            MAX_KIT_BYTES >> 20
        );
        Ok(kit)
    }

    /// How many of each kind of test to take.
    fn quota(&self) -> usize {
        if self.rehearsal {
            REHEARSED
        } else {
            usize::MAX
        }
    }

    /// Copies a file or a folder into the kit.
    fn add(&self, from: &Path, to: impl AsRef<Path>) -> Result<PathBuf> {
        let to = self.root.join(to);
        fs::create_dir_all(to.parent().context("the kit has no folder")?)?;
        Command::new("cp").arg("-rHT").arg(from).arg(&to).run()?;
        Ok(to)
    }

    fn add_program(&self, from: &Path, to: impl AsRef<Path>) -> Result<()> {
        Command::new("strip").arg(self.add(from, to)?).run()
    }

    fn add_dist(&self) -> Result<()> {
        let dist = self.add(Dist::find()?.root(), "dist")?;
        for folder in ["lib/margay", "lib/margay/cuda13"] {
            fs::remove_file(dist.join(folder).join("libcudart_static.a"))?;
        }
        let programs = [
            "bin/margay",
            "lib/margay/libcuda.so.1",
            "lib/margay/cpu/libcuda.so.1",
        ];
        Command::new("strip")
            .args(programs)
            .current_dir(&dist)
            .run()?;
        let mut bundle = Command::new(repository().join("vm/image/bundle"));
        bundle.arg(dist.join("lib/margay/guest")).run()
    }

    fn add_programs(&self) -> Result<()> {
        let sources = self.add(&programs_dir(), "sources")?;
        let mut programs = Vec::new();
        for probe in Program::all_in("probes")? {
            programs.push((Path::new("probes").join(probe.name()), probe));
        }
        for folder in Program::SELF_CHECKING {
            let mut all = Program::all_in(folder)?.into_iter();
            for program in all.by_ref().take(self.quota()) {
                programs.push((
                    Path::new("programs").join(folder).join(program.name()),
                    program,
                ));
            }
            for left_out in all {
                fs::remove_file(sources.join(left_out.source().strip_prefix(programs_dir())?))?;
            }
        }
        let builds = in_parallel(&programs, |(_, program)| program.build());
        for ((path, _), built) in programs.iter().zip(builds) {
            let built = built?;
            self.add_program(&built, path)?;
            // nvcc builds the runtime's programs again there, and needs their generated headers.
            for file in fs::read_dir(built.with_file_name(""))? {
                let file = file?;
                if path.starts_with("programs/runtime")
                    && file.path().extension() == Some("h".as_ref())
                {
                    fs::copy(file.path(), sources.join("runtime").join(file.file_name()))?;
                }
            }
        }
        Ok(())
    }

    /// Packs all that is not compressed already, but for the script and the `tar` that it uses.
    fn compress(&self) -> Result<()> {
        // The samples have much in common, which only a large dictionary finds.
        let (archive, parts) = ("parts.tar.xz", ["dist", "samples"]);
        let mut tar = Command::new("tar");
        tar.args([
            "--sort=name",
            "--exclude=dist/lib/margay/guest",
            "-cJf",
            archive,
        ]);
        tar.env("XZ_OPT", "--lzma2=preset=1,dict=32MiB");
        tar.args(parts).current_dir(&self.root).run()?;
        let mut find = Command::new("find");
        find.args(parts)
            .args(["!", "-type", "d", "!", "-path", "*/guest/*", "-delete"]);
        find.current_dir(&self.root).run()
    }

    fn add_ptx_tests(&self) -> Result<()> {
        const RUNNER: &str = "margay-ptx-filetests";
        // The tests have built it with this profile already.
        cargo(&["build", "--workspace", "--bin", RUNNER]).run()?;
        self.add_program(&dist::target_dir().join("debug").join(RUNNER), "ptx/run")?;
        let cases = fs::read_dir(repository().join("cpu-device/machine/filetests/cases"))?;
        for case in cases.take(self.quota()) {
            let case = case?;
            self.add(&case.path(), Path::new("ptx/files").join(case.file_name()))?;
        }
        Ok(())
    }
}

fn size_of_tree(path: &Path) -> Result<u64> {
    let metadata = fs::symlink_metadata(path)?;
    if !metadata.is_dir() {
        return Ok(metadata.len());
    }
    fs::read_dir(path)?
        .map(|entry| size_of_tree(&entry?.path()))
        .sum()
}
