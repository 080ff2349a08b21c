//! Memory that other processes can map: a memory file with a header that says what it is.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use margay_abi::{Pod, Result, Status, Uuid, Zeroable};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::rand::{GetRandomFlags, getrandom};

use super::mapping::Mapping;
use crate::check::{convert, ensure, given, valid};
use crate::device::{self, Device};

/// The name of every file. It ends with the version of their format.
const NAME: &str = "margay-cpu-device-1";
/// Where the memory starts, which suits every size of page.
const HEADER_BYTES: u64 = 64 << 10;

/// A secret that tells one file from all others.
pub type Token = [u8; 16];

/// What a file's memory is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// An allocation behind a legacy IPC handle.
    Allocation = 1,
    /// The state of an interprocess event.
    Event = 2,
    /// Physical memory for the virtual memory API.
    Physical = 3,
    /// The allocations of a pool.
    Pool = 4,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    name: [u8; 24],
    purpose: u64,
    token: Token,
    device: Uuid,
}

/// The contents of a legacy IPC handle: where another process finds a file, and proof that it may.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ticket {
    /// The file's secret.
    pub token: Token,
    /// The length of what it names.
    pub len: u64,
    process: u32,
    descriptor: i32,
    unused: [u8; 32],
}

/// An open file. It can grow but not shrink, so no process can take mapped pages from another.
pub struct SharedFile {
    file: File,
    header: Header,
}

fn padded_name() -> [u8; 24] {
    std::array::from_fn(|index| NAME.as_bytes().get(index).copied().unwrap_or(0))
}

impl SharedFile {
    /// A file with `len` bytes of zeroed memory.
    pub fn new(purpose: Purpose, len: usize, device: &Device) -> Result<Self> {
        let create = || -> std::io::Result<Self> {
            let mut token = Token::default();
            getrandom(&mut token, GetRandomFlags::empty())?;
            let header = Header {
                name: padded_name(),
                purpose: purpose as u64,
                token,
                device: device.uuid(),
            };
            let file = File::from(rustix::fs::memfd_create(
                NAME,
                MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
            )?);
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
            file.write_all_at(bytemuck::bytes_of(&header), 0)?;
            Ok(Self { file, header })
        };
        let shared = create().or(Err(Status::OPERATING_SYSTEM))?;
        shared.grow(len as u64)?;
        Ok(shared)
    }

    /// Opens the file behind a descriptor that stays the program's.
    pub fn import(descriptor: usize, purpose: Purpose) -> Result<Self> {
        // SAFETY: duplicating a descriptor, open or not, affects no other.
        let duplicate = unsafe { libc::fcntl(convert(descriptor)?, libc::F_DUPFD_CLOEXEC, 0) };
        valid(duplicate >= 0)?;
        // SAFETY: the duplicate is open, and nothing else owns it.
        given(Self::recognize(
            unsafe { File::from_raw_fd(duplicate) },
            purpose,
        ))
    }

    /// Opens the file that a ticket from another process names.
    pub fn redeem(ticket: &Ticket, purpose: Purpose) -> Result<Self> {
        let path = format!("/proc/{}/fd/{}", ticket.process, ticket.descriptor);
        // Merely opening some other kind of file could block, or have effects.
        let target = given(fs::read_link(&path).ok())?;
        valid(
            target
                .as_os_str()
                .as_bytes()
                .starts_with(format!("/memfd:{NAME}").as_bytes()),
        )?;
        let file = given(File::options().read(true).write(true).open(path).ok())?;
        let shared =
            given(Self::recognize(file, purpose).filter(|shared| shared.token() == ticket.token))?;
        ensure(
            ticket.process != std::process::id(),
            Status::INVALID_CONTEXT,
        )?;
        Ok(shared)
    }

    fn recognize(file: File, purpose: Purpose) -> Option<Self> {
        rustix::fs::fcntl_get_seals(&file)
            .ok()
            .filter(|seals| seals.contains(SealFlags::SHRINK))?;
        let mut header = Header::zeroed();
        file.read_exact_at(bytemuck::bytes_of_mut(&mut header), 0)
            .ok()?;
        (header.name == padded_name() && header.purpose == purpose as u64)
            .then_some(Self { file, header })
    }

    /// A new descriptor, which the program owns.
    pub fn export(&self) -> Result<i32> {
        Ok(self
            .file
            .try_clone()
            .or(Err(Status::OPERATING_SYSTEM))?
            .into_raw_fd())
    }

    /// A ticket for `len` bytes, good while this value lives.
    pub fn ticket(&self, len: usize) -> Ticket {
        let (process, descriptor) = (std::process::id(), self.file.as_raw_fd());
        Ticket {
            token: self.token(),
            len: len as u64,
            process,
            descriptor,
            unused: [0; 32],
        }
    }

    /// Its secret.
    pub fn token(&self) -> Token {
        self.header.token
    }

    /// The device that holds its memory, which this process must see too.
    pub fn device(&self) -> Result<&'static Device> {
        device::all()
            .iter()
            .find(|device| device.uuid() == self.header.device)
            .ok_or(Status::INVALID_DEVICE)
    }

    /// The size of its memory.
    pub fn len(&self) -> u64 {
        self.file
            .metadata()
            .map_or(0, |metadata| metadata.len().saturating_sub(HEADER_BYTES))
    }

    /// Extends its memory to `len` bytes.
    pub fn grow(&self, len: u64) -> Result {
        self.file
            .set_len(HEADER_BYTES.saturating_add(len))
            .or(Err(Status::OUT_OF_MEMORY))
    }

    /// Gives a range's pages back to the system.
    pub fn discard(&self, offset: u64, len: usize) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // At worst the pages stay until the file is closed.
        let _ = rustix::fs::fallocate(&self.file, flags, HEADER_BYTES + offset, len as u64);
    }

    /// Maps a range of its memory, which counts against a device if one is given.
    pub fn map(&self, offset: u64, len: usize, device: Option<&'static Device>) -> Result<Mapping> {
        valid(
            len > 0
                && offset
                    .checked_add(len as u64)
                    .is_some_and(|end| end <= self.len()),
        )?;
        Mapping::shared(&self.file, HEADER_BYTES + offset, len, device)
    }
}
