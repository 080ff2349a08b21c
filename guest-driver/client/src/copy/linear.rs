//! Copies of contiguous bytes, and memsets.

use std::{ptr, slice};

use margay_abi::{Context, CopySide, HostPtr, Memcpy3D, MemoryType, MemsetNodeParams, Result};
use margay_wire::messages::LinearCopy;

use super::across::{self, Ends};
use super::staging::{self, Pace, Ring, piece_len};
use super::{Claim, Order, Side, copy_box, far, streaming};
use crate::api::cuStreamSynchronize;
use crate::call::Wait;
use crate::far::is_far;
use crate::report::refuse;
use crate::route::site_of_stream;
use crate::session::{Session, session};
use crate::{callbacks, forward, thread};

/// A pageable copy up to this size travels in its command or its reply.
const MAX_INLINE_LEN: usize = 32 << 10;

/// Copies `len` bytes. `peers` are the contexts of a copy between peers, and otherwise null.
///
/// # Safety
/// A side in the program's pageable memory must be valid for `len` bytes.
pub unsafe fn copy_linear(
    (destination, destination_claim): (u64, Claim),
    (source, source_claim): (u64, Claim),
    len: usize,
    peers: [Context; 2],
    order: Order,
) -> Result {
    let session = session()?;
    let sides = [(destination, destination_claim), (source, source_claim)];
    if is_far(session, destination) || is_far(session, source) {
        // SAFETY: passed on to the caller.
        return unsafe { far::linear(session, sides, len, order) };
    }
    if let Some(ends) = Ends::of_addresses(session, [destination, source], order) {
        // SAFETY: passed on to the caller.
        return unsafe { across::linear(session, &ends, sides, len, order) };
    }
    let site = site_of_stream(order.stream);
    let registry = session.registry.read();
    let ready = registry.ready(order.stream);
    if ready.is_none() {
        let owner = registry.stream_context(order.stream)?;
        // A remote worker queues a copy's steps in the current context, so that must be the stream's.
        if owner != thread::context() && session.channels.get(site).is_remote {
            drop(registry);
            let (to, from) = ((destination, destination_claim), (source, source_claim));
            // SAFETY: passed on to the caller.
            return thread::within(owner, || unsafe {
                copy_linear(to, from, len, peers, order)
            });
        }
    }
    if len == 0 {
        return Ok(());
    }
    let context = |peer: Context| {
        if peer.is_null() {
            ready.unwrap_or_default().0
        } else {
            peer
        }
    };
    let mut to = Side::locate(
        session,
        &registry,
        context(peers[0]),
        destination,
        len,
        destination_claim,
    )?;
    let mut from = Side::locate(
        session,
        &registry,
        context(peers[1]),
        source,
        len,
        source_claim,
    )?;
    let may_be_captured = !registry.captures.is_empty();
    drop(registry);

    // For a copy that is over on return, staging is several times as quick as updating a mirror.
    let may_skip_mirror = order.is_blocking && len > MAX_INLINE_LEN;
    if may_skip_mirror && to.has_idle_mirror(&from, session) {
        to = Side::Pageable;
    }
    // Staging reads the source at once, when a host function may have yet to write it.
    let is_staged_early =
        may_skip_mirror && from.has_idle_mirror(&to, session) && !callbacks::have_started();
    if is_staged_early {
        from = Side::Pageable;
    }

    let is_direct = [&to, &from]
        .iter()
        .all(|side| matches!(side, Side::Device { .. }));
    if may_be_captured && !is_direct && order.is_captured(session)? {
        let side = |device| CopySide {
            memory: MemoryType::UNIFIED,
            device,
            pitch: len,
            height: 1,
            ..CopySide::default()
        };
        let copy = Memcpy3D {
            source: side(source),
            destination: side(destination),
            width: len,
            height: 1,
            depth: 1,
        };
        // SAFETY: passed on to the caller.
        return unsafe { copy_box(&copy, order) };
    }
    let copy = LinearCopy {
        destination: to.shared(destination),
        source: from.shared(source),
        len,
        peers,
        blocking: order.is_blocking.into(),
    };
    let is_valid = ready.is_some() && to.is_known() && from.is_known();
    let sides = [&to, &from];
    match (to.local(destination), from.local(source)) {
        (Some(destination), Some(source)) if Side::are_both_local(&to, &from) => {
            cuStreamSynchronize(order.stream)?;
            // SAFETY: a pinned side was checked, and the caller vouches for a pageable one.
            unsafe { ptr::copy(source.cast::<u8>(), destination.cast(), len) };
            Ok(())
        }
        (None, Some(source)) if matches!(from, Side::Pageable) => {
            to.confirm(destination, len)?;
            // SAFETY: passed on to the caller.
            let bytes = unsafe { slice::from_raw_parts(source.cast::<u8>(), len) };
            order.run(session, sides, order.is_blocking, || {
                upload(session, bytes, copy, order, is_valid)
            })?;
            // From registered memory, unlike pageable, the bytes have arrived on return.
            match is_staged_early {
                true => cuStreamSynchronize(order.stream),
                false => Ok(()),
            }
        }
        (Some(destination), None) if matches!(to, Side::Pageable) => {
            from.confirm(source, len)?;
            // SAFETY: passed on to the caller.
            order.run(session, sides, true, || unsafe {
                download(session, destination, copy, order, is_valid)
            })
        }
        _ if to.may_carry(&from, session, site) || from.may_carry(&to, session, site) => {
            to.confirm(destination, len)
                .and(from.confirm(source, len))?;
            let (wait, blocks) = Side::waiting(order, sides, Wait::unless(is_valid));
            order.run(session, sides, blocks, || {
                forward::margayCarry(wait, &copy, order.stream)
            })
        }
        _ => {
            to.bring_to(session, site)
                .and(from.bring_to(session, site))?;
            let sides = [&to, &from];
            let (wait, blocks) = Side::waiting(order, sides, Wait::unless(is_valid));
            order.run(session, sides, blocks, || {
                forward::margayCopy(wait, &copy, order.stream)
            })
        }
    }
}

