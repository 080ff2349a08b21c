//! Filling `cudaDeviceProp` in, and comparing two of them.

use std::cell::Cell;

use margay_abi::{Device, Result, Status, Union};
use margay_cudart_abi::properties::{NAME_LEN, TOTAL_MEMORY, layout};

use crate::cu;

/// A device's properties, as a major version lays them out.
pub fn of<const WORDS: usize>(device: Device, major: u32) -> Result<Union<WORDS>> {
    let mut words = [0; WORDS];
    fill(bytemuck::cast_slice_mut(&mut words), device, major)?;
    Ok(Union(words))
}

fn fill(bytes: &mut [u8], device: Device, major: u32) -> Result {
    let name = Cell::from_mut(&mut bytes[..NAME_LEN]).as_slice_of_cells();
    cu::cuDeviceGetName(Some(name), NAME_LEN.try_into().unwrap_or_default(), device)?;
    let mut put =
        |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
    put(
        NAME_LEN,
        &cu::get(|uuid| cu::cuDeviceGetUuid_v2(uuid, device))?.bytes,
    );
    let memory = cu::get(|bytes| cu::cuDeviceTotalMem_v2(bytes, device))?;
    put(TOTAL_MEMORY, &memory.to_le_bytes());

    for (offset, field) in layout(major) {
        for (index, &attribute) in field.attributes.iter().enumerate() {
            let value = match cu::get(|value| cu::cuDeviceGetAttribute(value, attribute, device)) {
                // The attribute is newer than the driver.
                Err(Status::INVALID_VALUE) => 0,
                value => value?,
            };
            put(
                offset + index * field.width,
                &i64::from(value).to_le_bytes()[..field.width],
            );
        }
    }
    Ok(())
}

/// The first of the devices that meet the most of the wishes in `wanted`. Zero is no wish.
pub fn closest<const WORDS: usize>(wanted: &Union<WORDS>, major: u32) -> Result<Device> {
    let wanted: &[u8] = bytemuck::bytes_of(wanted);
    let mut best = None;
    for device in 0..cu::get(cu::cuDeviceGetCount)? {
        let met = wishes_met(
            wanted,
            bytemuck::bytes_of(&of::<WORDS>(device, major)?),
            major,
        );
        if best.is_none_or(|(most, _)| met > most) {
            best = Some((met, device));
        }
    }
    best.map(|(_, device)| device).ok_or(Status::NO_DEVICE)
}

fn wishes_met(wanted: &[u8], actual: &[u8], major: u32) -> usize {
    // Numbers are little-endian, so they compare from their last byte.
    let reaches = |offset: usize, width: usize| {
        let [wanted, actual] = [wanted, actual].map(|bytes| bytes[offset..][..width].iter().rev());
        actual.ge(wanted)
    };
    let [wanted_name, actual_name] =
        [wanted, actual].map(|bytes| bytes.split(|&byte| byte == 0).next());
    let numbers = layout(major).filter(|&(offset, field)| match field.name {
        // A later major version has all that an earlier one's minor versions brought.
        "minor" if wanted[offset - 4..offset] != actual[offset - 4..offset] => {
            reaches(offset - 4, 4)
        }
        _ => reaches(offset, field.width),
    });
    numbers.count()
        + usize::from(reaches(TOTAL_MEMORY, 8))
        + usize::from(wanted_name == actual_name)
}
