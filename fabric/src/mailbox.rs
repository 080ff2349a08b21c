//! Messages for a thread that polls, and sleeps on descriptors.

use std::io;
use std::sync::{Arc, mpsc};

use margay_control::Bell;
use rustix::event::{PollFd, PollFlags};

/// The end that other threads hold.
pub struct Postbox<T> {
    sender: mpsc::Sender<T>,
    bell: Arc<Bell>,
}

/// The end that the polling thread holds.
pub struct Mailbox<T> {
    receiver: mpsc::Receiver<T>,
    bell: Arc<Bell>,
}

/// Both ends of a new one. It is unbounded, so those who post must limit themselves.
pub fn mailbox<T>() -> io::Result<(Postbox<T>, Mailbox<T>)> {
    let ((sender, receiver), bell) = (mpsc::channel(), Arc::new(Bell::new()?));
    let postbox = Postbox {
        sender,
        bell: Arc::clone(&bell),
    };
    Ok((postbox, Mailbox { receiver, bell }))
}

impl<T> Postbox<T> {
    /// Posts a message. It is dropped if the other end has gone.
    pub fn post(&self, message: T) {
        let _ = self.sender.send(message);
        self.bell.ring();
    }
}

impl<T> Mailbox<T> {
    /// The oldest message, if there is one.
    pub fn take(&self) -> Option<T> {
        self.receiver.try_recv().ok()
    }

    /// What to sleep on. If it wakes the sleeper, call [`hush`](Self::hush) before taking.
    pub fn watch(&self) -> PollFd<'_> {
        PollFd::new(&*self.bell, PollFlags::IN)
    }

    /// Readies the mailbox for the next sleep.
    pub fn hush(&self) {
        self.bell.clear();
    }
}
