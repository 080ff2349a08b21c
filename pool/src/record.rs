//! What is stored in etcd: JSON with a version, within which fields are only added.
//!
//! Whoever can reach etcd may have written it. A record that is not right is skipped, and the worst
//! that a false one does is to send a claimant to a node that refuses it.

use std::path::PathBuf;

use margay_node::{Booking, ClaimId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::PoolError;
use crate::etcd::Entry;

/// The version of the records' format.
pub const VERSION: u32 = 1;
const MAX_RECORD_LEN: usize = 512 << 10;
const MAX_TEXT_LEN: usize = 256;
/// As many as a node can lend.
const MAX_GPUS: usize = 64;

/// A node, at `nodes/NAME`. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRecord {
    /// The version of this format.
    pub version: u32,
    /// What the processes of its host have in common, until that reboots.
    pub host: String,
    /// Where they reach it.
    pub socket: PathBuf,
    /// Where other hosts reach it, as `HOST:PORT`.
    pub address: String,
    /// How they can: `tcp`, `rdma`.
    pub transports: Vec<String>,
    /// Whether it refuses newcomers.
    pub draining: bool,
    /// Its host's load average for a minute, over its cores.
    pub load: f32,
    /// Its host's free memory.
    pub free_memory: u64,
    /// What it will still lend as far memory, if it lends any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub far_free: Option<u64>,
    /// Its GPUs.
    pub gpus: Vec<GpuGroup>,
}

/// GPUs of one node that are alike, and are booked alike. Every placement reads every node's record,
/// and this keeps them short.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuGroup {
    /// Their indices on their host.
    pub indices: Vec<usize>,
    /// Their product's name.
    pub model: String,
    /// The memory of each.
    pub memory: u64,
    /// What the node has granted of each to claims.
    #[serde(skip_serializing_if = "Booking::is_empty")]
    pub claimed: Booking,
    /// What the tenants that named it have of each.
    #[serde(skip_serializing_if = "Booking::is_empty")]
    pub unclaimed: Booking,
}

/// What one claim has of one node, at `claims/NODE/ID`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClaimRecord {
    /// The version of this format.
    pub version: u32,
    /// The name of the VM, run or job.
    pub holder: String,
    /// The name of its host.
    pub from: String,
    /// How it reaches the node: `local`, `rdma` or `tcp`.
    pub transport: String,
    /// The SLURM license that it was granted under.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub license: Option<String>,
    /// The GPUs' indices on their host.
    pub gpus: Vec<usize>,
    /// What it books of each.
    pub booking: Booking,
}

/// What a node's tenants use, at `usage/NAME`. Only `ps` and `top` read it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UsageRecord {
    /// The version of this format.
    pub version: u32,
    /// The index of each GPU that NVML has measured, and its free memory.
    pub free_memory: Vec<(usize, u64)>,
    /// Its busiest tenants.
    pub tenants: Vec<TenantUse>,
}

/// One tenant's use of one GPU. Rates are since the last record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TenantUse {
    /// Its name on the node.
    pub tenant: String,
    /// The GPU's index.
    pub gpu: usize,
    /// Its device memory.
    pub memory: u64,
    /// The most of that.
    pub memory_limit: Option<u64>,
    /// Its processes that use CUDA.
    pub clients: usize,
    /// Its part of the GPU's time, in percent.
    pub busy: u64,
    /// Its calls in a second.
    pub calls: u64,
    /// The bytes that it copies in a second.
    pub copied: u64,
}

pub trait Record: Serialize + DeserializeOwned {
    /// Whether it is of this version, and within the limits.
    fn is_sound(&self) -> bool;

    fn to_bytes(&self) -> Vec<u8> {
        // Only a path that is not UTF-8 fails, and then the record is skipped by its readers.
        serde_json::to_vec(self).unwrap_or_default()
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok();
        let text = text.filter(|text| text.len() <= MAX_RECORD_LEN)?;
        serde_json::from_str(text).ok().filter(Self::is_sound)
    }
}

fn are_distinct_gpus<'a>(indices: impl IntoIterator<Item = &'a usize>) -> bool {
    let mut indices: Vec<_> = indices.into_iter().take(MAX_GPUS + 1).collect();
    indices.sort_unstable();
    indices.len() <= MAX_GPUS && indices.is_sorted_by(|a, b| a < b)
}

fn are_short<'a>(texts: impl IntoIterator<Item = &'a String>) -> bool {
    texts.into_iter().all(|text| text.len() <= MAX_TEXT_LEN)
}

