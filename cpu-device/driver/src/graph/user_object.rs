//! User objects: the program's resources, counted so that graphs can keep them.

use std::sync::Arc;

use margay_abi::{self as abi, Result, Status};
use parking_lot::Mutex;

use crate::callbacks;
use crate::check::{given, valid};
use crate::registry::{Registry, new_handle};
use crate::work::HostCall;

/// Every object to which the program or a graph has a reference.
pub static USER_OBJECTS: Registry<abi::UserObject, UserObject> =
    Registry::new(Status::INVALID_VALUE);

/// A user object.
pub struct UserObject {
    handle: abi::UserObject,
    destructor: HostCall,
    references: Mutex<u64>,
}

impl UserObject {
    /// Makes an object.
    pub fn create(destructor: HostCall, references: u64) -> abi::UserObject {
        let handle = new_handle();
        USER_OBJECTS.insert(
            handle,
            Self {
                handle,
                destructor,
                references: Mutex::new(references),
            },
        );
        handle
    }

    /// Adds references, unless the last has gone.
    pub fn retain(&self, count: u64) -> Result {
        let mut references = self.references.lock();
        valid(*references > 0)?;
        *references += count;
        Ok(())
    }

    /// Takes references away. After the last, the destructor runs on the callback thread.
    pub fn release(&self, count: u64) -> Result {
        let mut references = self.references.lock();
        *references = given(references.checked_sub(count))?;
        if *references == 0 {
            let destructor = USER_OBJECTS.remove(self.handle)?.destructor;
            callbacks::post(move || destructor.invoke());
        }
        Ok(())
    }
}

/// Some references to one object, which are released on drop.
pub struct References {
    object: Arc<UserObject>,
    count: u64,
}

impl References {
    /// Takes over references that have been counted.
    pub fn adopt(object: Arc<UserObject>, count: u64) -> Self {
        Self { object, count }
    }

    /// Releases `count` of the references to an object that a list holds.
    pub fn release_from(list: &mut Vec<Self>, object: &Arc<UserObject>, count: u64) -> Result {
        let is_to_object = |references: &Self| references.object.handle == object.handle;
        let held: u64 = list
            .iter()
            .filter(|references| is_to_object(references))
            .map(|references| references.count)
            .sum();
        let kept = given(held.checked_sub(count))?;
        object.retain(kept)?;
        list.retain(|references| !is_to_object(references));
        list.extend((kept > 0).then(|| Self::adopt(object.clone(), kept)));
        Ok(())
    }
}

impl Clone for References {
    fn clone(&self) -> Self {
        // The count fails only if the program has released references that were not its own.
        let _ = self.object.retain(self.count);
        Self::adopt(self.object.clone(), self.count)
    }
}

impl Drop for References {
    fn drop(&mut self) {
        let _ = self.object.release(self.count);
    }
}
