//! The handles and descriptors that the program holds, and the calls that have succeeded.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use margay_abi::Context;
use margay_library_table::{Fields, Kind, Refusal, Trouble};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use xxhash_rust::xxh3::xxh3_128;

/// The most calls that are remembered. Past that the list starts afresh.
const MAX_REMEMBERED: usize = 1 << 16;
/// Set in an id that stands for a pointer. No address has it.
const ID_MARK: u64 = 1 << 62;

pub static STATE: Mutex<State> = Mutex::new(State {
    objects: FxHashMap::with_hasher(FxBuildHasher),
    successes: FxHashMap::with_hasher(FxBuildHasher),
});

/// Stands for all that decides whether a call succeeds, or for the contents of an object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Digest(pub u128);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(xxh3_128(bytes))
    }

    /// Stands for this, followed by `next`.
    pub fn then(self, next: Self) -> Self {
        Self::of([self.0.to_le_bytes(), next.0.to_le_bytes()].as_flattened())
    }

    /// One that is like no other, for contents that the guest does not know.
    pub fn unique() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self(MADE.fetch_add(1, Ordering::Relaxed).into())
    }
}

/// Which part of an object a call replaces: the function's key, and the attribute's number.
pub type Part = (u32, u64);

pub struct Object {
    kind: u32,
    /// The context in which it was made.
    pub home: Context,
    pub fields: Fields,
    pub contents: Digest,
    /// The last call that changed each part, oldest first, since parts may overlap.
    history: Vec<(Part, Digest)>,
    /// The addresses of the scalars in the program's memory that it points at.
    pub scalars: Vec<u64>,
}

impl Object {
    pub fn new(kind: &Kind, home: Context) -> Self {
        Self {
            kind: kind.key,
            home,
            fields: Fields::default(),
            contents: Digest::default(),
            history: Vec::new(),
            scalars: Vec::new(),
        }
    }

    pub fn change(&mut self, part: Part, call: Digest) {
        let before = self.history.len();
        self.history.retain(|(other, _)| *other != part);
        if self.history.len() < before {
            self.contents = self
                .history
                .iter()
                .fold(Digest::default(), |all, (_, call)| all.then(*call));
        }
        self.history.push((part, call));
        self.contents = self.contents.then(call);
    }
}

pub struct State {
    pub objects: FxHashMap<u64, Object>,
    /// The calls that have succeeded, with the replies of those that are answered from memory.
    successes: FxHashMap<Digest, Option<Arc<Vec<u8>>>>,
}

impl State {
    pub fn object(&self, id: u64, kind: &Kind) -> Result<&Object, Refusal> {
        let object = self
            .objects
            .get(&id)
            .filter(|object| kind.accepts(object.kind));
        object.ok_or_else(|| kind.stale())
    }

    pub fn recall(&self, call: Digest) -> Option<Option<Arc<Vec<u8>>>> {
        self.successes.get(&call).cloned()
    }

    pub fn remember(&mut self, call: Digest, reply: Option<Arc<Vec<u8>>>) {
        if self.successes.len() >= MAX_REMEMBERED {
            self.successes.clear();
        }
        self.successes.insert(call, reply);
    }
}

/// An id for a new object. None is used twice, so a stale one is always noticed.
pub fn mint(kind: &Kind) -> Result<u64, Refusal> {
    static MADE: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
    let serial = MADE[usize::from(kind.is_narrow)].fetch_add(1, Ordering::Relaxed) + 1;
    match kind.is_narrow {
        false => Ok(ID_MARK | serial << 4),
        true if i32::try_from(serial).is_ok() => Ok(serial),
        true => Err(Trouble::Exhausted.because("the program has made 2,147,483,647 plans")),
    }
}

/// Whether a word that stands for a pointer is an id, and no address.
pub fn is_id(word: u64) -> bool {
    word & ID_MARK != 0
}

/// The number that all descriptors share in a command's scope, which has room for only three keys.
pub const DESCRIPTORS: u32 = 1;

/// The number for a handle in a command's scope. Two that share one only wait for each other.
pub fn scope_number(id: u64) -> u32 {
    let serial = if is_id(id) { (id >> 4) * 2 } else { id * 2 + 1 };
    DESCRIPTORS + 1 + u32::try_from(serial % (1 << 28)).unwrap_or_default()
}
