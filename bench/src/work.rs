//! What can be timed.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The sizes of the copies.
const COPY_SIZES: [usize; 8] = [
    64 << 10,
    256 << 10,
    1 << 20,
    4 << 20,
    16 << 20,
    64 << 20,
    256 << 20,
    LARGEST_COPY,
];
/// No copy is larger.
pub const LARGEST_COPY: usize = 1 << 30;

/// Something of which a program can have many.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Thing {
    /// Device memory.
    Allocation,
    /// An event, which stands for all handles.
    Event,
    /// A module, with its kernel looked up.
    Module,
    /// Another process that uses CUDA, taken as far as its first finished kernel.
    Client,
}

/// The host's side of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Memory {
    /// The driver has allocated it.
    Pinned,
    /// The driver knows nothing of it.
    Pageable,
    /// The program has allocated it, and registered it.
    Registered,
}

impl Memory {
    pub(crate) const ALL: [Self; 3] = [Self::Pinned, Self::Pageable, Self::Registered];

    /// The largest copy of it, when others are up to `largest`.
    pub(crate) fn largest_copy(self, largest: usize) -> usize {
        match self {
            // Its mirror takes twice as much memory again.
            Self::Registered => largest.min(64 << 20),
            Self::Pinned | Self::Pageable => largest,
        }
    }
}

/// One operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
        /// The host's side.
        memory: Memory,
        /// Whether it goes to the device.
        upward: bool,
        /// How many bytes.
        len: usize,
    },
    /// Allocating so many bytes of pinned memory.
    Pin(usize),
    /// Making one more of a thing, while so many others exist.
    OneMore(Thing, usize),
    /// A byte through a pipe to another process, and back. It uses no CUDA.
    PipeRoundTrip,
    /// A single launch and a wait, which is not repeated.
    FirstKernel,
}

impl Work {
    pub(crate) const CALLS: [Self; 4] = [
        Self::WaitingCall,
        Self::DeferredLaunch,
        Self::LaunchAndWait,
        Self::AllocateAndFree,
    ];

    /// Each kind of copy, in each size up to `largest`, with that size.
    pub(crate) fn copies(largest: usize) -> impl Iterator<Item = (Self, usize)> {
        let kinds = Memory::ALL.map(|memory| [(memory, true), (memory, false)]);
        kinds
            .into_iter()
            .flatten()
            .flat_map(move |(memory, upward)| {
                let largest = memory.largest_copy(largest);
                let sizes = COPY_SIZES.into_iter().filter(move |&len| len <= largest);
                sizes.map(move |len| {
                    let copy = Self::Copy {
                        memory,
                        upward,
                        len,
                    };
                    (copy, len)
                })
            })
    }

    /// A copy between pinned memory and the device.
    pub(crate) fn pinned_copy(upward: bool, len: usize) -> Self {
        Self::Copy {
            memory: Memory::Pinned,
            upward,
            len,
        }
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
                memory,
                upward,
                len,
            } => {
                let memory = format!("{memory:?}").to_lowercase();
                let direction = if upward { "to" } else { "from" };
                f.pad(&format!("{memory}, {direction} the device, {}", size(len)))
            }
            Self::Pin(len) => f.pad(&format!("allocating {} pinned", size(len))),
            Self::OneMore(thing, others) => {
                let thing = format!("{thing:?}").to_lowercase();
                f.pad(&format!("one more {thing}, beside {others}"))
            }
            Self::PipeRoundTrip => f.pad("a round trip by pipes"),
            Self::FirstKernel => f.pad("the first kernel"),
        }
    }
}

/// A size in whole KiB, MiB or GiB.
pub(crate) fn size(len: usize) -> String {
    match len.trailing_zeros() {
        30.. => format!("{} GiB", len >> 30),
        20.. => format!("{} MiB", len >> 20),
        _ => format!("{} KiB", len >> 10),
    }
}
