//! The functions of the two APIs as NVIDIA's manuals name them, each with all its versions.

use std::collections::BTreeMap;

use margay_table::{Entry, Service};

use super::reach::{Reach, Traces};

#[derive(Debug)]
pub struct Function {
    pub name: String,
    pub topic: &'static str,
    /// How its newest supported version is served. It is never an alias.
    pub service: Service,
    /// That of the version which the tests get furthest with.
    pub reach: Reach,
}

pub fn of_driver(traces: &Traces) -> Vec<Function> {
    let mut entries = margay_table::entries();
    entries.retain(|entry| !entry.is_internal());
    entries.sort_by_key(|entry| entry.since);
    let version = |entry: &Entry| {
        let is_target = |other: &&Entry| entry.service == Service::Alias(other.name.clone());
        let target = entries.iter().find(is_target).unwrap_or(entry);
        describe(&entry.name, entry, target, traces)
    };
    merge_versions(entries.iter().map(version))
}

pub fn of_runtime(traces: &Traces) -> Vec<Function> {
    let mut functions = margay_cudart_table::functions();
    // The entry points that compilers call are not part of the documented API.
    functions.retain(|function| !function.name.starts_with("__"));
    let versions = functions.iter();
    merge_versions(versions.map(|each| describe(&each.name, &each.entry, &each.target, traces)))
}

fn describe(symbol: &str, entry: &Entry, target: &Entry, traces: &Traces) -> Function {
    let name = symbol.split_once("_v").map_or(symbol, |(base, _)| base);
    Function {
        name: name.to_owned(),
        topic: entry.topic,
        service: target.service.clone(),
        reach: traces.of(symbol),
    }
}

fn merge_versions(oldest_first: impl Iterator<Item = Function>) -> Vec<Function> {
    let mut merged = BTreeMap::<String, Function>::new();
    for mut version in oldest_first {
        if let Some(older) = merged.remove(&version.name) {
            if older.is_supported() && !version.is_supported() {
                version = older;
            } else if older.is_supported() {
                version.reach = version.reach.max(older.reach);
            }
        }
        merged.insert(version.name.clone(), version);
    }
    merged.into_values().collect()
}

impl Function {
    pub fn is_supported(&self) -> bool {
        !matches!(self.service, Service::Unsupported(..))
    }
}
