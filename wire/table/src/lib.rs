//! The call table: every function of the CUDA driver API, declared once.
//!
//! The guest's exports, the encoding, the worker's checks and dispatch, the trace line, the CPU
//! device's exports and the coverage page all come from the files in `calls/`. Their syntax is in
//! `calls/README.md`.

pub mod emit;
mod model;
mod parse;

use std::path::PathBuf;
use std::{env, fs};

pub use model::*;
pub use parse::{ParseError, parse};

/// The table's files, as topic and text.
pub const SOURCES: [(&str, &str); 12] = [
    ("channel", include_str!("../calls/channel.calls")),
    ("far", include_str!("../calls/far.calls")),
    ("devices", include_str!("../calls/devices.calls")),
    ("modules", include_str!("../calls/modules.calls")),
    ("memory", include_str!("../calls/memory.calls")),
    ("copies", include_str!("../calls/copies.calls")),
    ("textures", include_str!("../calls/textures.calls")),
    ("streams", include_str!("../calls/streams.calls")),
    ("graphs", include_str!("../calls/graphs.calls")),
    ("deprecated", include_str!("../calls/deprecated.calls")),
    ("nvml", include_str!("../calls/nvml.calls")),
    ("unsupported", include_str!("../calls/unsupported.calls")),
];

/// The table.
///
/// # Panics
/// If the table is malformed, which fails the build.
pub fn entries() -> Vec<Entry> {
    parse(&SOURCES).unwrap_or_else(|error| panic!("{error}"))
}

/// For build scripts: writes what `emitter` makes of the table to `file` in `OUT_DIR`.
///
/// # Panics
/// Outside a build script, or if the file cannot be written.
pub fn generate(file: &str, emitter: fn(&[Entry]) -> String) {
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(folder.join(file), emitter(&entries())).expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed=build.rs");
}
