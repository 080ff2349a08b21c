//! The libraries that a `margay` from `cargo install` carries, since cargo installs only programs.
//!
//! Such a program unpacks them into the cache, beside a copy of itself, and becomes that copy. So
//! all else sees an ordinary installation.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// A compressed archive of `lib`, or nothing.
const ARCHIVE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bundle.tar.gz"));

/// The file beside the copy, by which it knows itself.
const MARK: &str = ".unpacked";

/// Returns if this program has no libraries in it, or has them unpacked beside it.
pub fn hand_over() -> Result<()> {
    if ARCHIVE.is_empty() {
        return Ok(());
    }
    let program = env::current_exe()?;
    if program.with_file_name(MARK).exists() {
        return Ok(());
    }
    let file = fs::metadata(&program)?;
    let build = format!("{}.{}-{}", file.mtime(), file.mtime_nsec(), file.len());
    let home = margay_cc::cache_dir().join("installed").join(build);
    if !home.exists() {
        unpack(&program, &home).with_context(|| {
            format!("cannot unpack Margay's libraries into {home:?}; MARGAY_CACHE names the folder")
        })?;
    }
    let (copy, mut words) = (home.join("bin/margay"), env::args_os());
    let name = words.next().unwrap_or_default();
    let error = Command::new(&copy).arg0(name).args(words).exec();
    Err(error).with_context(|| format!("cannot run {copy:?}; delete {home:?}"))
}

fn unpack(program: &Path, home: &Path) -> Result<()> {
    let parent = home.parent().unwrap_or(home);
    fs::create_dir_all(parent)?;
    let fresh = tempfile::tempdir_in(parent)?;
    let mut tar = Command::new("tar");
    tar.args(["--no-same-owner", "-xzf", "-", "-C"]);
    tar.arg(fresh.path()).stdin(Stdio::piped());
    let mut tar = tar.spawn().context("cannot run tar")?;
    let fed = tar.stdin.take().map(|mut pipe| pipe.write_all(ARCHIVE));
    ensure!(tar.wait()?.success(), "tar failed");
    fed.transpose()?;

    let programs = fresh.path().join("bin");
    fs::create_dir(&programs)?;
    fs::copy(program, programs.join("margay"))?;
    fs::write(programs.join(MARK), "")?;
    match fs::rename(fresh.path(), home) {
        // Another run was quicker.
        Err(_) if home.exists() => Ok(()),
        outcome => Ok(outcome?),
    }
}
