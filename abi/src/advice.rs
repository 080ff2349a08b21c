//! What a program can say about a page of managed memory, and ask back.
//!
//! Neither the client nor the CPU device ever moves such a page, so both only keep the record.

use crate::{
    DEVICE_CPU, DEVICE_INVALID, Device, Location, LocationType, MemAdvice, RangeAttribute, Result,
    Status,
};

impl Location {
    /// The location that the older calls name by an ordinal.
    pub fn of_ordinal(id: Device) -> Self {
        let kind = match id {
            DEVICE_CPU => LocationType::HOST,
            _ => LocationType::DEVICE,
        };
        Self { kind, id }
    }

    fn ordinal(self) -> Device {
        match self.kind {
            LocationType::INVALID => DEVICE_INVALID,
            LocationType::DEVICE => self.id,
            _ => DEVICE_CPU,
        }
    }

    /// The form in which queries return it.
    fn canonical(self) -> Self {
        match self.kind {
            LocationType::HOST => Self::of_ordinal(DEVICE_CPU),
            LocationType::HOST_NUMA_CURRENT => Self {
                kind: LocationType::HOST_NUMA,
                id: 0,
            },
            _ => self,
        }
    }
}

/// One thing that a program says, checked.
#[derive(Clone, Copy, Debug)]
pub enum Remark {
    /// Whether the pages are mostly read.
    ReadMostly(bool),
    /// Where they should live, or nowhere in particular.
    Preferred(Location),
    /// Whether a device, or the host, accesses them.
    AccessedBy(Device, bool),
    /// Where they are to be fetched to.
    Prefetched(Location),
}

impl Remark {
    /// A piece of advice. If that uses the location, `check` must accept it.
    pub fn advice(
        advice: MemAdvice,
        location: Location,
        check: impl FnOnce(Location) -> Result,
    ) -> Result<Self> {
        let is_processor = matches!(location.kind, LocationType::DEVICE | LocationType::HOST);
        match advice {
            MemAdvice::SET_READ_MOSTLY => Ok(Self::ReadMostly(true)),
            MemAdvice::UNSET_READ_MOSTLY => Ok(Self::ReadMostly(false)),
            MemAdvice::SET_PREFERRED_LOCATION => {
                check(location).map(|()| Self::Preferred(location))
            }
            MemAdvice::UNSET_PREFERRED_LOCATION => Ok(Self::Preferred(Location::default())),
            MemAdvice::SET_ACCESSED_BY | MemAdvice::UNSET_ACCESSED_BY if is_processor => {
                let is_set = advice == MemAdvice::SET_ACCESSED_BY;
                check(location).map(|()| Self::AccessedBy(location.ordinal(), is_set))
            }
            _ => Err(Status::INVALID_VALUE),
        }
    }
}

/// All that has been said about one page.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hints {
    read_mostly: bool,
    preferred: Location,
    prefetched: Location,
    /// Devices in order, and then the host.
    accessors: Vec<Device>,
}

// A location is two integers.
impl Eq for Hints {}

impl Hints {
    /// Notes a remark.
    pub fn note(&mut self, remark: Remark) {
        match remark {
            Remark::ReadMostly(is_so) => self.read_mostly = is_so,
            Remark::Preferred(location) => self.preferred = location.canonical(),
            Remark::Prefetched(location) => self.prefetched = location.canonical(),
            Remark::AccessedBy(ordinal, is_so) => {
                self.accessors.retain(|&other| other != ordinal);
                self.accessors.extend(is_so.then_some(ordinal));
                self.accessors.sort_by_key(|each| each.cast_unsigned());
            }
        }
    }

    /// What holds for both of two pages.
    pub fn common(mut self, other: &Self) -> Self {
        let agreed = |one, other| Some(one).filter(|&one| one == other).unwrap_or_default();
        self.accessors.retain(|each| other.accessors.contains(each));
        Self {
            read_mostly: self.read_mostly && other.read_mostly,
            preferred: agreed(self.preferred, other.preferred),
            prefetched: agreed(self.prefetched, other.prefetched),
            accessors: self.accessors,
        }
    }

    /// The `int`s that answer a query with room for `len` bytes.
    pub fn answer(
        &self,
        attribute: RangeAttribute,
        len: usize,
    ) -> Result<impl ExactSizeIterator<Item = i32>> {
        use RangeAttribute as A;
        let (count, is_list) = (len / size_of::<i32>(), attribute == A::ACCESSED_BY);
        if !len.is_multiple_of(size_of::<i32>()) || count == 0 || (count > 1 && !is_list) {
            return Err(Status::INVALID_VALUE);
        }
        let values = match attribute {
            A::READ_MOSTLY => vec![self.read_mostly.into()],
            A::PREFERRED_LOCATION => vec![self.preferred.ordinal()],
            A::PREFERRED_LOCATION_TYPE => vec![self.preferred.kind.0.cast_signed()],
            A::PREFERRED_LOCATION_ID => vec![self.preferred.id],
            A::LAST_PREFETCH_LOCATION => vec![self.prefetched.ordinal()],
            A::LAST_PREFETCH_LOCATION_TYPE => vec![self.prefetched.kind.0.cast_signed()],
            A::LAST_PREFETCH_LOCATION_ID => vec![self.prefetched.id],
            A::ACCESSED_BY => self.accessors.clone(),
            _ => return Err(Status::INVALID_VALUE),
        };
        Ok((0..count).map(move |index| values.get(index).copied().unwrap_or(DEVICE_INVALID)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accessed_by(ordinals: &[Device]) -> Hints {
        let mut hints = Hints::default();
        for &ordinal in ordinals {
            hints.note(Remark::AccessedBy(ordinal, true));
        }
        hints
    }

    #[test]
    fn a_list_has_what_all_pages_share_and_is_padded() {
        let hints =
            accessed_by(&[DEVICE_CPU, 2, 1, 0, 2]).common(&accessed_by(&[0, 2, DEVICE_CPU]));
        let list = |len| Ok(hints.answer(RangeAttribute::ACCESSED_BY, len)?.collect());
        assert_eq!(list(16), Ok(vec![0, 2, DEVICE_CPU, DEVICE_INVALID]));
        assert_eq!(list(4), Ok(vec![0]));
        assert_eq!(list(6), Err(Status::INVALID_VALUE));
    }
}
