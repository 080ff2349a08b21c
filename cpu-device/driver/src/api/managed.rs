//! Managed memory. The host and the devices share it where it lies, so nothing ever migrates.

use std::ops::Range;

use margay_abi::advice::Remark;
use margay_abi::flags::attach;
use margay_abi::*;
use parking_lot::Mutex;

use super::memory::allocate;
use crate::check::{given, valid};
use crate::memory::hints::PageHints;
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
    action: impl FnOnce(&mut PageHints, Range<DevicePtr>) -> T,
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

fn note(address: DevicePtr, len: usize, remark: Remark) -> Result {
    with_hints(address, len, |hints, pages| hints.note(pages, remark))
}

fn check_location(location: Location) -> Result {
    if location.kind == LocationType::DEVICE {
        device::get(location.id)?;
    }
    device::at(location).map(drop)
}

pub fn cuMemAdvise(address: DevicePtr, len: usize, advice: MemAdvice, ordinal: Device) -> Result {
    cuMemAdvise_v2(address, len, advice, Location::of_ordinal(ordinal))
}

pub fn cuMemAdvise_v2(
    address: DevicePtr,
    len: usize,
    advice: MemAdvice,
    location: Location,
) -> Result {
    context::current()?;
    note(
        address,
        len,
        Remark::advice(advice, location, check_location)?,
    )
}

pub fn cuMemPrefetchAsync(
    address: DevicePtr,
    len: usize,
    ordinal: Device,
    stream: Stream,
) -> Result {
    cuMemPrefetchAsync_v2(address, len, Location::of_ordinal(ordinal), 0, stream)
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
    check_location(location)?;
    note(address, len, Remark::Prefetched(location))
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
    context::current()?;
    let hints = with_hints(address, len, |hints, pages| hints.common(pages))?;
    let values = hints.answer(attribute, data_len)?;
    let places = caller::results::<i32>(data, values.len())?;
    (places.iter().zip(values)).for_each(|(place, value)| place.set(value));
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
