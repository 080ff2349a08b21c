//! What can go wrong with a guest.

use std::io;
use std::path::PathBuf;

/// Why a guest could not boot or run a job.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The kernel or the initramfs is missing.
    #[error(
        "no guest kernel and initramfs in {0:?}: `cargo xtask dist` builds them in a checkout, and --kernel takes such a folder"
    )]
    NoImage(PathBuf),
    /// QEMU could not be executed.
    #[error("cannot run {0:?} ({1}): install qemu-system-x86, or name another in MARGAY_QEMU")]
    NoQemu(PathBuf, io::Error),
    /// QEMU exited, or the guest crashed.
    #[error("the guest stopped early; the last words of QEMU and the guest's console:\n{0}")]
    Stopped(String),
    /// The agent never spoke.
    #[error("the guest did not boot in time; the last words of QEMU and its console:\n{0}")]
    BootTimeout(String),
    /// A signal came before the guest was up.
    #[error("interrupted by signal {0}")]
    Interrupted(i32),
    /// A system call failed.
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

/// Names the step at which a system call failed.
pub(crate) trait Step<T> {
    fn step(self, doing: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, doing: &'static str) -> Result<T, Error> {
        self.map_err(|error| Error::System(doing, error.into()))
    }
}
