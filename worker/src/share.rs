//! Holds launches back while it is another tenant's turn, and times those that it lets through.
//!
//! Work that is queued cannot be taken back, so only a little may be queued. Each launch lies
//! between two events, which a thread of this module watches. A tenant that has no rival meets none
//! of this: its launch counts itself, and finds the gate free.

use std::collections::VecDeque;
use std::mem;
use std::thread;
use std::time::{Duration, Instant};

use margay_abi::{Context, Driver, Event, Result, Status, Stream};
use margay_ledger::{Figure, Gate, PATIENCE};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::account::Gpu;
use crate::client::Client;
use crate::visit::{Relaxed, Visit, runs_work};

/// How much work may be queued on one device, going by the last time of each kind of launch.
const WINDOW: Duration = Duration::from_millis(10);
/// The least that a launch is expected to take, which bounds the events in use.
const SHORTEST: Duration = Duration::from_micros(20);
/// The most. There is thus always room for two, and the device never idles between them.
const LONGEST: Duration = Duration::from_millis(5);
const POLL_PERIOD: Duration = Duration::from_micros(250);
/// How often a thread that is held back looks whether its VM is being paused.
const NAP: Duration = Duration::from_millis(50);
const MAX_KINDS: usize = 1 << 16;

/// Makes a call that queues work on one of the driver's streams, in its tenant's turn.
///
/// Launches of one `kind` are expected to take about as long as each other.
#[inline]
pub fn launch<T>(
    client: &'static Client,
    stream: Stream,
    kind: u64,
    call: impl FnOnce() -> T,
) -> T {
    let Some(gpu) = client.account.gpu_of(&client.driver, stream) else {
        return call();
    };
    gpu.usage.add(Figure::Launches, 1);
    if gpu.allowance.gate() == Gate::Free {
        return call();
    }
    let flight = client.meter.take_off(client, gpu, stream, kind);
    let outcome = call();
    if let Some(flight) = flight {
        client.meter.watch(client, flight);
    }
    outcome
}

/// A timed launch that has not been seen to finish.
struct Flight {
    gpu: Gpu,
    context: Context,
    stream: Stream,
    kind: u64,
    expected: Duration,
    /// Before it, and after it.
    events: [Event; 2],
}

/// The work that is queued on one device.
struct Load {
    expected: Duration,
    /// When some last finished, or the first was queued.
    moved_at: Instant,
}

#[derive(Default)]
struct State {
    flights: VecDeque<Flight>,
    loads: FxHashMap<i32, Load>,
    last_times: FxHashMap<u64, Duration>,
    spare_events: FxHashMap<Context, Vec<[Event; 2]>>,
    has_watcher: bool,
}

#[derive(Default)]
pub struct Meter {
    state: Mutex<State>,
    /// Tells the watcher of a flight.
    departed: Condvar,
    /// Tells those who wait for room.
    landed: Condvar,
    /// Held while the watcher uses events.
    watching: Mutex<()>,
}

