//! The virtual memory API: physical memory, reserved addresses, and mappings of one at the other.

use std::collections::BTreeMap;
use std::sync::Arc;

use margay_abi::{
    self as abi, AllocationProperties, AllocationType, DevicePtr, Location, LocationType, Result,
    ShareableType, Status,
};
use parking_lot::Mutex;

use super::access::AccessTable;
use super::device_for;
use super::mapping::{Mapping, page_size};
use super::shared::{Purpose, SharedFile};
use super::space::{self, Block, Kind};
use crate::check::{convert, given, valid};
use crate::context;
use crate::device::Device;
use crate::registry::{Registry, new_handle};

/// What the sizes and addresses of mappings are multiples of.
pub const GRANULARITY: usize = 2 << 20;

/// The physical memory to which the program holds a handle.
pub static ALLOCATIONS: Registry<abi::Allocation, Physical> = Registry::new(Status::INVALID_VALUE);

/// Reservations by their first address. Whoever changes their mappings holds the lock.
static RESERVATIONS: Mutex<BTreeMap<DevicePtr, Reservation>> = Mutex::new(BTreeMap::new());

/// Physical memory.
pub struct Physical {
    /// How the program described it.
    pub properties: AllocationProperties,
    /// Where it lies, if it can be exported. Keeping every file open would use up descriptors.
    pub file: Option<SharedFile>,
    handle: abi::Allocation,
    references: Mutex<u64>,
    device: &'static Device,
    memory: Mapping,
}

impl Physical {
    /// Checks a description, and allocates.
    pub fn create(len: usize, properties: &AllocationProperties) -> Result<abi::Allocation> {
        let device = device_for(properties.kind, properties.location, properties.shareable)?;
        valid(len > 0 && len.is_multiple_of(GRANULARITY))?;
        let file = SharedFile::new(Purpose::Physical, len, device)?;
        let memory = file.map(0, len, Some(device))?;
        let file = (properties.shareable != ShareableType::NONE).then_some(file);
        let mut properties = *properties;
        // Compression is a request, and the properties say whether it was met.
        properties.flags.compression = 0;
        Ok(Self::add(properties, file, device, memory))
    }

    /// Opens memory that was exported.
    pub fn import(descriptor: usize) -> Result<abi::Allocation> {
        let file = SharedFile::import(descriptor, Purpose::Physical)?;
        let (device, memory) = (file.device()?, file.map(0, convert(file.len())?, None)?);
        let properties = AllocationProperties {
            kind: AllocationType::PINNED,
            shareable: ShareableType::POSIX_FILE_DESCRIPTOR,
            location: Location {
                kind: LocationType::DEVICE,
                id: device.ordinal,
            },
            ..AllocationProperties::default()
        };
        Ok(Self::add(properties, Some(file), device, memory))
    }

    fn add(
        properties: AllocationProperties,
        file: Option<SharedFile>,
        device: &'static Device,
        memory: Mapping,
    ) -> abi::Allocation {
        Arc::new(Self {
            properties,
            file,
            handle: new_handle(),
            references: Mutex::new(0),
            device,
            memory,
        })
        .retain()
    }

    /// Gives the program one more reference.
    pub fn retain(self: &Arc<Self>) -> abi::Allocation {
        let mut references = self.references.lock();
        *references += 1;
        ALLOCATIONS.insert(self.handle, self.clone());
        self.handle
    }

    /// Takes one of the program's references. The memory lasts until it is unmapped, too.
    pub fn release(&self) -> Result {
        let mut references = self.references.lock();
        *references = given(references.checked_sub(1))?;
        if *references == 0 {
            ALLOCATIONS.remove(self.handle)?;
        }
        Ok(())
    }
}

struct Reservation {
    len: usize,
    addresses: Arc<Mapping>,
}

/// What a block knows of its mapping.
pub struct View {
    /// The memory.
    pub physical: Arc<Physical>,
    /// Who may reach it here.
    pub access: AccessTable,
    /// The start and length of the reservation.
    pub reservation: (DevicePtr, usize),
}

/// Reserves addresses.
pub fn reserve(len: usize, alignment: usize) -> Result<DevicePtr> {
    valid(
        len > 0
            && len.is_multiple_of(page_size())
            && (alignment == 0 || alignment.is_power_of_two()),
    )?;
    let alignment = alignment.max(GRANULARITY);
    let addresses = Arc::new(Mapping::reserved(
        len.checked_add(alignment).ok_or(Status::OUT_OF_MEMORY)?,
    )?);
    let start = addresses.start().next_multiple_of(alignment as u64);
    RESERVATIONS
        .lock()
        .insert(start, Reservation { len, addresses });
    Ok(start)
}

/// Whether an address lies in a reservation, mapped or not.
pub fn is_reserved(address: DevicePtr) -> bool {
    let reservations = RESERVATIONS.lock();
    reservations
        .range(..=address)
        .next_back()
        .is_some_and(|(start, reservation)| address - start < reservation.len as u64)
}

/// Gives up a reservation in which nothing is mapped.
pub fn unreserve(start: DevicePtr, len: usize) -> Result {
    let mut reservations = RESERVATIONS.lock();
    valid(given(reservations.get(&start))?.len == len && space::is_vacant(start, len))?;
    reservations.remove(&start);
    Ok(())
}

/// Maps the start of some physical memory. No device has access yet.
pub fn map(start: DevicePtr, len: usize, physical: Arc<Physical>) -> Result {
    let reservations = RESERVATIONS.lock();
    let (&base, reservation) = given(reservations.range(..=start).next_back())?;
    let offset: usize = convert(start - base)?;
    valid(len > 0 && (offset | len).is_multiple_of(GRANULARITY) && len <= physical.memory.len())?;
    valid(offset.saturating_add(len) <= reservation.len && space::is_vacant(start, len))?;
    reservation.addresses.alias(start, len, &physical.memory)?;
    let device = physical.device;
    let view = View {
        physical,
        access: AccessTable::new(None),
        reservation: (base, reservation.len),
    };
    let block = Block::new(start, len, Kind::Mapped(view), device);
    space::insert(Block {
        mapping: Some(reservation.addresses.clone()),
        ..block
    });
    Ok(())
}

/// The mappings that make up a range exactly.
pub fn mappings(start: DevicePtr, len: usize) -> Result<Vec<Arc<Block>>> {
    let end = given(start.checked_add(len as u64))?;
    let blocks = space::adjacent_mappings(start, end)?;
    valid(blocks[0].start == start && blocks[blocks.len() - 1].end() == end)?;
    Ok(blocks)
}

/// Ends the mappings that make up a range, after the work that may use them.
pub fn unmap(start: DevicePtr, len: usize) -> Result {
    let blocks = mappings(start, len)?;
    context::drain_all();
    let _changing = RESERVATIONS.lock();
    blocks.iter().try_for_each(|block| {
        space::remove(block)?;
        given(block.mapping.as_ref())?.blank(block.start, block.len)
    })
}
