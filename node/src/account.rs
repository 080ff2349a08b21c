//! What the node knows of all who go by one name.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use crate::Origin;
use crate::admission::Grant;
use crate::text::Throttle;

#[derive(Debug, Default)]
pub struct Account {
    pub tenancies: BTreeMap<u64, (Origin, Grant)>,
    pub members: BTreeMap<usize, Member>,
    pub throttle: Throttle,
}

/// One client.
#[derive(Debug, Default)]
pub struct Member {
    process: Option<(u32, OwnedFd)>,
    pub is_paused: bool,
    pub end_reason: Option<String>,
}

impl Account {
    pub fn seat(&mut self, _tenancy: u64, _grant: &Grant) -> usize {
        let slot = (0..)
            .find(|slot| !self.members.contains_key(slot))
            .unwrap_or_default();
        self.members.insert(slot, Member::default());
        slot
    }

    pub fn unseat(&mut self, slot: usize) {
        self.members.remove(&slot);
    }
}

impl Member {
    pub fn occupy(&mut self, pid: u32, pidfd: OwnedFd) {
        self.process = Some((pid, pidfd));
    }
}