impl Meter {
    /// Keeps the watcher away from events, while a call may destroy them with their context.
    pub fn hold(&self) -> MutexGuard<'_, ()> {
        self.watching.lock()
    }

    /// Forgets the events of one of the driver's contexts, which has ended during a [`hold`](Self::hold).
    pub fn forget(&self, context: Context) {
        let mut state = self.state.lock();
        state.spare_events.remove(&context);
        for flight in mem::take(&mut state.flights) {
            match flight.context == context {
                true => state.release(flight.gpu, flight.expected),
                false => state.flights.push_back(flight),
            }
        }
        self.landed.notify_all();
    }

    #[cold]
    fn take_off(&self, client: &Client, gpu: Gpu, stream: Stream, kind: u64) -> Option<Flight> {
        let driver = &client.driver;
        if !runs_work(driver, stream) {
            return None;
        }
        let expected = self.await_turn(client, gpu, kind);
        let flight = Visit::owner_of(driver, stream).and_then(|visit| {
            let spare = self
                .state
                .lock()
                .spare_events
                .get_mut(&visit.context)
                .and_then(Vec::pop);
            let events = spare.map_or_else(|| new_events(driver), Ok)?;
            // SAFETY: the handles are the driver's.
            unsafe { driver.cuEventRecord(events[0], stream) }?;
            let context = visit.context;
            Ok(Flight {
                gpu,
                context,
                stream,
                kind,
                expected,
                events,
            })
        });
        flight
            .inspect_err(|_| self.state.lock().release(gpu, expected))
            .ok()
    }

    /// Waits for the gate and for room, and returns how much of the room it took.
    fn await_turn(&self, client: &Client, gpu: Gpu, kind: u64) -> Duration {
        gpu.usage.add(Figure::Waiting, 1);
        let mut state = self.state.lock();
        let expected = state.last_times.get(&kind).copied().unwrap_or(LONGEST);
        // A pause has a deadline, and must not wait for a turn.
        while !client.pause.is_pending() {
            match gpu.allowance.gate() {
                Gate::Shut => {
                    let start = Instant::now();
                    MutexGuard::unlocked(&mut state, || gpu.allowance.await_gate(NAP));
                    gpu.usage.add(Figure::Gated, nanoseconds(start.elapsed()));
                }
                Gate::Open if !state.load(gpu).has_room(expected) => {
                    _ = self.landed.wait_for(&mut state, NAP)
                }
                _ => break,
            }
        }
        let load = state.load(gpu);
        if load.expected.is_zero() {
            load.moved_at = Instant::now();
        }
        load.expected += expected;
        gpu.usage.add(Figure::InFlight, 1);
        gpu.usage.subtract(Figure::Waiting, 1);
        expected
    }

    #[cold]
    fn watch(&'static self, client: &'static Client, flight: Flight) {
        // SAFETY: the handles are the driver's.
        let recorded = unsafe { client.driver.cuEventRecord(flight.events[1], flight.stream) };
        let mut state = self.state.lock();
        if recorded.is_err() {
            return state.release(flight.gpu, flight.expected);
        }
        state.flights.push_back(flight);
        self.departed.notify_one();
        if !mem::replace(&mut state.has_watcher, true) {
            let watcher = thread::Builder::new().name("meter".to_owned());
            if let Err(error) = watcher.spawn(|| self.keep_watch(&client.driver)) {
                crate::abandon(error);
            }
        }
    }

    /// Polls, since a wait for one event would hide those of other streams.
    fn keep_watch(&self, driver: &Driver) -> ! {
        let _relaxed = Relaxed::new(driver);
        loop {
            self.departed
                .wait_while(&mut self.state.lock(), |state| state.flights.is_empty());
            thread::sleep(POLL_PERIOD);
            self.collect(driver);
        }
    }

    fn collect(&self, driver: &Driver) {
        let _watching = self.watching.lock();
        let flights = mem::take(&mut self.state.lock().flights);
        let (mut unfinished, mut busy_streams) = (VecDeque::new(), Vec::new());
        for flight in flights {
            let stream = (flight.context, flight.stream);
            let is_behind = busy_streams.contains(&stream);
            match if is_behind {
                Err(Status::NOT_READY)
            } else {
                flight.time(driver)
            } {
                Err(Status::NOT_READY) => {
                    busy_streams.extend((!is_behind).then_some(stream));
                    unfinished.push_back(flight);
                }
                // After a fault nothing runs, and nothing can be timed.
                time => {
                    self.state.lock().land(&flight, time.ok());
                    self.landed.notify_all();
                }
            }
        }
        let mut state = self.state.lock();
        unfinished.append(&mut state.flights);
        state.flights = unfinished;
    }
}

impl State {
    fn load(&mut self, gpu: Gpu) -> &mut Load {
        self.loads.entry(gpu.ordinal).or_insert_with(|| Load {
            expected: Duration::ZERO,
            moved_at: Instant::now(),
        })
    }

    fn land(&mut self, flight: &Flight, time: Option<Duration>) {
        if let Some(time) = time {
            flight.gpu.usage.add(Figure::Busy, nanoseconds(time));
            if self.last_times.len() >= MAX_KINDS {
                self.last_times.clear();
            }
            self.last_times
                .insert(flight.kind, time.clamp(SHORTEST, LONGEST));
            self.spare_events
                .entry(flight.context)
                .or_default()
                .push(flight.events);
        }
        self.release(flight.gpu, flight.expected);
    }

    fn release(&mut self, gpu: Gpu, expected: Duration) {
        let load = self.load(gpu);
        load.expected -= expected;
        load.moved_at = Instant::now();
        gpu.usage.add(Figure::Finished, 1);
        gpu.usage.subtract(Figure::InFlight, 1);
    }
}

impl Load {
    fn has_room(&self, expected: Duration) -> bool {
        self.expected + expected <= WINDOW || self.moved_at.elapsed() > PATIENCE
    }
}

impl Flight {
    fn time(&self, driver: &Driver) -> Result<Duration> {
        let ([start, end], mut milliseconds) = (self.events, 0.0);
        // SAFETY: the events are the driver's and their context lives; the pointer is to a local.
        unsafe {
            driver.cuEventQuery(end)?;
            driver.cuEventElapsedTime(&mut milliseconds, start, end)?;
        }
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}

fn new_events(driver: &Driver) -> Result<[Event; 2]> {
    let mut events = [Event::NULL; 2];
    for event in &mut events {
        // SAFETY: the pointer is to a local.
        unsafe { driver.cuEventCreate(event, 0) }?;
    }
    Ok(events)
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
