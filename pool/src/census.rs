//! The whole pool at one moment, as `margay ps --json` prints it. Within a version, fields are only
//! added.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::record::{self, VERSION};
use crate::{ClaimRecord, NodeRecord, Pool, PoolError, UsageRecord};

/// All that etcd has of a pool. Its text is anybody's.
#[derive(Clone, Debug, Serialize)]
pub struct Census {
    /// The version of this format.
    pub version: u32,
    /// The nodes, by name.
    pub nodes: BTreeMap<String, NodeRecord>,
    /// The claims by id, each with its parts by node. A part may outlive its node.
    pub claims: BTreeMap<String, BTreeMap<String, ClaimRecord>>,
    /// What each node's tenants use.
    pub usage: BTreeMap<String, UsageRecord>,
    /// How many records are damaged, or of a later release.
    pub unreadable: usize,
}

impl Pool {
    /// Reads all its records.
    pub fn census(&self) -> Result<Census, PoolError> {
        let layout = &self.layout;
        let prefixes = [&layout.nodes, &layout.usage, &layout.claims].map(String::clone);
        let (_, entries) = self.etcd.read(&prefixes)?;
        let (nodes, usage) = (entries[0].iter(), entries[1].iter());
        let mut census = Census {
            version: VERSION,
            nodes: nodes
                .filter_map(|it| record::of_node(&layout.nodes, it))
                .collect(),
            usage: usage
                .filter_map(|it| record::of_node(&layout.usage, it))
                .collect(),
            claims: BTreeMap::new(),
            unreadable: 0,
        };
        let mut read = census.nodes.len() + census.usage.len();
        for (node, id, part) in entries[2].iter().filter_map(|entry| layout.claim(entry)) {
            let parts = census.claims.entry(id.to_string()).or_default();
            parts.insert(node.to_owned(), part);
            read += 1;
        }
        census.unreadable = entries.iter().map(Vec::len).sum::<usize>() - read;
        Ok(census)
    }
}

/// One line.
impl fmt::Display for Census {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups = || self.nodes.values().flat_map(|node| &node.gpus);
        let free = groups().filter(|group| group.claimed.and(group.unclaimed).is_empty());
        write!(
            f,
            "Nodes: {}. GPUs: {}, {} free. Claims: {}.",
            self.nodes.len(),
            groups().map(|group| group.indices.len()).sum::<usize>(),
            free.map(|group| group.indices.len()).sum::<usize>(),
            self.claims.len()
        )?;
        match self.unreadable {
            0 => Ok(()),
            count => write!(
                f,
                " Records that are damaged, or of a later release: {count}."
            ),
        }
    }
}
