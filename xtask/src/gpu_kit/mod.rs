//! `cargo xtask gpu-kit`: one folder that tries Margay on a machine with a GPU and no network.
//!
//! The kit holds NVIDIA's samples and runtime, so it is for carrying there, not for publishing.

mod libraries;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use margay_tests::samples::{self, BASIC, Sample};
use margay_tests::{Compiler, Dist, Program, cache, programs_dir, repository};

use crate::process::{Run, cargo};
use crate::samples::{build_all, in_parallel};
use crate::{dist, setup};

const MAX_KIT_BYTES: u64 = 60 << 20;
const ROOM_FOR_LISTS: u64 = 64 << 10;
/// A sample whose program and data come to more is left out.
const MAX_SAMPLE_BYTES: u64 = 1 << 20;

/// How many of the basic samples have no kernel, so that nvcc's builds run on the CPU device.
const WITHOUT_KERNELS: usize = 2;
/// A rehearsal tries the kit's script, not the product, so it takes this many of each kind of test.
const REHEARSED: usize = 3;

/// Endings of the files in a sample's folder that running it does not need.
const NOT_NEEDED: [&str; 13] = [
    ".a", ".c", ".cpp", ".cu", ".cuh", ".doc", ".docx", ".h", ".md", ".o", ".pdf", ".xml",
    "Makefile",
];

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

    fn add_samples(&self) -> Result<()> {
        let first = BASIC
            .iter()
            .take(self.quota())
            .map(|name| samples::find(name));
        let first = first.collect::<Result<Vec<_>, _>>()?;
        let is_other = |sample: &Sample| sample.group == "core" && !BASIC.contains(&sample.name);
        let others = samples::all().filter(|sample| !self.rehearsal && is_other(sample));
        let all: Vec<_> = first.iter().cloned().chain(others).collect();

        let by_clang = self.add_samples_by(Compiler::Margay, "clang", &first)?;
        let by_nvcc = match Compiler::Nvcc(12).command_line() {
            Ok(_) => {
                let runtime = cache::toolkit_dir(12).join("lib/libcudart.so.12");
                self.add(&runtime, "nvidia/libcudart.so.12")?;
                self.add_library_samples()?;
                self.add_samples_by(Compiler::Nvcc(12), "nvcc", &all)?
            }
            Err(error) if self.rehearsal => {
                eprintln!("The samples built by nvcc are {error}");
                Vec::new()
            }
            Err(error) => return Err(error.into()),
        };
        let vector_add = &by_clang[WITHOUT_KERNELS..][..1];
        let booted = if self.rehearsal { 0 } else { BASIC.len() };
        let in_guest = [vector_add, &by_nvcc[..booted]].concat();
        for (name, lines) in [
            ("by-clang", by_clang),
            ("by-nvcc", by_nvcc),
            ("in-guest", in_guest),
        ] {
            fs::write(self.root.join("samples").join(name), lines.concat())?;
        }
        Ok(())
    }

    /// Adds those of the samples that build and are small, and returns their lines for a list.
    fn add_samples_by(
        &self,
        compiler: Compiler,
        name: &str,
        samples: &[Sample],
    ) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for (sample, built) in samples.iter().zip(build_all(samples, compiler)) {
            if built.is_err() && !BASIC.contains(&sample.name) {
                eprintln!("{} is left out: it does not build", sample.name);
                continue;
            }
            let path = format!("{name}/{}", sample.name);
            let folder = self.add(&built?, format!("samples/{path}"))?;
            prune_sample(&folder, &[])?;
            Command::new("strip").arg(folder.join(sample.name)).run()?;
            let is_full = size_of_tree(&self.root)? + ROOM_FOR_LISTS > MAX_KIT_BYTES;
            if is_full || size_of_tree(&folder)? > MAX_SAMPLE_BYTES {
                ensure!(!BASIC.contains(&sample.name), "no room for {}", sample.name);
                eprintln!("{} is left out: there is no room for it", sample.name);
                fs::remove_dir_all(folder)?;
                continue;
            }
            let has_kernels = !BASIC[..WITHOUT_KERNELS].contains(&sample.name);
            let needs_gpu = compiler != Compiler::Margay && has_kernels;
            let text = sample.text_when_right().unwrap_or_default();
            lines.push(format!("{path}|{needs_gpu}|{text}|{}\n", sample.options));
        }
        Ok(lines)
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

/// Removes what running a sample does not need, but for files with the endings in `kept`.
fn prune_sample(folder: &Path, kept: &[&str]) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name == "doc" || name == ".vscode" {
            fs::remove_dir_all(&path)?;
        } else if NOT_NEEDED
            .iter()
            .any(|ending| name.ends_with(ending) && !kept.contains(ending))
        {
            fs::remove_file(&path)?;
        }
    }
    Ok(())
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
