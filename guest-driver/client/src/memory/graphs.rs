//! The mirrors that graphs name. A graph reads and writes pageable memory at each launch, so its
//! copies cannot go through staging.

use std::ops::Range;
use std::sync::Arc;

use margay_abi::Result;
use margay_wire::sites::Site;
use margay_wire::window::holds;
use rustc_hash::FxHashMap;

use super::Mirror;
use super::space::len_of;
use crate::report::refuse;
use crate::session::Session;

/// By the id of a graph or an executable graph.
#[derive(Default)]
pub struct GraphMirrors(FxHashMap<u64, Vec<Arc<Mirror>>>);

impl GraphMirrors {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn of(&self, owner: u64) -> &[Arc<Mirror>] {
        self.0.get(&owner).map_or(&[], Vec::as_slice)
    }

    /// A mirror that `owner` can use for `range`, if a graph has one. Sharing it lets one copy
    /// read what another wrote, with no wait between them.
    pub fn find(
        &self,
        session: &Session,
        owner: u64,
        range: &Range<u64>,
    ) -> Result<Option<Arc<Mirror>>> {
        let all = self.of(owner).iter().chain(self.0.values().flatten());
        let mut all = all.filter(|mirror| mirror.serves(session, Site::of(owner)));
        let found = all.find(|mirror| holds(mirror.range(), range.start, len_of(range)));
        let overlaps = |mirror: &Arc<Mirror>| {
            mirror.range().start < range.end && range.start < mirror.range().end
        };
        if found.is_none() && self.of(owner).iter().any(overlaps) {
            return Err(refuse(
                "a graph whose copies of pageable memory overlap in part",
                "allocate the buffer with cuMemHostAlloc",
            ));
        }
        Ok(found.cloned())
    }

    /// The program's address for one in a mirror's shadow.
    pub fn to_program(&self, shared: u64) -> Option<u64> {
        self.0.values().flatten().find_map(|mirror| {
            let range = mirror.range();
            let own = range
                .start
                .checked_add(shared.checked_sub(mirror.to_shared(range.start))?)?;
            range.contains(&own).then_some(own)
        })
    }

    pub fn add(&mut self, owner: u64, mirror: Arc<Mirror>) {
        let mirrors = self.0.entry(owner).or_default();
        if !mirrors.iter().any(|known| Arc::ptr_eq(known, &mirror)) {
            mirrors.push(mirror);
        }
    }

    /// Gives `heir` the mirrors of `original`, whose nodes it has copied.
    pub fn inherit(&mut self, heir: u64, original: u64) {
        for mirror in self.of(original).to_vec() {
            self.add(heir, mirror);
        }
    }

    pub fn remove(&mut self, owner: u64) -> Vec<Arc<Mirror>> {
        self.0.remove(&owner).unwrap_or_default()
    }
}
