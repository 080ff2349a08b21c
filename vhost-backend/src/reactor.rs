//! The event loop for everything but the guest's kicks: workers, their threads, and the clock.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};

use event_manager::{
    EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberId, SubscriberOps,
};
use margay_control::Bell;

use crate::errand::Report;

/// The backend's name for a client, which unlike the guest's is never used twice.
pub type Serial = u64;

/// A descriptor that is watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Mailbox,
    Heartbeat,
    /// The order to stop serving.
    Stop,
    /// The end of the VMM's connection.
    Hangup,
    Wakeup(Serial, u32),
    Death(Serial),
}

/// Something that happened.
pub enum News {
    Ready(Source),
    Report(Serial, Report),
}

type Descriptor = Box<dyn AsFd + Send>;

enum Letter {
    News(News),
    Watch(Source, Descriptor),
    Unwatch(Source),
}

struct Watch {
    source: Source,
    fd: Descriptor,
    letters: mpsc::Sender<Letter>,
}

impl MutEventSubscriber for Watch {
    /// Registering can fail, so `Reactor::watch` does it.
    fn init(&mut self, _: &mut EventOps<'_>) {}

    fn process(&mut self, _: Events, ops: &mut EventOps<'_>) {
        let counts = matches!(
            self.source,
            Source::Mailbox | Source::Heartbeat | Source::Wakeup(..)
        );
        // Whatever cannot be emptied would be ready for ever.
        if !counts || rustix::io::read(&self.fd, &mut [0; 8]) != Ok(8) {
            let _ = ops.remove(Events::empty(&self.fd.as_fd()));
        }
        let _ = self.letters.send(Letter::News(News::Ready(self.source)));
    }
}

/// How any thread reaches the reactor. Nothing here blocks, and all is dropped once it is gone.
#[derive(Clone)]
pub struct Mailbox {
    letters: mpsc::Sender<Letter>,
    bell: Arc<Bell>,
}

impl Mailbox {
    pub fn report(&self, client: Serial, report: Report) {
        self.post(Letter::News(News::Report(client, report)));
    }

    /// If a client's descriptor cannot be watched, the news is that client's death.
    pub fn watch(&self, source: Source, fd: impl AsFd + Send + 'static) {
        self.post(Letter::Watch(source, Box::new(fd)));
    }

    pub fn unwatch(&self, source: Source) {
        self.post(Letter::Unwatch(source));
    }

    /// Has the loop come round again.
    pub fn ring(&self) {
        self.bell.ring();
    }

    fn post(&self, letter: Letter) {
        let _ = self.letters.send(letter);
        self.ring();
    }
}

pub struct Reactor {
    manager: EventManager<Watch>,
    watches: HashMap<Source, SubscriberId>,
    mailbox: Mailbox,
    letters: mpsc::Receiver<Letter>,
}

impl Reactor {
    pub fn new() -> io::Result<Self> {
        let bell = Arc::new(Bell::new()?);
        let (sender, letters) = mpsc::channel();
        let mut reactor = Self {
            manager: EventManager::new().map_err(io::Error::other)?,
            watches: HashMap::new(),
            mailbox: Mailbox {
                letters: sender,
                bell: bell.clone(),
            },
            letters,
        };
        reactor.watch(Source::Mailbox, bell)?;
        Ok(reactor)
    }

    pub fn mailbox(&self) -> Mailbox {
        self.mailbox.clone()
    }

    pub fn watch(&mut self, source: Source, fd: impl AsFd + Send + 'static) -> io::Result<()> {
        let events = Events::new(&fd.as_fd(), EventSet::IN);
        let letters = self.mailbox.letters.clone();
        let id = self.manager.add_subscriber(Watch {
            source,
            fd: Box::new(fd),
            letters,
        });
        self.watches.insert(source, id);
        let added = self
            .manager
            .event_ops(id)
            .and_then(|mut ops| ops.add(events));
        added
            .map_err(io::Error::other)
            .inspect_err(|_| self.unwatch(source))
    }

    fn unwatch(&mut self, source: Source) {
        if let Some(id) = self.watches.remove(&source) {
            let _ = self.manager.remove_subscriber(id);
        }
    }

    /// Sleeps until something happens.
    pub fn wait(&mut self) -> io::Result<Vec<News>> {
        self.manager.run().map_err(io::Error::other)?;
        let mut news = Vec::new();
        for letter in self.letters.try_iter().collect::<Vec<_>>() {
            match letter {
                Letter::News(item) => news.push(item),
                Letter::Unwatch(source) => self.unwatch(source),
                Letter::Watch(source, fd) => {
                    if let Err(error) = self.watch(source, fd)
                        && let Source::Wakeup(client, _) | Source::Death(client) = source
                    {
                        log::error!("cannot watch the worker of client {client}: {error}");
                        news.push(News::Ready(Source::Death(client)));
                    }
                }
            }
        }
        Ok(news)
    }
}
