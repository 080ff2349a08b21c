//! The ways from a client to its worker. Calls do not go through a link: it sets up the memory
//! that they go through, and wakes whichever side has gone to sleep.

mod device;
mod network;
mod socket;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use margay_abi::Status;
use margay_control::route::Route;
use margay_wire::window::PAGE_SIZE;

/// Why there is no link, with its cure.
#[derive(Debug)]
pub struct Unreachable {
    /// What `cuInit` returns.
    pub status: Status,
    /// One line for the user.
    pub reason: String,
}

/// A connection to one worker. Addresses and lengths are whole pages, and the worker's addresses
/// lie in the host part of the window. Every method waits for the worker.
pub trait Link: Send + Sync {
    /// Sends the hello, and returns the answer.
    fn hello(&self, hello: &[u8]) -> io::Result<Vec<u8>>;

    /// What the addresses and lengths of shared memory must be multiples of. It is known after the
    /// hello, and does not wait.
    fn granule(&self) -> usize {
        PAGE_SIZE
    }

    /// Makes fresh zeroed memory appear at `address` in both processes, over the window's
    /// reservation. A forked child does not inherit it.
    ///
    /// # Safety
    /// The range must be part of the window, and unused.
    unsafe fn share(&self, address: u64, len: usize) -> io::Result<()>;

    /// Makes pages that this process already has appear at `worker_address` in the worker. It may
    /// be refused, and then nothing has changed.
    fn lend(&self, address: u64, len: usize, worker_address: u64) -> io::Result<()>;

    /// Undoes a `share` or a `lend`, once the worker has let go. The caller then puts the window's
    /// reservation back over this process's side of the range.
    fn release(&self, worker_address: u64, len: usize) -> io::Result<()>;

    /// Has the worker serve the command queue in the shared memory at `address`.
    fn open_queue(&self, address: u64) -> io::Result<Box<dyn Bells>>;

    /// A descriptor that stands for the driver's shareable one under `ticket`.
    fn export(&self, ticket: u64) -> io::Result<OwnedFd>;

    /// Hands the worker what an exported descriptor stands for, and returns its ticket.
    fn import(&self, fd: BorrowedFd<'_>) -> io::Result<u64>;

    /// The descriptor that keeps the worker alive, for a forked child to close.
    fn lifeline(&self) -> RawFd;
}

/// The wake-ups of one command queue.
pub trait Bells: Send {
    /// Wakes the worker's thread.
    fn ring(&self) -> io::Result<()>;

    /// Sleeps until the worker's thread sends a wake-up, or has sent one since the last return.
    /// It may return early. It fails once the worker is gone.
    fn wait(&self) -> io::Result<()>;
}

/// Opens the link that this process's surroundings offer.
pub fn open() -> Result<Box<dyn Link>, Unreachable> {
    Ok(match Route::current() {
        Route::Socket(path) => Box::new(socket::SocketLink::connect(&path)?),
        Route::Network => Box::new(socket::SocketLink::new(network::connect()?)),
        Route::Device => Box::new(device::DeviceLink::open()?),
    })
}
