//! The conventions that an implementation of NVML keeps.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use margay_abi::{Out, OutSlice, Pod, Result, write_text};

use crate::{ProcessSample, status};

/// How many calls of `nvmlInit` no `nvmlShutdown` has matched.
#[derive(Debug, Default)]
pub struct Users(AtomicUsize);

impl Users {
    /// No users.
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Counts an `nvmlInit`.
    pub fn add(&self) {
        self.0.fetch_add(1, Ordering::AcqRel);
    }

    /// Counts an `nvmlShutdown`.
    pub fn remove(&self) -> Result {
        let counted = (self.0).fetch_update(Ordering::AcqRel, Ordering::Acquire, |count| {
            count.checked_sub(1)
        });
        counted.map(drop).map_err(|_| status::UNINITIALIZED)
    }

    /// Whether the function of this name may be called now.
    pub fn admit(&self, name: &str) -> Result {
        let is_ready = name.starts_with("nvmlInit") || self.0.load(Ordering::Acquire) > 0;
        is_ready.then_some(()).ok_or(status::UNINITIALIZED)
    }
}

/// Gives a text, unless there is no room for it and a NUL.
pub fn text(buffer: OutSlice<'_, u8>, text: impl AsRef<[u8]>) -> Result {
    let (buffer, text) = (buffer.ok_or(status::INVALID_ARGUMENT)?, text.as_ref());
    if text.len() >= buffer.len() {
        return Err(status::INSUFFICIENT_SIZE);
    }
    write_text(buffer, text);
    Ok(())
}

/// Gives a list's length, and the list if there is room.
pub fn list<T: Pod>(count: Out<'_, u32>, room: OutSlice<'_, T>, items: &[T]) -> Result {
    count.set(items.len().try_into().map_err(|_| status::MEMORY)?)?;
    let room = room
        .unwrap_or_default()
        .get(..items.len())
        .ok_or(status::INSUFFICIENT_SIZE)?;
    room.iter()
        .zip(items)
        .for_each(|(place, &item)| place.set(item));
    Ok(())
}

/// Like [`list`], for the samples that are newer than `since`. It is an error to have none.
pub fn samples(
    count: Out<'_, u32>,
    room: OutSlice<'_, ProcessSample>,
    mut samples: Vec<ProcessSample>,
    since: u64,
) -> Result {
    samples.retain(|sample| sample.time > since);
    list(count, room, &samples)?;
    (!samples.is_empty()).then_some(()).ok_or(status::NOT_FOUND)
}

/// The time, as samples give it.
pub fn now() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_micros().try_into().unwrap_or(u64::MAX)
}
