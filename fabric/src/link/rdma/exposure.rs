//! The relay's half of bulk data: it registers, and the adapters do the rest.

use std::collections::HashMap;

use margay_verbs::{Access, Connection, Region};

use super::rails::Rails;
use crate::link::{Exposure, Grant, LinkError};
use crate::memory::Span;

/// The regions of one client that its gateway can reach. A grant holds the key for each rail.
pub struct Registrations {
    /// By their first address, with one registration for each adapter.
    regions: HashMap<usize, Vec<Region>>,
    _lanes: Vec<Connection>,
    rails: Rails,
}

impl Registrations {
    pub fn new(rails: Rails, lanes: Vec<Connection>) -> Self {
        Self {
            regions: HashMap::new(),
            _lanes: lanes,
            rails,
        }
    }
}

impl Exposure for Registrations {
    fn expose(&mut self, region: Span) -> Result<Grant, LinkError> {
        let registrations = self.rails.domains().iter().map(|domain| {
            // SAFETY: the client may change it at any time, and it is withdrawn before it is unmapped.
            unsafe { Region::new(domain, region.start(), region.len(), Access::Remote) }
        });
        let registrations = registrations.collect::<Result<Vec<_>, _>>()?;
        let mut grant = Grant::default();
        for (rail, key) in grant.0[..self.rails.count()].iter_mut().enumerate() {
            *key = registrations[self.rails.domain_index(rail)]
                .remote_key()
                .into();
        }
        self.regions
            .insert(region.start().addr().get(), registrations);
        Ok(grant)
    }

    fn withdraw(&mut self, region: Span) -> Result<(), LinkError> {
        self.regions.remove(&region.start().addr().get());
        Ok(())
    }
}
