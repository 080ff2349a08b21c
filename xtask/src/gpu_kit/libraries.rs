//! The kit's samples that need NVIDIA's other libraries, or a real GPU.
//!
//! Those libraries are too large to carry, so the samples use the machine's, which are CUDA 13's.
//! Many compile only with CUDA 12's headers. So nvcc 12.9 builds them, and links them to 13's sonames.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::Result;
use margay_library_table::LIBRARIES;
use margay_tests::samples::{self, Sample};
use margay_tests::{Compiler, Dist, cache};
use tempfile::TempDir;

use super::Kit;
use crate::samples::in_parallel;

/// It has no kernel of its own, so nvcc's build runs on the CPU device.
const REHEARSED: &str = "simpleCUBLAS";

impl Kit {
    /// Adds the samples, and returns their lines for a list.
    pub(super) fn add_library_samples(&self) -> Result<Vec<String>> {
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
        self.add_builds("libraries", &wanted, builds)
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
    // Makefiles that ask for a static library get the shared one, as in a relinked program.
    for name in ["cublas", "cublasLt", "curand", "cusparse"] {
        let link = folder.path().join(format!("lib{name}_static.so"));
        symlink(format!("lib{name}.so"), link)?;
    }
    Ok(folder)
}
