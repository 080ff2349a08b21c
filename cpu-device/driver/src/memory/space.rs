//! The unified address space: which addresses the driver knows, and who may reach them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use margay_abi::{self as abi, Access, DevicePtr, Result, Status, flags};
use parking_lot::{Mutex, RwLock};

use super::Hold;
use super::access::AccessTable;
use super::hints::PageHints;
use super::mapping::Mapping;
use super::pool::Membership;
use super::segment::Segment;
use super::shared::Token;
use super::virtual_memory::View;
use crate::check::{given, valid};
use crate::context::Context;
use crate::device::Device;
use crate::registry::unique_id;

/// Blocks by their first address. They do not overlap.
static BLOCKS: RwLock<BTreeMap<DevicePtr, Arc<Block>>> = RwLock::new(BTreeMap::new());

/// The context that a block ends with.
#[derive(Clone, Copy)]
pub struct Owner {
    /// Its handle.
    pub handle: abi::Context,
    /// Its id.
    pub id: u64,
}

/// How a block came to be.
pub enum Kind {
    /// `cuMemAlloc`, with the file that holds it once it has been exported.
    Allocated(Mutex<Option<Segment>>),
    /// `cuIpcOpenMemHandle`.
    Imported(Token),
    /// A pool's allocation.
    Pooled(Membership),
    /// `cuMemMap`.
    Mapped(View),
    /// A graph's allocation.
    Graph(AccessTable),
    /// A module's variable, or the heap of device `malloc`.
    Internal,
    /// `cuMemHostAlloc`, with its flags.
    Pinned(u32),
    /// `cuMemHostRegister`, with its flags.
    Registered(u32),
    /// `cuMemAllocManaged`, or a module's managed variable.
    Managed(Mutex<PageHints>),
}

/// Where memory lives, which decides when a copy returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Residence {
    /// Host memory that the driver does not know.
    Pageable,
    /// Pinned or registered host memory.
    Pinned,
    /// Managed memory.
    Managed,
    /// Device memory.
    Device,
}

/// One allocation, registration or mapping.
pub struct Block {
    /// Its first address.
    pub start: DevicePtr,
    /// The length that the program asked for.
    pub len: usize,
    /// How far kernels reach. As on a GPU, a little past the end is not a fault.
    pub reach: usize,
    /// A number that no other block has had.
    pub id: u64,
    /// How it came to be.
    pub kind: Kind,
    /// The device that holds it, or that was current when it was made.
    pub device: &'static Device,
    /// The context that it ends with.
    pub context: Option<Owner>,
    /// Its memory, unless that is the program's own.
    pub mapping: Option<Arc<Mapping>>,
    /// Whether the program has freed it while queued kernels may still use it.
    pub retired: AtomicBool,
    /// `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`.
    pub sync_memops: AtomicBool,
}

impl Block {
    /// A block of exactly this range, which belongs to no context and keeps no memory mapped.
    pub fn new(start: DevicePtr, len: usize, kind: Kind, device: &'static Device) -> Self {
        Self {
            start,
            len,
            reach: len,
            id: unique_id(),
            kind,
            device,
            context: None,
            mapping: None,
            retired: AtomicBool::new(false),
            sync_memops: AtomicBool::new(false),
        }
    }

    /// A block of the first `len` bytes of a mapping.
    pub fn of(
        mapping: impl Into<Arc<Mapping>>,
        len: usize,
        kind: Kind,
        device: &'static Device,
    ) -> Self {
        let mapping = mapping.into();
        let block = Self::new(mapping.start(), len, kind, device);
        Self {
            reach: mapping.len(),
            mapping: Some(mapping),
            ..block
        }
    }

    /// The block, ending with a context.
    pub fn owned_by(self, context: &Context) -> Self {
        Self {
            context: Some(Owner {
                handle: context.handle,
                id: context.id,
            }),
            ..self
        }
    }

    /// The address after its last byte.
    pub fn end(&self) -> DevicePtr {
        self.start + self.len as u64
    }

    /// The start and length of the range that was allocated or reserved for it.
    pub fn range(&self) -> (DevicePtr, usize) {
        self.view()
            .map_or((self.start, self.len), |view| view.reservation)
    }

    /// How it can be exported.
    pub fn shareable(&self) -> abi::ShareableType {
        match &self.kind {
            Kind::Pooled(member) => member.pool.shareable(),
            Kind::Mapped(view) => view.physical.properties.shareable,
            _ => abi::ShareableType::NONE,
        }
    }

    /// Its place in a pool, if it came from one.
    pub fn membership(&self) -> Option<&Membership> {
        match &self.kind {
            Kind::Pooled(member) => Some(member),
            _ => None,
        }
    }

    /// What it shows, if it is a mapping of the virtual memory API.
    pub fn view(&self) -> Option<&View> {
        match &self.kind {
            Kind::Mapped(view) => Some(view),
            _ => None,
        }
    }

    /// Where it lives.
    pub fn residence(&self) -> Residence {
        match self.kind {
            Kind::Pinned(_) | Kind::Registered(_) => Residence::Pinned,
            Kind::Managed(_) => Residence::Managed,
            _ => Residence::Device,
        }
    }

    /// What copies may do with it.
    fn copy_access(&self) -> Access {
        match &self.kind {
            Kind::Registered(flags) if flags & flags::host_register::READ_ONLY != 0 => Access::READ,
            Kind::Mapped(view) => view.access.widest(),
            _ => Access::READWRITE,
        }
    }

