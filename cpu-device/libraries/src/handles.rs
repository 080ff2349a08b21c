//! Handles that are numbers, so that a stale one gives an error.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::error::{Error, Result};

/// The objects of one type, and the last handle given. None is given twice.
pub struct Handles<T>(Mutex<(BTreeMap<usize, T>, usize)>);

impl<T> Handles<T> {
    pub const fn new() -> Self {
        Self(Mutex::new((BTreeMap::new(), 0)))
    }

    pub fn add(&self, object: T) -> usize {
        let (objects, last) = &mut *self.0.lock();
        *last += 1;
        objects.insert(*last, object);
        *last
    }

    pub fn remove(&self, handle: usize) -> Result {
        self.0
            .lock()
            .0
            .remove(&handle)
            .map(drop)
            .ok_or(Error::Handle)
    }

    /// Uses an object. Every handle of the type is locked meanwhile, so this must not wait.
    pub fn with<R>(&self, handle: usize, action: impl FnOnce(&mut T) -> R) -> Result<R> {
        self.0
            .lock()
            .0
            .get_mut(&handle)
            .map(action)
            .ok_or(Error::Handle)
    }
}

impl<T: Clone> Handles<T> {
    pub fn get(&self, handle: usize) -> Result<T> {
        self.with(handle, |object| object.clone())
    }
}
