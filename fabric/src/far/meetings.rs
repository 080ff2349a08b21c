//! The chunks of a worker that wait for another node's ferry to come and fill or empty them.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use margay_control::{Move, Mover};
use margay_wire::far::{Peer, Place};
use parking_lot::{Condvar, Mutex};

/// How often a visitor that waits for a chunk looks whether its own connection is over.
const WATCH: Duration = Duration::from_millis(500);

/// Where one worker's moves end, whoever has made them.
pub struct Meetings {
    pub mover: Mover,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    ready: HashMap<Place, Move>,
    /// The peers that will never come again.
    lost: HashSet<Peer>,
    is_severed: bool,
}

impl State {
    fn has_lost(&self, peer: Peer) -> bool {
        self.is_severed || self.lost.contains(&peer)
    }
}

impl Meetings {
    pub fn new(mover: Mover) -> Self {
        Self {
            mover,
            state: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    /// Tells the worker that a move is over.
    pub fn finish(&self, mut chunk: Move, has_landed: bool) {
        if !has_landed {
            chunk.to_client |= Move::FAILED;
        }
        // It fails only once the worker has ended, which ends its ferry.
        let _ = self.mover.send(chunk);
    }

    /// Leaves a chunk for its peer, unless that is lost, or more than `most` are waiting.
    pub fn offer(&self, chunk: Move, most: usize) {
        let (mut state, place) = (self.state.lock(), Place(chunk.address));
        let failed = match state.has_lost(place.peer()) || state.ready.len() >= most {
            true => Some(chunk),
            false => state.ready.insert(place, chunk),
        };
        drop(state);
        self.changed.notify_all();
        (failed.into_iter()).for_each(|chunk| self.finish(chunk, false));
    }

    /// Waits for the chunk at a place, which the caller must then finish, unless it never comes.
    pub fn claim(&self, place: Place, has_left: impl Fn() -> bool) -> Option<Move> {
        let mut state = self.state.lock();
        while !state.has_lost(place.peer()) {
            if let Some(chunk) = state.ready.remove(&place) {
                return Some(chunk);
            }
            if self.changed.wait_for(&mut state, WATCH).timed_out() && has_left() {
                break;
            }
        }
        None
    }

    /// Whether meetings with a peer have been given up.
    pub fn has_lost(&self, peer: Peer) -> bool {
        self.state.lock().has_lost(peer)
    }

    /// Fails the chunks that wait for a peer, or with none for any, and all such from now on.
    pub fn give_up(&self, peer: Option<Peer>) {
        let mut state = self.state.lock();
        state.is_severed |= peer.is_none();
        state.lost.extend(peer);
        let is_lost = |place: &Place, _: &mut _| peer.is_none_or(|peer| peer == place.peer());
        let failed: Vec<_> = state.ready.extract_if(is_lost).collect();
        drop(state);
        self.changed.notify_all();
        (failed.into_iter()).for_each(|(_, chunk)| self.finish(chunk, false));
    }
}
