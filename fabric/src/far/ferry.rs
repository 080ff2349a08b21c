//! The threads that move a worker's chunks to and from other nodes, which its sandbox cannot reach.
//!
//! They are in the node for a remote client's worker, and in the steward for a local one. The worker
//! is not trusted, and neither is the client whose errands it passes on.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use margay_control::{Bounce, Move, Mover, Socket, sealed_file};
use margay_node::Throttle;
use margay_wire::codec::{Malformed, Message, Reader};
use margay_wire::far::{Denial, Errand, Outcome, Peer, Place};
use parking_lot::Mutex;

use super::host::Listing;
use super::meetings::Meetings;
use super::store::Keeper;
use super::{Host, Near, Roads, Store, Way, size};
use crate::Transport;
use crate::keys::Name;
use crate::memory::Mapping;

const SHAPE: Bounce = Bounce::FERRY;
/// How many chunks of one stream are on their way at once, each on a visit of its own.
const HANDS: usize = 2;

type Failure = Box<dyn Error>;

/// Where a ferry in a node can be visited.
#[derive(Clone)]
pub struct Berth {
    /// The node's stores.
    pub host: Arc<Host>,
    /// The credential of the worker's client.
    pub client: Name,
    /// Where and how that has reached the node.
    pub arrival: (SocketAddr, Transport),
}

impl Berth {
    /// Serves the worker at the other end of `errands`, until it ends.
    pub fn start(&self, errands: Socket) -> io::Result<()> {
        let roads = Arc::new(self.host.roads(&self.client, self.arrival.1));
        start(errands, roads, Some(self.clone()))
    }
}

/// Serves the worker at the other end of `errands` until it ends, and then closes the roads.
pub fn start(errands: Socket, roads: Arc<Roads>, berth: Option<Berth>) -> io::Result<()> {
    let file = sealed_file("margay-ferry", SHAPE.file_len() as u64)?;
    let (ours, theirs) = Socket::pair()?;
    // The worker leaves this unread until its first errand.
    (errands.send(&[0], &[file.as_fd(), theirs.as_fd()])).map_err(io::Error::other)?;
    let ferry = Ferry {
        rings: Arc::new(Mapping::of(file.as_fd(), 0, SHAPE.file_len())?),
        meetings: Arc::new(Meetings::new(Mover::new(ours))),
        roads,
        berth,
        listing: Mutex::default(),
        complaints: Mutex::default(),
    };
    let thread = thread::Builder::new().name("ferry".to_owned());
    thread.spawn(move || ferry.run(&errands)).map(drop)
}

struct Ferry {
    // Before the rings, which visits have registered.
    roads: Arc<Roads>,
    listing: Mutex<Option<Listing>>,
    rings: Arc<Mapping>,
    meetings: Arc<Meetings>,
    berth: Option<Berth>,
    complaints: Mutex<Throttle>,
}

impl Ferry {
    fn run(&self, errands: &Socket) {
        let Ok((first, _)) = errands.receive() else {
            return;
        };
        thread::scope(|scope| {
            let dealer = thread::Builder::new().name("ferry-moves".to_owned());
            let mut next = dealer
                .spawn_scoped(scope, || self.deal())
                .ok()
                .map(|_| first);
            while let Some(errand) = next {
                let answered = errands.send(&Outcome(self.carry_out(&errand)).to_bytes(), &[]);
                next = answered
                    .and_then(|()| errands.receive())
                    .ok()
                    .map(|it| it.0);
            }
            self.stop();
        });
    }

    /// Ends every wait. If the worker lives, the closing of its socket ends it too.
    fn stop(&self) {
        // It fails only if the worker has already gone.
        let _ = rustix::net::shutdown(&self.meetings.mover, rustix::net::Shutdown::Both);
        self.meetings.give_up(None);
        self.roads.close();
        self.listing.lock().take();
    }

