//! A stream of bytes, as sends on one queue pair.
//!
//! A message of data costs a credit, which stands for a buffer at the other end, so a receiver that
//! stalls stops its sender and nothing is ever sent to no buffer. Each message's tag returns the
//! credits for the buffers that have been emptied since the last.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use margay_verbs::{
    Access, Buffer, Completion, Connection, Depths, Domain, Endpoint, Operation, Port, Remote,
};
use margay_wire::codec::Malformed;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::Tuning;
use crate::link::{LinkError, Stream};

/// The longest message. Longer data is cut up.
const SLOT_LEN: u32 = 8 << 10;
/// Buffers for empty messages, which cost no credit. One is sent only to return half of all the
/// credits or more, so no more than two can be on their way.
const SPARE_BUFFERS: u16 = 2;
/// How long closing waits for the last messages to arrive.
const LINGER: Duration = Duration::from_secs(1);

/// What made the stream's descriptor readable.
const COMPLETED: u64 = 0;
const MANAGED: u64 = 1;

/// One end of the stream.
pub struct Messages {
    connection: Connection,
    domain: Arc<Domain>,
    events: OwnedFd,
    /// A slot for each send that can be unfinished.
    outgoing: Buffer,
    incoming: Buffer,
    /// How many credits there are in each direction, and how many sends can be unfinished.
    capacity: u16,
    credits: u32,
    /// Credits that the other end has not been told of.
    owed: u32,
    /// Sends are numbered from one. These are the last to be posted, and the last known to be done.
    posted: u64,
    done: u64,
    /// The slots that hold data, and which of their bytes are unread.
    unread: VecDeque<(u64, Range<usize>)>,
    completions: Vec<Completion>,
    /// Reported once all that came before it has been read.
    failure: Option<LinkError>,
    has_failed: bool,
}

impl Messages {
    /// A stream with its buffers posted, whose connection is still to be made.
    pub fn new(port: &Port, endpoint: Endpoint, tuning: Tuning) -> Result<Self, LinkError> {
        let capacity =
            u16::try_from(tuning.capacity()).map_err(|_| Malformed::Impossible("capacity"))?;
        // One more send than the capacity, for closing.
        let depths = Depths {
            send: capacity + 1,
            receive: capacity + SPARE_BUFFERS,
        };
        // No memory of the client's is in this domain.
        let domain = Domain::new(port, depths.send + depths.receive)?;
        let slots = |count: u16| Buffer::new(&domain, offset(count.into()), Access::Local);
        let stream = Self {
            outgoing: slots(capacity)?,
            incoming: slots(depths.receive)?,
            connection: Connection::new(endpoint, &domain, depths)?,
            domain,
            events: epoll::create(CreateFlags::CLOEXEC)?,
            capacity,
            credits: capacity.into(),
            owed: 0,
            posted: 0,
            done: 0,
            unread: VecDeque::new(),
            completions: Vec::new(),
            failure: None,
            has_failed: false,
        };
        epoll::add(
            &stream.events,
            &stream.domain,
            EventData::new_u64(COMPLETED),
            EventFlags::IN,
        )?;
        epoll::add(
            &stream.events,
            &stream.connection,
            EventData::new_u64(MANAGED),
            EventFlags::IN,
        )?;
        (0..depths.receive.into()).try_for_each(|slot| stream.offer(slot))?;
        Ok(stream)
    }

    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    fn offer(&self, slot: u64) -> Result<(), LinkError> {
        let buffer = self.incoming.region().span(offset(slot), SLOT_LEN);
        Ok(self.connection.post_buffer(slot, buffer)?)
    }

    fn has_send_slot(&self) -> bool {
        self.posted - self.done < self.capacity.into()
    }

    fn can_send(&self) -> bool {
        self.credits > 0 && self.has_send_slot()
    }

    /// Sends at most a slot of data, or none, and the credits that are owed.
    fn post(&mut self, bytes: &[u8]) -> Result<(), LinkError> {
        let (number, tag) = (self.posted + 1, std::mem::take(&mut self.owed));
        let operation = match u32::try_from(bytes.len()) {
            Ok(len) if bytes.len() > self.connection.inline_len() => {
                let start = offset(number % u64::from(self.capacity));
                self.outgoing.write(start, bytes);
                Operation::Send(self.outgoing.region().span(start, len), tag)
            }
            _ => Operation::SendInline(bytes, tag),
        };
        // One completion vouches for all the sends before it.
        let is_signalled = number.is_multiple_of(u64::from(self.capacity / 2));
        self.connection
            .post([(operation, is_signalled.then_some(number))])?;
        self.posted = number;
        Ok(())
    }

