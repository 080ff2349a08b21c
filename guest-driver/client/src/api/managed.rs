//! Managed memory, which is pinned host memory that kernels reach across the bus.

use margay_abi::advice::Remark;
use margay_abi::flags::attach;
use margay_abi::*;

use super::{given, require};
use crate::memory::{Region, RegionKind};
use crate::session::session;

pub fn cuMemAllocManaged(address: Out<'_, DevicePtr>, len: usize, flags: u32) -> Result {
    let session = session()?;
    require(!address.is_null() && len > 0 && matches!(flags, attach::GLOBAL | attach::HOST))?;
    let region = Region::allocate(session, RegionKind::Managed, len, flags)?;
    address.set(region.exposed(session)?.shared)
}

fn require_location(location: Location) -> Result {
    match location.kind {
        LocationType::DEVICE => session()?.device(location.id).map(drop),
        LocationType::HOST | LocationType::HOST_NUMA_CURRENT => Ok(()),
        kind => require(kind == LocationType::HOST_NUMA && location.id >= 0),
    }
}

fn note(address: DevicePtr, len: usize, remark: Remark) -> Result {
    session()?
        .registry
        .write()
        .advice
        .note(address, len, remark)
}

fn require_stream(stream: Stream) -> Result {
    session()?.registry.read().stream_context(stream).map(drop)
}

pub fn cuMemAdvise(address: DevicePtr, len: usize, advice: MemAdvice, device: Device) -> Result {
    cuMemAdvise_v2(address, len, advice, Location::of_ordinal(device))
}

pub fn cuMemAdvise_v2(
    address: DevicePtr,
    len: usize,
    advice: MemAdvice,
    location: Location,
) -> Result {
    note(
        address,
        len,
        Remark::advice(advice, location, require_location)?,
    )
}

pub fn cuMemPrefetchAsync(
    address: DevicePtr,
    len: usize,
    device: Device,
    stream: Stream,
) -> Result {
    cuMemPrefetchAsync_v2(address, len, Location::of_ordinal(device), 0, stream)
}

pub fn cuMemPrefetchAsync_v2(
    address: DevicePtr,
    len: usize,
    location: Location,
    flags: u32,
    stream: Stream,
) -> Result {
    require_stream(stream).and(require(flags == 0))?;
    require_location(location)?;
    note(address, len, Remark::Prefetched(location))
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
    let hints = session()?.registry.read().advice.common(address, len)?;
    let values = hints.answer(attribute, data_len)?;
    // SAFETY: passed on to the caller.
    let places = given(unsafe { out_slice(data.cast::<i32>(), values.len()) }?)?;
    (places.iter().zip(values)).for_each(|(place, value)| place.set(value));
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
