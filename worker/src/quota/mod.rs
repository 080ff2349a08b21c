//! What the client holds of its tenant's quotas, so that each free gives back what was charged.
//!
//! Memory is charged before the driver is asked for it and refunded once the driver has it back, so
//! the tenant never holds more than it was charged for.

pub mod arrays;
pub mod clear;
pub mod clear_graph;
pub mod graphs;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use margay_abi::*;
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::account::{Charge, Gpu};
use crate::visit::Relaxed;

/// What one charge is for. Handles are the driver's.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Item {
    Memory(DevicePtr),
    Array(Array),
    Mipmap(MipmappedArray),
    Pinned(u64),
    Managed(u64),
}

/// What takes an item with it when it ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// By its id.
    Context(Context),
    Pool(MemPool),
    Nothing,
}

/// Where the driver keeps memory that no allocation uses.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Store {
    Pool(MemPool),
    Graphs(Device),
}

pub struct Cache {
    pub gpu: Gpu,
    /// What its allocations are charged.
    in_use: u64,
    /// For what it holds beyond that.
    spare: Option<Charge>,
}

#[derive(Default)]
pub struct Books {
    items: FxHashMap<Item, (Charge, Owner)>,
    pub caches: FxHashMap<Store, Cache>,
    graphs: FxHashMap<GraphExec, Vec<(Gpu, Charge)>>,
    /// Physical memory, once for each reference. It lasts until it is also unmapped.
    pub physical: FxHashMap<Allocation, Vec<Arc<Charge>>>,
    pub mappings: BTreeMap<DevicePtr, Arc<Charge>>,
    /// Physical memory that others may hold for as long as they like.
    pub exported: FxHashMap<usize, Arc<Charge>>,
}

#[derive(Default)]
pub struct Holdings {
    books: Mutex<Books>,
    has_caches: AtomicBool,
}

impl Holdings {
    pub fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock()
    }

    /// Takes some of the quota, emptying the client's own caches if it must.
    pub fn charge(&self, driver: &Driver, gpu: Gpu, bytes: u64) -> Result<Charge> {
        if let Some(charge) = gpu.try_charge(bytes) {
            return Ok(charge);
        }
        let _relaxed = Relaxed::new(driver);
        for (store, cache) in &mut self.books().caches {
            if cache.gpu.ordinal == gpu.ordinal {
                store.trim(driver);
                cache.settle(driver, *store);
            }
        }
        gpu.charge(bytes)
    }

    pub fn keep(&self, item: Item, charge: Charge, owner: Owner) {
        let mut books = self.books();
        if let Some(cache) = books.cache_of(owner) {
            cache.in_use += charge.bytes();
        }
        books.items.insert(item, (charge, owner));
    }

    /// Has the driver free an item. It leaves the books first, since its name may be reused at once.
    pub fn free(&self, driver: &Driver, item: Item, free: impl FnOnce() -> Result) -> Result {
        let held = self.books().items.remove(&item);
        let outcome = free();
        let Some((charge, owner)) = held else {
            return outcome;
        };
        let mut books = self.books();
        if outcome.is_err() {
            books.items.insert(item, (charge, owner));
        } else if let (Owner::Pool(pool), Some(cache)) = (owner, books.cache_of(owner)) {
            let _relaxed = Relaxed::new(driver);
            cache.take_back(driver, Store::Pool(pool), charge);
        }
        outcome
    }

    /// Refunds host memory that the driver no longer has registered.
    pub fn unpin(&self, address: u64) {
        let items = &mut self.books().items;
        items.remove(&Item::Pinned(address));
        items.remove(&Item::Managed(address));
    }

    /// Refunds what ended with a context.
    pub fn end_context(&self, id: Context) {
        self.books()
            .items
            .retain(|_, (_, owner)| *owner != Owner::Context(id));
    }

    /// A destroyed pool keeps only what is still allocated.
    pub fn end_pool(&self, pool: MemPool, destroy: impl FnOnce() -> Result) -> Result {
        // Locked throughout, so that nothing asks the driver about a pool that is gone.
        let mut books = self.books();
        destroy()?;
        books.caches.remove(&Store::Pool(pool));
        for (_, owner) in books
            .items
            .values_mut()
            .filter(|(_, owner)| *owner == Owner::Pool(pool))
        {
            *owner = Owner::Nothing;
        }
        Ok(())
    }

    /// Books an executable graph, with what its allocations need of each device.
    pub fn keep_graph(&self, exec: GraphExec, charges: Vec<(Gpu, Charge)>) {
        for (gpu, charge) in &charges {
            let store = Store::Graphs(gpu.ordinal);
            self.watch(store, *gpu);
            self.books()
                .caches
                .entry(store)
                .and_modify(|cache| cache.in_use += charge.bytes());
        }
        self.books().graphs.insert(exec, charges);
    }

    /// What a destroyed graph leaves allocated or cached stays charged, as its device's spare.
    pub fn end_graph(
        &self,
        driver: &Driver,
        exec: GraphExec,
        destroy: impl FnOnce() -> Result,
    ) -> Result {
        let charges = self.books().graphs.remove(&exec);
        let outcome = destroy();
        let Some(charges) = charges else {
            return outcome;
        };
        let (mut books, _relaxed) = (self.books(), Relaxed::new(driver));
        if outcome.is_err() {
            books.graphs.insert(exec, charges);
            return outcome;
        }
        for (gpu, charge) in charges {
            let store = Store::Graphs(gpu.ordinal);
            if let Some(cache) = books.caches.get_mut(&store) {
                cache.take_back(driver, store, charge);
            }
        }
        outcome
    }

    /// Starts counting what a store holds, unless that has begun.
    pub fn watch(&self, store: Store, gpu: Gpu) {
        let cache = Cache {
            gpu,
            in_use: 0,
            spare: None,
        };
        self.books().caches.entry(store).or_insert(cache);
        self.has_caches.store(true, Ordering::Relaxed);
    }

    #[inline]
    pub fn has_caches(&self) -> bool {
        self.has_caches.load(Ordering::Relaxed)
    }

    /// Asks the driver what each store holds now.
    pub fn settle(&self, driver: &Driver) {
        if self.has_caches() {
            let _relaxed = Relaxed::new(driver);
            for (store, cache) in &mut self.books().caches {
                cache.settle(driver, *store);
            }
        }
    }
}