    /// What a context's kernels may do with it.
    pub fn kernel_access(&self, context: &Context) -> Access {
        let is_near =
            |owner: Owner| owner.id == context.id || context.peers.lock().contains(&owner.id);
        match &self.kind {
            Kind::Pinned(_) | Kind::Registered(_) | Kind::Managed(_) => self.copy_access(),
            Kind::Pooled(member) => member.pool.access.of(context.device),
            Kind::Mapped(View { access, .. }) | Kind::Graph(access) => access.of(context.device),
            _ if self.context.is_some_and(is_near) => Access::READWRITE,
            _ => Access::NONE,
        }
    }
}

/// Makes a block known, in place of any that starts at the same address.
pub fn insert(block: Block) -> Arc<Block> {
    let block = Arc::new(block);
    let replaced = BLOCKS.write().insert(block.start, block.clone());
    drop(replaced);
    block
}

/// Makes a range of the program's own memory known.
pub fn register(block: Block) -> Result {
    let mut blocks = BLOCKS.write();
    if let Some(other) = last_overlapping(&blocks, block.start, block.end()) {
        valid(matches!(other.kind, Kind::Registered(_)))?;
        return Err(Status::HOST_MEMORY_ALREADY_REGISTERED);
    }
    blocks.insert(block.start, Arc::new(block));
    Ok(())
}

/// Forgets a block. It fails if another thread was first.
pub fn remove(block: &Block) -> Result {
    let mut blocks = BLOCKS.write();
    valid(
        blocks
            .get(&block.start)
            .is_some_and(|known| known.id == block.id),
    )?;
    blocks.remove(&block.start);
    Ok(())
}

/// Forgets the blocks that `doomed` picks.
pub fn remove_if(doomed: impl Fn(&Block) -> bool) {
    let removed: Vec<_> = BLOCKS
        .write()
        .extract_if(.., |_, block| doomed(block))
        .collect();
    // Dropping a block may take the lock again.
    drop(removed);
}

/// A block that is known for as long as this value lives.
pub struct Listed(pub Arc<Block>);

impl Drop for Listed {
    fn drop(&mut self) {
        // It is gone already if its context is.
        let _ = remove(&self.0);
    }
}

fn last_overlapping(
    blocks: &BTreeMap<DevicePtr, Arc<Block>>,
    start: DevicePtr,
    end: DevicePtr,
) -> Option<&Arc<Block>> {
    let (_, block) = blocks.range(..end).next_back()?;
    (start < block.start + block.reach as u64).then_some(block)
}

/// The block that a kernel finds at an address.
pub fn reached_at(address: DevicePtr) -> Option<Arc<Block>> {
    last_overlapping(&BLOCKS.read(), address, address.checked_add(1)?).cloned()
}

/// The block that the program may name by an address inside it.
pub fn find(address: DevicePtr) -> Option<Arc<Block>> {
    reached_at(address)
        .filter(|block| address < block.end() && !block.retired.load(Ordering::Acquire))
}

/// The block that starts at an address.
pub fn starting_at(address: DevicePtr) -> Option<Arc<Block>> {
    find(address).filter(|block| block.start == address)
}

/// Whether no block overlaps a range, which must not wrap.
pub fn is_vacant(start: DevicePtr, len: usize) -> bool {
    last_overlapping(&BLOCKS.read(), start, start + len as u64).is_none()
}

/// The mappings of the virtual memory API, at least one, that cover a range without a gap.
pub fn adjacent_mappings(start: DevicePtr, end: DevicePtr) -> Result<Vec<Arc<Block>>> {
    let (mut blocks, mut next) = (Vec::new(), start);
    while blocks.is_empty() || next < end {
        next = blocks
            .push_mut(given(find(next).filter(|block| block.view().is_some()))?)
            .end();
    }
    Ok(blocks)
}

/// Where a range lives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// In which kind of memory.
    pub residence: Residence,
    /// On which device, for linear device memory.
    device: Option<abi::Device>,
}

/// A checked range of memory.
#[derive(Clone)]
pub struct Span {
    /// Where it lives.
    pub place: Place,
    /// Whether the program has asked that plain copies and memsets of it always wait.
    pub sync_memops: bool,
    _hold: Option<Hold>,
}

impl Span {
    /// Memory of the driver's own, outside the address space.
    pub fn private(hold: Hold) -> Self {
        Self {
            place: Place {
                residence: Residence::Device,
                device: None,
            },
            sync_memops: false,
            _hold: Some(hold),
        }
    }

    /// A range that must be known to the driver, and allow `wanted`.
    pub fn known(address: DevicePtr, len: usize, wanted: Access) -> Result<Self> {
        let end = given(address.checked_add(len as u64))?;
        let block = given(find(address))?;
        let residence = block.residence();
        let place = Place {
            residence,
            device: (residence == Residence::Device).then_some(block.device.ordinal),
        };
        let sync_memops = block.sync_memops.load(Ordering::Relaxed);
        let allows = |block: &Arc<Block>| block.copy_access().0 & wanted.0 == wanted.0;
        let hold: Hold = if end <= block.end() {
            valid(allows(&block))?;
            block
        } else {
            let blocks = adjacent_mappings(address, end)?;
            valid(blocks.iter().all(allows))?;
            Arc::new(blocks)
        };
        Ok(Self {
            place,
            sync_memops,
            _hold: Some(hold),
        })
    }

    /// A range that is either wholly known, or wholly the program's pageable memory.
    pub fn any(address: DevicePtr, len: usize, wanted: Access) -> Result<Self> {
        let end = given(address.checked_add(len as u64))?;
        if last_overlapping(&BLOCKS.read(), address, end).is_some() {
            return Self::known(address, len, wanted);
        }
        valid(address != 0 && !super::virtual_memory::is_reserved(address))?;
        Ok(Self {
            place: Place {
                residence: Residence::Pageable,
                device: None,
            },
            sync_memops: false,
            _hold: None,
        })
    }
}
