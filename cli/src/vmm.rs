//! The VMMs that are installed here, and their versions.

use std::ffi::OsString;
use std::process::Command;
use std::str::FromStr;
use std::{env, fmt};

/// A release's first two numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut numbers = text.trim_start_matches('v').split(['.', '-']);
        let mut next = || numbers.next()?.parse().ok();
        let (major, minor) = next().zip(next()).ok_or("write a version like 7.2")?;
        Ok(Self(major, minor))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A program that runs VMs.
#[derive(Clone, Copy, Debug)]
pub struct Vmm {
    pub name: &'static str,
    /// The oldest that is tested.
    pub oldest: Version,
    /// What names another program than the usual.
    variable: Option<&'static str>,
    programs: &'static [&'static str],
}

pub const QEMU: Vmm = Vmm {
    name: "QEMU",
    oldest: Version(7, 2),
    variable: Some("MARGAY_QEMU"),
    programs: &["qemu-system-x86_64", "/usr/libexec/qemu-kvm"],
};

pub const CLOUD_HYPERVISOR: Vmm = Vmm {
    name: "cloud-hypervisor",
    oldest: Version(53, 0),
    variable: None,
    programs: &["cloud-hypervisor"],
};

impl Vmm {
    /// The version of the one that is installed, if any is.
    pub fn installed(&self) -> Option<Version> {
        match self.variable.and_then(env::var_os) {
            Some(program) => version_of(program),
            None => self.programs.iter().map(Into::into).find_map(version_of),
        }
    }
}

fn version_of(program: OsString) -> Option<Version> {
    let output = Command::new(program).arg("--version").output().ok()?;
    let text = String::from_utf8(output.stdout).ok()?;
    text.split_whitespace().find_map(|word| word.parse().ok())
}
