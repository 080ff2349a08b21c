//! Building the programs that use far memory.

use std::path::{Path, PathBuf};

use crate::{Program, Result, repository};

/// The folder of `margay_far.h`'s crate.
pub fn folder() -> PathBuf {
    repository().join("guest-driver/far")
}

/// Builds a program that includes `margay_far.h`.
pub fn build(source: impl AsRef<Path>) -> Result<PathBuf> {
    let include = format!("-I{}", folder().join("include").display());
    let flags = [&*include, "-O2", "-std=c++17", "-cudart", "shared"];
    Program::new(source).flags(flags).build()
}
