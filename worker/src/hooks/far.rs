//! One end of a copy whose other end is far memory, or a GPU of another node.

use std::cell::Cell;

use margay_abi::*;
use margay_wire::codec::Message;
use margay_wire::far::{CHUNK_LEN, Denial, MAX_ERRAND_LEN, Outcome};
use margay_wire::messages::Bytes;

use super::copies::refuse_capture;
use crate::frame::Frame;
use crate::remote::{Carrier, Way};

fn carrier(frame: &Frame<'_>) -> Result<&'static Carrier> {
    let ferry = frame.client.ferry.get();
    ferry.ok_or(Status::INVALID_VALUE)?.carrier()
}

/// The ferry's peers are to its rings what the client is to a gateway's.
fn journey(outward: u32, place: u64, len: usize) -> Result<(Way, u64, usize)> {
    place.checked_add(len as u64).ok_or(Status::INVALID_VALUE)?;
    Ok(match outward {
        0 => (Way::FromClient, place, len),
        _ => (Way::ToClient, place, len),
    })
}

pub fn margayErrand(frame: &mut Frame<'_>, errand: &[u8], len: usize, reply: &mut Bytes) -> Result {
    if !(1..=MAX_ERRAND_LEN).contains(&len) {
        return Err(Status::INVALID_VALUE);
    }
    let deny = |reason: &str| Outcome(Err(Denial::unsupported(reason))).to_bytes();
    reply.0 = match frame.client.ferry.get() {
        Some(ferry) => (ferry.ask(frame.client, errand))
            .unwrap_or_else(|error| deny(&format!("the worker's ferry has failed: {error}"))),
        None => deny("Margay on the program's host is too old: upgrade it"),
    };
    Ok(())
}

pub fn margayShip(
    frame: &mut Frame<'_>,
    device: DevicePtr,
    place: u64,
    len: usize,
    outward: u32,
    stream: Stream,
) -> Result {
    refuse_capture(frame, stream, 0)?;
    let driver = frame.driver();
    frame.client.account.count_copy(driver, len);
    let step = |offset, buffer, len| {
        let device = device.wrapping_add(offset as u64);
        // SAFETY: the buffer holds `len` bytes, and the driver checks the other side.
        unsafe {
            match outward {
                0 => driver.cuMemcpyHtoDAsync_v2(device, buffer, len, stream),
                _ => driver.cuMemcpyDtoHAsync_v2(buffer, device, len, stream),
            }
        }
    };
    carrier(frame)?.carry(frame, stream, journey(outward, place, len)?, step)
}

/// Ships a box that fits one chunk, packed. Only the device's side of `copy` counts.
///
/// If the driver refuses the box, that is the `verdict`: an outward chunk is then never sent, and an
/// inward one is still taken, so that neither end is left waiting.
pub fn margayShipBox(
    frame: &mut Frame<'_>,
    copy: &Memcpy3D,
    place: u64,
    outward: u32,
    stream: Stream,
    verdict: &mut u32,
) -> Result {
    refuse_capture(frame, stream, 0)?;
    let len = (copy.width.saturating_mul(copy.height)).saturating_mul(copy.depth);
    let sides = [copy.source, copy.destination];
    if !(1..=CHUNK_LEN).contains(&len) || sides.iter().any(|side| side.memory == MemoryType::HOST) {
        return Err(Status::INVALID_VALUE);
    }
    let (driver, refusal) = (frame.driver(), Cell::new(None));
    frame.client.account.count_copy(driver, len);
    let step = |_, buffer, _| {
        let mut copy = *copy;
        *(match outward {
            0 => &mut copy.source,
            _ => &mut copy.destination,
        }) = CopySide {
            memory: MemoryType::HOST,
            host: buffer,
            pitch: copy.width,
            height: copy.height,
            ..CopySide::default()
        };
        // SAFETY: the buffer holds the packed box, and the driver checks the other side.
        unsafe { driver.cuMemcpy3DAsync_v2(&copy, stream) }
            .inspect_err(|&status| refusal.set(Some(status)))
    };
    let outcome = carrier(frame)?.carry(frame, stream, journey(outward, place, len)?, step);
    let Some(Status(refusal)) = refusal.get() else {
        return outcome;
    };
    *verdict = refusal;
    Ok(())
}

pub fn margaySettleShipments(frame: &mut Frame<'_>, place: u64, len: usize) -> Result {
    carrier(frame)?.settle(frame.driver(), &(place..place.saturating_add(len as u64)))
}

/// Only a steward serves this.
pub fn margayFarMove(_: &mut Frame<'_>, _: u64, _: u64, _: usize, _: u32) -> Result {
    Err(Status::INVALID_VALUE)
}
