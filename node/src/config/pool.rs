//! The `[pool]` table.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Count;

/// How a host reaches its pool, and what it is there.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PoolSettings {
    /// The URLs of etcd's members, with commas between.
    pub etcd: Option<String>,
    /// The pool's name, where one etcd keeps several.
    pub name: Option<String>,
    /// The seconds for which etcd keeps the records of a host that has gone silent.
    pub lease: Option<Count<3600>>,
    /// Where a claim goes, unless it says.
    pub policy: Option<Policy>,
    /// This node's name in the pool.
    pub node: Option<String>,
    /// Where other hosts reach this node.
    pub advertise: Option<String>,
    /// The authority that vouches for etcd, if it is not the cluster's.
    pub ca: Option<PathBuf>,
    /// The certificate to show etcd, if it is not the cluster's.
    pub certificate: Option<PathBuf>,
    /// That certificate's private key.
    pub key: Option<PathBuf>,
    /// SLURM's licenses, each with the constraints on the GPUs that it stands for.
    pub licenses: BTreeMap<String, String>,
}

/// Which of the GPUs that are equally near a claim takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    /// Those on the fewest and fullest nodes, which leaves whole nodes free.
    #[default]
    Pack,
    /// Those on the emptiest nodes.
    Spread,
}

impl PoolSettings {
    pub(super) fn start_paths_from(&mut self, folder: &Path) {
        for path in [&mut self.ca, &mut self.certificate, &mut self.key] {
            *path = path.as_ref().map(|path| folder.join(path));
        }
    }
}
