//! Neither end lets a move out of its bounds.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use margay_control::{Bounce, Extent, Move, Mover, Socket, sealed_file};
use margay_wire::window::Window;
use parking_lot::RwLock;

use super::BASE;
use crate::link::{Grant, Moves};
use crate::regions::Regions;
use crate::relay::ClientMemory;

/// Two rings of two chunks of 8 KiB, and two regions of 8 KiB side by side.
fn moves() -> (Mover, Moves) {
    let (shape, mut regions) = (Bounce::new(8192, 2, 2).unwrap(), Regions::default());
    regions.insert(BASE, 8192, Grant([1; 8])).unwrap();
    regions.insert(BASE + 8192, 8192, Grant([2; 8])).unwrap();
    let file = sealed_file("bounce", shape.file_len() as u64).unwrap();
    let (worker, gateway) = Socket::pair().unwrap();
    let (mover, regions) = (Mover::new(gateway), Arc::new(RwLock::new(regions)));
    let moves = Moves::new(mover, shape, file.as_fd(), regions, Arc::default());
    (Mover::new(worker), moves.unwrap())
}

fn fetch(address: u64, offset: u64, len: u32) -> Move {
    Move {
        address,
        offset,
        len,
        to_client: 0,
    }
}

#[test]
fn a_move_is_cut_where_regions_meet_and_comes_back_when_finished() {
    let ((worker, moves), request) = (moves(), fetch(BASE + 8000, 8192, 1000));
    assert!(moves.try_next().unwrap().is_none());
    worker.send(request).unwrap();
    let job = moves.next().unwrap();
    let part = |offset, len| moves.buffers().part(offset, len).unwrap();
    let pieces = job.pieces().iter();
    let pieces = pieces.map(|piece| (piece.grant.0[0], piece.skip, piece.bounce));
    assert!(pieces.eq([(1, 8000, part(8192, 192)), (2, 0, part(8384, 808))]));
    moves.finish(job).unwrap();
    assert_eq!(worker.receive().unwrap(), request);
}

#[test]
fn a_worker_can_name_only_the_clients_regions_and_its_own_rings() {
    for request in [
        fetch(BASE, 0, 0),
        fetch(BASE, 0, 8193),
        fetch(BASE - 1, 0, 8),
        fetch(BASE + 16380, 0, 8),
        fetch(u64::MAX, 0, 8),
        fetch(BASE, 16380, 8),
        fetch(BASE, 32764, 8),
        fetch(BASE, u64::MAX, 8),
    ] {
        let (worker, moves) = moves();
        worker.send(request).unwrap();
        assert!(moves.next().is_err(), "{request:?}");
    }
    let (worker, moves) = moves();
    let taken = [(); 5].map(|()| {
        worker
            .send(fetch(BASE, 0, 8))
            .map(|()| moves.next().is_ok())
    });
    assert_eq!(taken.map(Result::unwrap), [true, true, true, true, false]);
}

#[test]
fn a_node_can_name_only_what_the_client_has_mapped_now() {
    let (memory, file) = (
        ClientMemory::new().unwrap(),
        sealed_file("pages", 8192).unwrap(),
    );
    let page = |offset| Extent { offset, len: 4096 };
    for extents in [[page(0), page(8192)], [page(0), page(1)]] {
        assert!(memory.map(BASE, file.as_fd(), &extents).is_err());
        assert_eq!(memory.span(BASE, 1), None);
    }
    let region = memory
        .map(BASE, file.as_fd(), &[page(4096), page(0)])
        .unwrap();
    for (address, len) in [
        (BASE - 1, 2),
        (BASE, 8193),
        (BASE - Window::LEN, 1),
        (BASE, 0),
    ] {
        assert_eq!(memory.span(address, len), None);
    }
    // SAFETY: the span is accessible for as long as `memory`, and only written.
    let write = |span: crate::memory::Span, byte| unsafe { span.bytes() }.fill(byte);
    let span = memory.span(BASE + 4096, 1).unwrap();
    write(span, 1);
    memory.unmap(&region).unwrap();
    assert_eq!(memory.span(BASE + 4096, 1), None);
    // A move that was under way lands elsewhere.
    write(span, 2);
    let mut first = [0];
    File::from(file).read_exact_at(&mut first, 0).unwrap();
    assert_eq!(first, [1]);
}
