//! The clients that reach a tenant's GPUs through a socket, without a VM.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use margay_control::Listener;
use margay_hub::{Crew, Tenancy};
use rustix::event::{PollFd, PollFlags, poll};

/// Dropping this ends them.
pub struct Clients<'a> {
    tenant: &'a Tenancy,
    listener: &'a Listener,
    crews: Vec<Crew>,
}

impl<'a> Clients<'a> {
    pub fn new(tenant: &'a Tenancy, listener: &'a Listener) -> Self {
        Self {
            tenant,
            listener,
            crews: Vec::new(),
        }
    }

    /// Starts and reaps workers until some of `events` are readable, and says which.
    pub fn serve_until<const N: usize>(
        &mut self,
        events: [BorrowedFd<'_>; N],
    ) -> io::Result<[bool; N]> {
        loop {
            let fds = (events.into_iter().chain([self.listener.as_fd()]))
                .chain(self.crews.iter().map(AsFd::as_fd));
            let mut watched: Vec<_> = fds
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            let ready: Vec<_> = watched.iter().map(|fd| !fd.revents().is_empty()).collect();

            let mut ended = ready[N + 1..].iter();
            self.crews.retain(|_| ended.next() != Some(&true));
            if ready[..N].contains(&true) {
                return Ok(std::array::from_fn(|index| ready[index]));
            }
            if ready[N] {
                let client = self.listener.accept();
                match client.and_then(|client| self.tenant.start_on(client)) {
                    Ok(crew) => self.crews.push(crew),
                    Err(error) => log::error!("cannot start a worker: {error}"),
                }
            }
        }
    }
}
