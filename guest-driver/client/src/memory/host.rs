//! Host memory that the driver has pinned: allocated, managed, or the program's own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use margay_abi::{Context, HostPtr, Result, Status};
use margay_wire::sites::Site;
use parking_lot::Mutex;

use super::presence::Presence;
use super::space::{len_of, pages_of};
use super::{Block, Mirror, Settled};
use crate::call::forget_repeats;
use crate::session::Session;
use crate::{forward, thread};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RegionKind {
    Pinned,
    Managed,
    Registered,
}

pub struct Region {
    pub kind: RegionKind,
    /// A number that no other region has had, and that is far above the ids that drivers give.
    pub id: u64,
    /// Its addresses in the program.
    pub range: Range<u64>,
    /// The address of its first byte in the worker and in kernels.
    pub shared: u64,
    /// The flags that it was made with.
    pub flags: u32,
    pub context: Context,
    /// Present if its block holds a copy, and not the memory itself.
    pub mirror: Option<Arc<Mirror>>,
    pub(super) block: Arc<Block>,
    pub(super) presence: Mutex<Presence>,
}

impl Region {
    /// Allocates pinned or managed memory in the current context.
    pub fn allocate(
        session: &'static Session,
        kind: RegionKind,
        len: usize,
        flags: u32,
    ) -> Result<Arc<Self>> {
        session.registry.read().context(Context::NULL)?;
        // Shared memory is found only when it is touched, which for pinning is too late to refuse.
        if len > physical_memory() {
            return Err(Status::OUT_OF_MEMORY);
        }
        let block = Arc::new(Block::share(session, len)?);
        let start = block.address();
        let range = start..start + len as u64;
        Self {
            kind,
            id: next_id(),
            range,
            shared: start,
            flags,
            context: thread::context(),
            mirror: None,
            block,
            presence: Mutex::default(),
        }
        .pin(session)
    }

    /// Registers some of the program's own memory in the current context.
    pub fn register(
        session: &'static Session,
        start: u64,
        len: usize,
        flags: u32,
    ) -> Result<Arc<Self>> {
        let pages = pages_of(start, len)?;
        let range = start..start + len as u64;
        let registry = session.registry.read();
        registry.context(Context::NULL)?;
        match registry.host_regions.overlapping(&range) {
            Some(other) if other.kind == RegionKind::Registered => {
                return Err(Status::HOST_MEMORY_ALREADY_REGISTERED);
            }
            _ if session.space.window().all().contains(&start) || !is_mapped(&pages) => {
                return Err(Status::INVALID_VALUE);
            }
            _ => drop(registry),
        }
        let (block, mirror) = match Block::lend(session, &pages) {
            Some(block) => (Arc::new(block), None),
            None => {
                let (mirror, block) = Mirror::of_host_memory(session, &range)?;
                (block, Some(mirror))
            }
        };
        let shared = block.address() + (start - pages.start);
        Self {
            kind: RegionKind::Registered,
            id: next_id(),
            range,
            shared,
            flags,
            context: thread::context(),
            mirror,
            block,
            presence: Mutex::default(),
        }
        .pin(session)
    }

    fn pin(self, session: &'static Session) -> Result<Arc<Self>> {
        self.spread(session)
            .and_then(|()| self.count_if_managed(session))
            .inspect_err(|_| _ = self.withdraw(session))?;
        let region = Arc::new(self);
        let mut registry = session.registry.write();
        if region.kind == RegionKind::Managed {
            registry.advice.insert(region.range.start, region.len());
        }
        registry
            .host_regions
            .by_program
            .insert(region.range.start, Arc::clone(&region));
        registry
            .host_regions
            .by_worker
            .insert(region.shared, Arc::clone(&region));
        Ok(region)
    }

    /// Managed memory counts against the quota of device memory, on a host new enough to have one.
    fn count_if_managed(&self, session: &'static Session) -> Result {
        if self.kind != RegionKind::Managed {
            return Ok(());
        }
        // The charge goes with the registration, which a remote site does not have yet.
        self.bring_to(session, Site::of(self.context.0))?;
        match forward::margayCountManaged(self.block.address(), self.len()) {
            Err(Status::NOT_SUPPORTED) => Ok(()),
            outcome => outcome,
        }
    }

    /// Frees or unregisters the memory, once the device has finished with it.
    pub fn release(self: Arc<Self>, session: &'static Session) -> Result {
        self.withdraw(session)?;
        let outcome = session.mirrors.after_wait(session, Settled::NOTHING);
        self.forget_mirrors(session);
        let mut registry = session.registry.write();
        registry.host_regions.remove(&self);
        registry.advice.remove(self.range.start);
        forget_repeats();
        outcome
    }

    /// Exposes a new region, or releases it if that fails.
    pub fn exposed(self: Arc<Self>, session: &'static Session) -> Result<Arc<Self>> {
        match self.expose(session) {
            Ok(()) => Ok(self),
            Err(status) => self.release(session).and(Err(status)),
        }
    }

    pub fn len(&self) -> usize {
        len_of(&self.range)
    }

    /// The worker's address for one of the program's.
    #[inline]
    pub fn to_shared(&self, address: u64) -> u64 {
        self.shared + (address - self.range.start)
    }
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 48);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn physical_memory() -> usize {
    // SAFETY: `sysconf` takes any name.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    usize::try_from(pages).map_or(usize::MAX, |pages| pages * margay_wire::window::PAGE_SIZE)
}

fn is_mapped(pages: &Range<u64>) -> bool {
    // SAFETY: this form of `msync` changes nothing, and fails where nothing is mapped.
    unsafe {
        libc::msync(
            HostPtr::at(pages.start).cast(),
            len_of(pages),
            libc::MS_ASYNC,
        ) == 0
    }
}

#[derive(Default)]
pub struct HostRegions {
    by_program: BTreeMap<u64, Arc<Region>>,
    by_worker: BTreeMap<u64, Arc<Region>>,
}

impl HostRegions {
    /// The region that holds an address of the program's or of a kernel's, and the program's
    /// address for that byte.
    #[inline]
    pub fn find(&self, address: u64) -> Option<(&Arc<Region>, u64)> {
        [&self.by_program, &self.by_worker]
            .into_iter()
            .find_map(|regions| {
                let (start, region) = regions.range(..=address).next_back()?;
                let own = region.range.start.checked_add(address - start)?;
                region.range.contains(&own).then_some((region, own))
            })
    }

    /// The region of this kind that starts at an address of the program's.
    pub fn starting_at(&self, address: u64, kind: RegionKind) -> Option<Arc<Region>> {
        self.by_program
            .get(&address)
            .filter(|region| region.kind == kind)
            .cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Region>> {
        self.by_program.values().cloned().collect()
    }

    fn overlapping(&self, range: &Range<u64>) -> Option<&Arc<Region>> {
        let (_, last) = self.by_program.range(..range.end).next_back()?;
        (last.range.end > range.start).then_some(last)
    }

    fn remove(&mut self, region: &Region) {
        self.by_program.remove(&region.range.start);
        self.by_worker.remove(&region.shared);
    }

    pub(super) fn remove_all_of(&mut self, context: Context) -> Vec<Arc<Region>> {
        let ended: Vec<_> = self
            .by_program
            .values()
            .filter(|region| region.context == context)
            .cloned()
            .collect();
        ended.iter().for_each(|region| self.remove(region));
        ended
    }
}
