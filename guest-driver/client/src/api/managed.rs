//! Managed memory, which is pinned host memory that kernels reach across the bus.

use margay_abi::flags::attach;
use margay_abi::*;

use super::{given, require};
use crate::memory::{Hints, Region, RegionKind};
use crate::session::session;

pub fn cuMemAllocManaged(address: Out<'_, DevicePtr>, len: usize, flags: u32) -> Result {
    let session = session()?;
    require(!address.is_null() && len > 0 && matches!(flags, attach::GLOBAL | attach::HOST))?;
    let region = Region::allocate(session, RegionKind::Managed, len, flags)?;
    address.set(region.exposed(session)?.shared)
}

fn location_of(device: Device) -> Location {
    match device {
        DEVICE_CPU => Location {
            kind: LocationType::HOST,
            id: 0,
        },
        id => Location {
            kind: LocationType::DEVICE,
            id,
        },
    }
}

/// A location as the older calls name it.
fn ordinal_of(location: Location) -> Device {
    match location.kind {
        LocationType::INVALID => DEVICE_INVALID,
        LocationType::DEVICE => location.id,
        _ => DEVICE_CPU,
    }
}

/// A valid location, with what does not matter set to zero.
fn checked(location: Location) -> Result<Location> {
    match location.kind {
        LocationType::DEVICE => session()?.device(location.id).map(|_| location),
        LocationType::HOST => Ok(location_of(DEVICE_CPU)),
        LocationType::HOST_NUMA_CURRENT => Ok(Location {
            kind: LocationType::HOST_NUMA,
            id: 0,
        }),
        kind => require(kind == LocationType::HOST_NUMA && location.id >= 0).map(|()| location),
    }
}

fn update(address: DevicePtr, len: usize, change: impl Fn(&mut Hints)) -> Result {
    session()?
        .registry
        .write()
        .advice
        .update(address, len, change)
}

fn require_stream(stream: Stream) -> Result {
    session()?.registry.read().stream_context(stream).map(drop)
}

pub fn cuMemAdvise(address: DevicePtr, len: usize, advice: MemAdvice, device: Device) -> Result {
    cuMemAdvise_v2(address, len, advice, location_of(device))
}

pub fn cuMemAdvise_v2(
    address: DevicePtr,
    len: usize,
    advice: MemAdvice,
    location: Location,
) -> Result {
    match advice {
        MemAdvice::SET_READ_MOSTLY | MemAdvice::UNSET_READ_MOSTLY => {
            update(address, len, |hints| {
                hints.read_mostly = advice == MemAdvice::SET_READ_MOSTLY
            })
        }
        MemAdvice::UNSET_PREFERRED_LOCATION => {
            update(address, len, |hints| hints.preferred = Location::default())
        }
        MemAdvice::SET_PREFERRED_LOCATION => checked(location)
            .and_then(|location| update(address, len, |hints| hints.preferred = location)),
        MemAdvice::SET_ACCESSED_BY | MemAdvice::UNSET_ACCESSED_BY => {
            let ordinal = ordinal_of(checked(location)?);
            update(address, len, |hints| {
                hints.accessed_by.retain(|&other| other != ordinal);
                hints
                    .accessed_by
                    .extend((advice == MemAdvice::SET_ACCESSED_BY).then_some(ordinal));
                hints.accessed_by.sort_unstable();
            })
        }
        _ => Err(Status::INVALID_VALUE),
    }
}

pub fn cuMemPrefetchAsync(
    address: DevicePtr,
    len: usize,
    device: Device,
    stream: Stream,
) -> Result {
    cuMemPrefetchAsync_v2(address, len, location_of(device), 0, stream)
}

pub fn cuMemPrefetchAsync_v2(
    address: DevicePtr,
    len: usize,
    location: Location,
    flags: u32,
    stream: Stream,
) -> Result {
    require_stream(stream).and(require(flags == 0))?;
    let location = checked(location)?;
    update(address, len, |hints| hints.last_prefetch = location)
}

pub fn cuMemPrefetchBatchAsync(
    addresses: Option<&[DevicePtr]>,
    lens: Option<&[usize]>,
    count: usize,
    locations: Option<&[Location]>,
    location_starts: Option<&[usize]>,
    _location_count: usize,
    flags: u64,
    stream: Stream,
) -> Result {
    cuMemDiscardBatchAsync(addresses, lens, count, flags, stream)?;
    let (locations, starts) = (
        given(locations)?,
        super::copies::batch_starts(location_starts, count)?,
    );
    given(addresses)?
        .iter()
        .zip(given(lens)?)
        .enumerate()
        .try_for_each(|(index, (&address, &len))| {
            cuMemPrefetchAsync_v2(
                address,
                len,
                locations[starts.partition_point(|&start| start <= index) - 1],
                0,
                stream,
            )
        })
}

