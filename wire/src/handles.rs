//! The ids that stand for the driver's handles in a client, and the tables that hold them.
//!
//! An id is a site, a serial number, the handle's kind and two flags. None is ever reused, so a stale one
//! is always noticed. Its low bits are clear, as a pointer's would be.

use std::sync::atomic::{AtomicU64, Ordering};

use margay_abi::{Handle, HandleKind, Stream};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::sites::Site;

const WORKER_MADE: u64 = 1 << 4;
const NON_BLOCKING: u64 = 1 << 5;
const KIND_SHIFT: u32 = 6;
const SERIAL_SHIFT: u32 = 12;

/// Makes ids. The client makes those of objects that it creates, and the worker those of objects
/// that the driver reveals.
#[derive(Debug)]
pub struct Mint {
    made: AtomicU64,
    flags: u64,
}

impl Mint {
    /// The client's.
    pub const fn client() -> Self {
        Self {
            made: AtomicU64::new(0),
            flags: 0,
        }
    }

    /// That of a site's worker.
    pub fn worker(site: Site) -> Self {
        Self {
            made: AtomicU64::new(0),
            flags: site.mark(WORKER_MADE),
        }
    }

    /// An id that has not been used.
    pub fn next<H: Handle>(&self) -> H {
        let serial = self.made.fetch_add(1, Ordering::Relaxed) + 1;
        H::from_bits(serial << SERIAL_SHIFT | (H::KIND as u64) << KIND_SHIFT | self.flags)
    }
}

/// Whether `id` has the form of a handle of that kind.
#[inline]
pub fn is_kind(id: u64, kind: HandleKind) -> bool {
    (id % (1 << SERIAL_SHIFT)) >> KIND_SHIFT == kind as u64
}

/// Whether `id` has the form that a client may give a new object.
pub fn is_client_made<H: Handle>(id: H) -> bool {
    is_kind(id.bits(), H::KIND) && id.bits() & WORKER_MADE == 0
}

pub(crate) fn serial(id: u64) -> u64 {
    id >> SERIAL_SHIFT
}

/// Marks a new stream's id as that of one which the legacy stream does not order against.
pub fn non_blocking(stream: Stream) -> Stream {
    Stream(stream.0 | NON_BLOCKING)
}

/// Whether the legacy stream orders against a stream.
pub fn is_blocking(stream: Stream) -> bool {
    stream.0 & NON_BLOCKING == 0
}

/// The ids that an object ends with. Zero is none.
pub type Owners = [u64; 2];

/// Values by id, each of which ends when one of its owners does.
#[derive(Debug)]
pub struct Table<V> {
    entries: FxHashMap<u64, (V, Owners)>,
    /// An owner need not have an entry of its own.
    owned: FxHashMap<u64, FxHashSet<u64>>,
}

impl<V> Default for Table<V> {
    fn default() -> Self {
        Self {
            entries: FxHashMap::default(),
            owned: FxHashMap::default(),
        }
    }
}

impl<V> Table<V> {
    /// How many ids have a value.
    pub fn count(&self) -> usize {
        self.entries.len()
    }

    /// The value of `id`.
    #[inline]
    pub fn get(&self, id: u64) -> Option<&V> {
        self.entries.get(&id).map(|(value, _)| value)
    }

    /// The value of `id`, to change.
    pub fn get_mut(&mut self, id: u64) -> Option<&mut V> {
        self.entries.get_mut(&id).map(|(value, _)| value)
    }

    /// What `id` ends with.
    pub fn owners(&self, id: u64) -> Option<Owners> {
        self.entries.get(&id).map(|&(_, owners)| owners)
    }

    /// Gives `id` a value and owners, in place of any that it had.
    pub fn insert(&mut self, id: u64, owners: Owners, value: V) {
        self.detach(id);
        for owner in owners.into_iter().filter(|&owner| owner != 0) {
            self.owned.entry(owner).or_default().insert(id);
        }
        self.entries.insert(id, (value, owners));
    }

    /// Removes `id` and all that it owns, and returns what was removed.
    pub fn remove(&mut self, id: u64) -> Vec<(u64, V)> {
        let mut removed = self.remove_owned(id);
        removed.extend(self.detach(id).map(|value| (id, value)));
        removed
    }

    /// Removes all that `id` owns, and returns it.
    pub fn remove_owned(&mut self, id: u64) -> Vec<(u64, V)> {
        let mut removed = Vec::new();
        let mut pending: Vec<u64> = self.owned.remove(&id).into_iter().flatten().collect();
        while let Some(next) = pending.pop() {
            pending.extend(self.owned.remove(&next).into_iter().flatten());
            removed.extend(self.detach(next).map(|value| (next, value)));
        }
        removed
    }

    fn detach(&mut self, id: u64) -> Option<V> {
        let (value, owners) = self.entries.remove(&id)?;
        for owner in owners {
            if self
                .owned
                .get_mut(&owner)
                .is_some_and(|ids| ids.remove(&id) && ids.is_empty())
            {
                self.owned.remove(&owner);
            }
        }
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use margay_abi::Event;

    use super::*;

    #[test]
    fn an_id_tells_its_kind_and_maker() {
        let event: Event = Mint::client().next();
        assert!(is_client_made(event) && !is_client_made(Stream(event.0)));
        assert!(!is_client_made(Mint::worker(Site::FIRST).next::<Event>()));
        assert!(!Mint::client().next::<Stream>().is_builtin());
    }

    #[test]
    fn an_object_ends_with_either_owner() {
        let mut table = Table::default();
        table.insert(1, [0, 0], "context");
        table.insert(3, [2, 0], "kernel");
        table.insert(4, [3, 1], "function");
        table.insert(5, [1, 0], "stream");
        assert_eq!(table.remove(2).len(), 2);
        assert_eq!(table.remove_owned(1), [(5, "stream")]);
        assert_eq!((table.count(), table.owned.len()), (1, 0));
    }
}