/// The ring for a copy of pageable memory, the length of its pieces, and the form of each.
fn staged(
    session: &'static Session,
    mut copy: LinearCopy,
    order: Order,
) -> (Ring, usize, LinearCopy) {
    let site = site_of_stream(order.stream);
    let ring = Ring::for_copy(session, site, copy.len);
    if ring.is_pinned && !order.is_blocking {
        copy.blocking = LinearCopy::AWAITED;
    }
    (ring, piece_len(session, site), copy)
}

/// The offset and length of a piece of a copy.
fn piece(copy: &LinearCopy, step: usize, index: usize) -> (usize, usize) {
    let offset = index * step;
    (offset, step.min(copy.len - offset))
}

fn upload(
    session: &'static Session,
    bytes: &[u8],
    copy: LinearCopy,
    order: Order,
    is_valid: bool,
) -> Result {
    if copy.len <= MAX_INLINE_LEN {
        let wait = Wait::unless(is_valid && !order.is_blocking);
        return forward::margayUpload(
            wait,
            copy.destination,
            bytes,
            copy.len,
            order.stream,
            order.is_blocking.into(),
        );
    }
    let pace = Pace {
        is_valid,
        blocks: order.is_blocking,
    };
    let (ring, step, copy) = staged(session, copy, order);
    staging::upload(
        session,
        ring,
        pace,
        copy.len.div_ceil(step),
        |index, buffer, wait| {
            let (offset, len) = piece(&copy, step, index);
            // SAFETY: a staging buffer holds a piece.
            unsafe {
                buffer
                    .cast::<u8>()
                    .copy_from_nonoverlapping(bytes[offset..].as_ptr(), len)
            };
            let destination = copy.destination.wrapping_add(offset as u64);
            forward::margayCopy(
                wait,
                &LinearCopy {
                    destination,
                    source: buffer.address(),
                    len,
                    ..copy
                },
                order.stream,
            )
        },
    )
}

/// # Safety
/// `destination` must be writable for the copy's length.
unsafe fn download(
    session: &'static Session,
    destination: HostPtr,
    copy: LinearCopy,
    order: Order,
    is_valid: bool,
) -> Result {
    if copy.len <= MAX_INLINE_LEN {
        // SAFETY: passed on to the caller.
        let bytes = unsafe { slice::from_raw_parts_mut(destination.cast::<u8>(), copy.len) };
        return forward::margayDownload(
            bytes,
            copy.len,
            copy.source,
            order.stream,
            order.is_blocking.into(),
        );
    }
    let (ring, step, copy) = staged(session, copy, order);
    let ask = |index, buffer: HostPtr, wait| {
        let (offset, len) = piece(&copy, step, index);
        let source = copy.source.wrapping_add(offset as u64);
        forward::margayCopy(
            wait,
            &LinearCopy {
                destination: buffer.address(),
                source,
                len,
                ..copy
            },
            order.stream,
        )
    };
    let store = |index, buffer: HostPtr| {
        let (offset, len) = piece(&copy, step, index);
        // SAFETY: a staging buffer holds a piece, and the caller vouches for the destination.
        unsafe {
            let (from, to) = (buffer.cast::<u8>(), destination.cast::<u8>().add(offset));
            match copy.len >= streaming::SHORTEST {
                true => streaming::copy(from, to, len),
                false => ptr::copy_nonoverlapping(from, to, len),
            }
        };
    };
    staging::download(session, ring, is_valid, copy.len.div_ceil(step), ask, store)
}

/// Sets elements to a value. A pitch of zero and a height of one make it a linear memset.
pub fn fill(mut fill: MemsetNodeParams, order: Order) -> Result {
    let session = session()?;
    if is_far(session, fill.destination) {
        return Err(refuse("a memset of far memory", "copy the bytes there"));
    }
    if let Some(ends) = Ends::of_addresses(session, [fill.destination; 2], order) {
        return across::fill(session, &ends, fill, order);
    }
    let element = fill.element_size as usize;
    let row = fill.width.checked_mul(element);
    let len = row
        .and_then(|row| {
            fill.pitch
                .checked_mul(fill.height.checked_sub(1)?)?
                .checked_add(row)
        })
        .filter(|_| fill.width > 0);
    let registry = session.registry.read();
    let (Some(len), Some((context, _))) = (len, registry.ready(order.stream)) else {
        drop(registry);
        return forward::margayFill(Wait::Yes, &fill, order.stream, order.is_blocking.into());
    };
    let mut target = Side::locate(
        session,
        &registry,
        context,
        fill.destination,
        len,
        Claim::Device,
    )?;
    drop(registry);
    target.bring_to(session, site_of_stream(order.stream))?;
    fill.destination = target.shared(fill.destination);
    let is_linear =
        (fill.pitch, fill.height) == (0, 1) && fill.destination.is_multiple_of(element as u64);
    let if_asynchronous = if is_linear && target.is_known() {
        Wait::No
    } else {
        Wait::UnlessRepeated
    };
    let sides = [&target, &Side::Device { known: true }];
    let (wait, blocks) = Side::waiting(order, sides, if_asynchronous);
    order.run(session, sides, blocks, || {
        forward::margayFill(wait, &fill, order.stream, order.is_blocking.into())
    })
}
