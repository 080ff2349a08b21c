//! Building for an older glibc than this machine's.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use margay_tests::{glibc, repository};

/// Makes the `cc` that `command` finds one that builds for [`glibc::FLOOR`], if that is installed.
///
/// Naming a linker to cargo would do as well, but it would then share nothing with other builds.
pub fn target(command: &mut Command) -> &mut Command {
    if !glibc::sysroot().exists() {
        return command;
    }
    let mut path = repository().join("packaging/old-glibc").into_os_string();
    path.push(":");
    path.push(env::var_os("PATH").unwrap_or_default());
    command.env("PATH", path);
    command.env("MARGAY_SYSROOT", glibc::sysroot())
}

/// Has cargo link `built` again if another build linked it for this machine's glibc, since cargo
/// cannot tell. It lies in `deps` too, under another name.
pub fn discard_if_too_new(built: &Path) -> Result<()> {
    let Ok(file) = fs::metadata(built) else {
        return Ok(());
    };
    if !glibc::sysroot().exists() || glibc::needed_by(built)? <= glibc::FLOOR {
        return Ok(());
    }
    for entry in fs::read_dir(built.with_file_name("deps"))? {
        let entry = entry?;
        if entry.metadata()?.ino() == file.ino() {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(fs::remove_file(built)?)
}
