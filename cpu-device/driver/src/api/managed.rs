//! Managed memory. The host and the devices share it where it lies, so nothing ever migrates.

use std::ops::Range;

use margay_abi::flags::attach;
use margay_abi::*;
use parking_lot::Mutex;

use super::memory::allocate;
use crate::check::{given, valid};
use crate::memory::hints::{Hint, Hints};
use crate::memory::mapping::page_size;
use crate::memory::space::{self, Kind};
use crate::{caller, context, device, stream};

pub fn cuMemAllocManaged(address: Out<DevicePtr>, len: usize, flags: u32) -> Result {
    valid(matches!(flags, attach::GLOBAL | attach::HOST))?;
    address
        .require()?
        .set(allocate(len, Kind::Managed(Mutex::default()))?);
    Ok(())
}

/// Checks that a range is managed, and gives `action` its hints and the pages that it touches.
fn with_hints<T>(
    address: DevicePtr,
    len: usize,
    action: impl FnOnce(&mut Hints, Range<DevicePtr>) -> T,
) -> Result<T> {
    let block = given(space::find(address))?;
    let Kind::Managed(hints) = &block.kind else {
        return Err(Status::INVALID_VALUE);
    };
    valid(len > 0 && len as u64 <= block.end() - address)?;
    let page = page_size() as u64;
    Ok(action(
        &mut hints.lock(),
        address - address % page..(address + len as u64).next_multiple_of(page),
    ))
}

fn change(address: DevicePtr, len: usize, change: impl Fn(&mut Hint)) -> Result {
    with_hints(address, len, |hints, pages| hints.change(pages, change))
}

fn location_of(ordinal: Device) -> Location {
    let kind = if ordinal == DEVICE_CPU {
        LocationType::HOST
    } else {
        LocationType::DEVICE
    };
    Location { kind, id: ordinal }
}

fn ordinal_of(location: Location) -> Device {
    match location.kind {
        LocationType::INVALID => DEVICE_INVALID,
        LocationType::DEVICE => location.id,
        _ => DEVICE_CPU,
    }
}

/// A checked location, in the form in which queries return it.
fn normalize(location: Location) -> Result<Location> {
    if location.kind == LocationType::DEVICE {
        device::get(location.id)?;
    }
    device::at(location)?;
    Ok(match location.kind {
        LocationType::HOST => location_of(DEVICE_CPU),
        LocationType::HOST_NUMA_CURRENT => Location {
            kind: LocationType::HOST_NUMA,
            id: 0,
        },
        _ => location,
    })
}

pub fn cuMemAdvise(address: DevicePtr, len: usize, advice: MemAdvice, ordinal: Device) -> Result {
    cuMemAdvise_v2(address, len, advice, location_of(ordinal))
}

pub fn cuMemAdvise_v2(
    address: DevicePtr,
    len: usize,
    advice: MemAdvice,
    location: Location,
) -> Result {
    context::current()?;
    match advice {
        MemAdvice::SET_READ_MOSTLY | MemAdvice::UNSET_READ_MOSTLY => change(address, len, |hint| {
            hint.read_mostly = advice == MemAdvice::SET_READ_MOSTLY
        }),
        MemAdvice::SET_PREFERRED_LOCATION => {
            let location = normalize(location)?;
            change(address, len, |hint| hint.preferred = location)
        }
        MemAdvice::UNSET_PREFERRED_LOCATION => {
            change(address, len, |hint| hint.preferred = Location::default())
        }
        MemAdvice::SET_ACCESSED_BY | MemAdvice::UNSET_ACCESSED_BY => {
            valid(matches!(
                location.kind,
                LocationType::DEVICE | LocationType::HOST
            ))?;
            let bit = 1 << (ordinal_of(normalize(location)?) + 1);
            let set = if advice == MemAdvice::SET_ACCESSED_BY {
                bit
            } else {
                0
            };
            change(address, len, |hint| {
                hint.accessors = hint.accessors & !bit | set
            })
        }
        _ => Err(Status::INVALID_VALUE),
    }
}

pub fn cuMemPrefetchAsync(
    address: DevicePtr,
    len: usize,
    ordinal: Device,
    stream: Stream,
) -> Result {
    cuMemPrefetchAsync_v2(address, len, location_of(ordinal), 0, stream)
}

pub fn cuMemPrefetchAsync_v2(
    address: DevicePtr,
    len: usize,
    location: Location,
    flags: u32,
    stream: Stream,
) -> Result {
    stream::get(stream)?;
    valid(flags == 0)?;
    let location = normalize(location)?;
    change(address, len, |hint| hint.prefetched = location)
}

