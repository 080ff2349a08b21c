//! Which sites can reach a region of host memory.
//!
//! A local worker maps and pins every region. A remote one has a copy's bytes carried to it. It
//! gets a replica, which costs a comparison at each launch and wait, only of memory that a kernel
//! may touch, or that a copy needs all at once: a strided one, or a graph's.

use std::sync::Arc;

use margay_abi::{Context, Result, Status};
use margay_wire::sites::Site;

use super::{Mirror, Region, Settled};
use crate::session::Session;
use crate::{forward, thread};

/// What the sites have of one region.
#[derive(Default)]
pub struct Presence {
    /// Whether a kernel anywhere may have its address.
    is_exposed: bool,
    sites: Vec<AtSite>,
}

#[derive(Default)]
struct AtSite {
    /// The context in which the driver there has it registered.
    pinned_in: Option<Context>,
    replica: Option<Arc<Mirror>>,
    /// Whether its mirror there is kept in step at every launch and wait.
    is_mapped: bool,
    /// Whether copies of it have been carried, which may still be queued.
    has_carried: bool,
}

impl Presence {
    fn at(&mut self, site: Site) -> &mut AtSite {
        let count = self.sites.len().max(site.index() + 1);
        self.sites.resize_with(count, AtSite::default);
        &mut self.sites[site.index()]
    }
}

impl Region {
    /// Lets a site's driver reach the region. Returns the mirror through which it does, if any.
    pub fn bring_to(&self, session: &'static Session, site: Site) -> Result<Option<Arc<Mirror>>> {
        let mut presence = self.presence.lock();
        let there = presence.at(site);
        if session.channels.get(site).is_remote && there.replica.is_none() {
            // From here on copies go through the replica, which must have what earlier ones wrote.
            self.settle(site, there)?;
            session.mirrors.after_wait(session, Settled::NOTHING)?;
            let block = Arc::clone(&self.block);
            there.replica = Some(Mirror::replica(site, &self.range, block, self.shared)?);
        }
        if there.pinned_in.is_none() {
            let own = Some(self.context).filter(|context| Site::of(context.0) == site);
            let context = own.or_else(|| session.registry.read().context_on(site));
            let context = context.ok_or(Status::INVALID_CONTEXT)?;
            thread::within(context, || {
                forward::margayPin(self.block.address(), self.block.len())
            })?;
            there.pinned_in = Some(context);
        }
        Ok(there.replica.clone().or_else(|| self.mirror.clone()))
    }

    /// Whether a copy of contiguous bytes is to be carried to a site, which is then noted.
    pub fn may_carry(&self, session: &Session, site: Site) -> bool {
        let mut presence = self.presence.lock();
        let there = presence.at(site);
        let may = session.channels.get(site).is_remote && there.replica.is_none();
        there.has_carried |= may;
        may
    }

    /// Whether the driver at a site knows of the region.
    pub fn is_pinned_at(&self, site: Site) -> bool {
        self.presence.lock().at(site).pinned_in.is_some()
    }

    /// Notes that kernels at one site may touch the region from now on.
    fn map_at(&self, session: &'static Session, site: Site) -> Result {
        let mirror = self.bring_to(session, site)?;
        let mut presence = self.presence.lock();
        if let Some(mirror) = mirror.filter(|_| !presence.at(site).is_mapped) {
            session.mirrors.map(session, &mirror)?;
            presence.at(site).is_mapped = true;
        }
        Ok(())
    }

    /// Notes that kernels anywhere may touch the region from now on.
    pub fn expose(&self, session: &'static Session) -> Result {
        self.presence.lock().is_exposed = true;
        self.spread(session)
    }

    /// Gives each site that has a context what it should have of the region.
    pub(super) fn spread(&self, session: &'static Session) -> Result {
        let is_exposed = self.presence.lock().is_exposed;
        let is_in_use = |&site: &Site| {
            site == Site::of(self.context.0) || session.registry.read().context_on(site).is_some()
        };
        for site in session.channels.sites().filter(is_in_use) {
            if is_exposed {
                self.map_at(session, site)?;
            } else if !session.channels.get(site).is_remote {
                self.bring_to(session, site)?;
            }
        }
        Ok(())
    }

    fn settle(&self, site: Site, there: &mut AtSite) -> Result {
        if there.has_carried {
            thread::at_site(site, || {
                forward::margaySettle(self.block.address(), self.block.len())
            })?;
            there.has_carried = false;
        }
        Ok(())
    }

    /// Returns once no site uses the region any more.
    pub(super) fn withdraw(&self, session: &Session) -> Result {
        let mut presence = self.presence.lock();
        session.channels.sites().try_for_each(|site| {
            let there = presence.at(site);
            self.settle(site, there)?;
            if there.pinned_in.is_some() {
                thread::at_site(site, || forward::margayUnpin(self.block.address()))?;
                there.pinned_in = None;
            }
            Ok(())
        })
    }

    /// Stops keeping the region's mirrors in step.
    pub(super) fn forget_mirrors(&self, session: &Session) {
        let presence = self.presence.lock();
        let replicas = presence.sites.iter().flat_map(|there| &there.replica);
        (replicas.chain(&self.mirror)).for_each(|mirror| session.mirrors.forget(mirror));
    }

    /// Notes that a context's registrations have ended with it.
    pub(super) fn forget_pin_in(&self, context: Context) {
        let mut presence = self.presence.lock();
        (presence.at(Site::of(context.0)).pinned_in).take_if(|owner| *owner == context);
    }
}

/// Gives the sites what they should have of every region, after their contexts have changed.
pub fn spread_regions(session: &'static Session) -> Result {
    if !session.channels.are_several() {
        return Ok(());
    }
    let regions = session.registry.read().host_regions.all();
    regions.iter().try_for_each(|region| region.spread(session))
}

/// The words among a kernel's arguments that could point into a region.
pub fn host_addresses<'a>(session: &Session, bytes: &'a [u8]) -> impl Iterator<Item = u64> + 'a {
    let host = session.space.window().host();
    let words = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    words.filter(move |word| host.contains(word))
}

/// Lets work that is about to be queued at a site touch the regions at these addresses.
pub fn name(session: &'static Session, site: Site, addresses: impl Iterator<Item = u64>) -> Result {
    if !session.channels.get(site).is_remote {
        return Ok(());
    }
    for address in addresses {
        let registry = session.registry.read();
        // A pointer to the end of a range is one past its region, if that is whole pages.
        let find = |address| registry.host_regions.find(address);
        let region = find(address).or_else(|| find(address - 1));
        let region = region.map(|(region, _)| Arc::clone(region));
        drop(registry);
        region.map_or(Ok(()), |region| region.map_at(session, site))?;
    }
    Ok(())
}
