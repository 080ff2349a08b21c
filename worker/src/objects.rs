//! Translates between the client's ids and the driver's handles. The driver never sees an id, and
//! the client never sees a handle.

use margay_abi::{Context, Handle, HandleKind, Result, Status};
use margay_wire::codec::Malformed;
use margay_wire::handles::{self, Mint, Owners, Table};
use margay_wire::sites::Site;
use parking_lot::RwLock;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::frame::Failure;

/// The most handles that a client may hold, which keeps it from exhausting the host's memory.
const MAX_HANDLES: usize = 1 << 22;

/// An object about to be created: the id that the client chose, and room for the driver's handle.
pub struct Newborn<H> {
    id: H,
    pub handle: H,
}

struct Object {
    kind: HandleKind,
    handle: u64,
    /// More than one only for physical allocations, which the driver counts.
    references: u32,
}

#[derive(Default)]
struct Tables {
    objects: Table<Object>,
    ids: FxHashMap<(HandleKind, u64), u64>,
    contexts: FxHashSet<Context>,
}

pub struct Objects {
    tables: RwLock<Tables>,
    mint: Mint,
}

impl Objects {
    pub fn new(site: Site) -> Self {
        Self {
            tables: RwLock::default(),
            mint: Mint::worker(site),
        }
    }

    /// The driver's handle for a live id of the right kind. Null stays null.
    #[inline]
    pub fn handle<H: Handle>(&self, id: H) -> Result<H> {
        match id.bits() {
            0 => Ok(id),
            _ => self.look_up(id),
        }
    }

    fn look_up<H: Handle>(&self, id: H) -> Result<H> {
        let fits = |object: &&Object| {
            // CUDA takes a library's kernel wherever it takes a function.
            object.kind == H::KIND
                || (object.kind, H::KIND) == (HandleKind::Kernel, HandleKind::Function)
        };
        let handle = self
            .tables
            .read()
            .objects
            .get(id.bits())
            .filter(fits)
            .map(|object| object.handle);
        handle.map(H::from_bits).ok_or(match H::KIND {
            HandleKind::Context => Status::INVALID_CONTEXT,
            HandleKind::Graph
            | HandleKind::GraphNode
            | HandleKind::GraphExec
            | HandleKind::UserObject => Status::INVALID_VALUE,
            HandleKind::Allocation | HandleKind::MemPool => Status::INVALID_VALUE,
            _ => Status::INVALID_HANDLE,
        })
    }

    /// The id of a handle that has one.
    pub fn id<H: Handle>(&self, handle: H) -> Option<H> {
        self.tables
            .read()
            .ids
            .get(&(H::KIND, handle.bits()))
            .copied()
            .map(H::from_bits)
    }

    /// Checks the id that the client chose for a new object.
    pub fn expect<H: Handle>(&self, id: H) -> Result<Newborn<H>, Failure> {
        let tables = self.tables.read();
        if !handles::is_client_made(id) || tables.objects.get(id.bits()).is_some() {
            return Err(Malformed::Impossible("id for a new object").into());
        }
        if tables.objects.count() >= MAX_HANDLES {
            return Err(Status::OUT_OF_MEMORY.into());
        }
        Ok(Newborn {
            id,
            handle: H::from_bits(0),
        })
    }

    /// Records an object that the driver has created.
    pub fn adopt<H: Handle>(&self, newborn: &Newborn<H>, owners: Owners) {
        self.tables
            .write()
            .insert(newborn.id, newborn.handle, owners);
    }

