//! The constants of `margay_wire::calls`.

use super::join;
use crate::{Entry, Trait};

/// One `Call` for each forwarded entry, and the list of them all.
pub fn calls(entries: &[Entry]) -> String {
    let forwarded = || {
        entries
            .iter()
            .filter_map(|entry| Some((entry.number()?, entry)))
    };
    let constants = join(forwarded(), "\n", |(number, entry)| {
        let name = &entry.name;
        let fence = entry.is(Trait::Fence) || (entry.destroys.is_some() && !entry.is(Trait::Defer));
        let order = match (entry.is(Trait::Unordered), fence) {
            (true, _) => "Unordered",
            (false, true) => "Fence",
            (false, false) => "Scoped",
        };
        let is_optional = entry.is(Trait::Optional);
        format!(
            "/// `{name}`
            pub const {name}: Call = Call {{ number: {number}, name: {name:?}, order: Order::{order}, is_optional: {is_optional} }};"
        )
    });
    let all = join(forwarded(), ", ", |(_, entry)| entry.name.clone());
    format!(
        "{constants}\n/// Every call that this build knows.\npub const ALL: &[Call] = &[{all}];"
    )
}
