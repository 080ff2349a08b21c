//! The addresses that this process keeps free for the channel, and the shared memory placed there.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use margay_abi::{HostPtr, Result, Status};
use margay_wire::sites::Site;
use margay_wire::window::{HUGE_PAGE_SIZE, PAGE_SIZE, Window, holds};
use parking_lot::{Mutex, RwLock};
use rangemap::{RangeMap, RangeSet};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

use crate::report::say_once;
use crate::session::Session;
use crate::thread;

const PAGE: u64 = PAGE_SIZE as u64;

/// The whole pages that hold `len` bytes from `address`.
pub fn pages_of(address: u64, len: usize) -> Result<Range<u64>> {
    let end = address
        .checked_add(len as u64)
        .and_then(|end| end.checked_next_multiple_of(PAGE));
    Ok(address - address % PAGE..end.ok_or(Status::INVALID_VALUE)?)
}

pub fn len_of(range: &Range<u64>) -> usize {
    HostPtr::at(range.end - range.start).0
}

/// Makes a range inaccessible, and keeps anything else from being put there.
///
/// # Safety
/// With `MapFlags::FIXED`, nothing in the range may be in use.
unsafe fn reserve(range: &Range<u64>, placement: MapFlags) -> io::Result<()> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | placement;
    // SAFETY: passed on to the caller.
    unsafe {
        mmap_anonymous(
            HostPtr::at(range.start).cast(),
            len_of(range),
            ProtFlags::empty(),
            flags,
        )
    }?;
    Ok(())
}

fn reserve_if_free(range: &Range<u64>) -> io::Result<()> {
    // SAFETY: with `FIXED_NOREPLACE`, nothing that exists is touched.
    unsafe { reserve(range, MapFlags::FIXED_NOREPLACE) }
}

pub struct Space {
    window: Window,
    /// What is unused of the window's host part.
    free: Mutex<RangeSet<u64>>,
    /// Device memory that drivers put outside the window.
    strays: RwLock<RangeMap<u64, Site>>,
    /// Where the host's pages are huge: what no block has had yet of the latest one for small ones.
    slab: Mutex<Option<Block>>,
    /// The span of all those, so that a pageable address seldom needs their lock.
    lowest_stray: AtomicU64,
    highest_stray: AtomicU64,
}

impl Space {
    pub fn reserve() -> Option<Self> {
        let window = Window::candidates().find(|window| reserve_if_free(&window.all()).is_ok())?;
        Some(Self {
            window,
            free: Mutex::new(RangeSet::from_iter([window.host()])),
            strays: RwLock::default(),
            slab: Mutex::default(),
            lowest_stray: AtomicU64::new(u64::MAX),
            highest_stray: AtomicU64::new(0),
        })
    }

    #[inline]
    pub fn window(&self) -> Window {
        self.window
    }

    /// Whether only the driver can have put something at an address.
    #[inline]
    pub fn is_device(&self, address: u64) -> bool {
        self.window.device().contains(&address)
            || (!self.window.host().contains(&address) && self.site_of_stray(address).is_some())
    }

    #[inline]
    pub fn site_of_stray(&self, address: u64) -> Option<Site> {
        let span = self.lowest_stray.load(Relaxed)..self.highest_stray.load(Relaxed);
        (span.contains(&address)).then(|| self.strays.read().get(&address).copied())?
    }

    /// Makes sure that nothing of this process's has the address of some device memory.
    pub fn claim_for_device(&self, address: u64, len: usize) -> Result {
        if len == 0 || holds(&self.window.device(), address, len) {
            return Ok(());
        }
        let mut strays = self.strays.write();
        let pages = pages_of(address, len)?;
        let collision = |address: u64| {
            say_once(format!(
                "the driver put device memory at {address:#x}, which this program uses for something else; run it again"
            ));
            Status::OUT_OF_MEMORY
        };
        if (strays.overlapping(&pages)).any(|(_, &site)| site != thread::site()) {
            return Err(collision(address));
        }
        // Whoever learns of the address afterwards also sees these.
        self.lowest_stray.fetch_min(pages.start, Relaxed);
        self.highest_stray.fetch_max(pages.end, Relaxed);
        for gap in strays.gaps(&pages).collect::<Vec<_>>() {
            reserve_if_free(&gap).map_err(|_| collision(gap.start))?;
            strays.insert(gap, thread::site());
        }
        Ok(())
    }

    /// Gives this process private pages at the address of some device memory, to mirror it in.
    pub fn back_device_range(&self, address: u64, len: usize) -> Result {
        self.claim_for_device(address, len)?;
        let pages = pages_of(address, len)?;
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the pages are a reservation of ours, and only become more accessible.
        unsafe { mprotect(HostPtr::at(pages.start).cast(), len_of(&pages), access) }
            .map_err(|_| Status::OUT_OF_MEMORY)
    }

