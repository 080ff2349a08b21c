//! The kit's archive of samples, and the lists in it that the script follows.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use margay_tests::samples::{self, BASIC, Sample};
use margay_tests::{Compiler, cache};

use super::{Kit, size_of_tree};
use crate::process::Run;
use crate::samples::build_all;

/// A sample whose program and data come to more is left out.
const MAX_SAMPLE_BYTES: u64 = 12 << 20;

/// How many of the basic samples have no kernel, so that nvcc's builds run on the CPU device.
const WITHOUT_KERNELS: usize = 2;

/// Endings of the files in a sample's folder that running it does not need.
const NOT_NEEDED: [&str; 11] = [
    ".a", ".c", ".cpp", ".doc", ".docx", ".flo", ".md", ".o", ".pdf", ".xml", "Makefile",
];
/// These too, unless it compiles its kernels as it runs.
const KERNEL_SOURCES: [&str; 3] = [".cu", ".cuh", ".h"];

impl Kit {
    pub(super) fn add_samples(&self) -> Result<()> {
        let basic = BASIC.iter().take(self.quota());
        let basic: Vec<_> = (basic.map(|name| samples::find(name))).collect::<Result<_, _>>()?;
        let is_other = |sample: &Sample| sample.group == "core" && !BASIC.contains(&sample.name);
        let core: Vec<_> = match self.rehearsal {
            true => basic[..WITHOUT_KERNELS].to_vec(),
            false => (basic.iter().cloned().chain(samples::all().filter(is_other))).collect(),
        };

        // With nvcc these would have NVIDIA's runtime built in.
        let (relinked, core): (Vec<_>, _) = core.into_iter().partition(links_runtime_statically);
        let for_clang = [basic, relinked].concat();
        let builds = build_all(&for_clang, Compiler::Margay);
        let by_clang = self.add_builds("clang", &for_clang, builds)?;
        let (by_nvcc, with_libraries) = match Compiler::Nvcc(12).command_line() {
            Ok(_) => {
                let runtime = cache::toolkit_dir(12).join("lib/libcudart.so.12");
                self.add(&runtime, "nvidia/libcudart.so.12")?;
                let builds = build_all(&core, Compiler::Nvcc(12));
                let by_nvcc = self.add_builds("nvcc", &core, builds)?;
                (by_nvcc, self.add_library_samples()?)
            }
            Err(error) if self.rehearsal => {
                let absent = vec![format!("nvcc/all|||{error}\n")];
                (absent.clone(), absent)
            }
            Err(error) => return Err(error.into()),
        };
        let vector_add = &by_clang[WITHOUT_KERNELS..][..1];
        let booted = if self.rehearsal { 0 } else { BASIC.len() };
        let in_guest = [vector_add, &by_nvcc[..booted]].concat();
        for (name, lines) in [
            ("by-clang", by_clang),
            ("by-nvcc", by_nvcc),
            ("with-libraries", with_libraries),
            ("in-guest", in_guest),
        ] {
            fs::write(self.root.join("samples").join(name), lines.concat())?;
        }
        Ok(())
    }

    /// Adds the samples to `folder`, and returns a list's lines, which say why any is left out.
    pub(super) fn add_builds(
        &self,
        folder: &str,
        samples: &[Sample],
        builds: Vec<margay_tests::Result<PathBuf>>,
    ) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for (sample, built) in samples.iter().zip(builds) {
            let path = format!("{folder}/{}", sample.name);
            let absence = match built {
                Ok(built) => self.add_sample(sample, &built, &path)?.to_owned(),
                Err(error) if self.rehearsal || BASIC.contains(&sample.name) => {
                    return Err(error.into());
                }
                Err(error) => format!("it does not build: {}", first_complaint(&error.to_string())),
            };
            if !absence.is_empty() {
                eprintln!("{} is left out: {absence}", sample.name);
            }
            let text = sample.text_when_right().unwrap_or_default();
            lines.push(format!("{path}|{text}|{}|{absence}\n", sample.options));
        }
        Ok(lines)
    }

    /// Returns why the sample is left out, or nothing.
    fn add_sample(&self, sample: &Sample, built: &Path, path: &str) -> Result<&'static str> {
        let folder = self.add(built, format!("samples/{path}"))?;
        prune(&folder, sample.name.ends_with("_nvrtc"))?;
        Command::new("strip").arg(folder.join(sample.name)).run()?;
        if size_of_tree(&folder)? <= MAX_SAMPLE_BYTES {
            return Ok("");
        }
        fs::remove_dir_all(folder)?;
        Ok("its data is too large to carry")
    }
}

fn links_runtime_statically(sample: &Sample) -> bool {
    let folder = cache::samples_dir().join("Samples").join(sample.path);
    fs::read_to_string(folder.join("Makefile")).is_ok_and(|text| text.contains("-lcudart_static"))
}

/// Removes what running a sample does not need.
fn prune(folder: &Path, keeps_kernels: bool) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_among = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
        if name == "doc" || name == ".vscode" {
            fs::remove_dir_all(&path)?;
        } else if is_among(&NOT_NEEDED) || (!keeps_kernels && is_among(&KERNEL_SOURCES)) {
            fs::remove_file(&path)?;
        }
    }
    Ok(())
}

fn first_complaint(output: &str) -> &str {
    let is_complaint = |line: &&str| {
        ["error", "cannot find", "undefined", "WARNING"]
            .iter()
            .any(|word| line.contains(word))
    };
    let line = output
        .lines()
        .find(is_complaint)
        .unwrap_or("see `make` in its folder");
    line.rsplit_once("error: ")
        .map_or(line, |(_, what)| what)
        .trim()
}
