//! Where the dynamic loader would find a library, by ld.so(8), without loading anything.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const AUDITOR: &str = "libmargay-audit.so";
const SYSTEM_FOLDERS: [&str; 4] = [
    "/usr/lib/x86_64-linux-gnu",
    "/lib/x86_64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];

#[derive(Debug)]
pub struct Loader {
    /// The folder of Margay's audit library, if that is in force. Its libraries beat all others.
    audited: Option<PathBuf>,
    library_path: Vec<PathBuf>,
    cache: HashMap<String, PathBuf>,
}

impl Loader {
    /// As for a program that is started from here.
    pub fn current() -> Self {
        let paths = |name| Vec::from_iter(env::var_os(name).iter().flat_map(env::split_paths));
        let mut auditors = paths("LD_AUDIT").into_iter();
        let auditor = auditors.find(|path| path.ends_with(AUDITOR) && path.exists());
        Self {
            audited: auditor.and_then(|path| Some(path.parent()?.to_owned())),
            library_path: paths("LD_LIBRARY_PATH"),
            cache: read_cache(),
        }
    }

    /// As under `margay run`, with its libraries in `folder`.
    pub fn under_run(folder: &Path) -> Self {
        Self {
            audited: Some(folder.to_owned()),
            ..Self::current()
        }
    }

    pub fn is_audited(&self) -> bool {
        self.audited.is_some()
    }

    /// The file for `name`, as needed by an object with these `DT_RPATH` and `DT_RUNPATH` folders.
    pub fn find(&self, name: &str, rpath: &[PathBuf], runpath: &[PathBuf]) -> Option<PathBuf> {
        let replacement = (self.audited.iter()).map(|folder| folder.join(soname(name)));
        let folders = rpath.iter().chain(&self.library_path).chain(runpath);
        replacement
            .chain(name.contains('/').then(|| name.into()))
            .chain(folders.map(|folder| folder.join(name)))
            .chain(self.cache.get(name).cloned())
            .chain(SYSTEM_FOLDERS.map(|folder| Path::new(folder).join(name)))
            .find(|path| path.is_file())
    }
}

fn read_cache() -> HashMap<String, PathBuf> {
    let run = |program| Command::new(program).arg("-p").output().ok();
    let output = ["/sbin/ldconfig", "ldconfig"].into_iter().find_map(run);
    let text = String::from_utf8_lossy(output.as_ref().map_or(&[], |output| &output.stdout));
    let entry = |line: &str| {
        let (name, rest) = line.trim().split_once(" (libc6,x86-64")?;
        Some((name.to_owned(), rest.split_once(" => ")?.1.into()))
    };
    // The first of a name wins.
    text.lines().rev().filter_map(entry).collect()
}

/// A library's name before `.so`, without the hash that a wheel may have added.
pub fn stem(name: &str) -> &str {
    let file = name.rsplit('/').next().unwrap_or(name);
    let stem = file.split_once(".so").map_or(file, |(stem, _)| stem);
    let is_hash = |text: &str| text.len() == 8 && text.chars().all(|c| c.is_ascii_hexdigit());
    let parts = stem.rsplit_once(['-', '.']);
    parts
        .filter(|(_, end)| is_hash(end))
        .map_or(stem, |(stem, _)| stem)
}

/// The name that Margay's library would have in place of this one.
pub fn soname(name: &str) -> String {
    let version = name.rsplit_once(".so.").map(|(_, version)| version);
    match version.and_then(|version| version.split('.').next()) {
        Some(major) => format!("{}.so.{major}", stem(name)),
        None => format!("{}.so", stem(name)),
    }
}

/// The libraries in Margay's `folder` that stand for NVIDIA's.
pub fn sonames_in(folder: &Path) -> Vec<String> {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let names = files.filter_map(|file| file.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| name.contains(".so.")).collect();
    names.sort();
    names
}

pub fn is_ours(library: &Path) -> bool {
    (library.canonicalize()).is_ok_and(|path| path.with_file_name(AUDITOR).exists())
}

/// How to make the libraries in `folder` win over any others.
pub fn auditing(folder: &Path) -> String {
    format!("export LD_AUDIT={}", folder.join(AUDITOR).display())
}

/// The fault that `library` is found before Margay's, and its cure.
pub fn shadowing(library: &Path, folder: &Path) -> String {
    format!(
        "{library:?} is found before Margay's: remove it, or {}",
        auditing(folder)
    )
}

/// The fault that one of Margay's libraries is not found at all, and its cure.
pub fn unfound(name: &str, folder: &Path) -> String {
    format!(
        "the loader does not find {name}: install margay-guest, or add {} to LD_LIBRARY_PATH",
        folder.display()
    )
}
