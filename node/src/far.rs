//! The books of the host memory that a node lends to clients on other hosts.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::authority::{Authority, State};
use crate::node::Place;
use crate::text::is_name;
use crate::{Membership, Node, Refusal, Size};

/// Each allocation is a mapping of the node's, and Linux allows 65,530 by default.
const MAX_LOANS: usize = 16_384;
const MAX_LOANS_OF_A_TENANT: usize = 4096;

/// How much memory a node lends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FarMemory {
    /// The most that it will, in bytes.
    pub capacity: u64,
    /// What clients hold now.
    pub lent: u64,
}

/// One who asks for far memory.
#[derive(Clone, Debug)]
pub struct Borrower {
    /// The credential's name. All that go by it share its quota.
    pub name: String,
    /// The same for all processes of one VM or one `margay run`.
    pub group: u128,
    /// The most that the group's own host lets it have here.
    pub limit: Option<u64>,
}

#[derive(Debug, Default)]
pub(crate) struct FarBooks(BTreeMap<String, Holding>);

#[derive(Debug, Default)]
struct Holding {
    loans: usize,
    by_group: BTreeMap<u128, u64>,
}

impl Holding {
    fn bytes(&self) -> u64 {
        self.by_group.values().sum()
    }
}

impl FarBooks {
    /// The bytes that each tenant holds.
    pub fn by_tenant(&self) -> impl Iterator<Item = (&str, u64)> {
        (self.0.iter()).map(|(name, holding)| (name.as_str(), holding.bytes()))
    }
}

impl State {
    pub(crate) fn far_memory(&self) -> FarMemory {
        FarMemory {
            capacity: self.config.node.lend_memory.map_or(0, Size::bytes),
            lent: self.far.by_tenant().map(|(_, bytes)| bytes).sum(),
        }
    }

    fn check_borrower(&self, name: &str) -> Result<(), Refusal> {
        match () {
            () if !is_name(name) => Err(Refusal::BadName),
            () if self.config.table(name).is_none() && !self.config.node.admit_unlisted => {
                Err(Refusal::Unlisted(name.to_owned()))
            }
            () if self.is_draining => Err(Refusal::Draining),
            () if self.config.node.lend_memory.is_none() => Err(Refusal::Failed(
                "the node lends no memory: start it with --lend-memory SIZE".to_owned(),
            )),
            () => Ok(()),
        }
    }

    fn check_far_room(&self, borrower: &Borrower, bytes: u64) -> Result<(), String> {
        let Borrower { name, group, limit } = borrower;
        let nothing = Holding::default();
        let holding = self.far.0.get(name).unwrap_or(&nothing);
        let FarMemory { capacity, lent } = self.far_memory();
        let quota = self
            .config
            .limit(name, |limits| limits.far)
            .map(Size::bytes);
        let of_group = holding.by_group.get(group).copied().unwrap_or(0);
        for (limit, held, what) in [
            (*limit, of_group, "memory= on this host's --far"),
            (quota, holding.bytes(), "`far` in the node's configuration"),
            (Some(capacity), lent, "the node's --lend-memory"),
        ] {
            let left = limit.map_or(u64::MAX, |limit| limit.saturating_sub(held));
            if bytes > left {
                return Err(format!(
                    "only {left} bytes are left: free some, or have {what} raised"
                ));
            }
        }
        let loans: usize = self.far.0.values().map(|holding| holding.loans).sum();
        if holding.loans >= MAX_LOANS_OF_A_TENANT || loans >= MAX_LOANS {
            return Err(format!(
                "a node holds at most {MAX_LOANS_OF_A_TENANT} allocations for a tenant, and {MAX_LOANS} in all: make fewer and larger ones"
            ));
        }
        Ok(())
    }
}

/// Bytes that count against a borrower until this is dropped.
#[derive(Debug)]
pub struct FarLoan {
    authority: Arc<Authority>,
    borrower: Borrower,
    bytes: u64,
}

impl Membership {
    /// How much memory the node lends.
    pub fn far_memory(&self) -> FarMemory {
        self.0.state.lock().far_memory()
    }
}

impl Node {
    /// Whether it would lend memory to a tenant, if it had room.
    pub fn admit_borrower(&self, name: &str) -> Result<(), Refusal> {
        self.authority()?.state.lock().check_borrower(name)
    }

    /// Counts bytes against a borrower's quotas and the node's capacity, unless they pass one.
    pub fn lend(&self, borrower: &Borrower, bytes: u64) -> Result<FarLoan, Refusal> {
        let authority = self.authority()?;
        let mut state = authority.state.lock();
        state.check_borrower(&borrower.name)?;
        state
            .check_far_room(borrower, bytes)
            .map_err(Refusal::Failed)?;
        let holding = state.far.0.entry(borrower.name.clone()).or_default();
        holding.loans += 1;
        *holding.by_group.entry(borrower.group).or_default() += bytes;
        state.announce();
        Ok(FarLoan {
            authority: Arc::clone(authority),
            borrower: borrower.clone(),
            bytes,
        })
    }

    fn authority(&self) -> Result<&Arc<Authority>, Refusal> {
        match &self.place {
            Place::Here(authority) => Ok(authority),
            Place::Socket(_) => Err(Refusal::Failed("the node is another process".to_owned())),
        }
    }
}

impl Drop for FarLoan {
    fn drop(&mut self) {
        let mut state = self.authority.state.lock();
        state.announce();
        let (books, name) = (&mut state.far.0, &self.borrower.name);
        let Some(holding) = books.get_mut(name) else {
            return;
        };
        holding.loans -= 1;
        *holding.by_group.entry(self.borrower.group).or_default() -= self.bytes;
        holding.by_group.retain(|_, bytes| *bytes > 0);
        if holding.loans == 0 {
            books.remove(name);
        }
    }
}
