//! A cache of the headers that every CUDA file begins with, in clang's precompiled form.
//!
//! Parsing them takes most of the time of each pass over a small file.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use crate::toolchain::cache_dir;

pub const PRELUDE: &str = include_str!("../include/prelude.h");

/// Each set of flags has its own header, of about 10 MB. The least recently used make room.
const MAX_ENTRIES: usize = 48;

/// Paths that change when the compiler or the system's headers are upgraded.
const SYSTEM_PATHS: [&str; 2] = ["/usr/include", "/var/lib/dpkg/status"];

/// Beginnings of flags that bring in files of the user's, whose changes the cache would miss.
const USER_FILES: [&str; 4] = ["-I", "-i", "--include", "@"];

/// The header for `pass`, a command that lacks only its source and output. `None` if it cannot be
/// made; the pass then parses the headers itself, and reports what is wrong with them.
pub fn header_for(pass: &Command, sdk: &Path) -> Option<PathBuf> {
    let mut flags = pass.get_args().map(|flag| flag.to_string_lossy());
    if flags.any(|flag| USER_FILES.iter().any(|start| flag.starts_with(start))) {
        return None;
    }
    let mut hasher = DefaultHasher::new();
    (PRELUDE, pass.get_args().collect::<Vec<_>>()).hash(&mut hasher);
    let paths = SYSTEM_PATHS.map(PathBuf::from).into_iter();
    for path in paths.chain([sdk.join("include")]) {
        modified(&path).hash(&mut hasher);
    }
    let cache = cache_dir().join("precompiled");
    let entry = cache.join(format!("{:016x}", hasher.finish()));
    fs::create_dir_all(&entry).ok()?;

    // Parallel builds wait here for the one that makes the header.
    let lock = File::open(&entry).ok()?;
    lock.lock().ok()?;
    let header = entry.join("prelude.pch");
    if !header.exists() {
        precompile(pass, &entry, &header).ok()?;
        prune(&cache).ok()?;
    }
    lock.set_modified(SystemTime::now()).ok()?;
    Some(header)
}

fn precompile(pass: &Command, entry: &Path, header: &Path) -> io::Result<()> {
    let (prelude, empty) = (entry.join("prelude.h"), entry.join("empty.cu"));
    fs::write(&prelude, PRELUDE)?;
    fs::write(&empty, "")?;
    let mut command = Command::new(pass.get_program());
    command.args(pass.get_args()).arg("-include").arg(prelude);
    command.args([
        "-fsyntax-only",
        "-Xclang",
        "-emit-pch",
        "-Xclang",
        "-o",
        "-Xclang",
    ]);
    command.arg(header).arg(empty).stderr(Stdio::null());
    if command.status()?.success() {
        Ok(())
    } else {
        Err(io::ErrorKind::InvalidInput.into())
    }
}

fn prune(cache: &Path) -> io::Result<()> {
    let mut entries: Vec<_> = fs::read_dir(cache)?
        .flatten()
        .map(|entry| entry.path())
        .collect();
    entries.sort_by_cached_key(|entry| modified(entry));
    let mut oldest = entries.iter().rev().skip(MAX_ENTRIES);
    oldest.try_for_each(fs::remove_dir_all)
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}
