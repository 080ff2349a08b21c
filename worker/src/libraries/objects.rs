//! The libraries' handles and descriptors, by the ids that the client made for them.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use margay_library_table::{Fields, Kind, MAX_HOST_SCALARS, Refusal, Trouble};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

/// The most objects that a client may hold, which keeps it from exhausting the host's memory.
const MAX_OBJECTS: usize = 1 << 20;

/// Room for one scalar of any type.
#[derive(Default)]
#[repr(align(16))]
pub struct Scalar(pub AtomicU64);

pub struct Object {
    kind: u32,
    /// The library's own handle.
    pub handle: u64,
    pub fields: Mutex<Fields>,
    /// The device addresses that a variant pack points at.
    pub addresses: Mutex<Vec<u64>>,
    scalars: OnceLock<Box<[Scalar]>>,
}

impl Object {
    /// What a variant pack points at in place of the program's scalars. They never move.
    pub fn scalars(&self) -> &[Scalar] {
        self.scalars
            .get_or_init(|| (0..MAX_HOST_SCALARS).map(|_| Scalar::default()).collect())
    }
}

#[derive(Default)]
pub struct Objects(RwLock<FxHashMap<u64, Arc<Object>>>);

impl Objects {
    /// The object with this id. It is not destroyed while the caller holds it.
    pub fn get(&self, id: u64, kind: &Kind) -> Result<Arc<Object>, Refusal> {
        let objects = self.0.read();
        let object = objects.get(&id).filter(|object| kind.accepts(object.kind));
        object.cloned().ok_or_else(|| kind.stale())
    }

    /// The id of one of the library's handles, or zero.
    pub fn id(&self, handle: u64, kind: &Kind) -> u64 {
        let objects = self.0.read();
        let found = objects
            .iter()
            .find(|(_, object)| object.handle == handle && kind.accepts(object.kind));
        found.map_or(0, |(&id, _)| id)
    }

    /// Checks that an object can be made under this id.
    pub fn expect(&self, id: u64) -> Result<(), Refusal> {
        let objects = self.0.read();
        if objects.contains_key(&id) {
            return Err(Trouble::Invalid.because("the id of its new object is taken"));
        }
        if objects.len() >= MAX_OBJECTS {
            return Err(Trouble::Exhausted.because(format_args!(
                "the program holds {MAX_OBJECTS} handles and descriptors; destroy some"
            )));
        }
        Ok(())
    }

    pub fn create(&self, id: u64, kind: &Kind, handle: u64, fields: Fields) {
        let object = Object {
            kind: kind.key,
            handle,
            fields: Mutex::new(fields),
            addresses: Mutex::default(),
            scalars: OnceLock::new(),
        };
        self.restore(id, Arc::new(object));
    }

    /// Withdraws an object that is about to be destroyed, if only the caller holds it.
    pub fn withdraw(&self, id: u64, object: &Arc<Object>) -> Result<(), Refusal> {
        let mut objects = self.0.write();
        if Arc::strong_count(object) != 2 || objects.remove(&id).is_none() {
            return Err(Trouble::Invalid.because("another thread is using the object"));
        }
        Ok(())
    }

    /// Puts back an object that the library did not destroy.
    pub fn restore(&self, id: u64, object: Arc<Object>) {
        self.0.write().insert(id, object);
    }
}
