//! Frames over a stream, with the heartbeats that show each end that the other is alive.

use std::net::TcpStream;
use std::time::{Duration, Instant};

use margay_wire::patience::Patience;
use rustix::event::{PollFd, PollFlags};

use crate::frame::{Frame, MAX_FRAME_LEN};
use crate::link::{LinkError, SILENCE_LIMIT, Stream, sleep_on};

/// An end that has sent nothing for this long sends a heartbeat.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// With this much unsent, no more is taken from the queues.
const CONGESTED: usize = 256 << 10;
/// Only an end that asks without ever reading can cause this much.
const FLOODED: usize = 4 * CONGESTED;

/// One end's hot thread: the only one that touches the stream and the queues.
pub trait Pump {
    /// Does whatever can be done without blocking, and returns whether there was anything.
    fn step(&mut self) -> Result<bool, LinkError>;

    /// Sleeps until there may be something.
    fn rest(&mut self) -> Result<(), LinkError>;

    /// Polls while that pays and sleeps when it does not, until the link is over.
    fn run(&mut self) -> LinkError {
        let mut patience = Patience::new(true);
        loop {
            let mut outcome = Ok(false);
            patience.poll(|| {
                outcome = self.step();
                !matches!(outcome, Ok(false))
            });
            // A wake-up that brings nothing, such as the end of a nap, starts no new polling.
            while let Ok(false) = outcome {
                outcome = self.rest().and_then(|()| self.step());
            }
            if let Err(error) = outcome {
                return error;
            }
        }
    }
}

/// One end of a stream of frames.
pub struct Line {
    stream: Box<dyn Stream>,
    /// The connection that set the link up, if it is not the stream. Its end is the link's.
    lifeline: Option<TcpStream>,
    is_lifeline_cut: bool,
    /// Starts with `held` bytes of a frame that is not yet whole.
    inbox: Box<[u8]>,
    held: usize,
    outbox: Vec<u8>,
    heard: Instant,
    spoke: Instant,
    is_paused: bool,
}

impl Line {
    pub fn new(stream: Box<dyn Stream>, lifeline: Option<TcpStream>) -> Self {
        Self {
            stream,
            lifeline,
            is_lifeline_cut: false,
            inbox: vec![0; 2 * MAX_FRAME_LEN].into(),
            held: 0,
            outbox: Vec::new(),
            heard: Instant::now(),
            spoke: Instant::now(),
            is_paused: false,
        }
    }

    /// Hands over the frames that have arrived, and returns whether any but heartbeats had.
    #[inline]
    pub fn receive(
        &mut self,
        now: Instant,
        mut handle: impl FnMut(Frame<'_>) -> Result<(), LinkError>,
    ) -> Result<bool, LinkError> {
        let len = self.stream.receive(&mut self.inbox[self.held..])?;
        if len == 0 {
            // Judged only with nothing to read, so that a delay of this thread's is not the link's.
            return match now.saturating_duration_since(self.heard) {
                _ if self.is_lifeline_cut => Err(LinkError::Closed),
                silence if silence >= SILENCE_LIMIT && !self.is_paused => Err(LinkError::Silent),
                _ => Ok(false),
            };
        }
        self.heard = now;
        let end = self.held + len;
        let (mut rest, mut is_news) = (&self.inbox[..end], false);
        while let Some(frame) = Frame::take(&mut rest)? {
            if !matches!(frame, Frame::Heartbeat) {
                handle(frame)?;
                is_news = true;
            }
        }
        self.held = rest.len();
        self.inbox.copy_within(end - self.held..end, 0);
        Ok(is_news || self.held > 0)
    }

    /// Where to append frames.
    pub fn outbox(&mut self) -> &mut Vec<u8> {
        &mut self.outbox
    }

    /// Whether the other end is too far behind to be sent more commands or replies.
    pub fn is_congested(&self) -> bool {
        self.outbox.len() >= CONGESTED
    }

    /// Sends what there is room for, or a heartbeat if one is due. Returns whether frames went.
    #[inline]
    pub fn flush(&mut self, now: Instant) -> Result<bool, LinkError> {
        let is_news = !self.outbox.is_empty();
        if !is_news {
            if self.is_paused || now.saturating_duration_since(self.spoke) < HEARTBEAT {
                return Ok(false);
            }
            Frame::Heartbeat.encode(&mut self.outbox);
        }
        self.spoke = now;
        let len = self.stream.send(&self.outbox)?;
        self.outbox.drain(..len);
        if self.outbox.len() >= FLOODED {
            let reason = "the other end asks, and does not read the answers";
            return Err(LinkError::Failed(reason.to_owned()));
        }
        Ok(is_news && len > 0)
    }

    /// While the client is paused its relay is stopped, so no heartbeat is sent or missed.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.heard = Instant::now();
    }

    /// Sleeps until the stream or one of `others` is ready, a heartbeat is due, or `nap` is over.
    /// Then it tells `woken` the index of each of the others that is ready.
    pub fn sleep<'a>(
        &'a mut self,
        others: impl IntoIterator<Item = PollFd<'a>>,
        nap: Option<Duration>,
        mut woken: impl FnMut(usize),
    ) -> Result<(), LinkError> {
        let due = (self.spoke + HEARTBEAT).min(self.heard + SILENCE_LIMIT);
        let chore = (!self.is_paused).then(|| due.saturating_duration_since(Instant::now()));
        let Some(stream) = self.stream.arm(!self.outbox.is_empty())? else {
            return Ok(());
        };
        let mut watched: Vec<_> = others.into_iter().collect();
        let count = watched.len();
        watched.push(stream);
        let hang_up = |socket| PollFd::new(socket, PollFlags::RDHUP);
        watched.extend(self.lifeline.as_ref().map(hang_up));
        sleep_on(&mut watched, chore.into_iter().chain(nap).min())?;
        let is_ready = |watch: &PollFd<'_>| !watch.revents().is_empty();
        self.is_lifeline_cut = watched.get(count + 1).is_some_and(is_ready);
        (0..count)
            .filter(|&index| is_ready(&watched[index]))
            .for_each(&mut woken);
        Ok(())
    }

    /// Says why the link is over, and gives the other end a moment to read that and hang up.
    pub fn bid_farewell(&mut self, reason: &str) {
        Frame::Farewell(reason.as_bytes()).encode(&mut self.outbox);
        let deadline = Instant::now() + HEARTBEAT;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let now = Instant::now();
            let outcome = self.flush(now).and_then(|_| self.receive(now, |_| Ok(())));
            if outcome.is_err() || self.sleep([], Some(left), drop).is_err() {
                return;
            }
        }
    }
}
