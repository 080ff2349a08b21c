//! The gateway's hot thread: commands go from the link to the worker's queues, and replies come back.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use margay_wire::codec::Malformed;
use rustix::event::{PollFd, PollFlags};

use super::queue::Queue;
use crate::frame::{Ask, Asker, Frame, QueueId};
use crate::line::{Line, Pump};
use crate::link::LinkError;
use crate::mailbox::Mailbox;

/// How long news that deferred commands have finished waits for more, or for a reply to go with.
const REPORT_DELAY: Duration = Duration::from_micros(40);
/// How often a backlog that is moving is looked at, by a thread that does not poll.
const NAP: Duration = Duration::from_micros(100);

/// What the gateway's other threads tell this one.
pub enum News {
    /// A request is over.
    Answer(Asker, Result<Vec<u8>, String>),
    Opened(QueueId, Queue),
    Closed(QueueId),
}

/// The thread that serves one asker's requests.
struct Server {
    requests: mpsc::Sender<Ask>,
    /// The request that it is serving.
    serving: Option<Ask>,
}

impl Server {
    fn start(&mut self, ask: Ask) -> Result<(), Malformed> {
        if self.serving.replace(ask.clone()).is_some() {
            return Err(Malformed::Impossible("second request before an answer"));
        }
        // Its thread ends only after this one.
        let _ = self.requests.send(ask);
        Ok(())
    }
}

pub struct GatewayPump<'a> {
    line: &'a mut Line,
    mailbox: Mailbox<News>,
    /// By [`Asker`].
    servers: [Server; 2],
    /// Readable once the worker has ended.
    worker: BorrowedFd<'a>,
    is_paused: &'a AtomicBool,
    queues: BTreeMap<QueueId, Queue>,
    /// Since when the relay has not been told of something that is finished.
    unreported_since: Option<Instant>,
    /// Kept only for its capacity.
    results: Vec<u8>,
}

impl<'a> GatewayPump<'a> {
    /// Requests go to `servers`, by [`Asker`], whose answers come to `mailbox`.
    pub fn new(
        line: &'a mut Line,
        mailbox: Mailbox<News>,
        servers: [mpsc::Sender<Ask>; 2],
        worker: BorrowedFd<'a>,
        is_paused: &'a AtomicBool,
    ) -> Self {
        Self {
            line,
            mailbox,
            servers: servers.map(|requests| Server {
                requests,
                serving: None,
            }),
            worker,
            is_paused,
            queues: BTreeMap::new(),
            unreported_since: None,
            results: Vec::new(),
        }
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Answer(asker, outcome) => {
                let answer = outcome.as_deref().map_err(|reason| reason.as_bytes());
                Frame::Answer(asker, answer).encode(self.line.outbox());
                let ask = self.servers[asker as usize].serving.take();
                if asker == Asker::Supervision {
                    let is_paused = ask == Some(Ask::Quiesce) && outcome.is_ok();
                    self.line.set_paused(is_paused);
                    self.is_paused.store(is_paused, Ordering::Relaxed);
                }
            }
            News::Opened(id, queue) => drop(self.queues.insert(id, queue)),
            News::Closed(id) => drop(self.queues.remove(&id)),
        }
    }

    fn receive(&mut self, now: Instant) -> Result<bool, LinkError> {
        let has_received = self.line.receive(now, |frame| {
            Ok(match frame {
                Frame::Command {
                    queue,
                    header,
                    arguments,
                } => match self.queues.get_mut(&queue) {
                    Some(queue) => queue.push(&header, arguments),
                    None => Err(Malformed::Impossible("queue")),
                },
                Frame::Request(ask) => self.servers[ask.asker() as usize].start(ask),
                _ => Err(Malformed::Impossible("frame for a gateway")),
            }?)
        })?;
        if has_received {
            self.queues.values_mut().for_each(Queue::ring_if_needed);
        }
        Ok(has_received)
    }

    /// Tells the relay what the worker has finished: replies at once, and the rest when `is_due`.
    fn report(&mut self, now: Instant, mut is_due: bool) {
        let mut has_news = false;
        for queue in self.queues.values_mut() {
            has_news |= queue.look();
            is_due |= queue.has_reply();
        }
        if !has_news {
            return;
        }
        let since = *self.unreported_since.get_or_insert(now);
        if is_due || now.saturating_duration_since(since) >= REPORT_DELAY {
            self.unreported_since = None;
            for (&id, queue) in &mut self.queues {
                if !self.line.is_congested() {
                    queue.report(id, &mut self.results, self.line.outbox());
                }
            }
        }
    }
}

impl Pump for GatewayPump<'_> {
    fn step(&mut self) -> Result<bool, LinkError> {
        let now = Instant::now();
        while let Some(news) = self.mailbox.take() {
            self.hear(news);
        }
        self.report(now, false);
        Ok(self.line.flush(now)? | self.receive(now)?)
    }

    fn rest(&mut self) -> Result<(), LinkError> {
        let mut nap = None;
        for queue in self.queues.values_mut() {
            if queue.request_wakeup() {
                nap = Some(NAP);
            }
        }
        // Whatever was finished before the worker saw those requests wakes nobody.
        let now = Instant::now();
        self.report(now, true);
        if self.line.flush(now)? {
            return Ok(());
        }
        let busy = || self.queues.values().filter(|queue| queue.is_busy());
        // A worker that refuses a hello ends, and its answer must go first.
        let is_answering = self.servers[Asker::Control as usize].serving.is_some();
        let mut death = PollFd::from_borrowed_fd(self.worker, PollFlags::IN);
        if is_answering {
            death = self.mailbox.watch();
        }
        let watched = [self.mailbox.watch(), death];
        let watched = watched.into_iter().chain(busy().map(Queue::watch));
        let mut has_ended = false;
        self.line.sleep(watched, nap, |index| match index {
            0 => self.mailbox.hush(),
            1 => has_ended = !is_answering,
            _ => busy().skip(index - 2).take(1).for_each(Queue::hush),
        })?;
        if has_ended {
            self.report(now, true);
            return Err(LinkError::WorkerEnded);
        }
        Ok(())
    }
}