    fn allocate(&self, area: &Range<u64>, len: usize) -> Result<Range<u64>> {
        let alignment = if len >= HUGE_PAGE_SIZE {
            HUGE_PAGE_SIZE
        } else {
            PAGE_SIZE
        };
        let len = len
            .checked_next_multiple_of(PAGE_SIZE)
            .ok_or(Status::OUT_OF_MEMORY)?;
        let mut free = self.free.lock();
        let fit = |run: &Range<u64>| {
            Some(run.start.max(area.start).next_multiple_of(alignment as u64))
                .filter(|&start| holds(run, start, len) && holds(area, start, len))
        };
        let start = free
            .overlapping(area)
            .find_map(fit)
            .ok_or(Status::OUT_OF_MEMORY)?;
        free.remove(start..start + len as u64);
        Ok(start..start + len as u64)
    }
}

fn common_area(session: &Session) -> Range<u64> {
    (session.space.window).common(session.channels.get(Site::FIRST).seat)
}

/// Whole pages in the window's host part that the worker maps, at least until this is dropped.
pub struct Block {
    range: Range<u64>,
    /// It is larger than the block only where the host's pages are huge.
    mapping: Arc<Mapping>,
}

impl Block {
    /// At least `len` bytes of fresh memory, at the same address in every worker.
    pub fn share(session: &'static Session, len: usize) -> Result<Self> {
        match session.granule > PAGE_SIZE && len <= session.granule / 2 {
            true => Self::carve(session, len.next_multiple_of(PAGE_SIZE)),
            false => Self::share_in(session, &common_area(session), len),
        }
    }

    /// Part of a huge page. No part is used twice, since workers forget a range only with its mapping.
    fn carve(session: &'static Session, len: usize) -> Result<Self> {
        let mut slab = session.space.slab.lock();
        let rest = match &mut *slab {
            Some(rest) if rest.len() >= len => rest,
            spent => spent.insert(Self::share_in(
                session,
                &common_area(session),
                session.granule,
            )?),
        };
        let range = rest.range.start..rest.range.start + len as u64;
        rest.range.start = range.end;
        let mapping = Arc::clone(&rest.mapping);
        Ok(Self { range, mapping })
    }

    /// Like [`share`](Self::share), for one site only, and with a mapping to itself.
    pub fn for_site(session: &'static Session, site: Site, len: usize) -> Result<Self> {
        let area = session
            .space
            .window
            .private(session.channels.get(site).seat);
        Self::share_in(session, &area, len)
    }

    fn share_in(session: &'static Session, area: &Range<u64>, len: usize) -> Result<Self> {
        let whole = (len.checked_next_multiple_of(session.granule)).ok_or(Status::OUT_OF_MEMORY)?;
        let range = session.space.allocate(area, whole)?;
        let block = Self::at_start_of(Mapping { session, range }, len);
        // SAFETY: the range has just been taken from the free ones.
        unsafe { session.link().share(block.address(), whole) }.map_err(|error| {
            say_once(format!("cannot share memory with the host: {error}"));
            Status::OUT_OF_MEMORY
        })?;
        Ok(block)
    }

    fn at_start_of(mapping: Mapping, len: usize) -> Self {
        let start = mapping.range.start;
        Self {
            range: start..start + len.next_multiple_of(PAGE_SIZE) as u64,
            mapping: Arc::new(mapping),
        }
    }

    /// The worker's view of pages that this process already has, if the link can lend them.
    pub fn lend(session: &'static Session, pages: &Range<u64>) -> Option<Self> {
        let range = session
            .space
            .allocate(&common_area(session), len_of(pages))
            .ok()?;
        if session
            .link()
            .lend(pages.start, len_of(pages), range.start)
            .is_err()
        {
            session.space.free.lock().insert(range);
            return None;
        }
        Some(Self::at_start_of(Mapping { session, range }, len_of(pages)))
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.range.start
    }

    pub fn len(&self) -> usize {
        len_of(&self.range)
    }
}

/// One share or loan, which is undone when this is dropped.
struct Mapping {
    session: &'static Session,
    range: Range<u64>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let released = (self.session.link()).release(self.range.start, len_of(&self.range));
        // SAFETY: the owners of its blocks have finished with the memory.
        let reserved = unsafe { reserve(&self.range, MapFlags::FIXED) };
        // Addresses that the worker may still map are not used again.
        if released.and(reserved).is_ok() {
            self.session.space.free.lock().insert(self.range.clone());
        }
    }
}