/// Discarding only allows the contents to be lost, and here they stay.
pub fn cuMemDiscardBatchAsync(
    addresses: Option<&[DevicePtr]>,
    lens: Option<&[usize]>,
    count: usize,
    flags: u64,
    stream: Stream,
) -> Result {
    require_stream(stream).and(require(flags == 0 && count > 0))?;
    let registry = session()?.registry.read();
    require(
        given(addresses)?
            .iter()
            .zip(given(lens)?)
            .all(|(&address, &len)| registry.advice.covers(address, len)),
    )
}

pub use cuMemPrefetchBatchAsync as cuMemDiscardAndPrefetchBatchAsync;

pub unsafe fn cuMemRangeGetAttribute(
    data: HostPtr,
    data_len: usize,
    attribute: RangeAttribute,
    address: DevicePtr,
    len: usize,
) -> Result {
    let runs = session()?.registry.read().advice.runs(address, len)?;
    let all = || runs.iter().map(|(_, hints)| hints);
    let agreed = |field: fn(&Hints) -> Location| {
        all()
            .map(field)
            .reduce(|a, b| if a == b { a } else { Location::default() })
            .unwrap_or_default()
    };
    let (preferred, prefetched) = (
        agreed(|hints| hints.preferred),
        agreed(|hints| hints.last_prefetch),
    );
    let is_list = attribute == RangeAttribute::ACCESSED_BY;
    require(data_len == 4 || (is_list && data_len > 0 && data_len.is_multiple_of(4)))?;
    let values = match attribute {
        RangeAttribute::READ_MOSTLY => vec![all().all(|hints| hints.read_mostly).into()],
        RangeAttribute::PREFERRED_LOCATION => vec![ordinal_of(preferred)],
        RangeAttribute::PREFERRED_LOCATION_TYPE => vec![preferred.kind.0.cast_signed()],
        RangeAttribute::PREFERRED_LOCATION_ID => vec![preferred.id],
        RangeAttribute::LAST_PREFETCH_LOCATION => vec![ordinal_of(prefetched)],
        RangeAttribute::LAST_PREFETCH_LOCATION_TYPE => vec![prefetched.kind.0.cast_signed()],
        RangeAttribute::LAST_PREFETCH_LOCATION_ID => vec![prefetched.id],
        RangeAttribute::ACCESSED_BY => {
            let candidates = all().take(1).flat_map(|hints| hints.accessed_by.clone());
            candidates
                .filter(|ordinal| all().all(|hints| hints.accessed_by.contains(ordinal)))
                .collect()
        }
        _ => return Err(Status::INVALID_VALUE),
    };
    // SAFETY: passed on to the caller.
    let places = given(unsafe { out_slice(data.cast::<i32>(), data_len / 4) }?)?;
    places
        .iter()
        .zip(values.into_iter().chain(std::iter::repeat(DEVICE_INVALID)))
        .for_each(|(place, value)| place.set(value));
    Ok(())
}

pub unsafe fn cuMemRangeGetAttributes(
    data: Option<&[HostPtr]>,
    data_lens: Option<&[usize]>,
    attributes: Option<&[RangeAttribute]>,
    count: usize,
    address: DevicePtr,
    len: usize,
) -> Result {
    require(count > 0)?;
    let mut queries = given(data)?
        .iter()
        .zip(given(data_lens)?)
        .zip(given(attributes)?);
    // SAFETY: passed on to the caller.
    queries.try_for_each(|((&data, &data_len), &attribute)| unsafe {
        cuMemRangeGetAttribute(data, data_len, attribute, address, len)
    })
}

/// The memory is always accessible from everywhere, which satisfies any attachment.
pub fn cuStreamAttachMemAsync(
    stream: Stream,
    address: DevicePtr,
    len: usize,
    flags: u32,
) -> Result {
    require_stream(stream)?;
    let allocation = given(session()?.registry.read().advice.allocation(address))?;
    let is_whole = address == allocation.start
        && (len == 0 || address + len.min(isize::MAX.cast_unsigned()) as u64 == allocation.end);
    let is_legacy = stream.or(Stream::LEGACY) == Stream::LEGACY;
    require(
        is_whole
            && (matches!(flags, attach::GLOBAL | attach::HOST)
                || (flags == attach::SINGLE && !is_legacy)),
    )
}
