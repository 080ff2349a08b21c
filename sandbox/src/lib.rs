//! Confines a worker, so that a guest which takes it over gains little.
//!
//! A node describes what its workers need in a [`Policy`], and makes one [`Enclosure`] for each
//! tenant: the namespaces that CUDA IPC between its workers needs them to share. Each worker calls
//! [`enter`] before it reads anything from its client. That gives it a root with only the policy's
//! files, takes its privileges, and applies Landlock and seccomp.
//!
//! There is no PID namespace, because NVIDIA's driver accounts for memory by process id and the
//! node must be able to match those. Instead `/proc` holds only the worker, and no permitted system
//! call can name another process.

mod calls;
mod denial;
mod enclosure;
mod enter;
mod files;
mod identity;
mod libraries;
mod nvidia;
mod plan;
mod policy;
mod root;

use std::fmt::Display;

pub use enclosure::Enclosure;
pub use enter::enter;
pub use policy::{Policy, is_turned_off};

/// The step at which the sandbox could not be set up, and why.
#[derive(Debug, thiserror::Error)]
#[error(
    "the workers' sandbox cannot {step}: {cause}. It needs user namespaces, in which mounts are \
     allowed, and seccomp. If you trust every client, turn it off with --no-sandbox or \
     MARGAY_SANDBOX=off"
)]
pub struct Error {
    step: String,
    cause: String,
}

/// Names the step that a result belongs to.
trait Step<T> {
    fn step(self, step: impl Display) -> Result<T, Error>;
}

impl<T, E: Display> Step<T> for Result<T, E> {
    fn step(self, step: impl Display) -> Result<T, Error> {
        self.map_err(|cause| Error {
            step: step.to_string(),
            cause: cause.to_string(),
        })
    }
}

/// The outcome of a C function that returns -1 and sets `errno`.
fn checked<T: From<i8> + PartialEq>(returned: T) -> std::io::Result<T> {
    match returned == T::from(-1) {
        true => Err(std::io::Error::last_os_error()),
        false => Ok(returned),
    }
}
