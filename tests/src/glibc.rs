//! The oldest glibc that the distribution loads on.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Error, OnFile, Result, cache};

/// That of Debian 10 and RHEL 8, which manylinux wheels also ask for.
pub const FLOOR: Version = Version(2, 28);

/// A release of glibc.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u32, u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Where `cargo xtask dist` installs glibc [`FLOOR`], and in `lib` a libgcc that runs on it.
pub fn folder() -> PathBuf {
    cache::cache_dir().join("glibc")
}

/// That glibc's headers and libraries.
pub fn sysroot() -> PathBuf {
    folder().join("x86_64-conda-linux-gnu/sysroot")
}

/// The oldest glibc that has every symbol version which an ELF file asks for.
pub fn needed_by(file: &Path) -> Result<Version> {
    let mut readelf = Command::new("readelf");
    let output = readelf.arg("--version-info").arg(file).output();
    let output = output.on_file("readelf")?;
    if !output.status.success() {
        return Err(Error::Failed(format!("{file:?} is no ELF file")));
    }
    let listing = String::from_utf8_lossy(&output.stdout);
    let names = listing.split("Name: GLIBC_").skip(1);
    Ok(names.map(parse).max().unwrap_or_default())
}

/// The version that starts `text`. One that is no number, such as `PRIVATE`, fits no release.
fn parse(text: &str) -> Version {
    let mut numbers = text.split(['.', ' ']).map(str::parse);
    let mut next = || numbers.next().and_then(|number| number.ok());
    Version(next().unwrap_or(u32::MAX), next().unwrap_or_default())
}
