//! Copies and memsets: where each side lives, and so which way the bytes go.

mod across;
mod boxes;
mod direct;
mod far;
mod linear;
mod staging;
mod streaming;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub use boxes::{copy_box, for_graph, from_graph};
pub use direct::Spares;
pub use linear::{copy_linear, fill};
use margay_abi::{CaptureStatus, Context, HostPtr, PointerAttribute, Result, Status, Stream};
use margay_wire::sites::Site;
use margay_wire::window::holds;
pub use staging::Staging;

use crate::call::Wait;
use crate::forward;
use crate::memory::{Mirror, Region, RegionKind};
use crate::registry::Registry;
use crate::session::Session;

static SYNC_MEMOPS: AtomicBool = AtomicBool::new(false);

/// Notes that the program has asked for plain copies and memsets within a device to block. From
/// then on each waits for the driver, which knows the memory and contexts that this applies to.
pub fn note_sync_memops(is_asked: bool) {
    SYNC_MEMOPS.fetch_or(is_asked, Ordering::Relaxed);
}

/// The offset and length of each piece of a copy.
fn pieces(len: usize, step: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len)
        .step_by(step)
        .map(move |offset| (offset, step.min(len - offset)))
}

/// Which stream a copy is ordered in, and whether it is the form without `Async`.
#[derive(Clone, Copy)]
pub struct Order {
    stream: Stream,
    is_blocking: bool,
}

impl Order {
    pub fn blocking(default_stream: Stream) -> Self {
        Self {
            stream: default_stream,
            is_blocking: true,
        }
    }

    pub fn queued(stream: Stream) -> Self {
        Self {
            stream,
            is_blocking: false,
        }
    }

    /// Whether the copy will become a graph's node.
    fn is_captured(self, session: &Session) -> Result<bool> {
        let mut status = CaptureStatus::NONE;
        if !self.is_blocking && !session.registry.read().captures.is_empty() {
            forward::cuStreamIsCapturing(self.stream, (&mut status).into())?;
        }
        Ok(status != CaptureStatus::NONE)
    }

    /// Runs a copy that ends with the stream idle if `waits`, and then brings mirrors up to date.
    fn run(
        self,
        session: &'static Session,
        sides: [&Side; 2],
        waits: bool,
        submit: impl FnOnce() -> Result,
    ) -> Result {
        if session.mirrors.is_idle() && sides.iter().all(|side| side.mirrored().is_none()) {
            return submit();
        }
        let settled = session.mirrors.settling_stream(self.stream);
        session.mirrors.submit_using(
            session,
            self.stream,
            sides.into_iter().filter_map(Side::mirrored),
            submit,
        )?;
        if waits {
            session.mirrors.after_wait(session, settled)
        } else {
            Ok(())
        }
    }
}

/// What a call says that an address is. With unified addressing, the address itself decides.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Device,
    Anything,
}

/// Where one side of a copy lives.
enum Side {
    /// In device memory, or an array. It is `known` if it is sure to be accepted.
    Device {
        known: bool,
    },
    /// In memory that the driver has pinned.
    Pinned {
        /// Its addresses in the program.
        range: Range<u64>,
        /// Its address in the worker.
        shared: u64,
        /// Whether the program takes it for device memory.
        acts_as_device: bool,
        mirror: Option<Arc<Mirror>>,
        /// Its region, unless the only worker is local, and so reaches them all.
        region: Option<Arc<Region>>,
    },
    Pageable,
}

impl Side {
    fn locate(
        session: &Session,
        registry: &Registry,
        context: Context,
        address: u64,
        len: usize,
        claim: Claim,
    ) -> Result<Self> {
        if session.space.is_device(address) {
            return Ok(Self::Device {
                known: registry.device_ranges.holds(address, len, context),
            });
        }
        let Some((region, own)) = registry.host_regions.find(address) else {
            let is_pageable = claim == Claim::Anything
                && address != 0
                && !session.space.window().host().contains(&address);
            return address
                .checked_add(len as u64)
                .filter(|_| is_pageable)
                .map(|_| Self::Pageable)
                .ok_or(Status::INVALID_VALUE);
        };
        if !holds(&region.range, own, len) {
            return Err(Status::INVALID_VALUE);
        }
        Ok(Self::Pinned {
            range: own..own + len as u64,
            shared: region.to_shared(own),
            acts_as_device: region.kind == RegionKind::Managed || own != address,
            mirror: region.mirror.clone(),
            region: (!session.channels.is_plain()).then(|| Arc::clone(region)),
        })
    }

