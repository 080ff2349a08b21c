//! The link inside a VM: the kernel module's device, through which the backend steers the worker.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use margay_abi::{HostPtr, Status};
use margay_device_abi::ioctl::{self, DEVICE_PATH, Hello, INTERFACE_VERSION, Range, Transfer};
use margay_device_abi::virtio::MAX_TEXT;
use margay_wire::window::PAGE_SIZE;
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::{Bells, Link, Unreachable};

#[derive(Clone)]
pub struct DeviceLink(Arc<File>);

impl DeviceLink {
    pub fn open() -> Result<Self, Unreachable> {
        let file = File::options().read(true).write(true).open(DEVICE_PATH);
        let link = Self(Arc::new(file.map_err(|error| why_not(&error))?));
        match link.call(ioctl::VERSION, 0) {
            Ok(INTERFACE_VERSION) => Ok(link),
            answer => Err(Unreachable {
                status: Status::SYSTEM_DRIVER_MISMATCH,
                reason: format!(
                    "{DEVICE_PATH} has interface version {} and this library needs \
                     {INTERFACE_VERSION}: install the margay module and libraries of one release",
                    answer.unwrap_or(0)
                ),
            }),
        }
    }

    /// Makes a call whose argument is a number.
    fn call(&self, code: u64, number: usize) -> io::Result<i32> {
        // SAFETY: such calls touch none of this process's memory.
        unsafe { self.ioctl(code, number) }
    }

    /// Makes a call whose argument is the structure that `code` names.
    fn call_with<T>(&self, code: u64, argument: &mut T) -> io::Result<i32> {
        // SAFETY: the module touches only the structure, and for a hello the buffers it names.
        unsafe { self.ioctl(code, std::ptr::from_mut(argument).expose_provenance()) }
    }

    unsafe fn ioctl(&self, code: u64, argument: usize) -> io::Result<i32> {
        loop {
            // SAFETY: the caller vouches for the argument.
            let result = unsafe { libc::ioctl(self.0.as_raw_fd(), code, argument) };
            if result >= 0 {
                return Ok(result);
            }
            // A call that a signal interrupts has done nothing.
            let error = io::Error::last_os_error();
            if error.kind() != io::ErrorKind::Interrupted {
                return Err(explain(error));
            }
        }
    }

    fn change_memory(&self, code: u64, address: u64, len: usize, source: u64) -> io::Result<()> {
        self.call_with(
            code,
            &mut Range {
                address,
                len: len as u64,
                source,
            },
        )
        .map(drop)
    }
}

fn why_not(error: &io::Error) -> Unreachable {
    let reason = if error.kind() != io::ErrorKind::NotFound {
        format!("cannot open {DEVICE_PATH} ({error}): this user needs to read and write it")
    } else if Path::new("/sys/module/margay").exists() {
        format!(
            "the margay module is loaded, but there is no {DEVICE_PATH}: start this VM with the \
             options that `margay attach` prints; if it was, see dmesg"
        )
    } else {
        format!(
            "there is no {DEVICE_PATH}: in a VM, load the module with `modprobe margay`; elsewhere, \
             start the program with `margay run`, or name GPUs of other hosts in MARGAY_GPUS"
        )
    };
    Unreachable {
        status: Status::NO_DEVICE,
        reason,
    }
}

/// Says what the module means by an error number.
fn explain(error: io::Error) -> io::Error {
    let meaning = match error.raw_os_error() {
        Some(libc::ENODEV) => "the worker, the backend or the device is gone",
        Some(libc::ETIMEDOUT) => {
            "the backend does not answer: on the host, `margay backend` must be running and the \
             guest's RAM must be shared, as `margay attach` shows"
        }
        Some(libc::EDQUOT) => {
            "a limit is reached: for pinned memory, raise the module's pin_limit_mib or the \
             backend's --pin-limit"
        }
        Some(libc::E2BIG) => "the memory is scattered over too many runs",
        Some(libc::EREMOTEIO) => "the worker refused",
        _ => return error,
    };
    io::Error::new(error.kind(), meaning)
}

impl Link for DeviceLink {
    fn hello(&self, hello: &[u8]) -> io::Result<Vec<u8>> {
        let mut reply = vec![0; MAX_TEXT];
        let mut argument = Hello {
            message: hello.as_ptr().expose_provenance() as u64,
            reply: reply.as_mut_ptr().expose_provenance() as u64,
            message_len: hello.len().try_into().map_err(io::Error::other)?,
            reply_len: reply.len().try_into().map_err(io::Error::other)?,
        };
        let outcome = self.call_with(ioctl::HELLO, &mut argument);
        reply.truncate(argument.reply_len as usize);
        match outcome {
            Ok(_) => Ok(reply),
            // A call that fails before it reaches the host leaves the buffer as it was.
            Err(_) if reply.first().is_some_and(|&byte| byte != 0) => {
                Err(io::Error::other(String::from_utf8_lossy(&reply)))
            }
            Err(error) => Err(error),
        }
    }

    fn granule(&self) -> usize {
        // An older module has no such call.
        (self.call(ioctl::GRANULE, 0)).map_or(PAGE_SIZE, |size| size.cast_unsigned() as usize)
    }

    unsafe fn share(&self, address: u64, len: usize) -> io::Result<()> {
        self.change_memory(ioctl::SHARE, address, len, 0)?;
        let (start, access) = (
            HostPtr::at(address).cast(),
            ProtFlags::READ | ProtFlags::WRITE,
        );
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the caller gives up the range, so nothing that is in use is replaced.
        if let Err(error) = unsafe { mmap(start, len, access, flags, &self.0, address) } {
            self.release(address, len)?;
            return Err(error.into());
        }
        Ok(())
    }

    fn lend(&self, address: u64, len: usize, worker_address: u64) -> io::Result<()> {
        self.change_memory(ioctl::LEND, worker_address, len, address)
    }

    fn release(&self, worker_address: u64, len: usize) -> io::Result<()> {
        self.change_memory(ioctl::RELEASE, worker_address, len, 0)
    }

    fn open_queue(&self, mut address: u64) -> io::Result<Box<dyn Bells>> {
        let number = self
            .call_with(ioctl::OPEN_QUEUE, &mut address)?
            .cast_unsigned() as usize;
        Ok(Box::new(DeviceBells {
            link: self.clone(),
            number,
        }))
    }

    fn export(&self, ticket: u64) -> io::Result<OwnedFd> {
        let fd = self.call_with(
            ioctl::EXPORT,
            &mut Transfer {
                ticket,
                ..Transfer::default()
            },
        )?;
        // SAFETY: the call returns a new descriptor, which nobody else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    fn import(&self, fd: BorrowedFd<'_>) -> io::Result<u64> {
        let mut argument = Transfer {
            fd: fd.as_raw_fd(),
            ..Transfer::default()
        };
        self.call_with(ioctl::IMPORT, &mut argument)?;
        Ok(argument.ticket)
    }

    fn lifeline(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

struct DeviceBells {
    link: DeviceLink,
    number: usize,
}

impl Bells for DeviceBells {
    fn ring(&self) -> io::Result<()> {
        self.link.call(ioctl::RING, self.number).map(drop)
    }

    fn wait(&self) -> io::Result<()> {
        self.link.call(ioctl::WAIT, self.number).map(drop)
    }
}
