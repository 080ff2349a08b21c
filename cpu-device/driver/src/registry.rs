//! The tables that turn handles into objects.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use margay_abi::{Pod, Result, Status};
use parking_lot::RwLock;

/// A number that is given out once in the life of the process.
pub fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A handle that no object of any kind has had, so stale and mistyped handles name nothing.
pub fn new_handle<H: Pod>() -> H {
    // Like a pointer, it is aligned, and is neither a small integer nor fits in 32 bits.
    bytemuck::cast((1 << 40) + unique_id() * 16)
}

/// The live objects of one kind.
pub struct Registry<H, T> {
    objects: RwLock<BTreeMap<u64, Arc<T>>>,
    unknown: Status,
    handle: PhantomData<H>,
}

impl<H: Pod, T> Registry<H, T> {
    /// An empty table, which answers `unknown` to a handle that names nothing.
    pub const fn new(unknown: Status) -> Self {
        Self {
            objects: RwLock::new(BTreeMap::new()),
            unknown,
            handle: PhantomData,
        }
    }

    /// Adds an object under a new handle.
    pub fn add(&self, object: impl Into<Arc<T>>) -> H {
        let handle = new_handle();
        self.insert(handle, object);
        handle
    }

    /// Adds an object that already has its handle.
    pub fn insert(&self, handle: H, object: impl Into<Arc<T>>) -> Arc<T> {
        let object = object.into();
        self.objects
            .write()
            .insert(bytemuck::cast(handle), object.clone());
        object
    }

    /// The object that a handle names.
    pub fn get(&self, handle: H) -> Result<Arc<T>> {
        self.objects
            .read()
            .get(&bytemuck::cast(handle))
            .cloned()
            .ok_or(self.unknown)
    }

    /// Ends a handle. The object lives on while work refers to it.
    pub fn remove(&self, handle: H) -> Result<Arc<T>> {
        self.objects
            .write()
            .remove(&bytemuck::cast(handle))
            .ok_or(self.unknown)
    }

    /// Ends the handles of the objects that `doomed` picks.
    pub fn remove_if(&self, doomed: impl Fn(&T) -> bool) {
        let removed: Vec<_> = self
            .objects
            .write()
            .extract_if(.., |_, object| doomed(object))
            .collect();
        // Dropping an object may take the lock again.
        drop(removed);
    }

    /// Every object, oldest first.
    pub fn all(&self) -> Vec<Arc<T>> {
        self.objects.read().values().cloned().collect()
    }
}
