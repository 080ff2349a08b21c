//! Host memory on other nodes of a Margay cluster, for a program that runs on Margay with `--far`.
//!
//! ```no_run
//! let mut table = margay_far::FarMemory::new(1 << 30)?;
//! table.write(0, b"rows")?;
//! // Any binding of CUDA can now copy between `table.address()` and a GPU.
//! # Ok::<(), margay_far::Error>(())
//! ```
//!
//! The driver is loaded on first use, so there is nothing to link.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;
use std::sync::OnceLock;

/// Why a call failed. The driver says more on standard error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The size is zero, the range is outside the allocation, or the host allows no such node.
    #[error("the size, the range or the node's name is not valid")]
    Invalid,
    /// Every node that was asked is full or out of reach, or a quota is used up.
    #[error("no node grants that much far memory")]
    OutOfMemory,
    /// The node has ended or cannot be reached, and its bytes are gone.
    #[error("the node that held the far memory is lost")]
    Lost,
    /// The driver is not Margay's, or its host gives the program no far memory.
    #[error("there is no far memory here: run the program on Margay, with --far")]
    NotSupported,
    /// Any other `CUresult`, such as that of a fault in earlier work.
    #[error("CUDA failed with error {0}")]
    Cuda(u32),
}

fn check(status: u32) -> Result<(), Error> {
    Err(match status {
        0 => return Ok(()),
        1 => Error::Invalid,
        2 => Error::OutOfMemory,
        46 => Error::Lost,
        801 => Error::NotSupported,
        other => Error::Cuda(other),
    })
}

struct Driver {
    allocate: unsafe extern "C" fn(*mut u64, usize, *const c_char) -> u32,
    free: unsafe extern "C" fn(u64) -> u32,
    node: unsafe extern "C" fn(*mut c_char, usize, u64) -> u32,
    copy: unsafe extern "C" fn(u64, u64, usize) -> u32,
}

impl Driver {
    fn get() -> Result<&'static Self, Error> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        (DRIVER.get_or_init(Self::load).as_ref()).ok_or(Error::NotSupported)
    }

    fn load() -> Option<Self> {
        /// # Safety
        /// `F` must be the type of the function with that name.
        unsafe fn find<F>(library: *mut c_void, name: &CStr) -> Option<F> {
            // SAFETY: the library is never closed, and the caller vouches for the type.
            unsafe {
                let symbol = libc::dlsym(library, name.as_ptr());
                (!symbol.is_null()).then(|| std::mem::transmute_copy(&symbol))
            }
        }
        // SAFETY: each type is as `margay_far.h` or `cuda.h` declares it, with words for addresses.
        unsafe {
            let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
            (!library.is_null()).then_some(())?;
            Some(Self {
                allocate: find(library, c"margayFarAlloc_v1")?,
                free: find(library, c"margayFarFree_v1")?,
                node: find(library, c"margayFarGetNode_v1")?,
                copy: find(library, c"cuMemcpy")?,
            })
        }
    }
}

/// An allocation on another node. Dropping it frees it, once the copies that are queued have run.
#[derive(Debug)]
pub struct FarMemory {
    address: u64,
    len: usize,
}

#[expect(clippy::len_without_is_empty, reason = "it is never empty")]
impl FarMemory {
    /// Allocates `len` bytes of zeros on any node that has room.
    pub fn new(len: usize) -> Result<Self, Error> {
        Self::allocate(len, ptr::null())
    }

    /// Likewise, on the one among those that the host allows that is called `HOST`, `HOST:PORT` or
    /// what [`node`](Self::node) gives.
    pub fn on(node: &str, len: usize) -> Result<Self, Error> {
        let node = CString::new(node).map_err(|_| Error::Invalid)?;
        Self::allocate(len, node.as_ptr())
    }

    fn allocate(len: usize, node: *const c_char) -> Result<Self, Error> {
        let mut address = 0;
        // SAFETY: the pointer is to a local, and `node` is null or a string.
        check(unsafe { (Driver::get()?.allocate)(&mut address, len, node) })?;
        Ok(Self { address, len })
    }

    /// Its address in CUDA's unified space, for copies. Neither the processor nor a kernel can use it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of its node, such as `rdma://mem1:7451`.
    pub fn node(&self) -> Result<String, Error> {
        let mut name = [0_u8; 512];
        // SAFETY: the buffer has that length.
        check(unsafe {
            (Driver::get()?.node)(name.as_mut_ptr().cast(), name.len(), self.address)
        })?;
        let name = CStr::from_bytes_until_nul(&name).map_err(|_| Error::Invalid)?;
        Ok(name.to_string_lossy().into_owned())
    }

    /// Fills `bytes` from an offset, after the work in the current context's default stream, if
    /// there is a context.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let (here, there) = (
            bytes.as_mut_ptr().expose_provenance(),
            self.at(offset, bytes.len())?,
        );
        // SAFETY: the slice has that length, and the copy is over on return.
        check(unsafe { (Driver::get()?.copy)(here as u64, there, bytes.len()) })
    }

    /// Stores `bytes` at an offset, in the same order as [`read`](Self::read).
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let (here, there) = (
            bytes.as_ptr().expose_provenance(),
            self.at(offset, bytes.len())?,
        );
        // SAFETY: as in `read`.
        check(unsafe { (Driver::get()?.copy)(there, here as u64, bytes.len()) })
    }

    fn at(&self, offset: usize, len: usize) -> Result<u64, Error> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len);
        (fits.then(|| self.address + offset as u64)).ok_or(Error::Invalid)
    }
}

impl Drop for FarMemory {
    fn drop(&mut self) {
        if let Ok(driver) = Driver::get() {
            // SAFETY: it takes any address. It fails only once the client has ended, which frees all.
            unsafe { (driver.free)(self.address) };
        }
    }
}
