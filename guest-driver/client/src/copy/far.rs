//! Copies of which one end, or both, is far memory.
//!
//! Far memory is host memory. So as natively, a copy between it and other host memory waits for its
//! stream and is over on return, and one with a GPU is queued.

use margay_abi::{Context, CopySide, HostPtr, Memcpy3D, MemoryType, Result, Status};
use margay_wire::far::{Errand, MAX_MOVE_LEN};

use super::across::{self, context_at};
use super::direct::{self, End};
use super::staging::{self, Pace, piece_len};
use super::{Claim, Order, Side, copy_linear, pieces};
use crate::api::cuStreamSynchronize;
use crate::call::Wait;
use crate::far::{self, Far, is_far};
use crate::report::refuse;
use crate::session::Session;
use crate::{forward, thread};

/// Waits for the work before a copy. A thread that has no context has queued none.
fn await_turn(order: Order) -> Result {
    match order.stream.is_builtin() && thread::context().is_null() {
        true => Ok(()),
        false => cuStreamSynchronize(order.stream),
    }
}

/// # Safety
/// As for [`copy_linear`].
pub unsafe fn linear(
    session: &'static Session,
    sides: [(u64, Claim); 2],
    len: usize,
    order: Order,
) -> Result {
    if len == 0 {
        return Ok(());
    }
    if order.is_captured(session)? {
        return Err(refuse(
            "a copy of far memory in a graph",
            "copy before the graph's launch, or after it",
        ));
    }
    let [to, from] = sides.map(|(address, _)| far::locate(session, address, len));
    let ends = [to?, from?];
    ends.iter()
        .flatten()
        .try_for_each(|end| end.check(session))?;
    // SAFETY: passed on to the caller.
    let detour =
        |contexts| await_turn(order).and_then(|()| unsafe { across::relay(contexts, sides, len) });
    let (far, (address, claim), is_outward) = match &ends {
        [Some(to), Some(from)] => {
            await_turn(order)?;
            return match between_nodes(session, to, from, len)? {
                true => Ok(()),
                false => detour([Context::NULL; 2]),
            };
        }
        [Some(far), None] => (far, sides[1], true),
        [None, Some(far)] => (far, sides[0], false),
        [None, None] => return Err(Status::INVALID_VALUE),
    };
    let Some(site) = session.site_of_address(address) else {
        let side = Side::locate(
            session,
            &session.registry.read(),
            thread::context(),
            address,
            len,
            claim,
        )?;
        await_turn(order)?;
        // SAFETY: passed on to the caller.
        let outcome = unsafe { with_host(session, far, (&side, address), len, is_outward) };
        return outcome.or_else(|status| far.check(session).and(Err(status)));
    };
    let context = context_at(session, (site, address))?;
    let gpu = End { context, address };
    gpu.confirm(session, len)?;
    match session.paths.reaches(session, site, far)? {
        true => direct::with_far(session, gpu, far, len, is_outward, order),
        false if is_outward => detour([Context::NULL, context]),
        false => detour([context, Context::NULL]),
    }
}

/// Has the destination's node get the bytes, and returns whether it has a way to.
fn between_nodes(session: &Session, to: &Far, from: &Far, len: usize) -> Result<bool> {
    if session.paths.is_closed([to, from]) {
        return Ok(false);
    }
    let copied = pieces(len, MAX_MOVE_LEN).try_for_each(|(offset, len)| {
        let (to, from) = (to.place.after(offset), from.place.after(offset));
        far::ask_steward(session, &Errand::Copy { to, from, len }).map(drop)
    });
    match copied {
        Ok(()) => Ok(true),
        Err(denial) if denial.status == Status::NOT_SUPPORTED => {
            session.paths.close([to, from], &denial.reason);
            Ok(false)
        }
        Err(denial) => Err(far::report(denial)),
    }
}

