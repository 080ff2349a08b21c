//! What can be timed.

use std::fmt;

/// The sizes of the copies.
const COPY_SIZES: [usize; 4] = [64 << 10, 1 << 20, 16 << 20, LARGEST_COPY];
/// No copy is larger.
pub const LARGEST_COPY: usize = 256 << 20;

/// One operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Reading eight bytes back from the device.
    WaitingCall,
    /// One of a long run of launches.
    DeferredLaunch,
    /// A launch, and a wait for it.
    LaunchAndWait,
    /// A thousand launches, and a wait for them.
    ThousandLaunches,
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
        Self::copies_of(COPY_SIZES.into_iter())
    }

    fn copies_of(sizes: impl Iterator<Item = usize> + Clone) -> impl Iterator<Item = Self> {
        let kinds = [(true, true), (true, false), (false, true), (false, false)];
        kinds.into_iter().flat_map(move |(pinned, upward)| {
            sizes.clone().map(move |len| Self::Copy {
                pinned,
                upward,
                len,
            })
        })
    }

    /// A copy between pinned memory and the device.
    pub(crate) fn pinned_copy(upward: bool, len: usize) -> Self {
        Self::Copy {
            pinned: true,
            upward,
            len,
        }
    }

    /// The work that is displayed as `name`. A copy's size is a power of two.
    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::CALLS
            .into_iter()
            .chain([Self::ThousandLaunches])
            .chain(Self::copies_of(
                (12..=LARGEST_COPY.ilog2()).map(|power| 1 << power),
            ))
            .find(|work| work.to_string() == name)
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::WaitingCall => f.pad("a call that waits"),
            Self::DeferredLaunch => f.pad("a launch in a long run"),
            Self::LaunchAndWait => f.pad("a launch and a wait"),
            Self::ThousandLaunches => f.pad("1,000 launches and a wait"),
            Self::AllocateAndFree => f.pad("an allocation and a free"),
            Self::Copy {
                pinned,
                upward,
                len,
            } => {
                let memory = if pinned { "pinned" } else { "pageable" };
                let direction = if upward { "to" } else { "from" };
                f.pad(&format!("{memory}, {direction} the device, {}", size(len)))
            }
        }
    }
}

/// A size in whole KiB or MiB.
pub(crate) fn size(len: usize) -> String {
    match len.is_multiple_of(1 << 20) {
        true => format!("{} MiB", len >> 20),
        false => format!("{} KiB", len >> 10),
    }
}
