//! Shareable descriptors on their way between a call and the control socket.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;

use margay_abi::{Result, Status};
use parking_lot::Mutex;

/// A client collects each at once, so this only stops one that hoards the host's descriptors.
const MAX_WAITING: usize = 256;

#[derive(Default)]
pub struct Tickets(Mutex<(u64, BTreeMap<u64, OwnedFd>)>);

impl Tickets {
    /// Keeps a descriptor, and returns its ticket.
    pub fn leave(&self, fd: OwnedFd) -> Result<u64> {
        let (issued, waiting) = &mut *self.0.lock();
        if waiting.len() >= MAX_WAITING {
            return Err(Status::OUT_OF_MEMORY);
        }
        *issued += 1;
        waiting.insert(*issued, fd);
        Ok(*issued)
    }

    pub fn take(&self, ticket: u64) -> Result<OwnedFd> {
        self.0.lock().1.remove(&ticket).ok_or(Status::INVALID_VALUE)
    }
}