    /// The id for a handle that the driver has returned, which gets one if it has none.
    pub fn reveal<H: Handle>(&self, handle: H, mut owners: Owners) -> H {
        if handle.bits() == 0 {
            return handle;
        }
        let mut tables = self.tables.write();
        let mut known = tables.ids.get(&(H::KIND, handle.bits())).copied();
        if H::KIND == HandleKind::GraphNode {
            if handles::is_kind(owners[0], HandleKind::GraphNode) {
                owners = tables.objects.owners(owners[0]).unwrap_or_default();
            }
            // The address may be that of a node whose graph another thread has just destroyed.
            known = known.filter(|&id| tables.objects.owners(id) == Some(owners));
        }
        let Some(id) = known else {
            let id = self.mint.next();
            tables.insert(id, handle, owners);
            return id;
        };
        if let Some(object) = tables
            .objects
            .get_mut(id)
            .filter(|_| H::KIND == HandleKind::Allocation)
        {
            object.references = object.references.saturating_add(1);
        }
        H::from_bits(id)
    }

    /// Forgets an object that the driver has destroyed, and all that it owned.
    pub fn destroy(&self, id: u64) {
        let mut tables = self.tables.write();
        if let Some(object) = tables
            .objects
            .get_mut(id)
            .filter(|object| object.references > 1)
        {
            object.references -= 1;
            return;
        }
        let removed = tables.objects.remove(id);
        tables.forget(removed);
    }

    /// Forgets all that an object owned.
    pub fn destroy_owned(&self, id: u64) {
        let mut tables = self.tables.write();
        let removed = tables.objects.remove_owned(id);
        tables.forget(removed);
    }

    /// The last in the chain of an object's first owners.
    pub fn outermost_owner(&self, mut id: u64) -> u64 {
        let tables = self.tables.read();
        // An owner is always older than what it owns, so the chain ends.
        while let Some([owner @ 1..=u64::MAX, _]) = tables.objects.owners(id) {
            id = owner;
        }
        id
    }

    /// The driver's handles of all contexts.
    pub fn contexts(&self) -> Vec<Context> {
        self.tables.read().contexts.iter().copied().collect()
    }
}

impl Tables {
    fn insert<H: Handle>(&mut self, id: H, handle: H, owners: Owners) {
        let owners = owners.map(|owner| {
            if self.objects.get(owner).is_some() {
                owner
            } else {
                0
            }
        });
        self.objects.insert(
            id.bits(),
            owners,
            Object {
                kind: H::KIND,
                handle: handle.bits(),
                references: 1,
            },
        );
        self.ids.insert((H::KIND, handle.bits()), id.bits());
        if H::KIND == HandleKind::Context {
            self.contexts.insert(Context(handle.bits()));
        }
    }

    fn forget(&mut self, removed: Vec<(u64, Object)>) {
        for (id, Object { kind, handle, .. }) in removed {
            // The driver may already have reused the address for a newer object.
            if self.ids.get(&(kind, handle)) == Some(&id) {
                self.ids.remove(&(kind, handle));
                if kind == HandleKind::Context {
                    self.contexts.remove(&Context(handle));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use margay_abi::{Allocation, Event, Function, Module};

    use super::*;

    #[test]
    fn stale_and_wrong_kind_ids_never_reach_the_driver() {
        let objects = Objects::new(Site::FIRST);
        let module = objects.reveal(Module(0xa0), [0, 0]);
        let function = objects.reveal(Function(0xb0), [module.0, 0]);
        assert_eq!(objects.reveal(Function(0xb0), [module.0, 0]), function);
        assert_eq!(objects.handle(function), Ok(Function(0xb0)));
        assert_eq!(
            objects.handle(Event(function.0)),
            Err(Status::INVALID_HANDLE)
        );
        assert_eq!(objects.handle(Function(0xb0)), Err(Status::INVALID_HANDLE));
        objects.destroy(module.0);
        assert_eq!(objects.handle(function), Err(Status::INVALID_HANDLE));
    }

    #[test]
    fn an_allocation_lasts_until_its_last_release() {
        let objects = Objects::new(Site::FIRST);
        let id = objects.reveal(Allocation(7), [0, 0]);
        objects.reveal(Allocation(7), [0, 0]);
        objects.destroy(id.0);
        assert_eq!(objects.handle(id), Ok(Allocation(7)));
        objects.destroy(id.0);
        assert_eq!(objects.handle(id), Err(Status::INVALID_VALUE));
    }
}
