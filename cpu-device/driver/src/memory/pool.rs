//! Pools, whose allocations and frees take effect in stream order.
//!
//! A freed block stays within reach of the kernels queued before its free. The pool keeps it for
//! another allocation until a synchronizing call finds the pool above its threshold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use margay_abi::{
    self as abi, DevicePtr, Pod, PoolAttribute as A, PoolProperties, Result, ShareableType, Status,
    Zeroable,
};
use parking_lot::Mutex;

use super::access::AccessTable;
use super::mapping::{Mapping, whole_pages};
use super::shared::{Purpose, SharedFile, Token};
use super::space::{self, Block, Kind};
use super::{Gauge, device_for};
use crate::check::{ensure, given, valid};
use crate::device::Device;
use crate::queue::Marker;
use crate::registry::{Registry, new_handle};
use crate::stream::Stream;

/// Every pool.
pub static POOLS: Registry<abi::MemPool, Pool> = Registry::new(Status::INVALID_VALUE);

/// The pools that may be keeping more than their threshold.
static OVERFULL: Mutex<BTreeMap<abi::MemPool, Arc<Pool>>> = Mutex::new(BTreeMap::new());

/// How a pool came to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// It is a device's own, and cannot be destroyed.
    Default,
    /// The program made it.
    Created,
    /// It is another process's, and cannot allocate.
    Imported,
}

/// A pool.
pub struct Pool {
    /// Its handle.
    pub handle: abi::MemPool,
    /// The device that holds its memory.
    pub device: &'static Device,
    /// How it came to be.
    pub origin: Origin,
    /// Who may reach its allocations.
    pub access: AccessTable,
    /// Where its memory lies, if it can be exported.
    pub file: Option<SharedFile>,
    max_bytes: Option<usize>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The reuse policies that have been turned off.
    disabled: Vec<A>,
    threshold: u64,
    used: Gauge,
    reserved: Gauge,
    /// Freed blocks, each with the point from which it is unused.
    spare: Vec<(Arc<Block>, Option<Marker>)>,
}

/// What a block knows of its pool.
#[derive(Clone)]
pub struct Membership {
    /// The pool.
    pub pool: Arc<Pool>,
    /// Where the block lies in the pool's file, if it has one.
    offset: u64,
}

/// The contents of a `CUmemPoolPtrExportData`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ExportedPointer {
    pool: Token,
    offset: u64,
    len: usize,
    unused: [u8; 32],
}

impl Pool {
    fn add(
        device: &'static Device,
        origin: Origin,
        file: Option<SharedFile>,
        max_bytes: Option<usize>,
    ) -> Arc<Self> {
        let (handle, access) = (new_handle(), AccessTable::new(Some(device)));
        POOLS.insert(
            handle,
            Self {
                handle,
                device,
                origin,
                access,
                file,
                max_bytes,
                state: Mutex::default(),
            },
        )
    }

    /// Checks a description, and makes a pool of it.
    pub fn create(properties: &PoolProperties) -> Result<Arc<Self>> {
        let device = device_for(properties.kind, properties.location, properties.shareable)?;
        let is_shared = properties.shareable != ShareableType::NONE;
        let file = is_shared
            .then(|| SharedFile::new(Purpose::Pool, 0, device))
            .transpose()?;
        Ok(Self::add(
            device,
            Origin::Created,
            file,
            (properties.max_size > 0).then_some(properties.max_size),
        ))
    }

    /// Opens another process's pool.
    pub fn import(descriptor: usize) -> Result<Arc<Self>> {
        let file = SharedFile::import(descriptor, Purpose::Pool)?;
        Ok(Self::add(
            file.device()?,
            Origin::Imported,
            Some(file),
            None,
        ))
    }

    /// A device's own pool.
    pub fn default_of(device: &'static Device) -> Arc<Self> {
        device
            .default_pool
            .get_or_init(|| Self::add(device, Origin::Default, None, None))
            .clone()
    }

    /// The pool that serves a device's streams.
    pub fn current_of(device: &'static Device) -> Arc<Self> {
        POOLS
            .get(*device.current_pool.lock())
            .unwrap_or_else(|_| Self::default_of(device))
    }