    /// Takes what has completed, and returns credits if no data has carried them.
    fn advance(&mut self) {
        if !self.has_failed
            && let Err(error) = self.try_advance()
        {
            self.fail(error);
        }
    }

    fn try_advance(&mut self) -> Result<(), LinkError> {
        let polled = self.domain.poll(&mut self.completions);
        for index in 0..self.completions.len() {
            match self.completions[index] {
                Completion::Done(number) => self.done = number,
                Completion::Received { id, len, tag } => {
                    match len {
                        0 => self.offer(id)?,
                        _ => self.unread.push_back((id, 0..len)),
                    }
                    self.credits = (self.credits.checked_add(tag))
                        .filter(|&credits| credits <= self.capacity.into())
                        .ok_or(Malformed::Impossible("count of credits"))?;
                }
            }
        }
        self.completions.clear();
        polled?;
        if self.owed >= u32::from(self.capacity).div_ceil(2) && self.has_send_slot() {
            self.post(&[])?;
        }
        Ok(())
    }

    fn fail(&mut self, error: LinkError) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.failure = Some(error);
        }
    }

    fn check(&mut self) -> Result<(), LinkError> {
        match self.has_failed {
            true => Err(self.failure.take().unwrap_or(LinkError::Closed)),
            false => Ok(()),
        }
    }

    /// Takes the events that ended the last sleep, and asks for the next.
    fn rearm(&mut self) -> Result<(), LinkError> {
        let mut events = [std::mem::MaybeUninit::uninit(); 2];
        let (events, _) = epoll::wait(&self.events, &mut events, Some(&Timespec::default()))?;
        let is_ready = |source| {
            events
                .iter()
                .any(|event: &epoll::Event| ({ event.data }).u64() == source)
        };
        if is_ready(COMPLETED) {
            self.domain.clear();
        }
        let has_ended = is_ready(MANAGED) && self.connection.has_ended();
        self.domain.arm()?;
        self.advance();
        if has_ended {
            self.fail(LinkError::Closed);
        }
        Ok(())
    }

    /// Waits a little for all that was sent to arrive, as a socket does when it is closed.
    fn linger(&mut self) -> Result<(), LinkError> {
        // A write of nothing needs neither a credit nor a key.
        let nothing = Operation::Write(
            self.outgoing.region().span(0, 0),
            Remote { offset: 0, key: 0 },
        );
        (self.posted, self.owed) = (self.posted + 1, 0);
        self.connection.post([(nothing, Some(self.posted))])?;
        let deadline = Instant::now() + LINGER;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            self.rearm()?;
            if self.has_failed || self.done == self.posted {
                break;
            }
            poll(
                &mut [PollFd::new(&self.events, PollFlags::IN)],
                left.try_into().ok().as_ref(),
            )?;
        }
        Ok(())
    }
}

/// Where a slot starts.
fn offset(slot: u64) -> usize {
    usize::try_from(slot * u64::from(SLOT_LEN)).unwrap_or(usize::MAX)
}

impl Stream for Messages {
    fn send(&mut self, bytes: &[u8]) -> Result<usize, LinkError> {
        let mut sent = 0;
        for message in bytes.chunks(SLOT_LEN as usize) {
            if !self.can_send() {
                self.advance();
            }
            // A failure is for `receive` to report, after the other end's last words.
            if self.has_failed || !self.can_send() {
                break;
            }
            self.post(message)?;
            self.credits -= 1;
            sent += message.len();
        }
        Ok(sent)
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, LinkError> {
        self.advance();
        let mut filled = 0;
        while filled < buffer.len()
            && let Some((slot, unread)) = self.unread.front_mut()
        {
            let (slot, len) = (*slot, unread.len().min(buffer.len() - filled));
            self.incoming
                .read(offset(slot) + unread.start, &mut buffer[filled..][..len]);
            unread.start += len;
            filled += len;
            if unread.start == unread.end {
                self.unread.pop_front();
                match self.offer(slot) {
                    Ok(()) => self.owed += 1,
                    Err(error) => self.fail(error),
                }
            }
        }
        if self.unread.is_empty() && filled == 0 {
            self.check()?;
        }
        Ok(filled)
    }

    fn arm(&mut self, wants_room: bool) -> Result<Option<PollFd<'_>>, LinkError> {
        self.rearm()?;
        let is_idle =
            !self.has_failed && self.unread.is_empty() && !(wants_room && self.can_send());
        Ok(is_idle.then(|| PollFd::new(&self.events, PollFlags::IN)))
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        if !self.has_failed && self.posted > self.done {
            // The other end learns of a failure by the missing bytes.
            let _ = self.linger();
        }
        // Before the buffers go.
        self.connection.disconnect();
    }
}
