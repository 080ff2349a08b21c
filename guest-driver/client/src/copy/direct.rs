//! Copies whose bytes go straight from a GPU to another node, or from there to it.
//!
//! Each end that is a GPU *ships* its side, chunk by chunk, on a stream at its own site. That is the
//! copy's stream if it is there, and otherwise a spare one, which events tie to the copy's stream.

use margay_abi::{
    Context, Event, HostPtr, Memcpy3D, PointerAttribute, Result, Status, Stream, flags,
};
use margay_wire::far::{CHUNK_LEN, Place};
use margay_wire::sites::Site;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::boxes::{Pieces, device_side, moved};
use super::{Order, Side, pieces};
use crate::call::Wait;
use crate::far::Far;
use crate::session::Session;
use crate::{api, forward, thread};

/// The most bytes of one call. A driver blocks once a few hundred chunks are queued, and by then the
/// other end must have been told of the first.
const LEG_LEN: usize = 32 * CHUNK_LEN;

/// A stream, with its context.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Track {
    context: Context,
    stream: Stream,
}

/// The spare streams, by the stream that each serves, that stream's thread if it is the per-thread
/// one, and the spare's own context.
#[derive(Default)]
pub struct Spares(Mutex<FxHashMap<(Track, usize, Context), Stream>>);

impl Track {
    fn of(session: &Session, order: Order) -> Result<Self> {
        Ok(Self {
            context: session.registry.read().stream_context(order.stream)?,
            stream: order.stream.or(Stream::LEGACY),
        })
    }

    fn site(self) -> Site {
        Site::of(self.context.0)
    }

    fn run<T>(self, call: impl FnOnce(Stream) -> Result<T>) -> Result<T> {
        thread::within(self.context, || call(self.stream))
    }

    fn exists(self, session: &Session) -> bool {
        let owner = self.run(|stream| session.registry.read().stream_context(stream));
        owner.is_ok()
    }

    /// Where the end that is in `context` runs, of a copy on this stream.
    fn for_end(self, session: &Session, context: Context, order: Order) -> Result<Self> {
        let stream = match () {
            () if Site::of(context.0) == self.site() => return Ok(self),
            // As natively, this form also takes its turn in the contexts of its ends.
            () if order.is_blocking => Stream::LEGACY,
            () => self.spare_in(session, context)?,
        };
        Ok(Self { context, stream })
    }

    fn spare_in(self, session: &Session, context: Context) -> Result<Stream> {
        let thread = if self.stream == Stream::PER_THREAD {
            thread::id()
        } else {
            0
        };
        let (mut spares, key) = (session.spares.0.lock(), (self, thread, context));
        if let Some(&stream) =
            (spares.get(&key)).filter(|&&stream| Self { context, stream }.exists(session))
        {
            return Ok(stream);
        }
        let disused: Vec<_> = spares
            .extract_if(|(served, ..), _| !served.exists(session))
            .collect();
        drop(spares);
        for ((.., context), stream) in disused {
            // It fails if the spare has ended with its context.
            let _ = Self { context, stream }.run(api::cuStreamDestroy_v2);
        }
        let mut stream = Stream::NULL;
        thread::within(context, || {
            api::cuStreamCreateWithPriority((&mut stream).into(), flags::stream::NON_BLOCKING, 0)
        })?;
        session.spares.0.lock().insert(key, stream);
        Ok(stream)
    }

    /// Makes this stream wait for what is queued on another, and fail if that does.
    fn follow(self, leader: Self) -> Result {
        if self == leader {
            return Ok(());
        }
        let mut event = Event::NULL;
        leader.run(|_| api::cuEventCreate((&mut event).into(), flags::event::DISABLE_TIMING))?;
        let outcome = (leader.run(|stream| api::cuEventRecordWithFlags(event, stream, 0)))
            .and_then(|()| self.run(|stream| api::cuStreamWaitEvent(stream, event, 0)));
        outcome.and(leader.run(|_| api::cuEventDestroy_v2(event)))
    }

    /// Makes this stream wait until a copy on `home` has its turn.
    fn await_turn(self, home: Self, order: Order) -> Result {
        match order.is_blocking && self != home {
            true => home.run(api::cuStreamSynchronize),
            false => self.follow(home),
        }
    }
}

/// Device memory at one end of a copy.
#[derive(Clone, Copy)]
pub struct End {
    pub context: Context,
    pub address: u64,
}

impl End {
    /// Refuses what the driver would, since by then the other end would be waiting for the bytes.
    pub fn confirm(self, session: &Session, len: usize) -> Result {
        let Self { context, address } = self;
        if (session.registry.read().device_ranges).holds(address, len, context) {
            return Ok(());
        }
        let last = address
            .checked_add(len as u64 - 1)
            .ok_or(Status::INVALID_VALUE)?;
        let exists = |at| {
            forward::margayDescribePointer(at, &[PointerAttribute::MEMORY_TYPE], &mut [0], 1, 1)
        };
        thread::within(context, || {
            Side::Device { known: false }.confirm(address, len)?;
            exists(address).and_then(|()| exists(last))
        })
    }

