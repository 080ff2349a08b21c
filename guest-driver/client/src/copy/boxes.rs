//! Copies of 2D and 3D boxes, to and from arrays, and in graphs.

use std::ptr;

use margay_abi::{
    Array3DDescriptor, Context, CopySide, HostPtr, Memcpy3D, MemoryType, Result, Status,
};
use margay_wire::messages::CaptureInfo;
use margay_wire::sites::Site;

use super::across::{self, Ends};
use super::staging::{self, Pace, Ring, piece_len};
use super::{Claim, Order, Side, far};
use crate::api::cuStreamSynchronize;
use crate::call::Wait;
use crate::memory::Mirror;
use crate::route::site_of_stream;
use crate::session::{Session, session};
use crate::{forward, thread};

/// One side of a box: where it lives, and how the worker is to be told of it.
struct Face {
    side: Side,
    /// The pointer that the program gave, which is not that of the box's first byte.
    address: u64,
    reach: usize,
    described: CopySide,
}

impl Face {
    fn locate(session: &Session, copy: &Memcpy3D, given: &CopySide) -> Result<Self> {
        let (address, claim) = match given.memory {
            MemoryType::HOST => (given.host.address(), Claim::Anything),
            MemoryType::UNIFIED => (given.device, Claim::Anything),
            MemoryType::DEVICE => (given.device, Claim::Device),
            MemoryType::ARRAY => {
                return Ok(Self {
                    side: Side::Device { known: false },
                    address: 0,
                    reach: 0,
                    described: *given,
                });
            }
            _ => return Err(Status::INVALID_VALUE),
        };
        let mut described = CopySide {
            host: HostPtr::NULL,
            device: 0,
            padding: 0,
            ..*given
        };
        // What a copy of one row or one layer does not use, callers leave at zero.
        if (copy.depth, given.z) == (1, 0) {
            described.height = given.y.saturating_add(copy.height);
            if (copy.height, given.y, given.pitch) == (1, 0, 0) {
                described.pitch = given.x.saturating_add(copy.width);
            }
        }
        let fits = |offset: usize, extent: usize, limit: usize| {
            offset.checked_add(extent).is_some_and(|end| end <= limit)
        };
        let is_sound =
            fits(0, copy.width, described.pitch) && fits(given.y, copy.height, described.height);
        let reach = copy
            .reach(&described)
            .filter(|_| is_sound)
            .ok_or(Status::INVALID_VALUE)?;
        let side = Side::locate(
            session,
            &session.registry.read(),
            thread::context(),
            address,
            reach,
            claim,
        )?;
        let mut face = Self {
            address,
            reach,
            described,
            side,
        };
        match face.side.acts_as_device() || claim == Claim::Device {
            true => {
                (face.described.memory, face.described.device) =
                    (MemoryType::DEVICE, face.side.shared(address))
            }
            false => {
                (face.described.memory, face.described.host) =
                    (MemoryType::HOST, HostPtr::at(face.side.shared(address)))
            }
        }
        Ok(face)
    }

    /// The address of a byte of the box, given the side's pointer in this process.
    fn at(&self, start: HostPtr, [x, y, z]: [usize; 3]) -> *mut u8 {
        let side = &self.described;
        start
            .cast::<u8>()
            .wrapping_add(((side.z + z) * side.height + side.y + y) * side.pitch + side.x + x)
    }
}

/// A side in device memory or an array, as its own worker is to be told of it, if that exists.
pub(super) fn device_side(
    session: &Session,
    copy: &Memcpy3D,
    given: &CopySide,
) -> Result<CopySide> {
    let face = Face::locate(session, copy, given)?;
    match given.memory {
        MemoryType::ARRAY => {
            forward::cuArray3DGetDescriptor_v2(
                (&mut Array3DDescriptor::default()).into(),
                given.array,
            )?;
        }
        _ => face.side.confirm(face.address, face.reach)?,
    }
    Ok(CopySide {
        context: Context::NULL,
        ..face.described
    })
}

/// A side, with its origin moved into the box.
pub(super) fn moved(side: CopySide, [x, y, z]: [usize; 3]) -> CopySide {
    CopySide {
        x: side.x.saturating_add(x),
        y: side.y.saturating_add(y),
        z: side.z.saturating_add(z),
        ..side
    }
}

fn is_empty(copy: &Memcpy3D) -> bool {
    copy.width == 0 || copy.height == 0 || copy.depth == 0
}