    /// Ends its handle. Its memory goes as its allocations are freed.
    pub fn destroy(self: &Arc<Self>) -> Result {
        valid(self.origin != Origin::Default)?;
        POOLS.remove(self.handle)?;
        self.set(A::RELEASE_THRESHOLD, 0)?;
        self.trim_to(0);
        Ok(())
    }

    /// Allocates memory that a stream's later work may use.
    pub fn allocate(self: &Arc<Self>, len: usize, stream: &Stream) -> Result<DevicePtr> {
        ensure(self.origin != Origin::Imported, Status::NOT_PERMITTED)?;
        let pages = whole_pages(len)?;
        let (mapping, offset) = match self.reuse(pages, stream) {
            Some(spare) => spare,
            None => self
                .reserve(pages)
                .or_else(|_| self.reserve_after_frees(pages, stream))?,
        };
        self.state.lock().used.add(len);
        Ok(self.publish(mapping, offset, len))
    }

    fn publish(self: &Arc<Self>, mapping: Arc<Mapping>, offset: u64, len: usize) -> DevicePtr {
        let kind = Kind::Pooled(Membership {
            pool: self.clone(),
            offset,
        });
        space::insert(Block::of(mapping, len, kind, self.device)).start
    }

    /// Takes a spare block that fits without much waste, and is unused by the stream's next work.
    fn reuse(&self, len: usize, stream: &Stream) -> Option<(Arc<Mapping>, u64)> {
        let state = &mut *self.state.lock();
        let is_ready = |free: &Marker| free.is_in(&stream.queue) || free.is_reached();
        let index = state.spare.iter().rposition(|(block, free)| {
            (len..=len.saturating_mul(2)).contains(&block.reach)
                && free.as_ref().is_none_or(is_ready)
        })?;
        let (block, _) = state.spare.remove(index);
        Some((block.mapping.clone()?, block.membership()?.offset))
    }

    fn reserve(&self, len: usize) -> Result<(Arc<Mapping>, u64)> {
        let mut state = self.state.lock();
        let room = self
            .max_bytes
            .unwrap_or(usize::MAX)
            .saturating_sub(state.reserved.current);
        ensure(
            len <= room.min(self.device.free_bytes()),
            Status::OUT_OF_MEMORY,
        )?;
        let offset = self.file.as_ref().map_or(0, SharedFile::len);
        let mapping = match &self.file {
            Some(file) => {
                file.grow(offset + len as u64)?;
                file.map(offset, len, Some(self.device))?
            }
            None => Mapping::zeroed(len, Some(self.device))?,
        };
        state.reserved.add(len);
        Ok((Arc::new(mapping), offset))
    }

    /// Waits for the frees that the allocation may depend on, and tries again with their memory.
    fn reserve_after_frees(&self, len: usize, stream: &Stream) -> Result<(Arc<Mapping>, u64)> {
        ensure(
            len <= self.max_bytes.unwrap_or(self.device.total_bytes),
            Status::OUT_OF_MEMORY,
        )?;
        let state = self.state.lock();
        let any_stream = !state
            .disabled
            .contains(&A::REUSE_ALLOW_INTERNAL_DEPENDENCIES);
        let frees = state.spare.iter().filter_map(|(_, free)| free.clone());
        let frees: Vec<_> = frees
            .filter(|free| any_stream || free.is_in(&stream.queue))
            .collect();
        drop(state);
        frees.iter().for_each(Marker::wait);
        release_unused();
        self.reserve(len)
    }

    /// Takes a block back, to be unused from a point on.
    pub fn free(self: &Arc<Self>, block: &Arc<Block>, from: Option<Marker>) -> Result {
        valid(!block.retired.swap(true, Ordering::AcqRel))?;
        let mut state = self.state.lock();
        state.used.subtract(block.len);
        state.spare.push((block.clone(), from));
        drop(state);
        self.watch();
        Ok(())
    }

    fn watch(self: &Arc<Self>) {
        OVERFULL
            .lock()
            .entry(self.handle)
            .or_insert_with(|| self.clone());
    }

    /// Releases unused blocks for as long as that leaves it `keep` bytes.
    pub fn trim_to(&self, keep: usize) {
        self.trim(|reserved, block| reserved - block >= keep);
    }

