//! The kit's samples that need NVIDIA's other libraries, or a real GPU.
//!
//! Those libraries are too large to carry, so the samples use the machine's, which are CUDA 13's.
//! Many compile only with CUDA 12's headers. So nvcc 12.9 builds them, and links them to 13's sonames.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use margay_library_table::LIBRARIES;
use margay_tests::samples::{self, Sample};
use margay_tests::{Compiler, Dist, cache};
use tempfile::TempDir;

use super::{Kit, prune_sample, size_of_tree};
use crate::process::Run;
use crate::samples::in_parallel;

/// It has no kernel of its own, so nvcc's build runs on the CPU device.
const REHEARSED: &str = "simpleCUBLAS";

/// The matrices of cuSOLVER's samples make them larger than others may be.
const MAX_SAMPLE_BYTES: u64 = 3 << 20;

impl Kit {
    /// Adds the samples, and the list `with-libraries`, which also says why any is left out.
    pub(super) fn add_library_samples(&self) -> Result<()> {
        let is_wanted = |sample: &Sample| match self.rehearsal {
            true => sample.name == REHEARSED,
            false => matches!(sample.group, "library" | "gpu-only"),
        };
        let wanted: Vec<_> = samples::all().filter(is_wanted).collect();
        let links = link_folder()?;
        let toolkit = cache::toolkit_dir(12).join("targets/x86_64-linux");
        let first = format!("-L{0} -I{0}", links.path().display());
        let variables = [
            ("NVCC_PREPEND_FLAGS", first.as_ref()),
            ("CUDA_PATH", toolkit.as_os_str()),
        ];
        let builds = in_parallel(&wanted, |sample| {
            sample.build_variant(Compiler::Nvcc(12), "-for-13", &variables)
        });

        let mut list = String::new();
        for (sample, built) in wanted.iter().zip(builds) {
            let absence = match built {
                Ok(built) => self.add_library_sample(sample, &built)?,
                Err(error) if sample.name == REHEARSED => return Err(error.into()),
                Err(error) => format!("it does not build: {}", first_complaint(&error.to_string())),
            };
            if !absence.is_empty() {
                eprintln!("{} is left out: {absence}", sample.name);
            }
            let text = sample.text_when_right().unwrap_or_default();
            list += &format!("{}|{text}|{}|{absence}\n", sample.name, sample.options);
        }
        ensure!(
            !list.is_empty(),
            "tests/samples.tsv lists none of these samples"
        );
        Ok(fs::write(self.root.join("samples/with-libraries"), list)?)
    }

    /// Returns why the sample is left out, or nothing.
    fn add_library_sample(&self, sample: &Sample, built: &Path) -> Result<String> {
        let folder = self.add(built, format!("samples/libraries/{}", sample.name))?;
        // These compile their kernels' sources as they run.
        let kept: &[_] = if sample.name.ends_with("_nvrtc") {
            &[".cu", ".cuh", ".h"]
        } else {
            &[]
        };
        prune_sample(&folder, kept)?;
        Command::new("strip").arg(folder.join(sample.name)).run()?;
        if size_of_tree(&folder)? <= MAX_SAMPLE_BYTES {
            return Ok(String::new());
        }
        fs::remove_dir_all(folder)?;
        Ok("there is no room for it".to_owned())
    }
}

/// A folder in which the linker finds CUDA 13's libraries, and the compiler NVRTC's header.
fn link_folder() -> Result<TempDir> {
    let (folder, ours, nvrtc) = (
        TempDir::new()?,
        Dist::find()?.libraries(),
        cache::nvrtc_dir(),
    );
    let maths = LIBRARIES
        .iter()
        .map(|library| ours.join(library.sonames[0]));
    let others: [PathBuf; 2] = [
        nvrtc.join("lib/libnvrtc.so.13"),
        nvrtc.join("include/nvrtc.h"),
    ];
    for file in maths.chain(others) {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        let name = name.trim_end_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
        symlink(&file, folder.path().join(name))?;
    }
    Ok(folder)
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