    /// Lets a site's driver reach the side.
    #[inline]
    fn bring_to(&mut self, session: &'static Session, site: Site) -> Result {
        if let Self::Pinned {
            mirror,
            region: Some(region),
            ..
        } = self
        {
            *mirror = region.bring_to(session, site)?;
        }
        Ok(())
    }

    /// Whether contiguous bytes between this side and device memory are to be carried to a site.
    #[inline]
    fn may_carry(&self, other: &Self, session: &Session, site: Site) -> bool {
        match (self, other) {
            (
                Self::Pinned {
                    region: Some(region),
                    ..
                },
                Self::Device { .. },
            ) => region.may_carry(session, site),
            _ => false,
        }
    }

    /// Whether this is registered memory whose mirror nothing is using, and `other` is on a device.
    fn has_idle_mirror(&self, other: &Self, session: &Session) -> bool {
        match (self, other) {
            (
                Self::Pinned {
                    acts_as_device: false,
                    mirror: Some(mirror),
                    region: None,
                    ..
                },
                Self::Device { .. },
            ) => !session.mirrors.is_in_use(mirror),
            _ => false,
        }
    }

    /// Refuses a side of a copy in pieces that runs past its allocation. The driver would see only
    /// pieces, each of which might fit the next allocation, and after the host side had been read.
    fn confirm(&self, address: u64, len: usize) -> Result {
        if self.is_known() || address == 0 {
            return Ok(());
        }
        let asked = [
            PointerAttribute::RANGE_START_ADDR,
            PointerAttribute::RANGE_SIZE,
        ];
        let mut answers = [0; 2];
        forward::margayDescribePointer(address, &asked, &mut answers, 2, 0)?;
        match answers {
            // The driver does not say, so it is left to judge the pieces.
            [0 | u64::MAX, _] => Ok(()),
            [start, size] if holds(&(start..start.saturating_add(size)), address, len) => Ok(()),
            _ => Err(Status::INVALID_VALUE),
        }
    }

    /// The worker's address for the side, which the program gave as `address`.
    fn shared(&self, address: u64) -> u64 {
        match *self {
            Self::Pinned { shared, .. } => shared,
            _ => address,
        }
    }

    /// This process's pointer to the side, if its CPU can reach it.
    fn local(&self, address: u64) -> Option<HostPtr> {
        match self {
            Self::Device { .. } => None,
            Self::Pinned { range, .. } => Some(HostPtr::at(range.start)),
            Self::Pageable => Some(HostPtr::at(address)),
        }
    }

    fn is_known(&self) -> bool {
        !matches!(self, Self::Device { known: false })
    }

    fn acts_as_device(&self) -> bool {
        matches!(
            self,
            Self::Device { .. }
                | Self::Pinned {
                    acts_as_device: true,
                    ..
                }
        )
    }

    fn mirrored(&self) -> Option<(&Arc<Mirror>, Range<u64>)> {
        match self {
            Self::Pinned {
                mirror: Some(mirror),
                range,
                ..
            } => Some((mirror, range.clone())),
            _ => None,
        }
    }

    /// Whether a copy between two sides is one that this process makes itself, after a wait.
    fn are_both_local(a: &Self, b: &Self) -> bool {
        let needs_device = |side: &Self, other: &Self| {
            matches!(side, Self::Device { .. })
                || (side.acts_as_device() && !matches!(other, Self::Pageable))
        };
        !needs_device(a, b) && !needs_device(b, a)
    }

    /// Whether a copy may be deferred, and whether it ends with its stream idle. A blocking copy
    /// within the device does not wait, natively either.
    fn waiting(order: Order, sides: [&Self; 2], if_asynchronous: Wait) -> (Wait, bool) {
        let blocks = order.is_blocking
            && sides
                .iter()
                .any(|side| !matches!(side, Self::Device { .. }));
        let may_block = blocks || (order.is_blocking && SYNC_MEMOPS.load(Ordering::Relaxed));
        (
            if may_block {
                Wait::Yes
            } else {
                if_asynchronous
            },
            blocks,
        )
    }
}
