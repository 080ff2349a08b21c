//! What the backend needs from whoever has the GPUs.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use margay_control::{Extent, QueueBells};

/// Why a node or a worker did not do something.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The client can go on.
    #[error("{0}")]
    Refused(String),
    /// The worker is dead, or in a state that nobody knows.
    #[error("{0}")]
    Broken(String),
}

/// A new worker, and the way to steer it.
pub type Started = (Box<dyn Worker>, Box<dyn Control>);

/// A source of workers.
pub trait Host: Send + Sync {
    /// Admits one boot of the VM. Must not block.
    fn admit(&self) -> Arc<dyn Tenant>;
}

/// One boot of the VM, whose clients may share memory with each other and with nobody else.
pub trait Tenant: Send + Sync {
    /// Starts a worker. The calling thread outlives it.
    fn start_worker(&self) -> Result<Started, Failure>;
}

/// A worker's process, with any relays beside it. Dropping it kills and reaps them.
pub trait Worker: Send + Sync {
    /// Becomes readable once any of them has died.
    fn pidfd(&self) -> BorrowedFd<'_>;
    /// Kills them, and does not wait.
    fn kill(&self);
    /// A descriptor for each, which becomes readable once it has died.
    fn processes(&self) -> Vec<BorrowedFd<'_>>;
    /// Why its node ended it, if that is how it died.
    fn end_reason(&self) -> Option<String>;
    /// Returns once neither the worker nor its GPUs touch guest memory, or fails at `deadline`.
    fn pause(&mut self, deadline: Instant) -> Result<(), Failure>;
    /// Undoes `pause`.
    fn resume(&mut self) -> Result<(), Failure>;
}

/// Requests to a worker. Each may block for long, but fails once the worker is dead.
pub trait Control {
    /// Exchanges greetings, which mean nothing to the backend.
    fn hello(&mut self, greeting: &[u8]) -> Result<Vec<u8>, Failure>;
    /// Maps `extents` of `file` back to back at `address`. A refusal may leave some mapped.
    fn map(
        &mut self,
        address: u64,
        file: BorrowedFd<'_>,
        extents: &[Extent],
    ) -> Result<(), Failure>;
    /// Returns once the worker and its driver have let go of that memory.
    fn unmap(&mut self, address: u64, len: u64) -> Result<(), Failure>;
    /// Serves the command queue at `address` until its memory is unmapped.
    fn open_queue(&mut self, address: u64) -> Result<QueueBells, Failure>;
    /// Takes one of the driver's shareable descriptors.
    fn export(&mut self, ticket: u64) -> Result<OwnedFd, Failure>;
    /// Hands one over, for a ticket.
    fn import(&mut self, descriptor: BorrowedFd<'_>) -> Result<u64, Failure>;
}
