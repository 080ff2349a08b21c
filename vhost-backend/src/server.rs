//! Serving one VMM after another.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use std::{io, panic, thread};

use rustix::event::{PollFd, PollFlags, poll};
use vhost::vhost_user::{Error as VhostError, Listener};
use vhost_user_backend::{Error as DaemonError, VhostUserDaemon};
use vm_memory::{GuestMemoryAtomic, GuestMemoryMmap};

use crate::device::{self, Device, UNSHARED_RAM};
use crate::host::Host;
use crate::reactor::{News, Reactor, Source};

/// Why the backend cannot go on. Nothing that a guest or a VMM says is among the reasons.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused a descriptor or a thread.
    #[error("cannot set up the device: {0}")]
    System(#[from] io::Error),
    /// The same, inside the vhost-user library.
    #[error("cannot serve a VMM: {0}")]
    Daemon(String),
}

/// The device for one VM.
pub struct Backend {
    /// Where workers come from.
    pub host: Arc<dyn Host>,
    /// The most bytes that the VM may have mapped in workers; by default, the size of its RAM.
    pub pin_limit: Option<u64>,
}

impl Backend {
    /// Serves each VMM that connects, one at a time, until `stop` is readable or hung up.
    pub fn serve(&self, listener: &UnixListener, stop: BorrowedFd<'_>) -> Result<(), Error> {
        let mut last_trouble = None;
        log::info!("waiting for a VMM");
        while !is_stopped_before(stop, listener.as_fd())? {
            let trouble = self.serve_connection(listener, stop)?;
            // A VMM that reconnects by itself would have us say the same every second.
            match &trouble {
                Some(message) if trouble != last_trouble => log::error!("{message}"),
                _ => log::info!("the VMM has gone"),
            }
            last_trouble = trouble;
        }
        Ok(())
    }

    /// Returns what was wrong with the VMM, once its workers are dead and its memory unmapped.
    fn serve_connection(
        &self,
        listener: &UnixListener,
        stop: BorrowedFd<'_>,
    ) -> Result<Option<String>, Error> {
        let failed = |error: DaemonError| Error::Daemon(error.to_string());
        let (hangup, hang_up) = io::pipe()?;
        let mut reactor = Reactor::new()?;
        reactor.watch(Source::Heartbeat, device::heartbeat()?)?;
        reactor.watch(Source::Stop, stop.try_clone_to_owned()?)?;
        reactor.watch(Source::Hangup, hangup)?;

        let memory = GuestMemoryAtomic::new(GuestMemoryMmap::new());
        let device = Device::new(
            self.host.clone(),
            memory.clone(),
            reactor.mailbox(),
            self.pin_limit,
        )?;
        let device = Arc::new(Mutex::new(device));
        let mut daemon =
            VhostUserDaemon::new("vhost-user".into(), device.clone(), memory).map_err(failed)?;
        daemon
            .start(&mut Listener::from(listener.try_clone()?))
            .map_err(failed)?;
        log::info!("a VMM has connected");

        let connection = daemon.shutdown_handle();
        let outcome = thread::scope(|scope| {
            let events = scope.spawn(|| {
                let outcome = run_events(&mut reactor, &device);
                connection.inspect(|connection| connection.shutdown());
                outcome
            });
            let outcome = daemon.wait();
            drop(hang_up);
            events
                .join()
                .unwrap_or_else(|panic| panic::resume_unwind(panic))
                .map(|()| outcome)
        })?;

        Ok(match outcome {
            _ if device.lock().is_ok_and(|device| device.lacks_memory()) => {
                Some(UNSHARED_RAM.into())
            }
            Ok(())
            | Err(DaemonError::HandleRequest(
                VhostError::Disconnected | VhostError::PartialMessage,
            )) => None,
            Err(error) => Some(format!("dropped the VMM's connection: {error}")),
        })
    }
}

/// Feeds the device its news until the connection ends, or should.
fn run_events(reactor: &mut Reactor, device: &Mutex<Device>) -> io::Result<()> {
    loop {
        let news = reactor.wait()?;
        if news
            .iter()
            .any(|item| matches!(item, News::Ready(Source::Stop | Source::Hangup)))
        {
            return Ok(());
        }
        device
            .lock()
            .map_err(|_| io::Error::other("a thread has panicked"))?
            .hear(news);
    }
}

/// Waits for either, and tells whether `stop` is ready.
fn is_stopped_before(stop: BorrowedFd<'_>, other: BorrowedFd<'_>) -> io::Result<bool> {
    let mut set = [stop, other].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut set, None))?;
    Ok(!set[0].revents().is_empty())
}
