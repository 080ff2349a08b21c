//! Lets a stream wait for an event at another site, which no driver can do.
//!
//! At the event's site a spare stream waits for it, and so keeps what it stands for at this moment.
//! The waiting stream is held on a counter in its worker. A thread here, one for each held stream,
//! waits for the spare stream and then raises the counter.

use std::collections::VecDeque;
use std::sync::LazyLock;

use margay_abi::{Context, Event, Result, Status, Stream, flags};
use margay_wire::messages::HOLD_COUNTERS;
use margay_wire::sites::Site;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::call::Wait;
use crate::report::say_once;
use crate::session::Session;
use crate::{api, forward, thread};

/// One of a context's counters.
#[derive(Default)]
struct Counter {
    /// The stream that it holds, with its thread if that is the per-thread stream.
    holder: (Stream, usize),
    /// The value that its last hold waits for.
    issued: u32,
    /// The spare streams to wait for, with their contexts. While there are any, it has a thread.
    awaited: VecDeque<(Context, Stream)>,
}

static COUNTERS: LazyLock<Mutex<FxHashMap<Context, Vec<Counter>>>> = LazyLock::new(Mutex::default);

/// Makes what is queued on `stream` from now on wait for an event at another site.
pub fn wait_for_event(session: &'static Session, stream: Stream, event: Event) -> Result {
    let registry = session.registry.read();
    let context = registry.stream_context(stream)?;
    let far = registry.event_context(event);
    let far = far.or_else(|| registry.context_on(Site::of(event.0)));
    let far = far.ok_or(Status::INVALID_HANDLE)?;
    drop(registry);

    let mut spare = Stream::NULL;
    thread::within(far, || {
        api::cuStreamCreateWithPriority((&mut spare).into(), flags::stream::NON_BLOCKING, 0)?;
        api::cuStreamWaitEvent(spare, event, 0).inspect_err(|_| _ = api::cuStreamDestroy_v2(spare))
    })?;
    match enlist(session, context, stream, (far, spare)) {
        Some((counter, value)) => thread::within(context, || {
            forward::margayHold(Wait::No, stream, counter, value)
        }),
        None => outlast(session, (far, spare)),
    }
}

/// Has a thread wait for a spare stream. Returns the counter that it then raises, and to what, or
/// none if there are no more counters or threads.
fn enlist(
    session: &'static Session,
    context: Context,
    stream: Stream,
    awaited: (Context, Stream),
) -> Option<(usize, u32)> {
    let holder = match stream.or(Stream::LEGACY) {
        Stream::PER_THREAD => (stream, thread::id()),
        stream => (stream, 0),
    };
    let mut all = COUNTERS.lock();
    let counters = all.entry(context).or_default();
    let index = (counters.iter().position(|counter| counter.holder == holder))
        .or_else(|| {
            counters
                .iter()
                .position(|counter| counter.awaited.is_empty())
        })
        .unwrap_or(counters.len());
    if index == counters.len() {
        (index < HOLD_COUNTERS).then(|| counters.push(Counter::default()))?;
    }
    let counter = &mut counters[index];
    let value = counter.issued.wrapping_add(1);
    if counter.awaited.is_empty() {
        let courier = std::thread::Builder::new().name("margay-courier".to_owned());
        (courier.spawn(move || serve(session, context, index, value))).ok()?;
    }
    counter.awaited.push_back(awaited);
    (counter.holder, counter.issued) = (holder, value);
    Some((index, value))
}

/// Waits for a spare stream, and lets every site see what the work before it wrote to the program.
fn outlast(session: &'static Session, (context, spare): (Context, Stream)) -> Result {
    thread::within(context, || {
        api::cuStreamSynchronize(spare).and(api::cuStreamDestroy_v2(spare))?;
        session.mirrors.after_callback(session)
    })
}

fn serve(session: &'static Session, context: Context, index: usize, mut value: u32) {
    // Another thread's capture would forbid the waits.
    let relax = |far| {
        let mut mode = margay_abi::CaptureMode::RELAXED;
        thread::within(far, || {
            forward::cuThreadExchangeStreamCaptureMode((&mut mode).into())
        })
    };
    let with_counter = |visit: &dyn Fn(&mut Counter) -> Option<(Context, Stream)>| {
        visit(COUNTERS.lock().get_mut(&context)?.get_mut(index)?)
    };
    let mut next = with_counter(&|counter| counter.awaited.front().copied());
    while let Some(awaited) = next {
        let mut status = Status::from(relax(awaited.0).and_then(|()| outlast(session, awaited)));
        // Work in a context that has ended is over. One that has failed can keep the same codes.
        if matches!(
            status,
            Status::CONTEXT_IS_DESTROYED | Status::INVALID_HANDLE
        ) && !session.registry.read().failed.contains(&awaited.0)
        {
            status = Status::SUCCESS;
        }
        if status != Status::SUCCESS {
            say_once(format!(
                "a stream waited for work on another node that failed with {status}; its context keeps that error"
            ));
            session.update_hazards(|registry| registry.failed.insert(context));
            session.paths.sever(session, Site::of(awaited.0.0));
        }
        // If this fails the context or its worker has ended, and with it the hold.
        let _ = thread::within(context, || forward::margayRelease(index, value, status.0));
        value = value.wrapping_add(1);
        next = with_counter(&|counter| {
            counter.awaited.pop_front();
            counter.awaited.front().copied()
        });
    }
}
