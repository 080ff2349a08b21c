//! Memory that an adapter may reach.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use rdma_sys::{ibv_access_flags as flags, ibv_mr, ibv_sge};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::{Domain, Error};

/// Who may name a region.
#[derive(Clone, Copy, Debug)]
pub enum Access {
    /// Only work that is posted here.
    Local,
    /// Also the peers of the domain's connections, to read and write. They name bytes by their
    /// offset, so the region must start a page.
    Remote,
}

/// Registered memory. Once this is dropped, its keys open nothing.
pub struct Region {
    raw: NonNull<ibv_mr>,
    address: u64,
    len: usize,
    domain: Arc<Domain>,
}

// SAFETY: a registration may be used and ended from any thread.
unsafe impl Send for Region {}
// SAFETY: it is only read.
unsafe impl Sync for Region {}

/// Bytes of a region, as work names them.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    address: u64,
    len: u32,
    key: u32,
}

impl From<Span> for ibv_sge {
    fn from(span: Span) -> Self {
        Self {
            addr: span.address,
            length: span.len,
            lkey: span.key,
        }
    }
}

impl Region {
    /// Pins and registers `len` bytes.
    ///
    /// # Safety
    /// They must stay mapped until the region is dropped, and be free to change at any time.
    pub unsafe fn new(
        domain: &Arc<Domain>,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<Self, Error> {
        let (address, remote) = match access {
            Access::Local => (start.addr().get() as u64, flags(0)),
            Access::Remote => (
                0,
                flags::IBV_ACCESS_REMOTE_READ | flags::IBV_ACCESS_REMOTE_WRITE,
            ),
        };
        let rights = (flags::IBV_ACCESS_LOCAL_WRITE | remote).0.cast_signed();
        // SAFETY: the region keeps the domain, and the caller the memory.
        let raw = unsafe {
            (domain.library.ibv_reg_mr_iova)(
                domain.protection,
                start.as_ptr().cast(),
                len,
                address,
                rights,
            )
        };
        let Some(raw) = NonNull::new(raw) else {
            return Err(Error::last_locking(&format!(
                "register {} KiB for RDMA",
                len.div_ceil(1024)
            )));
        };
        Ok(Self {
            raw,
            address,
            len,
            domain: Arc::clone(domain),
        })
    }

    /// What a peer must show, if the access is remote.
    pub fn remote_key(&self) -> u32 {
        // SAFETY: the registration is live.
        unsafe { self.raw.as_ref().rkey }
    }

    /// The `len` bytes at `offset`.
    ///
    /// # Panics
    /// If they are not within the region.
    pub fn span(&self, offset: usize, len: u32) -> Span {
        assert!(offset <= self.len && len as usize <= self.len - offset);
        // SAFETY: the registration is live.
        let key = unsafe { self.raw.as_ref().lkey };
        Span {
            address: self.address + offset as u64,
            len,
            key,
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the registration is live.
        unsafe { (self.domain.library.ibv_dereg_mr)(self.raw.as_ptr()) };
    }
}

/// Registered memory of this crate's own, whose bytes are copied in and out.
pub struct Buffer {
    // Dropped before the pages.
    region: Region,
    pages: Pages,
}

struct Pages(NonNull<u8>, usize);

// SAFETY: it owns its mapping.
unsafe impl Send for Pages {}

impl Buffer {
    /// Maps and registers `len` zeroed bytes.
    pub fn new(domain: &Arc<Domain>, len: usize, access: Access) -> Result<Self, Error> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new. It is shared so that a fork does not copy it.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::SHARED) };
        let start = start.ok().and_then(|start| NonNull::new(start.cast()));
        let pages = Pages(start.ok_or_else(|| Error::last("map an RDMA buffer"))?, len);
        // SAFETY: the pages outlive the region, and no reference points into them.
        let region = unsafe { Region::new(domain, pages.0, len, access) }?;
        Ok(Self { region, pages })
    }

    /// Its registration.
    pub fn region(&self) -> &Region {
        &self.region
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        let Pages(start, limit) = self.pages;
        assert!(offset <= limit && len <= limit - offset);
        start.as_ptr().wrapping_add(offset)
    }

    /// Copies `bytes` in. It panics if they do not fit.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is checked, and no slice points into the buffer.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len())
        }
    }

    /// Copies `bytes` out. It panics if there are not so many.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: the range is checked, and no slice points into the buffer.
        unsafe {
            ptr::copy_nonoverlapping(
                self.at(offset, bytes.len()),
                bytes.as_mut_ptr(),
                bytes.len(),
            )
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no longer registered.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), self.1) };
    }
}