    fn carry_out(&self, errand: &[u8]) -> Result<Vec<u8>, Denial> {
        match Errand::decode(&mut Reader::new(errand)) {
            Ok(Errand::Introduce(_)) => return self.introduce().map_err(Denial::unsupported),
            Ok(Errand::Connect {
                peer,
                own,
                introduction,
            }) => self.connect(&introduction, peer, own).map_err(|reason| {
                self.complain(format_args!("a worker has no direct path: {reason}"));
                Denial::unsupported(reason)
            })?,
            Ok(Errand::Sever) => {
                self.meetings.give_up(None);
                self.roads.sever();
                (self.listing.lock().iter()).for_each(|it| it.store.sockets.close());
            }
            _ => {
                return Err(Denial::unsupported(
                    "the node does not know that errand: upgrade it",
                ));
            }
        }
        Ok(Vec::new())
    }

    fn connect(&self, introduction: &[u8], peer: Peer, own: Peer) -> Result<(), String> {
        match peer.is_site() && self.meetings.has_lost(peer) {
            true => Err("an earlier copy between the two was given up".to_owned()),
            false => self.roads.connect(introduction, peer, own),
        }
    }

    fn introduce(&self) -> Result<Vec<u8>, Failure> {
        let berth = self
            .berth
            .as_ref()
            .ok_or("the program's host does not listen")?;
        let listing = match &mut *self.listing.lock() {
            Some(listing) => return Ok(listing.introduction.clone()),
            none => {
                let keeper = Keeper::Worker(Arc::clone(&self.meetings));
                let store = Store::new(berth.client.clone(), keeper);
                store.add(Arc::clone(&self.rings), SHAPE.ring_len(), None)?;
                none.insert(berth.host.list(store, berth.arrival)?)
                    .introduction
                    .clone()
            }
        };
        Ok(listing)
    }

    fn complain(&self, line: std::fmt::Arguments<'_>) {
        if let Some(line) = self.complaints.lock().pass(line) {
            log::warn!("{line}");
        }
    }

    /// Gives each move to a thread of its ring's, so that no stream's wait holds up another's.
    fn deal(&self) {
        thread::scope(|scope| {
            let mut hands = HashMap::new();
            let mut deal =
                |chunk: Move| -> Result<(), Failure> {
                    let (near, place) = (self.check(chunk)?, Place(chunk.address));
                    if place.is_meeting() && self.roads.get(place.peer()).is_none() {
                        self.meetings.offer(chunk, SHAPE.depth() * SHAPE.rings());
                        return Ok(());
                    }
                    let slot = size(chunk.offset) / SHAPE.chunk_len();
                    let hand = match hands.entry((slot / SHAPE.depth(), slot % HANDS)) {
                        Entry::Occupied(hand) => hand.into_mut(),
                        Entry::Vacant(vacancy) => {
                            let (hand, chunks) = mpsc::sync_channel(SHAPE.depth());
                            let carry = move || chunks.iter().for_each(|job| self.carry(job));
                            let thread = thread::Builder::new().name("ferry-hand".to_owned());
                            thread.spawn_scoped(scope, carry)?;
                            vacancy.insert(hand)
                        }
                    };
                    Ok((hand.try_send((chunk, near)))
                        .map_err(|_| "it has asked for too many moves")?)
                };
            while let Ok(chunk) = self.meetings.mover.receive() {
                if let Err(error) = deal(chunk) {
                    self.complain(format_args!("a ferry ends its worker: {error}"));
                    break;
                }
            }
            self.stop();
        });
    }

    fn check(&self, chunk: Move) -> Result<Near, Malformed> {
        let offset = size(chunk.offset);
        let buffer = self.rings.span().part(offset, SHAPE.chunk_len());
        let buffer = buffer.filter(|_| offset.is_multiple_of(SHAPE.chunk_len()) && chunk.len > 0);
        let span = buffer.and_then(|buffer| buffer.part(0, chunk.len as usize));
        let span = span.ok_or(Malformed::Impossible("move"))?;
        Ok(Near { span, buffer })
    }

    fn carry(&self, (chunk, near): (Move, Near)) {
        let outcome = (self.roads).transfer(Place(chunk.address), near, Way::of(chunk.to_client));
        if let Err(error) = &outcome {
            self.complain(format_args!(
                "a copy to or from another node failed: {error}"
            ));
        }
        self.meetings.finish(chunk, outcome.is_ok());
    }
}