    /// Releases the unused blocks that `is_excess` picks, given the bytes reserved and those of
    /// the block. Says whether it has picked any that are still in use.
    fn trim(&self, is_excess: impl Fn(usize, usize) -> bool) -> bool {
        let State {
            spare, reserved, ..
        } = &mut *self.state.lock();
        let mut more = false;
        spare.retain(|(block, free)| {
            let is_excess = is_excess(reserved.current, block.reach);
            let is_unused = free.as_ref().is_none_or(Marker::is_reached);
            more |= is_excess && !is_unused;
            if is_excess && is_unused {
                reserved.subtract(block.reach);
                self.release(block);
            }
            !(is_excess && is_unused)
        });
        more
    }

    fn release(&self, block: &Block) {
        let _ = space::remove(block);
        if let (Origin::Created, Some(file), Some(member)) =
            (self.origin, &self.file, block.membership())
        {
            file.discard(member.offset, block.reach);
        }
    }

    /// Maps an allocation of the pool's own process.
    pub fn import_pointer(self: &Arc<Self>, pointer: &ExportedPointer) -> Result<DevicePtr> {
        let file = given(
            self.file
                .as_ref()
                .filter(|file| self.origin == Origin::Imported && file.token() == pointer.pool),
        )?;
        let mapping = file.map(pointer.offset, pointer.len, None)?;
        let mut state = self.state.lock();
        state.used.add(pointer.len);
        state.reserved.add(mapping.len());
        Ok(self.publish(Arc::new(mapping), pointer.offset, pointer.len))
    }

    /// How it can be exported.
    pub fn shareable(&self) -> ShareableType {
        self.file.as_ref().map_or(ShareableType::NONE, |_| {
            ShareableType::POSIX_FILE_DESCRIPTOR
        })
    }

    /// The value of an attribute.
    pub fn get(&self, attribute: A) -> Result<u64> {
        let state = self.state.lock();
        Ok(match attribute {
            A::RELEASE_THRESHOLD => state.threshold,
            A::RESERVED_MEM_CURRENT => state.reserved.current as u64,
            A::RESERVED_MEM_HIGH => state.reserved.high as u64,
            A::USED_MEM_CURRENT => state.used.current as u64,
            A::USED_MEM_HIGH => state.used.high as u64,
            _ if is_policy(attribute) => (!state.disabled.contains(&attribute)).into(),
            _ => return Err(Status::INVALID_VALUE),
        })
    }

    /// Sets an attribute.
    pub fn set(self: &Arc<Self>, attribute: A, value: u64) -> Result {
        let mut state = self.state.lock();
        match attribute {
            A::RELEASE_THRESHOLD => state.threshold = value,
            A::RESERVED_MEM_HIGH => state.reserved.reset_high(value)?,
            A::USED_MEM_HIGH => state.used.reset_high(value)?,
            _ if is_policy(attribute) => {
                state.disabled.retain(|&policy| policy != attribute);
                state.disabled.extend((value == 0).then_some(attribute));
            }
            _ => return Err(Status::INVALID_VALUE),
        }
        drop(state);
        self.watch();
        Ok(())
    }
}

/// Whether an attribute is a reuse policy, which C passes as an `int` rather than in 64 bits.
pub fn is_policy(attribute: A) -> bool {
    matches!(
        attribute,
        A::REUSE_FOLLOW_EVENT_DEPENDENCIES
            | A::REUSE_ALLOW_OPPORTUNISTIC
            | A::REUSE_ALLOW_INTERNAL_DEPENDENCIES
    )
}

/// Names a block to the processes that have imported its pool.
pub fn export_pointer(block: &Block) -> Result<ExportedPointer> {
    let Membership { pool, offset } = given(block.membership())?;
    let token = given(pool.file.as_ref())?.token();
    Ok(ExportedPointer {
        pool: token,
        offset: *offset,
        len: block.len,
        unused: [0; 32],
    })
}

/// Brings pools down to their thresholds, as every synchronizing call does.
pub fn trim_to_thresholds() {
    OVERFULL.lock().retain(|_, pool| {
        let threshold = pool.state.lock().threshold;
        pool.trim(|reserved, _| reserved as u64 > threshold)
    });
}

/// Releases every pool's unused blocks, when memory is short.
pub fn release_unused() {
    trim_to_thresholds();
    for pool in POOLS.all() {
        pool.trim_to(0);
    }
}
