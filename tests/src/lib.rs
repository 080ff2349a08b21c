//! The harness of the whole-system tests.
//!
//! It finds the [`Dist`] that `cargo xtask dist` laid out, builds a [`Program`] with `margay cc`
//! or nvcc, and has a [`Runner`] run it as a [`Job`] in some [`Place`]. [`trial`] makes a test of
//! that which can also end as skipped.

pub mod cache;
pub mod debian;
mod dist;
mod error;
pub mod etcd;
pub mod far;
pub mod glibc;
mod job;
mod program;
mod remote;
mod runner;
pub mod samples;
mod shell;
pub mod soft_roce;
pub mod stress;

use std::process::ExitCode;

pub use dist::{Dist, repository};
pub use error::{Error, OnFile, Result};
pub use job::{Ending, Job, Outcome};
pub use libtest_mimic::Trial;
use libtest_mimic::{Arguments, Completion};
pub use program::{Compiler, Program, programs_dir};
pub use remote::RemoteNode;
pub use runner::{Place, Runner};
pub use shell::quote;

/// A test that passes, fails, or by [`Error::Skipped`] is reported as ignored with its reason.
pub fn trial(name: impl Into<String>, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::ignorable_test(name, || match test() {
        Ok(()) => Ok(Completion::Completed),
        Err(Error::Skipped(reason)) => Ok(Completion::ignored_with(reason)),
        Err(error) => Err(error.into()),
    })
}

/// The `main` of a test file that has `harness = false`.
pub fn run_trials(trials: Vec<Trial>) -> ExitCode {
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
