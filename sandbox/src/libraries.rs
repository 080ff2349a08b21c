//! Where the dynamic loader finds libraries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// The loader's cache, its built-in folders, and those in its configuration.
pub fn system() -> Vec<PathBuf> {
    const BUILT_IN: [&str; 6] = [
        "/etc/ld.so.cache",
        "/etc/alternatives",
        "/lib",
        "/lib64",
        "/usr/lib",
        "/usr/lib64",
    ];
    let mut paths = BUILT_IN.map(PathBuf::from).to_vec();
    let configuration = entries(Path::new("/etc/ld.so.conf.d"))
        .map(|entry| entry.path())
        .chain(["/etc/ld.so.conf".into()]);
    for text in configuration.flat_map(fs::read_to_string) {
        let lines = text.lines().filter_map(|line| line.split('#').next());
        paths.extend(absolute(lines));
    }
    paths
}

fn absolute<'a>(texts: impl Iterator<Item = &'a str>) -> impl Iterator<Item = PathBuf> {
    let paths = texts.map(|text| PathBuf::from(text.trim()));
    paths.filter(|path| path.is_absolute())
}

/// The libraries in a folder that are links to files outside it.
pub fn links_in(folder: &Path) -> Vec<PathBuf> {
    let Ok(real) = folder.canonicalize() else {
        return Vec::new();
    };
    entries(folder)
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()))
        .filter(|entry| entry.file_name().to_string_lossy().contains(".so"))
        .map(|entry| entry.path())
        .filter(|link| {
            let target = link.canonicalize();
            target.is_ok_and(|target| target.is_file() && !target.starts_with(&real))
        })
        .collect()
}

/// The libraries that the loader brings in with one. If that fails, so will loading it.
pub fn linked_by(library: &Path) -> Vec<PathBuf> {
    let Ok(listing) = Command::new("ldd").arg(library).output() else {
        return Vec::new();
    };
    let listing = String::from_utf8_lossy(&listing.stdout);
    let paths = listing.lines().filter_map(|line| {
        let (named, _address) = line.rsplit_once(" (")?;
        named.rsplit(" => ").next()
    });
    absolute(paths).collect()
}
