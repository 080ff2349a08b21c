//! Every function of the CUDA runtime API, declared once.
//!
//! The exports of both major versions, their trace lines and their rows on the coverage page all
//! come from the files in `calls/`. Their syntax is in `calls/README.md`.

pub mod emit;

use margay_table::{Entry, Service};

/// The major versions of the runtime that Margay provides.
pub const MAJORS: [u32; 2] = [12, 13];

const SOURCES: [(&str, &str); 8] = [
    ("devices", include_str!("../calls/devices.calls")),
    ("kernels", include_str!("../calls/kernels.calls")),
    ("memory", include_str!("../calls/memory.calls")),
    ("copies", include_str!("../calls/copies.calls")),
    ("textures", include_str!("../calls/textures.calls")),
    ("streams", include_str!("../calls/streams.calls")),
    ("graphs", include_str!("../calls/graphs.calls")),
    ("unsupported", include_str!("../calls/unsupported.calls")),
];

/// One function of the runtime.
#[derive(Clone, Debug)]
pub struct Function {
    /// Its name in C.
    pub name: String,
    /// The only major version that has it in this form, if they differ.
    pub major: Option<u32>,
    /// Its line of the table.
    pub entry: Entry,
    /// The entry that serves it: its own, or an alias's target, which may be the driver's.
    pub target: Entry,
}

/// One export.
#[derive(Clone, Debug)]
pub struct Symbol {
    /// The name that programs link against.
    pub public: String,
    /// Its name in the compiled archive, which holds both major versions.
    pub internal: String,
    /// Whether it is the twin for the per-thread default stream.
    pub is_twin: bool,
}

impl Function {
    /// Whether a major version has this function.
    pub fn is_in(&self, major: u32) -> bool {
        self.major.is_none_or(|only| only == major)
    }

    /// Whether it is one of the driver's functions under another name.
    pub fn is_drivers(&self) -> bool {
        !is_runtimes(&self.target)
    }

    /// Its exports: its own, then its twin's.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol> {
        [""].into_iter().chain(self.entry.twin).map(|suffix| {
            let public = format!("{}{suffix}", self.name);
            let tag = self.major.map(|major| format!("_{major}"));
            Symbol {
                internal: public.clone() + &tag.unwrap_or_default(),
                public,
                is_twin: !suffix.is_empty(),
            }
        })
    }
}

fn is_runtimes(entry: &Entry) -> bool {
    entry.name.trim_start_matches('_').starts_with("cuda")
}

/// The table.
///
/// # Panics
/// If the table is malformed, which fails the build.
pub fn functions() -> Vec<Function> {
    let sources = [&margay_table::SOURCES[..], &SOURCES].concat();
    let entries = margay_table::parse(&sources).unwrap_or_else(|error| panic!("{error}"));
    let function = |entry: &Entry| {
        let (name, major) = match entry.name.split_once('@') {
            Some((name, major)) => (name, Some(major.parse().expect("a version follows @"))),
            None => (entry.name.as_str(), None),
        };
        let target = match &entry.service {
            Service::Alias(target) => entries.iter().find(|other| other.name == *target),
            _ => None,
        };
        Function {
            name: name.to_owned(),
            major,
            entry: entry.clone(),
            target: target.unwrap_or(entry).clone(),
        }
    };
    let ours = entries.iter().filter(|entry| is_runtimes(entry));
    ours.map(function).collect()
}

/// The exports of one major version.
pub fn symbols(major: u32) -> Vec<Symbol> {
    let functions = functions();
    let present = functions.iter().filter(|function| function.is_in(major));
    present.flat_map(Function::symbols).collect()
}
