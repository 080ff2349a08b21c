//! Runs the client's host functions in the client, in stream order.
//!
//! The driver calls a function here, which hands the callback to a thread of the client's and
//! blocks until that thread comes back for the next one.

use std::collections::VecDeque;
use std::sync::LazyLock;

use margay_abi::{HostPtr, Result, Status, Stream};
use margay_wire::messages::Callback;
use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use crate::objects::Objects;

/// The most callbacks that may be pending or held by graphs.
const MAX_REGISTERED: usize = 1 << 20;

/// How often the driver may call a callback.
#[derive(Clone, Copy)]
pub enum Uses {
    Once,
    /// Any number of times, because a graph holds it. Equal ones share a key.
    Many,
    /// Once, when the user object with this id ends.
    Destructor(&'static Objects, u64),
}

#[derive(Default)]
struct State {
    registered: FxHashMap<usize, (Callback, Uses)>,
    lasting: FxHashMap<Callback, usize>,
    last_key: usize,
    due: VecDeque<Callback>,
    /// How many have been queued, handed to the client, and finished by it.
    queued: u64,
    taken: u64,
    finished: u64,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();

/// Remembers a callback, and returns the key to give the driver as its user data.
pub fn register(callback: Callback, uses: Uses) -> Result<HostPtr> {
    let mut state = STATE.lock();
    let is_lasting = matches!(uses, Uses::Many);
    if let Some(&key) = state.lasting.get(&callback).filter(|_| is_lasting) {
        return Ok(HostPtr(key));
    }
    if state.registered.len() >= MAX_REGISTERED {
        return Err(Status::OUT_OF_MEMORY);
    }
    state.last_key += 1;
    let key = state.last_key;
    state.registered.insert(key, (callback, uses));
    if is_lasting {
        state.lasting.insert(callback, key);
    }
    Ok(HostPtr(key))
}

/// The callback that has a key.
pub fn find(key: HostPtr) -> Option<Callback> {
    STATE
        .lock()
        .registered
        .get(&key.0)
        .map(|&(callback, _)| callback)
}

/// Gives a key up, unless graphs may hold it, and returns what it stood for.
pub fn consume(key: HostPtr) -> Option<(Callback, Uses)> {
    let mut state = STATE.lock();
    match *state.registered.get(&key.0)? {
        lasting @ (_, Uses::Many) => Some(lasting),
        _ => state.registered.remove(&key.0),
    }
}

/// Takes the client's last callback as finished, and waits for its next.
pub fn next() -> Callback {
    let mut state = STATE.lock();
    state.finished = state.taken;
    CHANGED.notify_all();
    loop {
        if let Some(callback) = state.due.pop_front() {
            state.taken += 1;
            return callback;
        }
        CHANGED.wait(&mut state);
    }
}

fn run(key: HostPtr, status: Status) {
    let Some((callback, uses)) = consume(key) else {
        return;
    };
    let mut state = STATE.lock();
    state.due.push_back(Callback { status, ..callback });
    state.queued += 1;
    let turn = state.queued;
    CHANGED.notify_all();
    CHANGED.wait_while(&mut state, |state| state.finished < turn);
    drop(state);
    if let Uses::Destructor(objects, id) = uses {
        objects.destroy(id);
    }
}

/// The host function to give the driver.
pub fn host_function() -> HostPtr {
    extern "C" fn relay(key: HostPtr) {
        run(key, Status::SUCCESS);
    }
    HostPtr::new(relay as *const ())
}

/// The stream callback to give the driver.
pub fn stream_callback() -> HostPtr {
    extern "C" fn relay(_: Stream, status: Status, key: HostPtr) {
        run(key, status);
    }
    HostPtr::new(relay as *const ())
}
