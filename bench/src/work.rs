//! What can be timed.

use std::fmt;

/// The sizes of the copies.
pub(crate) const COPY_SIZES: [usize; 4] = [64 << 10, 1 << 20, 16 << 20, 256 << 20];

/// One operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Reading eight bytes back from the device.
    WaitingCall,
    /// One of a long run of launches.
    DeferredLaunch,
    /// A launch, and a wait for it.
    LaunchAndWait,
    /// Allocating device memory and freeing it.
    AllocateAndFree,
    /// A blocking copy.
    Copy {
        /// Whether the host's side is pinned.
        pinned: bool,
        /// Whether it goes to the device.
        upward: bool,
        /// How many bytes.
        len: usize,
    },
}

impl Work {
    pub(crate) const CALLS: [Self; 4] = [
        Self::WaitingCall,
        Self::DeferredLaunch,
        Self::LaunchAndWait,
        Self::AllocateAndFree,
    ];

    pub(crate) fn copies() -> impl Iterator<Item = Self> {
        let kinds = [(true, true), (true, false), (false, true), (false, false)];
        kinds.into_iter().flat_map(|(pinned, upward)| {
            COPY_SIZES.map(|len| Self::Copy {
                pinned,
                upward,
                len,
            })
        })
    }

    /// The work that is displayed as `name`.
    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::CALLS
            .into_iter()
            .chain(Self::copies())
            .find(|work| work.to_string() == name)
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::WaitingCall => f.pad("a call that waits"),
            Self::DeferredLaunch => f.pad("a launch in a long run"),
            Self::LaunchAndWait => f.pad("a launch and a wait"),
            Self::AllocateAndFree => f.pad("an allocation and a free"),
            Self::Copy {
                pinned,
                upward,
                len,
            } => {
                let memory = if pinned { "pinned" } else { "pageable" };
                let direction = if upward { "to" } else { "from" };
                let (count, unit) = if len < 1 << 20 {
                    (len >> 10, "KiB")
                } else {
                    (len >> 20, "MiB")
                };
                f.pad(&format!("{memory}, {direction} the device, {count} {unit}"))
            }
        }
    }
}