/// Copies a box.
///
/// # Safety
/// A side in the program's pageable memory must be valid for the whole box.
pub unsafe fn copy_box(copy: &Memcpy3D, order: Order) -> Result {
    let session = session()?;
    let owner = session.registry.read().stream_context(order.stream)?;
    if is_empty(copy) {
        return Ok(());
    }
    if far::is_in_box(session, copy) {
        // SAFETY: passed on to the caller.
        return unsafe { far::boxed(copy, order) };
    }
    if let Some(ends) = Ends::of_box(session, copy, order) {
        // SAFETY: passed on to the caller.
        return unsafe { across::boxed(session, &ends, copy, order) };
    }
    let site = site_of_stream(order.stream);
    if owner != thread::context() && session.channels.get(site).is_remote {
        // SAFETY: passed on to the caller. The reason is as for a linear copy.
        return thread::within(owner, || unsafe { copy_box(copy, order) });
    }
    let send = |copy: &Memcpy3D, wait| {
        forward::margayCopyBox(wait, copy, order.stream, order.is_blocking.into())
    };
    if order.is_captured(session)? {
        let graph = || {
            let mut capture = CaptureInfo::default();
            forward::margayCaptureInfo(order.stream, &mut capture)?;
            if capture.graph.is_null() {
                Err(Status::STREAM_CAPTURE_INVALIDATED)
            } else {
                Ok(capture.graph.0)
            }
        };
        return send(&for_graph(session, site, copy, graph)?, Wait::Yes);
    }
    let (mut to, mut from) = (
        Face::locate(session, copy, &copy.destination)?,
        Face::locate(session, copy, &copy.source)?,
    );
    let sides = [&to.side, &from.side];
    let pieces = Pieces::of(copy, piece_len(session, site));
    match (to.side.local(to.address), from.side.local(from.address)) {
        (Some(destination), Some(source)) if Side::are_both_local(&to.side, &from.side) => {
            cuStreamSynchronize(order.stream)?;
            for row in (0..copy.depth).flat_map(|z| (0..copy.height).map(move |y| [0, y, z])) {
                // SAFETY: a pinned side was checked, and the caller vouches for a pageable one.
                unsafe { ptr::copy(from.at(source, row), to.at(destination, row), copy.width) };
            }
            Ok(())
        }
        (None, Some(source)) if matches!(from.side, Side::Pageable) => {
            to.side.confirm(to.address, to.reach)?;
            order.run(session, sides, order.is_blocking, || {
                staging::upload(
                    session,
                    Ring::plain(site),
                    Pace {
                        is_valid: false,
                        blocks: true,
                    },
                    pieces.count(),
                    |index, buffer, wait| {
                        let (origin, piece) = pieces.get(index, buffer);
                        // SAFETY: a staging buffer holds a piece, and the caller vouches for the source.
                        rows(origin, &piece, buffer).for_each(|(row, packed)| unsafe {
                            packed.copy_from(from.at(source, row), piece.width)
                        });
                        send(
                            &Memcpy3D {
                                destination: moved(to.described, origin),
                                source: CopySide {
                                    context: from.described.context,
                                    ..piece.source
                                },
                                ..piece
                            },
                            wait,
                        )
                    },
                )
            })
        }
        (Some(destination), None) if matches!(to.side, Side::Pageable) => {
            from.side.confirm(from.address, from.reach)?;
            order.run(session, sides, true, || {
                let ask = |index, buffer, wait| {
                    let (origin, piece) = pieces.get(index, buffer);
                    send(
                        &Memcpy3D {
                            source: moved(from.described, origin),
                            destination: CopySide {
                                context: to.described.context,
                                ..piece.destination
                            },
                            ..piece
                        },
                        wait,
                    )
                };
                staging::download(
                    session,
                    Ring::plain(site),
                    false,
                    pieces.count(),
                    ask,
                    |index, buffer| {
                        let (origin, piece) = pieces.get(index, buffer);
                        // SAFETY: a staging buffer holds a piece, and the caller vouches for the destination.
                        rows(origin, &piece, buffer).for_each(|(row, packed)| unsafe {
                            packed.copy_to(to.at(destination, row), piece.width)
                        });
                    },
                )
            })
        }
        _ => {
            (to.side.bring_to(session, site)).and(from.side.bring_to(session, site))?;
            let sides = [&to.side, &from.side];
            let (wait, blocks) = Side::waiting(order, sides, Wait::UnlessRepeated);
            order.run(session, sides, blocks, || {
                send(
                    &Memcpy3D {
                        source: from.described,
                        destination: to.described,
                        ..*copy
                    },
                    wait,
                )
            })
        }
    }
}

/// A box cut into smaller ones that each fit a buffer.
pub(super) struct Pieces {
    extent: [usize; 3],
    step: [usize; 3],
}

impl Pieces {
    pub fn of(copy: &Memcpy3D, buffer_len: usize) -> Self {
        let width = copy.width.min(buffer_len);
        let height = copy.height.min(buffer_len / width);
        let depth = copy.depth.min(buffer_len / (width * height));
        Self {
            extent: [copy.width, copy.height, copy.depth],
            step: [width, height, depth],
        }
    }

