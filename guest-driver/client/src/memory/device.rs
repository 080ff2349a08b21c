//! The device memory that the client has seen allocated.

use std::sync::Arc;

use margay_abi::{Context, DevicePtr, PointerAttribute, Result};
use margay_wire::handles::Owners;
use margay_wire::window::holds;
use rangemap::RangeMap;

use super::Mirror;
use crate::call::forget_repeats;
use crate::session::Session;
use crate::{forward, thread};

#[derive(Clone, PartialEq, Eq)]
struct Allocation {
    /// Keeps neighbours from being taken for one allocation.
    base: DevicePtr,
    /// Its context, if it has one, and its module or library.
    owners: Owners,
}

/// Ranges that a copy is sure to accept. One that is missing only costs a wait.
#[derive(Default)]
pub struct DeviceRanges {
    ranges: RangeMap<DevicePtr, Allocation>,
    /// The modules' managed variables, each with its owners.
    managed: Vec<(Owners, Arc<Mirror>)>,
}

impl DeviceRanges {
    pub fn insert(&mut self, base: DevicePtr, len: usize, owners: Owners) {
        if len > 0 {
            self.ranges.insert(
                base..base.saturating_add(len as u64),
                Allocation { base, owners },
            );
        }
    }

    /// Forgets the allocation at `address`.
    pub fn remove(&mut self, address: DevicePtr) {
        let whole = self
            .ranges
            .get_key_value(&address)
            .map(|(range, _)| range.clone());
        whole
            .into_iter()
            .for_each(|range| self.ranges.remove(range));
        forget_repeats();
    }

    pub fn remove_range(&mut self, address: DevicePtr, len: usize) {
        if len > 0 && address < u64::MAX {
            self.ranges
                .remove(address..address.saturating_add(len as u64));
        }
        forget_repeats();
    }

    /// The context that the memory at `address` ends with, if it has one.
    pub fn context(&self, address: DevicePtr) -> Option<Context> {
        let owner = Context(self.ranges.get(&address)?.owners[0]);
        Some(owner).filter(|owner| !owner.is_null())
    }

    /// Whether one allocation holds the whole range, and `context` may use it without ado.
    #[inline]
    pub fn holds(&self, address: DevicePtr, len: usize, context: Context) -> bool {
        let usable = |allocation: &Allocation| {
            allocation.owners[0] == context.0 || allocation.owners[0] == 0
        };
        self.ranges
            .get_key_value(&address)
            .is_some_and(|(range, allocation)| holds(range, address, len) && usable(allocation))
    }
}

/// Notes a module's or library's variable. A managed one becomes accessible to the program.
pub fn note_variable(
    session: &'static Session,
    address: DevicePtr,
    len: usize,
    owners: Owners,
) -> Result {
    if session
        .registry
        .read()
        .device_ranges
        .holds(address, len, thread::context())
    {
        return Ok(());
    }
    session.space.claim_for_device(address, len)?;
    let mut is_managed = [0];
    forward::margayDescribePointer(
        address,
        &[PointerAttribute::IS_MANAGED],
        &mut is_managed,
        1,
        0,
    )?;
    let mut owners = owners;
    if is_managed[0] & 0xff == 1 && !session.registry.read().advice.covers(address, len) {
        let mirror = Mirror::of_managed_variable(session, address, len)?;
        session.mirrors.map(session, &mirror)?;
        let mut registry = session.registry.write();
        registry.advice.insert(address, len);
        // A library's managed variable is one for all contexts, and outlives them.
        if margay_wire::handles::is_kind(owners[1], margay_abi::HandleKind::Library) {
            owners[0] = 0;
        }
        registry.device_ranges.managed.push((owners, mirror));
    }
    session
        .registry
        .write()
        .device_ranges
        .insert(address, len, owners);
    Ok(())
}

/// Forgets the memory that ended with a context, module or library.
pub fn forget_owned_by(session: &'static Session, owner: u64) {
    let mut registry = session.registry.write();
    let DeviceRanges { ranges, managed } = &mut registry.device_ranges;
    let ended: Vec<_> = ranges
        .iter()
        .filter(|(_, allocation)| allocation.owners.contains(&owner))
        .map(|(range, _)| range.clone())
        .collect();
    ended.into_iter().for_each(|range| ranges.remove(range));
    let variables: Vec<_> = managed
        .extract_if(.., |(owners, _)| owners.contains(&owner))
        .collect();
    let regions = registry.host_regions.remove_all_of(Context(owner));
    let starts = variables.iter().map(|(_, mirror)| mirror.range().start);
    for start in starts.chain(regions.iter().map(|region| region.range.start)) {
        registry.advice.remove(start);
    }
    let others = match session.channels.are_several() {
        true => registry.host_regions.all(),
        false => Vec::new(),
    };
    drop(registry);
    (variables.iter()).for_each(|(_, mirror)| session.mirrors.forget(mirror));
    (regions.iter().chain(&others)).for_each(|region| region.forget_pin_in(Context(owner)));
    // These fail only at a site that has faulted, which says so at its next call.
    for region in regions {
        let _ = region.withdraw(session);
        region.forget_mirrors(session);
    }
    let _ = super::spread_regions(session);
    forget_repeats();
}