impl Record for NodeRecord {
    fn is_sound(&self) -> bool {
        self.version == VERSION
            && self.gpus.len() <= MAX_GPUS
            && self.transports.len() <= 8
            && are_distinct_gpus(self.gpus.iter().flat_map(|group| &group.indices))
            && are_short(self.gpus.iter().map(|group| &group.model))
            && are_short(self.transports.iter().chain([&self.address]))
    }
}

impl Record for ClaimRecord {
    fn is_sound(&self) -> bool {
        self.version == VERSION
            && are_distinct_gpus(&self.gpus)
            && are_short([&self.holder, &self.from, &self.transport])
    }
}

impl Record for UsageRecord {
    fn is_sound(&self) -> bool {
        self.version == VERSION && are_short(self.tenants.iter().map(|row| &row.tenant))
    }
}

/// Checks that the text can be one part of a key.
pub fn check_name(text: &str) -> Result<&str, PoolError> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-:".contains(c);
    match (1..=128).contains(&text.len()) && text.chars().all(is_allowed) {
        true => Ok(text),
        false => Err(PoolError::Name(text.to_owned())),
    }
}

/// Where one pool's records lie.
#[derive(Clone, Debug)]
pub struct Layout {
    pub nodes: String,
    pub usage: String,
    pub claims: String,
}

impl Layout {
    pub fn new(pool: &str) -> Result<Self, PoolError> {
        let pool = check_name(pool)?;
        let [nodes, usage, claims] =
            ["nodes", "usage", "claims"].map(|kind| format!("/margay/{pool}/{kind}/"));
        Ok(Self {
            nodes,
            usage,
            claims,
        })
    }

    /// The prefix of the claims on one node.
    pub fn claims_on(&self, node: &str) -> String {
        format!("{}{node}/", self.claims)
    }

    /// The node, the claim and the record in an entry under `claims`.
    pub fn claim<'a>(&self, (key, value): &'a Entry) -> Option<(&'a str, ClaimId, ClaimRecord)> {
        let (node, id) = key.strip_prefix(&self.claims)?.split_once('/')?;
        let node = check_name(node).ok()?;
        Some((node, id.parse().ok()?, ClaimRecord::parse(value)?))
    }
}

/// The node and the record in an entry under `nodes` or `usage`.
pub fn of_node<R: Record>(prefix: &str, (key, value): &Entry) -> Option<(String, R)> {
    let name = check_name(key.strip_prefix(prefix)?).ok()?;
    Some((name.to_owned(), R::parse(value)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Later releases must go on reading these.
    const NODE: &str = r#"{"version":1,"host":"b","socket":"/run/margay/node","address":"gpu1:7451","transports":["tcp","rdma"],"draining":false,"load":0.5,"free_memory":1024,"gpus":[{"indices":[0,2],"model":"A","memory":8},{"indices":[1],"model":"A","memory":8,"claimed":{"holders":2,"memory":4},"unclaimed":{"holders":1,"unlimited":true}}]}"#;
    const CLAIM: &str = r#"{"version":1,"holder":"job-7","from":"cpu1","transport":"tcp","license":"margay","gpus":[0,2],"booking":{"holders":1,"exclusive":true}}"#;
    const USAGE: &str = r#"{"version":1,"free_memory":[[0,8]],"tenants":[{"tenant":"a","gpu":0,"memory":1,"memory_limit":null,"clients":2,"busy":3,"calls":4,"copied":5}]}"#;

    fn check<R: Record>(text: &str) {
        let again = |text: &str| R::parse(text.as_bytes()).map(|record| record.to_bytes());
        let same = Some(text.as_bytes().to_vec());
        assert_eq!(again(text), same);
        assert_eq!(again(&text.replace('{', r#"{"later":[{}],"#)), same);
        assert_eq!(
            again(&text.replace(r#""version":1"#, r#""version":2"#)),
            None
        );
        for text in ["", "{}", "null", &text[..text.len() - 1], &"[".repeat(9999)] {
            assert_eq!(again(text), None);
        }
    }

    #[test]
    fn version_1_is_read_with_later_fields_and_no_other_is() {
        check::<NodeRecord>(NODE);
        check::<ClaimRecord>(CLAIM);
        check::<UsageRecord>(USAGE);
    }

    #[test]
    fn a_node_cannot_list_a_gpu_twice_or_too_many() {
        let many = format!("{:?}", (2..66).collect::<Vec<_>>());
        for indices in ["[0,1]", "[0,0]", &many] {
            assert_eq!(
                NodeRecord::parse(NODE.replace("[0,2]", indices).as_bytes()),
                None
            );
        }
    }
}
