//! cuBLASLt's descriptors that callers keep in memory of their own.
//!
//! Those are copied as bytes and never destroyed, so no object can stand behind one. It holds the
//! number of a recipe, which never changes. Each call makes a descriptor from that, and destroys it.

use std::collections::BTreeMap;

use margay_abi::HostPtr;
use margay_library_table::{Element, Entry, Form, Kind, Refusal, Trouble, key};
use parking_lot::Mutex;

use crate::{Function, Outcome, forward, objects};

/// The most different descriptors that a program may have set up in its own memory.
const MAX_RECIPES: usize = 1 << 20;
/// The first word of such a descriptor. The second is its recipe's number.
const MAGIC: u64 = u64::from_le_bytes(*b"MargayLt");

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Recipe {
    /// What the names of its kind's functions start with.
    stem: &'static str,
    /// The arguments of `Create`, after the first.
    arguments: Vec<u64>,
    attributes: BTreeMap<u64, Vec<u8>>,
}

struct Recipes {
    all: Vec<Recipe>,
    numbers: BTreeMap<Recipe, u64>,
}

static RECIPES: Mutex<Recipes> = Mutex::new(Recipes {
    all: Vec::new(),
    numbers: BTreeMap::new(),
});

impl Recipe {
    fn load(address: u64, kind: &Kind) -> Result<Self, Refusal> {
        // SAFETY: see the crate's comment. Every such descriptor is longer than this.
        let [magic, number] = unsafe { HostPtr::at(address).cast::<[u64; 2]>().read_unaligned() };
        let index = usize::try_from(number).ok().filter(|_| magic == MAGIC);
        index
            .and_then(|index| RECIPES.lock().all.get(index).cloned())
            .ok_or_else(|| kind.stale())
    }

    fn store(self, address: u64) -> Outcome {
        let Recipes { all, numbers } = &mut *RECIPES.lock();
        if all.len() >= MAX_RECIPES && !numbers.contains_key(&self) {
            return Err(Trouble::Exhausted.because("the program has set up too many different descriptors in its own memory; use the Create functions"));
        }
        let number = *numbers.entry(self).or_insert_with_key(|recipe| {
            all.push(recipe.clone());
            all.len() as u64 - 1
        });
        // SAFETY: as in `load`.
        unsafe {
            HostPtr::at(address)
                .cast::<[u64; 2]>()
                .write_unaligned([MAGIC, number])
        };
        Ok(0)
    }
}

/// A descriptor made from a recipe, for one call.
struct Temporary {
    /// Any function of its library.
    sibling: Function,
    stem: &'static str,
    id: u64,
}

impl Temporary {
    /// Makes it, or returns the status with which the library refused.
    fn new(sibling: Function, recipe: &Recipe) -> Result<Result<Self, u64>, Refusal> {
        let mut made = Self {
            sibling,
            stem: recipe.stem,
            id: 0,
        };
        let place = HostPtr::new(&raw mut made.id).address();
        let mut status = made.call("Create", &[&[place], &recipe.arguments[..]].concat())?;
        for (&attribute, value) in &recipe.attributes {
            if status == 0 {
                let start = HostPtr::new(value.as_ptr()).address();
                status = made.call(
                    "SetAttribute",
                    &[made.id, attribute, start, value.len() as u64],
                )?;
            }
        }
        Ok(if status == 0 { Ok(made) } else { Err(status) })
    }

    fn call(&self, verb: &str, words: &[u64]) -> Outcome {
        let entry = self
            .sibling
            .library
            .table()
            .find(key(&format!("{}{verb}", self.stem)));
        let entry = entry.ok_or_else(|| {
            Trouble::Unsupported.because("its kind of descriptor is not forwarded")
        })?;
        forward::call(
            Function {
                entry,
                ..self.sibling
            },
            words,
        )
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        if self.id != 0 {
            // If the channel has failed, the call itself has said so.
            let _ = self.call("Destroy", &[self.id]);
        }
    }
}

/// The arguments that are descriptors in the caller's memory.
fn find(entry: &'static Entry, words: &[u64]) -> impl Iterator<Item = (usize, &'static Kind)> {
    let arguments = entry.parameters.iter().zip(words).enumerate();
    arguments.filter_map(|(index, (parameter, &word))| match parameter.form {
        Form::Value(Element::Object(kind))
            if kind.is_in_place && word != 0 && !objects::is_id(word) =>
        {
            Some((index, kind))
        }
        _ => None,
    })
}

/// Whether any argument is a descriptor in the caller's memory.
pub fn is_among(entry: &'static Entry, words: &[u64]) -> bool {
    find(entry, words).next().is_some()
}

/// Serves `...Init_internal(descriptor, size, ...)`.
pub fn initialize(function: Function, words: &[u64]) -> Outcome {
    let &[address @ 1..=u64::MAX, size, ref arguments @ ..] = words else {
        return Err(Trouble::Invalid.because("its descriptor is null"));
    };
    if size < size_of::<[u64; 2]>() as u64 {
        return Err(Trouble::Exhausted.because("its descriptor is too small"));
    }
    let recipe = Recipe {
        stem: function.entry.name.trim_end_matches("Init_internal"),
        arguments: arguments.to_vec(),
        attributes: BTreeMap::new(),
    };
    Temporary::new(function, &recipe)?.map_or_else(Ok, |_| recipe.store(address))
}

/// Forwards a call that names such descriptors.
pub fn call(function: Function, words: &[u64]) -> Outcome {
    let entry = function.entry;
    let (mut replaced, mut made) = (words.to_vec(), Vec::new());
    for (index, kind) in find(entry, words) {
        let recipe = Recipe::load(words[index], kind)?;
        match Temporary::new(function, &recipe)? {
            Ok(_) if entry.effects.destroys.is_some() => return Err(kind.stale()),
            Ok(temporary) => {
                replaced[index] = temporary.id;
                made.push((recipe, temporary));
            }
            Err(status) => return Ok(status),
        }
    }
    let status = forward::call(function, &replaced)?;
    match (words, made.pop()) {
        // Only `...SetAttribute(descriptor, attribute, value, size)` changes one.
        (&[address, attribute, value, size], Some((mut recipe, _)))
            if status == 0 && entry.changes(0) =>
        {
            // SAFETY: see the crate's comment.
            let value = unsafe { HostPtr::at(value).slice(size.try_into().unwrap_or_default()) };
            recipe.attributes.insert(
                entry.parameters[1].extend(attribute),
                value.unwrap_or_default().to_vec(),
            );
            recipe.store(address)
        }
        _ => Ok(status),
    }
}
