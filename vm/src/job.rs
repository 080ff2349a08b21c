//! A program to run in a guest.

use std::ffi::OsString;

/// A program with its arguments and its whole environment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Job {
    /// The program, looked up in the job's `PATH`, and its arguments.
    pub command: Vec<OsString>,
    /// Names and values.
    pub environment: Vec<(OsString, OsString)>,
    /// Runs it as the guest's root instead of an unprivileged user.
    pub as_root: bool,
}

/// Who the guest's user must be to use the files of the host's user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct User {
    pub uid: u32,
    pub gid: u32,
    /// The files belong to root, so only `CAP_DAC_OVERRIDE` lets this user at them.
    pub overrides_permissions: bool,
}

/// A job with everything else that the agent needs to start it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub job: Job,
    pub user: User,
    pub directory: OsString,
    /// For stdout and stderr: whether the host's is a terminal, as the program's then should be.
    pub terminals: [bool; 2],
}