/// Has the steward move bytes between far memory and this process's.
///
/// # Safety
/// A pageable side must be valid for `len` bytes.
unsafe fn with_host(
    session: &'static Session,
    far: &Far,
    (side, address): (&Side, u64),
    len: usize,
    is_outward: bool,
) -> Result {
    let steward = session.channels.steward().ok_or(Status::INVALID_VALUE)?;
    let transfer = |address, (offset, len), wait| {
        let place = far.place.after(offset).0;
        thread::at_site(steward, || {
            forward::margayFarMove(wait, address, place, len, is_outward.into())
        })
    };
    if let Side::Pinned {
        shared,
        mirror: None,
        ..
    } = *side
    {
        return pieces(len, MAX_MOVE_LEN)
            .try_for_each(|piece| transfer(shared + piece.0 as u64, piece, Wait::Yes));
    }
    let here = side
        .local(address)
        .ok_or(Status::INVALID_VALUE)?
        .cast::<u8>();
    let step = piece_len(session, steward);
    let (count, piece) = (len.div_ceil(step), |index| {
        (index * step, step.min(len - index * step))
    });
    let pass = |index, buffer: HostPtr| {
        let ((offset, len), buffer) = (piece(index), buffer.cast::<u8>());
        // SAFETY: a staging buffer holds a piece, and the caller vouches for the other side.
        unsafe {
            match is_outward {
                true => buffer.copy_from_nonoverlapping(here.add(offset), len),
                false => buffer.copy_to_nonoverlapping(here.add(offset), len),
            }
        }
    };
    let ask = |index, buffer: HostPtr, wait| transfer(buffer.address(), piece(index), wait);
    if !is_outward {
        return staging::download(
            session,
            staging::Ring::plain(steward),
            true,
            count,
            ask,
            pass,
        );
    }
    let pace = Pace {
        is_valid: true,
        blocks: true,
    };
    staging::upload(
        session,
        staging::Ring::plain(steward),
        pace,
        count,
        |index, buffer, wait| {
            pass(index, buffer);
            ask(index, buffer, wait)
        },
    )
}

fn address_of(side: &CopySide) -> Option<u64> {
    match side.memory {
        MemoryType::ARRAY => None,
        MemoryType::HOST => Some(side.host.address()),
        _ => Some(side.device),
    }
}

/// Whether a side of a box is far memory.
#[inline]
pub fn is_in_box(session: &Session, copy: &Memcpy3D) -> bool {
    let is_far = |side| address_of(side).is_some_and(|address| is_far(session, address));
    session.channels.steward().is_some() && (is_far(&copy.destination) || is_far(&copy.source))
}

/// Copies a box as its runs of contiguous bytes.
///
/// # Safety
/// As for [`copy_box`](super::copy_box).
pub unsafe fn boxed(copy: &Memcpy3D, order: Order) -> Result {
    let Memcpy3D {
        width,
        height,
        depth,
        ..
    } = *copy;
    let plain = |side: &CopySide| -> Result<_> {
        let start = address_of(side).ok_or_else(|| {
            refuse(
                "a copy between far memory and an array",
                "go through device memory",
            )
        })?;
        let is_flat = (depth, side.z) == (1, 0);
        let is_sound = (side.pitch >= width || (is_flat && (height, side.y) == (1, 0)))
            && (is_flat || side.y.saturating_add(height) <= side.height);
        let end = copy
            .reach(side)
            .and_then(|reach| start.checked_add(reach as u64));
        end.filter(|_| is_sound).ok_or(Status::INVALID_VALUE)?;
        Ok((start, *side))
    };
    let sides = [plain(&copy.destination)?, plain(&copy.source)?];
    let rows = if sides.iter().all(|(_, side)| side.pitch == width) {
        height
    } else {
        1
    };
    // Backwards, so that a copy which runs past its end fails before it has changed anything.
    for z in (0..depth).rev() {
        for y in (0..height).step_by(rows).rev() {
            let [to, from] = sides.map(|(start, side)| {
                let offset = ((side.z + z) * side.height + side.y + y) * side.pitch + side.x;
                (start + offset as u64, Claim::Anything)
            });
            // SAFETY: passed on to the caller.
            unsafe { copy_linear(to, from, width * rows, [Context::NULL; 2], order) }?;
        }
    }
    Ok(())
}