    fn counts(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.extent[axis].div_ceil(self.step[axis]))
    }

    pub fn count(&self) -> usize {
        self.counts().into_iter().fold(1, usize::saturating_mul)
    }

    /// A piece's origin in the box, and the piece as a copy whose sides are both packed in `buffer`.
    pub fn get(&self, index: usize, buffer: HostPtr) -> ([usize; 3], Memcpy3D) {
        let [across, down, _] = self.counts();
        let place = [index % across, index / across % down, index / across / down];
        let origin = [0, 1, 2].map(|axis| place[axis] * self.step[axis]);
        let [width, height, depth] =
            [0, 1, 2].map(|axis| self.step[axis].min(self.extent[axis] - origin[axis]));
        let packed = CopySide {
            memory: MemoryType::HOST,
            host: buffer,
            pitch: width,
            height,
            ..CopySide::default()
        };
        (
            origin,
            Memcpy3D {
                source: packed,
                destination: packed,
                width,
                height,
                depth,
            },
        )
    }
}

/// The start of each row of a piece: in the whole box, and in its buffer.
fn rows(
    [x, top, front]: [usize; 3],
    piece: &Memcpy3D,
    buffer: HostPtr,
) -> impl Iterator<Item = ([usize; 3], *mut u8)> {
    let Memcpy3D {
        width,
        height,
        depth,
        ..
    } = *piece;
    (0..height * depth).map(move |row| {
        (
            [x, top + row % height, front + row / height],
            buffer.cast::<u8>().wrapping_add(row * width),
        )
    })
}

/// A copy as a graph's node must hold it. `owner` gives the id of the graph, if mirrors need it.
pub fn for_graph(
    session: &'static Session,
    site: Site,
    copy: &Memcpy3D,
    owner: impl Fn() -> Result<u64>,
) -> Result<Memcpy3D> {
    let describe = |given: &CopySide| -> Result<CopySide> {
        let mut face = Face::locate(session, copy, given)?;
        face.side.bring_to(session, site)?;
        if let Some((mirror, _)) = face.side.mirrored() {
            let owner = owner()?;
            session
                .registry
                .write()
                .graph_mirrors
                .add(owner, mirror.clone());
        } else if matches!(face.side, Side::Pageable) {
            let (owner, range) = (owner()?, face.address..face.address + face.reach as u64);
            let known = session
                .registry
                .read()
                .graph_mirrors
                .find(session, owner, &range)?;
            let mirror = known.map_or_else(|| Mirror::for_site(session, site, &range), Ok)?;
            face.described.host = HostPtr::at(mirror.to_shared(face.address));
            session.registry.write().graph_mirrors.add(owner, mirror);
        }
        Ok(face.described)
    };
    if is_empty(copy) {
        return Err(Status::INVALID_VALUE);
    }
    Ok(Memcpy3D {
        source: describe(&copy.source)?,
        destination: describe(&copy.destination)?,
        ..*copy
    })
}

/// A graph node's copy, with the program's own addresses.
pub fn from_graph(session: &Session, copy: Memcpy3D) -> Memcpy3D {
    let registry = session.registry.read();
    let restore = |side: CopySide| {
        let shared = side.host.address();
        let own = registry
            .host_regions
            .find(shared)
            .map(|(_, own)| own)
            .or_else(|| registry.graph_mirrors.to_program(shared));
        CopySide {
            host: own.map_or(HostPtr::NULL, HostPtr::at),
            ..side
        }
    };
    Memcpy3D {
        source: restore(copy.source),
        destination: restore(copy.destination),
        ..copy
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE_LEN: usize = 512 << 10;

    #[test]
    fn pieces_fit_a_buffer_and_tile_the_box() {
        for (width, height, depth) in [
            (1, 1, 1),
            (3 * PIECE_LEN + 5, 2, 2),
            (1000, 1000, 3),
            (100, 100, 200),
        ] {
            let pieces = Pieces::of(
                &Memcpy3D {
                    width,
                    height,
                    depth,
                    ..Memcpy3D::default()
                },
                PIECE_LEN,
            );
            let (mut volume, mut origins) = (0, std::collections::HashSet::new());
            for index in 0..pieces.count() {
                let ([x, y, z], piece) = pieces.get(index, HostPtr::NULL);
                assert!(
                    x + piece.width <= width
                        && y + piece.height <= height
                        && z + piece.depth <= depth
                );
                assert!(
                    piece.width * piece.height * piece.depth <= PIECE_LEN
                        && origins.insert([x, y, z])
                );
                volume += piece.width * piece.height * piece.depth;
            }
            assert_eq!(volume, width * height * depth);
        }
    }
}
