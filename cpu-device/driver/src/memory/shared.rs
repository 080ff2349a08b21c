//! Memory that other processes can map: a memory file with a header that says what it is.

use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;

use margay_abi::{Pod, Result, Status, Uuid, Zeroable};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::rand::{GetRandomFlags, getrandom};

use super::mapping::Mapping;
use crate::check::{convert, given, valid};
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