pub fn cuMemPrefetchBatchAsync(
    addresses: Option<&[DevicePtr]>,
    lens: Option<&[usize]>,
    count: usize,
    locations: Option<&[Location]>,
    starts: Option<&[usize]>,
    _location_count: usize,
    flags: u64,
    stream: Stream,
) -> Result {
    cuMemDiscardBatchAsync(addresses, lens, count, flags, stream)?;
    let locations = super::copies::spread(given(locations)?, given(starts)?, count)?;
    let mut ranges = given(addresses)?.iter().zip(given(lens)?).zip(locations);
    ranges.try_for_each(|((&address, &len), &location)| {
        cuMemPrefetchAsync_v2(address, len, location, 0, stream)
    })
}

/// Discarded memory may hold anything, so it keeps what it holds.
pub fn cuMemDiscardBatchAsync(
    addresses: Option<&[DevicePtr]>,
    lens: Option<&[usize]>,
    count: usize,
    flags: u64,
    stream: Stream,
) -> Result {
    valid(stream::get(stream)?.role != stream::Role::Legacy && count > 0 && flags == 0)?;
    let mut ranges = given(addresses)?.iter().zip(given(lens)?);
    ranges.try_for_each(|(&address, &len)| with_hints(address, len, |_, _| ()))
}

pub use cuMemPrefetchBatchAsync as cuMemDiscardAndPrefetchBatchAsync;

pub fn cuMemRangeGetAttribute(
    data: HostPtr,
    data_len: usize,
    attribute: RangeAttribute,
    address: DevicePtr,
    len: usize,
) -> Result {
    use RangeAttribute as A;
    context::current()?;
    let hint = with_hints(address, len, |hints, pages| hints.common(pages))?;
    valid(
        data_len > 0
            && data_len.is_multiple_of(4)
            && (data_len == 4 || attribute == A::ACCESSED_BY),
    )?;
    let places = caller::results::<i32>(data, data_len / 4)?;
    places[0].set(match attribute {
        A::READ_MOSTLY => hint.read_mostly.into(),
        A::PREFERRED_LOCATION => ordinal_of(hint.preferred),
        A::PREFERRED_LOCATION_TYPE => hint.preferred.kind.0.cast_signed(),
        A::PREFERRED_LOCATION_ID => hint.preferred.id,
        A::LAST_PREFETCH_LOCATION => ordinal_of(hint.prefetched),
        A::LAST_PREFETCH_LOCATION_TYPE => hint.prefetched.kind.0.cast_signed(),
        A::LAST_PREFETCH_LOCATION_ID => hint.prefetched.id,
        A::ACCESSED_BY => {
            let everyone = device::all()
                .iter()
                .map(|device| device.ordinal)
                .chain([DEVICE_CPU]);
            let mut accessors = everyone.filter(|ordinal| hint.accessors >> (ordinal + 1) & 1 != 0);
            places
                .iter()
                .for_each(|place| place.set(accessors.next().unwrap_or(DEVICE_INVALID)));
            return Ok(());
        }
        _ => return Err(Status::INVALID_VALUE),
    });
    Ok(())
}

pub fn cuMemRangeGetAttributes(
    data: Option<&[HostPtr]>,
    data_lens: Option<&[usize]>,
    attributes: Option<&[RangeAttribute]>,
    count: usize,
    address: DevicePtr,
    len: usize,
) -> Result {
    valid(count > 0)?;
    let mut queries = given(data)?
        .iter()
        .zip(given(data_lens)?)
        .zip(given(attributes)?);
    queries.try_for_each(|((&data, &data_len), &attribute)| {
        cuMemRangeGetAttribute(data, data_len, attribute, address, len)
    })
}

/// Attaching only limits who may touch the memory, and here everyone always may.
pub fn cuStreamAttachMemAsync(
    stream: Stream,
    address: DevicePtr,
    len: usize,
    flags: u32,
) -> Result {
    let stream = stream::get(stream)?;
    valid(matches!(
        flags,
        attach::GLOBAL | attach::HOST | attach::SINGLE
    ))?;
    valid(flags != attach::SINGLE || stream.role != stream::Role::Legacy)?;
    let block = given(space::starting_at(address))?;
    valid(matches!(block.kind, Kind::Managed(_)) && (len == 0 || len == block.len))
}
