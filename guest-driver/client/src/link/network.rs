//! The link of a guest without the module: a socket to `margay connect`, which carries the channel
//! over the network. So TLS and verbs stay out of the program.

use std::ffi::{CStr, OsStr};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use margay_abi::Status;
use margay_control::Socket;

use super::Unreachable;

/// Starts a `margay connect`, which lives until the socket closes.
pub fn connect() -> Result<Socket, Unreachable> {
    // SAFETY: `getauxval` takes any number.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return Err(Unreachable {
            status: Status::NOT_PERMITTED,
            reason: "a setuid program does not start helpers by its caller's settings: run it \
                     without that privilege, or in a VM with the margay module"
                .to_owned(),
        });
    }
    let program = installed_program().unwrap_or_else(|| "margay".into());
    start(&program).map_err(|error| Unreachable {
        status: Status::SYSTEM_NOT_READY,
        reason: format!(
            "cannot run {program:?} ({error}), which reaches GPUs over the network: install it \
             with these libraries, or put it on the PATH"
        ),
    })
}

fn start(program: &Path) -> io::Result<Socket> {
    let (ours, theirs) = Socket::pair()?;
    let mut starter = Command::new(program)
        .arg("connect")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .env_remove("LD_AUDIT")
        .env_remove("LD_PRELOAD")
        .spawn()?;
    // It forks and exits at once, so the program is left with no child that it does not know of.
    match starter.wait() {
        Ok(status) if !status.success() => Err(io::Error::other(status.to_string())),
        // A program that reaps every child may have been quicker.
        _ => Ok(ours),
    }
}

/// `bin/margay` of the installation whose `lib/margay` holds this library.
fn installed_program() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `dladdr` fills `info` in, with a name that lasts as long as this library.
    let library = unsafe {
        if libc::dladdr(installed_program as *const _, info.as_mut_ptr()) == 0 {
            return None;
        }
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    let library = std::fs::canonicalize(OsStr::from_bytes(library.to_bytes())).ok()?;
    Some(library.ancestors().nth(3)?.join("bin/margay")).filter(|program| program.exists())
}
