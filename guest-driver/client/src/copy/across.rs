//! Copies whose stream and device memory are not all at one site.
//!
//! One between two sites goes [`direct`] if they reach each other. Any other this thread orders: it
//! waits for the stream, and then makes blocking copies at each end, through this process's memory
//! where the ends differ.

use margay_abi::{
    Context, CopySide, HostPtr, Memcpy3D, MemoryType, MemsetNodeParams, Result, Status, Stream,
};
use margay_wire::sites::Site;

use super::boxes::{Pieces, moved};
use super::direct::{self, End};
use super::{Claim, Order, copy_box, copy_linear};
use crate::api::cuStreamSynchronize;
use crate::route::site_of_stream;
use crate::session::Session;
use crate::thread;

/// How much of a copy is held here at a time.
const PIECE_LEN: usize = 64 << 20;

/// The sites of a copy's destination and source, for those that are device memory.
pub struct Ends([Option<(Site, u64)>; 2]);

impl Ends {
    /// The ends of a copy between these addresses, unless it stays at its stream's site.
    #[inline]
    pub fn of_addresses(session: &Session, addresses: [u64; 2], order: Order) -> Option<Self> {
        session.channels.are_several().then_some(())?;
        Self(addresses.map(|at| Some((session.site_of_address(at)?, at)))).leaving(order)
    }

    /// Likewise, of a box.
    #[inline]
    pub fn of_box(session: &Session, copy: &Memcpy3D, order: Order) -> Option<Self> {
        session.channels.are_several().then_some(())?;
        let end = |side: CopySide| match side.memory {
            MemoryType::ARRAY => Some((Site::of(side.array.0), 0)),
            MemoryType::HOST => None,
            _ => Some((session.site_of_address(side.device)?, side.device)),
        };
        Self([copy.destination, copy.source].map(end)).leaving(order)
    }

    fn leaving(self, order: Order) -> Option<Self> {
        let home = site_of_stream(order.stream);
        let leaves = self.0.iter().flatten().any(|&(site, _)| site != home);
        leaves.then_some(self)
    }

    /// The contexts of its destination and its source, if they are at sites that reach each other.
    fn joined(&self, session: &Session, order: Order) -> Result<Option<[Context; 2]>> {
        let [Some(to), Some(from)] = self.0 else {
            return Ok(None);
        };
        if to.0 == from.0 || order.is_captured(session)? {
            return Ok(None);
        }
        let contexts = [context_at(session, to)?, context_at(session, from)?];
        Ok((session.paths.joins(session, [to.0, from.0])?).then_some(contexts))
    }

    /// Waits for the copy's turn. Returns the contexts for its destination and its source, which
    /// are the same unless it has to come through this process.
    fn prepare(&self, session: &Session, order: Order) -> Result<[Context; 2]> {
        cuStreamSynchronize(order.stream)?;
        let context = |end| context_at(session, end);
        match self.0 {
            [Some(to), Some(from)] if to.0 != from.0 => Ok([context(to)?, context(from)?]),
            [to, from] => Ok([context(to.or(from).ok_or(Status::INVALID_VALUE)?)?; 2]),
        }
    }
}

/// The context in which to use the device memory at an address of a site's.
pub fn context_at(session: &Session, (site, address): (Site, u64)) -> Result<Context> {
    let registry = session.registry.read();
    let owner = registry.device_ranges.context(address);
    (owner.or_else(|| registry.context_on(site))).ok_or(Status::INVALID_VALUE)
}

/// Runs a copy in a context, and returns once it is over. One of far memory needs none.
fn finish_in(context: Context, copy: impl FnOnce(Order) -> Result) -> Result {
    thread::within(context, || {
        copy(Order::blocking(Stream::LEGACY))?;
        match context.is_null() {
            true => Ok(()),
            false => cuStreamSynchronize(Stream::LEGACY),
        }
    })
}

fn buffer(len: usize) -> Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len.min(PIECE_LEN)).map_err(|()| Status::OUT_OF_MEMORY)
}

/// # Safety
/// As for [`copy_linear`].
pub unsafe fn linear(
    session: &'static Session,
    ends: &Ends,
    sides: [(u64, Claim); 2],
    len: usize,
    order: Order,
) -> Result {
    if len > 0
        && let Some(contexts) = ends.joined(session, order)?
    {
        let end = |end: usize| End {
            context: contexts[end],
            address: sides[end].0,
        };
        return direct::linear(session, [end(0), end(1)], len, order);
    }
    // SAFETY: passed on to the caller.
    unsafe {
        match ends.prepare(session, order)? {
            [to, from] if to == from => copy_in(to, sides, len),
            contexts => relay(contexts, sides, len),
        }
    }
}

/// # Safety
/// As for [`copy_linear`].
unsafe fn copy_in(context: Context, [to, from]: [(u64, Claim); 2], len: usize) -> Result {
    // SAFETY: passed on to the caller.
    finish_in(context, |order| unsafe {
        copy_linear(to, from, len, [Context::NULL; 2], order)
    })
}

/// Copies through this process's memory, each end in its own context.
///
/// # Safety
/// As for [`copy_linear`].
pub unsafe fn relay(
    [to, from]: [Context; 2],
    [destination, source]: [(u64, Claim); 2],
    len: usize,
) -> Result {
    let mut buffer = buffer(len)?;
    let here = (HostPtr::new(buffer.as_mut_ptr()).address(), Claim::Anything);
    // Backwards, so that a copy which runs past its end fails before it has changed anything.
    (0..len).step_by(PIECE_LEN).rev().try_for_each(|offset| {
        let at = |(start, claim): (u64, Claim)| (start.saturating_add(offset as u64), claim);
        let len = PIECE_LEN.min(len - offset);
        // SAFETY: the caller vouches for its own sides, and the buffer holds a piece.
        unsafe {
            copy_in(from, [here, at(source)], len)?;
            copy_in(to, [at(destination), here], len)
        }
    })
}

/// # Safety
/// As for [`copy_box`].
pub unsafe fn boxed(
    session: &'static Session,
    ends: &Ends,
    whole: &Memcpy3D,
    order: Order,
) -> Result {
    if let Some(contexts) = ends.joined(session, order)? {
        return direct::boxed(session, contexts, whole, order);
    }
    let [to, from] = ends.prepare(session, order)?;
    let copy = |context, mut copy: Memcpy3D| {
        // Addresses and arrays say whose they are, and another site's context would be refused.
        (copy.destination.context, copy.source.context) = Default::default();
        // SAFETY: the caller vouches for its own sides, and the buffer holds a piece.
        finish_in(context, |order| unsafe { copy_box(&copy, order) })
    };
    if to == from {
        return copy(to, *whole);
    }
    let volume = (whole.width.saturating_mul(whole.height)).saturating_mul(whole.depth);
    let (mut buffer, pieces) = (buffer(volume)?, Pieces::of(whole, PIECE_LEN));
    (0..pieces.count()).rev().try_for_each(|index| {
        let (origin, piece) = pieces.get(index, HostPtr::new(buffer.as_mut_ptr()));
        let source = moved(whole.source, origin);
        let destination = moved(whole.destination, origin);
        copy(from, Memcpy3D { source, ..piece })?;
        copy(
            to,
            Memcpy3D {
                destination,
                ..piece
            },
        )
    })
}

pub fn fill(session: &Session, ends: &Ends, fill: MemsetNodeParams, order: Order) -> Result {
    let [context, _] = ends.prepare(session, order)?;
    finish_in(context, |order| super::fill(fill, order))
}