impl Books {
    fn cache_of(&mut self, owner: Owner) -> Option<&mut Cache> {
        match owner {
            Owner::Pool(pool) => self.caches.get_mut(&Store::Pool(pool)),
            _ => None,
        }
    }
}

impl Cache {
    fn take_back(&mut self, driver: &Driver, store: Store, charge: Charge) {
        self.in_use = self.in_use.saturating_sub(charge.bytes());
        drop(charge);
        self.settle(driver, store);
    }

    pub fn settle(&mut self, driver: &Driver, store: Store) {
        if let Ok(reserved) = store.reserved(driver) {
            self.spare = None;
            self.spare = Some(self.gpu.force_charge(reserved.saturating_sub(self.in_use)));
        }
    }

    pub fn has_spare(&self) -> bool {
        self.spare.as_ref().is_some_and(|spare| spare.bytes() > 0)
    }
}

impl Store {
    fn reserved(self, driver: &Driver) -> Result<u64> {
        let mut bytes = 0_u64;
        // SAFETY: the pool lives while it is in the books, and both attributes are one word.
        unsafe {
            match self {
                Self::Pool(pool) => driver.cuMemPoolGetAttribute(
                    pool,
                    PoolAttribute::RESERVED_MEM_CURRENT,
                    HostPtr::new(&raw mut bytes),
                ),
                Self::Graphs(device) => driver.cuDeviceGetGraphMemAttribute(
                    device,
                    GraphMemAttribute::RESERVED_MEM_CURRENT,
                    &mut bytes,
                ),
            }
        }?;
        Ok(bytes)
    }

    fn trim(self, driver: &Driver) {
        // SAFETY: the pool lives while it is in the books. At worst its memory stays charged.
        let _ = unsafe {
            match self {
                Self::Pool(pool) => driver.cuMemPoolTrimTo(pool, 0),
                Self::Graphs(device) => driver.cuDeviceGraphMemTrim(device),
            }
        };
    }
}
