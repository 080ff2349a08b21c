//! One call's arguments, and where its pointers point. Both ends work that out alike, and the
//! worker takes nothing of it on trust.

use std::fmt::Display;

use crate::{Access, Element, Entry, Expression, Fields, Pointer, Target, Trouble};

/// The most bytes of the program's own memory that one call may name.
pub const MAX_HOST_LEN: usize = 1 << 30;

/// One argument.
#[derive(Clone, Copy, Debug, Default)]
pub struct Argument<'a> {
    /// Its value, id or address.
    pub word: u64,
    /// What is remembered of the object that it names.
    pub fields: Fields,
    /// The host memory that it points at, once that is known.
    pub bytes: &'a [u8],
}

/// Where a pointer points in one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Nowhere.
    Null,
    /// At device memory, of at least this many bytes if that is known.
    Device(Option<usize>),
    /// At the program's own memory.
    Host {
        /// What it holds.
        element: Element,
        /// Its length in bytes.
        len: usize,
        /// Whether the request carries it.
        is_sent: bool,
        /// Whether the reply does.
        is_returned: bool,
    },
}

/// A call that does not reach its library, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// Chooses the status.
    pub trouble: Trouble,
    /// What the program's user is told.
    pub reason: String,
}

impl Trouble {
    /// A refusal for this reason.
    #[cold]
    pub fn because(self, reason: impl Display) -> Refusal {
        Refusal {
            trouble: self,
            reason: reason.to_string(),
        }
    }
}

impl Pointer {
    /// Where parameter `index` of `entry`, which is this pointer, points.
    pub fn place(
        &self,
        entry: &Entry,
        index: usize,
        arguments: &[Argument<'_>],
    ) -> Result<Place, Refusal> {
        let evaluate = |expression: &Expression| expression.evaluate(&entry.parameters, arguments);
        let name = &entry.parameters[index].name;
        let element = match &self.target {
            Target::Fixed(element) => *element,
            Target::Selected(cases, selector) => {
                let selected = evaluate(selector);
                let case = cases
                    .0
                    .iter()
                    .find(|(numbers, _)| numbers.contains(&selected));
                let unknown = || {
                    format!(
                        "attribute or type {selected} is not forwarded: it may hold a host pointer"
                    )
                };
                case.ok_or_else(|| Trouble::Unsupported.because(unknown()))?
                    .1
            }
        };
        if arguments[index].word == 0 {
            return Ok(Place::Null);
        }
        let unit = if self.counts_bytes { 1 } else { element.size() };
        let measure = |count| {
            let len = evaluate(count).max(0).saturating_mul(unit as i128);
            let len = isize::try_from(len).map(isize::unsigned_abs);
            len.map_err(|_| {
                Trouble::Invalid.because(format_args!("the size of `{name}` overflows"))
            })
        };
        let len = self.count.as_ref().map(measure).transpose()?;
        if self.access == Access::Device
            || self.on_device.as_ref().is_some_and(|it| evaluate(it) != 0)
        {
            return Ok(Place::Device(len));
        }
        let len = len.unwrap_or_default();
        if len > MAX_HOST_LEN {
            return Err(Trouble::Invalid
                .because(format_args!("`{name}` is longer than 1 GiB of host memory")));
        }
        if !len.is_multiple_of(element.size()) {
            return Err(Trouble::Invalid.because(format_args!(
                "`{name}` has the wrong size for its attribute"
            )));
        }
        let is_filled = matches!(element, Element::Filled(_));
        Ok(Place::Host {
            element,
            len,
            is_sent: is_filled
                || matches!(self.access, Access::In | Access::Scalar | Access::InOut),
            is_returned: !is_filled
                && matches!(self.access, Access::Out | Access::InOut | Access::Static),
        })
    }
}

/// The little-endian values of `size` bytes, at most eight, that lie back to back in `bytes`.
pub fn words(bytes: &[u8], size: usize) -> impl Iterator<Item = u64> {
    let word = |bytes: &[u8]| {
        bytes
            .iter()
            .rfold(0, |word, &byte| word << 8 | u64::from(byte))
    };
    bytes.chunks_exact(size).map(word)
}

/// Sets the fields that a successful call sets, each of which sees those before it.
pub fn apply_settings(entry: &Entry, arguments: &mut [Argument<'_>]) {
    for setting in &entry.effects.settings {
        let value = setting.value.evaluate(&entry.parameters, arguments);
        let bound = if value < 0 { i64::MIN } else { i64::MAX };
        arguments[setting.object].fields[setting.field] = value.try_into().unwrap_or(bound);
    }
}
