//! The nodes that serve one client.
//!
//! A client with GPUs on several nodes has a worker on each, which it calls a site. All sites share
//! its window and its pinned memory. Each has its own queues, its own slice of the window for
//! device memory, and its number in the ids of its objects.

use bytemuck::{Pod, Zeroable};

use crate::codec::{Malformed, Message, Reader, Writer};

/// The most nodes on which a client can have GPUs.
pub const MAX_SITES: u8 = 16;

const ID_SHIFT: u32 = 56;

/// One of a client's nodes, by its position among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Site(u8);

impl Site {
    /// The first site, which for most clients is the only one.
    pub const FIRST: Self = Self(0);

    /// The site that an id or a ticket is marked with. A false id may name one that does not exist.
    #[inline]
    pub fn of(id: u64) -> Self {
        Self(id.to_be_bytes()[0])
    }

    /// An id or a ticket, marked as this site's.
    #[inline]
    pub fn mark(self, id: u64) -> u64 {
        id & ((1 << ID_SHIFT) - 1) | u64::from(self.0) << ID_SHIFT
    }

    /// Its position.
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A site, and how many there are: all that decides which part of the window is whose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    site: Site,
    count: u8,
}

impl Seat {
    /// The seat of a client's only worker.
    pub const ALONE: Self = Self {
        site: Site::FIRST,
        count: 1,
    };

    /// Every seat among `count`, or none if those are too many.
    pub fn all(count: usize) -> impl Iterator<Item = Self> + Clone {
        let count = u8::try_from(count).ok().filter(|&count| count <= MAX_SITES);
        let count = count.unwrap_or(0);
        (0..count).map(move |index| Self {
            site: Site(index),
            count,
        })
    }

    /// Whose seat it is.
    #[inline]
    pub fn site(self) -> Site {
        self.site
    }

    /// How many sites there are.
    pub fn count(self) -> u64 {
        self.count.into()
    }
}

impl Message for Seat {
    fn encode(&self, message: &mut Vec<u8>) {
        message.put([self.site.0, self.count]);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let [index, count] = reader.get::<[u8; 2]>()?;
        let seat = Self::all(count.into()).nth(index.into());
        seat.ok_or(Malformed::Impossible("seat"))
    }
}

/// Whether a site's worker maps the client's memory.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Distance(u8);

impl Distance {
    /// It does, being on the same host.
    pub const LOCAL: Self = Self(0);
    /// It does not: bytes reach it over a network.
    pub const REMOTE: Self = Self(1);
    /// It has no worker and no GPU, but the steward of the client's far memory. It comes last.
    pub const STEWARD: Self = Self(2);
}

/// A client's sites. It follows the welcome, unless a single local worker serves the client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Roster {
    /// Each site's distance.
    pub sites: Vec<Distance>,
    /// The site of each device, by the client's ordinals. A site numbers its own in the same order.
    pub devices: Vec<Site>,
}

impl Message for Roster {
    fn encode(&self, message: &mut Vec<u8>) {
        message.put_list(&self.sites);
        message.put_list(&self.devices.iter().map(|site| site.0).collect::<Vec<_>>());
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let sites: Vec<Distance> = reader.list()?;
        let devices: Vec<_> = reader.bytes()?.iter().copied().map(Site).collect();
        let is_sound = (1..=MAX_SITES.into()).contains(&sites.len())
            && devices.iter().all(|site| site.index() < sites.len());
        (is_sound.then_some(Self { sites, devices })).ok_or(Malformed::Impossible("roster"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_replaces_any_earlier_one() {
        let id = Site(3).mark(Site(12).mark(0x1040));
        assert_eq!((Site::of(id), Site::FIRST.mark(id)), (Site(3), 0x1040));
    }

    #[test]
    fn seats_and_devices_must_be_among_the_sites() {
        for bad in [[2, 2], [0, 0], [0, MAX_SITES + 1]] {
            assert!(Seat::decode(&mut Reader::new(&bad)).is_err(), "{bad:?}");
        }
        let mut roster = Roster {
            sites: vec![Distance::LOCAL, Distance::REMOTE],
            devices: vec![Site(1), Site(0)],
        };
        let again = |roster: &Roster| Roster::decode(&mut Reader::new(&roster.to_bytes()));
        assert_eq!(again(&roster).as_ref(), Ok(&roster));
        roster.devices.push(Site(2));
        assert!(again(&roster).is_err());
    }
}
