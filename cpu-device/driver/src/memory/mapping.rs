//! Ranges of this process's address space.

use std::ffi::c_void;
use std::fs::File;
use std::ptr;

use margay_abi::{DevicePtr, HostPtr, Result, Status};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, MsyncFlags, ProtFlags};

use crate::check::{given, valid};
use crate::device::{Charge, Device};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);
const HUGE_PAGE: usize = 2 << 20;

/// The size of a page.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// A length rounded up to whole pages.
pub fn whole_pages(len: usize) -> Result<usize> {
    len.checked_next_multiple_of(page_size())
        .ok_or(Status::OUT_OF_MEMORY)
}

fn pointer(address: DevicePtr) -> *mut c_void {
    HostPtr::at(address).cast()
}

/// Whole pages at an address that the kernel chose, unmapped on drop.
pub struct Mapping {
    start: DevicePtr,
    len: usize,
    _charge: Option<Charge>,
}

impl Mapping {
    /// Zeroed memory, which counts against a device if one is given.
    pub fn zeroed(len: usize, device: Option<&'static Device>) -> Result<Self> {
        let len = whole_pages(len)?;
        let charge = device.map(|device| device.charge(len)).transpose()?;
        // Memory that no device's budget bounds is bounded by the kernel's accounting.
        let flags = if charge.is_some() {
            PRIVATE
        } else {
            MapFlags::PRIVATE
        };
        // SAFETY: a new mapping at no fixed address disturbs nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) };
        let mapping = Self::new(start, len, charge)?;
        if len >= HUGE_PAGE {
            // SAFETY: the advice changes no contents. It is only advice, so it may fail.
            let _ = unsafe { mm::madvise(pointer(mapping.start), len, Advice::LinuxHugepage) };
        }
        device.inspect(|device| mapping.soil(device));
        Ok(mapping)
    }

    /// Addresses without memory.
    pub fn reserved(len: usize) -> Result<Self> {
        // SAFETY: a new mapping at no fixed address disturbs nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), PRIVATE) };
        Self::new(start, len, None)
    }

    /// Part of a file that cannot shrink, which counts against a device if one is given.
    pub fn shared(
        file: &File,
        offset: u64,
        len: usize,
        device: Option<&'static Device>,
    ) -> Result<Self> {
        let len = whole_pages(len)?;
        let charge = device.map(|device| device.charge(len)).transpose()?;
        // SAFETY: a new mapping at no fixed address disturbs nothing.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                READ_WRITE,
                MapFlags::SHARED,
                file,
                offset,
            )
        };
        let mapping = Self::new(start, len, charge)?;
        device.inspect(|device| mapping.soil(device));
        Ok(mapping)
    }

    /// Fills new memory with a pattern, if its device is set to.
    pub fn soil(&self, device: &Device) {
        if device.is_dirty {
            // SAFETY: the pages are writable, and nothing uses them yet.
            unsafe { pointer(self.start).cast::<u8>().write_bytes(0xdb, self.len) };
        }
    }

    /// Takes over whole pages.
    ///
    /// # Safety
    ///
    /// They must be mapped for reading and writing, and nothing else may unmap them.
    pub unsafe fn adopt(start: *mut c_void, len: usize) -> Self {
        Self {
            start: HostPtr::new(start).address(),
            len,
            _charge: None,
        }
    }

    fn new(start: Result<*mut c_void, Errno>, len: usize, charge: Option<Charge>) -> Result<Self> {
        let start = HostPtr::new(start.or(Err(Status::OUT_OF_MEMORY))?).address();
        Ok(Self {
            start,
            len,
            _charge: charge,
        })
    }

    fn check_part(&self, start: DevicePtr, len: usize) -> Result {
        valid(
            start >= self.start && start.saturating_add(len as u64) <= self.start + self.len as u64,
        )
    }

    /// Makes part of it show the start of a shared mapping.
    pub fn alias(&self, start: DevicePtr, len: usize, shared: &Self) -> Result {
        self.check_part(start, len)
            .and(shared.check_part(shared.start, len))?;
        // SAFETY: the part is ours, and stays writable. An old length of zero leaves `shared` as it is.
        let aliased = unsafe {
            mm::mremap_fixed(
                pointer(shared.start),
                0,
                len,
                MremapFlags::MAYMOVE,
                pointer(start),
            )
        };
        aliased.map(drop).or(Err(Status::OUT_OF_MEMORY))
    }

    /// Moves its contents into a shared mapping of its length, and shows that from then on.
    pub fn move_to(&self, shared: &Self) -> Result {
        valid(shared.len == self.len)?;
        // SAFETY: both are ours, and are memory of this length.
        unsafe { pointer(self.start).copy_to(pointer(shared.start), self.len) };
        self.alias(self.start, self.len, shared)
    }

    /// Puts fresh pages under part of it. They are accessible, so that a graph which still names
    /// the part cannot crash the process.
    pub fn blank(&self, start: DevicePtr, len: usize) -> Result {
        self.check_part(start, len)?;
        // SAFETY: the part is ours, and stays writable.
        let blanked = unsafe {
            mm::mmap_anonymous(pointer(start), len, READ_WRITE, PRIVATE | MapFlags::FIXED)
        };
        blanked.map(drop).or(Err(Status::OUT_OF_MEMORY))
    }

    /// Its first address.
    pub fn start(&self) -> DevicePtr {
        self.start
    }

    /// Its length.
    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever uses it holds a reference to this value.
        let _ = unsafe { mm::munmap(pointer(self.start), self.len) };
    }
}

/// Checks that a program's range is mapped with the access wanted, and faults it in, as pinning would.
pub fn populate(start: HostPtr, len: usize, writable: bool) -> Result {
    let end = given(start.0.checked_add(len))?;
    let first = HostPtr(start.0 - start.0 % page_size());
    let (first, len) = (first.cast(), end - first.0);
    let advice = if writable {
        Advice::LinuxPopulateWrite
    } else {
        Advice::LinuxPopulateRead
    };
    // SAFETY: none of these calls changes the contents or the protection of any memory.
    valid(unsafe {
        match mm::madvise(first, len, advice) {
            // Before Linux 5.14 the advice is unknown, and only the mapping can be checked.
            Err(Errno::INVAL) if mm::madvise(first, 0, advice).is_err() => {
                mm::msync(first, len, MsyncFlags::ASYNC).is_ok()
            }
            outcome => outcome.is_ok(),
        }
    })
}