    fn ship(
        self,
        track: Track,
        (offset, len): (usize, usize),
        place: Place,
        is_outward: bool,
    ) -> Result {
        let (address, place) = (self.address + offset as u64, place.after(offset));
        track.run(|stream| {
            forward::margayShip(Wait::No, address, place.0, len, is_outward.into(), stream)
        })
    }
}

/// Copies between a GPU and far memory that its site reaches.
pub fn with_far(
    session: &Session,
    gpu: End,
    far: &Far,
    len: usize,
    is_outward: bool,
    order: Order,
) -> Result {
    let home = Track::of(session, order)?;
    let track = home.for_end(session, gpu.context, order)?;
    far.note_use(track.site());
    track.await_turn(home, order)?;
    pieces(len, LEG_LEN).try_for_each(|leg| gpu.ship(track, leg, far.place, is_outward))?;
    match order.is_blocking {
        true => track.run(api::cuStreamSynchronize),
        false => home.follow(track),
    }
}

/// Runs `ship` with the streams of a copy's destination and source, which are at two sites.
///
/// An error of its own leaves one end waiting for the other, and one that it returns in `Ok` does not.
fn between(
    session: &'static Session,
    contexts: [Context; 2],
    order: Order,
    ship: impl FnOnce([Track; 2]) -> Result<Result>,
) -> Result {
    let home = Track::of(session, order)?;
    let [to, from] = contexts.map(|context| home.for_end(session, context, order));
    let [to, from] = [to?, from?];
    // The destination needs no telling: nothing reaches it before the source has started.
    from.await_turn(home, order)?;
    let sever = |_: &Status| {
        for end in [to, from] {
            session.paths.sever(session, end.site());
        }
    };
    let verdict = ship([to, from]).inspect_err(sever)?;
    // Both ends are watched, each by a thread of its own, so that either is released if the other fails.
    let [near, other] = if home == from { [from, to] } else { [to, from] };
    let watched = if order.is_blocking {
        // Unlike a held stream, this needs nothing more of a VM that is paused meanwhile.
        let outlast = |end: Track| end.run(api::cuStreamSynchronize).inspect_err(sever);
        std::thread::scope(|scope| {
            let watcher = std::thread::Builder::new().name("margay-courier".to_owned());
            let watcher = watcher.spawn_scoped(scope, || outlast(other));
            outlast(near).and(match watcher {
                Ok(watcher) => watcher.join().unwrap_or(Err(Status::UNKNOWN)),
                Err(_) => outlast(other),
            })
        })
    } else {
        let follower = if home == near { other } else { home };
        (follower.follow(near).and_then(|()| home.follow(other))).inspect_err(sever)
    };
    verdict.and(watched)
}

/// Where the destination and the source each expect the other with the chunks from `key` on.
fn meetings([to, from]: [Track; 2], key: u64) -> [Place; 2] {
    [from, to].map(|other| Place::meeting(other.site().into(), key))
}

/// Copies contiguous bytes between GPUs at two sites that reach each other.
pub fn linear(session: &'static Session, [to, from]: [End; 2], len: usize, order: Order) -> Result {
    to.confirm(session, len).and(from.confirm(session, len))?;
    between(session, [to.context, from.context], order, |tracks| {
        let places = meetings(tracks, session.paths.keys_for(len));
        pieces(len, LEG_LEN).try_for_each(|leg| {
            from.ship(tracks[1], leg, places[1], true)?;
            to.ship(tracks[0], leg, places[0], false)
        })?;
        Ok(Ok(()))
    })
}

/// Likewise, a box. Each piece waits for both drivers' verdicts, but not for its bytes.
pub fn boxed(
    session: &'static Session,
    contexts: [Context; 2],
    whole: &Memcpy3D,
    order: Order,
) -> Result {
    let side =
        |end: usize, given| thread::within(contexts[end], || device_side(session, whole, given));
    let sides = [side(0, &whole.destination)?, side(1, &whole.source)?];
    let parts = Pieces::of(whole, CHUNK_LEN);
    between(session, contexts, order, |tracks| {
        // Backwards, so that a copy which runs past its end fails before it has changed anything.
        for index in (0..parts.count()).rev() {
            let (origin, piece) = parts.get(index, HostPtr::NULL);
            let places = meetings(tracks, session.paths.keys_for(CHUNK_LEN));
            for (end, outward) in [(1, 1), (0, 0)] {
                let (side, mut verdict) = (moved(sides[end], origin), 0);
                let piece = Memcpy3D {
                    source: side,
                    destination: side,
                    ..piece
                };
                tracks[end].run(|stream| {
                    forward::margayShipBox(&piece, places[end].0, outward, stream, &mut verdict)
                })?;
                if let refusal @ Err(_) = Status(verdict).ok() {
                    return Ok(refusal);
                }
            }
        }
        Ok(Ok(()))
    })
}
