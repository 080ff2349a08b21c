//! Which work a wait shows to be over, so that its mirrors need no more comparing.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use margay_abi::{Context, Event, Result, Stream};
use margay_wire::handles::is_blocking;
use parking_lot::Mutex;

/// Where and when some work was queued.
#[derive(Clone, Copy)]
pub(super) struct Queued {
    pub stream: Stream,
    /// The stream's, which need not have been the current one.
    pub context: Context,
    pub time: u64,
}

/// The streams that a wait covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reach {
    /// One stream. The context says whose legacy stream is meant.
    Stream(Stream, Context),
    /// Those that work in a context's legacy stream comes after.
    Blocking(Context),
    Context(Context),
}

/// The work that a wait has shown to be over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settled {
    pub(super) reach: Reach,
    pub(super) before: u64,
}

impl Settled {
    pub const NOTHING: Self = Self {
        reach: Reach::Context(Context::NULL),
        before: 0,
    };

    pub(super) fn covers(&self, work: Queued) -> bool {
        let is_reached = match self.reach {
            // Each thread has its own, so that name proves nothing.
            Reach::Stream(Stream::PER_THREAD, _) => false,
            Reach::Stream(stream, context) => {
                stream == work.stream && (stream != Stream::LEGACY || context == work.context)
            }
            Reach::Blocking(context) => context == work.context && is_blocking(work.stream),
            Reach::Context(context) => context == work.context,
        };
        is_reached && work.time < self.before
    }
}

#[derive(Clone, Copy)]
struct Record {
    /// How many records had begun, with this one.
    number: u64,
    event: Event,
    settled: Settled,
}

/// The work behind which an event was last recorded. It counts only until the next record of any
/// event, which is enough for the usual record and wait, and takes no lock while nothing is known.
#[derive(Default)]
pub(super) struct LastRecord {
    begun: AtomicU64,
    ended: AtomicU64,
    noted: Mutex<Option<Record>>,
}

impl LastRecord {
    /// Runs `call`, which records `event` behind the work that `settled` covers.
    #[inline]
    pub fn record(
        &self,
        event: Event,
        settled: Option<Settled>,
        call: impl FnOnce() -> Result,
    ) -> Result {
        let number = self.begun.fetch_add(1, SeqCst) + 1;
        // Of two records at once, either may reach the driver last.
        let is_alone = self.ended.load(SeqCst) + 1 == number;
        let outcome = call();
        if let Some(settled) = settled.filter(|_| is_alone && outcome.is_ok()) {
            *self.noted.lock() = Some(Record {
                number,
                event,
                settled,
            });
        }
        self.ended.fetch_add(1, SeqCst);
        outcome
    }

    /// Runs `call`, which succeeds if `event` has happened, and says what that has settled.
    pub fn wait(&self, event: Event, call: impl FnOnce() -> Result) -> Result<Settled> {
        let noted = *self.noted.lock();
        call()?;
        let is_last = |record: &Record| record.number == self.begun.load(SeqCst);
        let record = noted.filter(|record| record.event == event && is_last(record));
        Ok(record.map_or(Settled::NOTHING, |record| record.settled))
    }
}

#[cfg(test)]
mod tests {
    use margay_abi::Status;
    use margay_wire::handles::non_blocking;

    use super::*;

    const OURS: Context = Context(1);
    const OTHER: Context = Context(2);
    const EVENT: Event = Event(3);
    const SOME: Settled = Settled {
        reach: Reach::Blocking(OURS),
        before: 5,
    };

    #[test]
    fn a_wait_covers_only_earlier_work_in_the_streams_that_it_waits_for() {
        let (blocking, free, foreign) = (Stream(64), non_blocking(Stream(128)), Stream(192));
        let streams = [
            (Stream::LEGACY, OURS),
            (Stream::PER_THREAD, OURS),
            (blocking, OURS),
            (free, OURS),
            (Stream::LEGACY, OTHER),
            (foreign, OTHER),
        ];
        for (reach, expected) in [
            (Reach::Stream(Stream::LEGACY, OURS), [1, 0, 0, 0, 0, 0]),
            (Reach::Stream(Stream::PER_THREAD, OURS), [0; 6]),
            (Reach::Stream(free, OURS), [0, 0, 0, 1, 0, 0]),
            (Reach::Stream(foreign, OURS), [0, 0, 0, 0, 0, 1]),
            (Reach::Blocking(OURS), [1, 1, 1, 0, 0, 0]),
            (Reach::Context(OURS), [1, 1, 1, 1, 0, 0]),
        ] {
            let covered = |time| {
                streams.map(|(stream, context)| {
                    let work = Queued {
                        stream,
                        context,
                        time,
                    };
                    u8::from(Settled { reach, before: 5 }.covers(work))
                })
            };
            assert_eq!([covered(4), covered(5)], [expected, [0; 6]], "{reach:?}");
        }
    }

    #[test]
    fn an_event_settles_what_it_was_recorded_behind() {
        let last = LastRecord::default();
        last.record(EVENT, Some(SOME), || Ok(())).unwrap();
        let not_ready = Status::NOT_READY;
        assert_eq!(last.wait(EVENT, || Err(not_ready)), Err(not_ready));
        assert_eq!(last.wait(Event(4), || Ok(())), Ok(Settled::NOTHING));
        assert_eq!(last.wait(EVENT, || Ok(())), Ok(SOME));
    }

    #[test]
    fn a_record_that_failed_or_overlapped_another_call_settles_nothing() {
        let last = LastRecord::default();
        let record = |call: &dyn Fn() -> Result| last.record(EVENT, Some(SOME), call);
        let plain = || record(&|| Ok(()));
        let settled = || last.wait(EVENT, || Ok(())).unwrap();

        plain().unwrap();
        assert_eq!(last.wait(EVENT, plain), Ok(Settled::NOTHING));
        record(&|| Err(Status::INVALID_VALUE)).unwrap_err();
        assert_eq!(settled(), Settled::NOTHING);
        record(&|| plain().map(|()| assert_eq!(settled(), Settled::NOTHING))).unwrap();
        assert_eq!(settled(), Settled::NOTHING);
        plain().unwrap();
        assert_eq!(settled(), SOME);
    }
}
