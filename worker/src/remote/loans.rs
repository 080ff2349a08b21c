//! What a remote client's shared memory is charged.
//!
//! It is blank here, but the client can have any of it written. So it counts as pinned from when it
//! is mapped, and not from when the driver registers it.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;

use margay_control::Extent;
use parking_lot::Mutex;

use crate::account::{Account, Charge};

/// Why a remote client cannot share more memory.
#[derive(Debug, thiserror::Error)]
pub enum Overdrawn {
    #[error("the node's quota of pinned memory is used up: free some, or have the quota raised")]
    Quota,
    #[error("a program cannot pin more memory than its GPU's host has")]
    Machine,
}

#[derive(Default)]
pub struct Loans(Mutex<State>);

#[derive(Default)]
struct State {
    /// The charge for each mapping, by its address.
    charges: BTreeMap<u64, Charge>,
    total: u64,
}

impl Loans {
    /// Charges for extents that are about to be mapped at `address`.
    pub fn take(
        &self,
        account: &Account,
        address: u64,
        extents: &[Extent],
    ) -> Result<(), Overdrawn> {
        let len = (extents.iter()).fold(0, |len, extent| extent.len.saturating_add(len));
        let State { charges, total } = &mut *self.0.lock();
        let system = rustix::system::sysinfo();
        if total.saturating_add(len) > system.totalram * u64::from(system.mem_unit) {
            return Err(Overdrawn::Machine);
        }
        let charge = account.pin(len).map_err(|_| Overdrawn::Quota)?;
        // A second mapping at the same address is about to be refused.
        if let Entry::Vacant(place) = charges.entry(address) {
            place.insert(charge);
            *total += len;
        }
        Ok(())
    }

    /// Refunds the mappings that lie wholly in a range.
    pub fn give_back(&self, range: &Range<u64>) {
        let is_inside = |start: &u64, charge: &mut Charge| charge.bytes() <= range.end - start;
        let State { charges, total } = &mut *self.0.lock();
        (charges.extract_if(range.clone(), is_inside))
            .for_each(|(_, charge)| *total -= charge.bytes());
    }
}
