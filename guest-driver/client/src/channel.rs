//! What the client keeps for each node that it has GPUs on.

use std::sync::atomic::AtomicU64;

use margay_abi::Device;
use margay_wire::sites::{Distance, Roster, Seat, Site};
use parking_lot::Mutex;

use crate::lane::Lane;

/// The way to one site's worker.
pub struct Channel {
    pub seat: Seat,
    /// Whether the worker is on another host, and so maps none of this process's memory.
    pub is_remote: bool,
    /// The last sequence number given to a command.
    pub sequence: AtomicU64,
    /// The queues of threads that have ended.
    pub spare_lanes: Mutex<Vec<Lane>>,
    /// Held while changes to replicas travel, so that the twins at both ends stay equal.
    pub replication: Mutex<()>,
}

pub struct Channels {
    all: Vec<Channel>,
    /// Each device's site, and its ordinal there. Empty with one site, whose ordinals are the client's.
    devices: Vec<(Site, Device)>,
    is_plain: bool,
    /// The last site, if it is the steward of far memory, and so has no driver.
    steward: Option<Site>,
}

impl Channels {
    /// The channels that a roster lists, or without one, that to a single local worker.
    pub fn new(roster: Option<Roster>) -> Self {
        let Roster { sites, devices } = roster.unwrap_or(Roster {
            sites: vec![Distance::LOCAL],
            devices: Vec::new(),
        });
        let channel = |(seat, &distance)| Channel {
            seat,
            is_remote: distance != Distance::LOCAL,
            sequence: AtomicU64::new(0),
            spare_lanes: Mutex::default(),
            replication: Mutex::default(),
        };
        let mut counts = vec![0; sites.len()];
        let place = |&site: &Site| {
            counts[site.index()] += 1;
            (site, counts[site.index()] - 1)
        };
        Self {
            all: Seat::all(sites.len()).zip(&sites).map(channel).collect(),
            devices: devices
                .iter()
                .map(place)
                .filter(|_| sites.len() > 1)
                .collect(),
            is_plain: sites == [Distance::LOCAL],
            steward: (Seat::all(sites.len()).last().map(Seat::site))
                .filter(|_| sites.len() > 1 && sites.ends_with(&[Distance::STEWARD])),
        }
    }

    #[inline]
    pub fn steward(&self) -> Option<Site> {
        self.steward
    }

    /// Whether there is just one worker, which maps this process's memory. Nothing is then routed.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    #[inline]
    pub fn are_several(&self) -> bool {
        self.all.len() > 1
    }

    /// Whether there is a worker at a site.
    #[inline]
    pub fn exists(&self, site: Site) -> bool {
        site.index() < self.all.len() && Some(site) != self.steward
    }

    /// The channel to a site, or to the first if a false handle has named one that does not exist.
    #[inline]
    pub fn get(&self, site: Site) -> &Channel {
        self.all.get(site.index()).unwrap_or(&self.all[0])
    }

    /// The sites that have workers.
    pub fn sites(&self) -> impl Iterator<Item = Site> + Clone + '_ {
        let all = self.all.iter().map(|channel| channel.seat.site());
        all.filter(|&site| Some(site) != self.steward)
    }

    pub fn remote_sites(&self) -> impl Iterator<Item = Site> + '_ {
        self.sites().filter(|&site| self.get(site).is_remote)
    }

    /// With several sites, each device's site and its ordinal there.
    pub fn devices(&self) -> &[(Site, Device)] {
        &self.devices
    }

    /// A device's site, and its ordinal there.
    pub fn place(&self, device: Device) -> Option<(Site, Device)> {
        match self.are_several() {
            true => self.devices.get(usize::try_from(device).ok()?).copied(),
            false => Some((Site::FIRST, device)),
        }
    }

    /// The client's ordinal for what a site has called `own`, which may stand for no device.
    pub fn ordinal(&self, site: Site, own: Device) -> Device {
        let known = (0..).zip(&self.devices).find(|&(_, &at)| at == (site, own));
        known.map_or(own, |(ordinal, _)| ordinal)
    }

    /// Whether two devices exist, and are on different nodes.
    pub fn are_apart(&self, a: Device, b: Device) -> bool {
        matches!((self.place(a), self.place(b)), (Some((a, _)), Some((b, _))) if a != b)
    }
}
