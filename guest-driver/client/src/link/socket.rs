//! The link outside a VM: the worker's control socket itself, and memfds.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use margay_abi::{HostPtr, Status};
use margay_control::{Control, Extent, QueueBells, Socket};
use margay_wire::window::HUGE_PAGE_SIZE;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};

use super::{Bells, Link, Unreachable};

pub struct SocketLink(Arc<Control>);

impl SocketLink {
    pub fn new(socket: Socket) -> Self {
        Self(Arc::new(Control::new(socket)))
    }

    pub fn connect(path: &Path) -> Result<Self, Unreachable> {
        let socket = Socket::connect(path).map_err(|error| Unreachable {
            status: Status::SYSTEM_NOT_READY,
            reason: format!(
                "cannot reach Margay at {path:?} ({error}): the `margay run` that set {} must still be running",
                margay_control::SOCKET_VARIABLE
            ),
        })?;
        Ok(Self::new(socket))
    }
}

/// Backs fresh shared memory with huge pages where the kernel can. By default it gives a memfd
/// small ones, which slows large copies.
///
/// # Safety
/// The range must be writable, and hold only zeros.
unsafe fn gather_into_huge_pages(start: *mut u8, len: usize) {
    let whole = len - len % HUGE_PAGE_SIZE;
    // SAFETY: passed on to the caller. Collapsing keeps the contents, and may be refused.
    unsafe {
        // The kernel skips a run that has no page yet.
        (0..whole)
            .step_by(HUGE_PAGE_SIZE)
            .for_each(|offset| start.add(offset).write_volatile(0));
        libc::madvise(start.cast(), whole, libc::MADV_COLLAPSE);
    }
}

impl Link for SocketLink {
    fn hello(&self, hello: &[u8]) -> io::Result<Vec<u8>> {
        self.0.hello(hello).map_err(io::Error::other)
    }

    unsafe fn share(&self, address: u64, len: usize) -> io::Result<()> {
        let file = memfd_create(c"margay", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, len as u64)?;
        let start = HostPtr::at(address).cast();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the caller gives up the range, so nothing that is in use is replaced.
        unsafe {
            mmap(
                start,
                len,
                access,
                MapFlags::SHARED | MapFlags::FIXED,
                &file,
                0,
            )?;
            madvise(start, len, Advice::LinuxDontFork)?;
            gather_into_huge_pages(start.cast(), len);
        }
        let whole = Extent {
            offset: 0,
            len: len as u64,
        };
        self.0
            .map(address, file.as_fd(), &[whole])
            .map_err(io::Error::other)
    }

    fn lend(&self, _address: u64, _len: usize, _worker_address: u64) -> io::Result<()> {
        // Only a kernel module can let another process map private pages.
        Err(io::ErrorKind::Unsupported.into())
    }

    fn release(&self, worker_address: u64, len: usize) -> io::Result<()> {
        self.0
            .unmap(worker_address, len as u64)
            .map_err(io::Error::other)
    }

    fn open_queue(&self, address: u64) -> io::Result<Box<dyn Bells>> {
        let bells = self.0.open_queue(address).map_err(io::Error::other)?;
        Ok(Box::new(SocketBells {
            bells,
            control: Arc::clone(&self.0),
        }))
    }

    fn export(&self, ticket: u64) -> io::Result<OwnedFd> {
        self.0.export(ticket).map_err(io::Error::other)
    }

    fn import(&self, fd: BorrowedFd<'_>) -> io::Result<u64> {
        self.0.import(fd).map_err(io::Error::other)
    }

    fn lifeline(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

struct SocketBells {
    bells: QueueBells,
    control: Arc<Control>,
}

impl Bells for SocketBells {
    fn ring(&self) -> io::Result<()> {
        self.bells.doorbell.ring();
        Ok(())
    }

    fn wait(&self) -> io::Result<()> {
        // A hang-up is reported whatever is asked for.
        let mut watched = [
            PollFd::new(&self.bells.wakeup, PollFlags::IN),
            PollFd::new(&self.control, PollFlags::empty()),
        ];
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        if self.bells.wakeup.clear() || watched[1].revents().is_empty() {
            Ok(())
        } else {
            Err(io::Error::other(margay_control::Error::Closed))
        }
    }
}
