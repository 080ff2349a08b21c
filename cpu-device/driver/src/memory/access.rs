//! Which devices may reach memory that belongs to no context.

use margay_abi::{Access, AccessDesc, Location, LocationType, Result};
use parking_lot::Mutex;

use crate::check::{given, valid};
use crate::device::{self, Device, MAX_DEVICES};

/// The access of each device.
pub struct AccessTable(Mutex<[Access; MAX_DEVICES]>);

impl AccessTable {
    /// A table in which only `owner`, if there is one, has access.
    pub fn new(owner: Option<&Device>) -> Self {
        let is_owner = |index| owner.is_some_and(|owner| owner.index() == index);
        Self(Mutex::new(std::array::from_fn(|index| {
            if is_owner(index) {
                Access::READWRITE
            } else {
                Access::NONE
            }
        })))
    }

    /// One device's access.
    pub fn of(&self, device: &Device) -> Access {
        self.0.lock()[device.index()]
    }

    /// The access at a location.
    pub fn at(&self, location: Location) -> Result<Access> {
        Ok(device::at(location)?.map_or(Access::NONE, |device| self.of(device)))
    }

    /// The devices that have access.
    pub fn describe(&self) -> Vec<AccessDesc> {
        let describe = |device: &Device| AccessDesc {
            location: Location {
                kind: LocationType::DEVICE,
                id: device.ordinal,
            },
            access: self.of(device),
        };
        device::all()
            .iter()
            .map(describe)
            .filter(|entry| entry.access != Access::NONE)
            .collect()
    }

    /// The most that any device may do.
    pub fn widest(&self) -> Access {
        Access(self.0.lock().iter().fold(0, |all, access| all | access.0))
    }

    /// Makes all of some changes, or none.
    pub fn apply(&self, changes: &[AccessDesc]) -> Result {
        let mut table = self.0.lock();
        let mut changed = *table;
        for change in changes {
            valid(change.access.name().is_some())?;
            changed[given(device::at(change.location)?)?.index()] = change.access;
        }
        *table = changed;
        Ok(())
    }
}
