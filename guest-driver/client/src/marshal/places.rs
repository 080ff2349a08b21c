//! Structures that name a device or an address, and so have a say in where their call goes.

use std::mem::offset_of;

use margay_abi::*;
use margay_wire::codec::{Reader, Writer};
use margay_wire::messages::Launch;

use super::{Argument, Outcome, Results};
use crate::call::Request;
use crate::session::session;

/// A location as its site numbers devices.
pub fn at_site(mut location: Location, request: &mut Request) -> Result<Location> {
    if location.kind == LocationType::DEVICE {
        location.id = request.ordinal(location.id)?;
    }
    Ok(location)
}

/// A location that a site has returned, as the program numbers devices.
pub fn for_program(mut location: Location, results: &Results<'_>) -> Result<Location> {
    if location.kind == LocationType::DEVICE {
        location.id = session()?.channels.ordinal(results.site, location.id);
    }
    Ok(location)
}

impl Argument for Location {
    fn encode(&self, request: &mut Request) -> Result {
        at_site(*self, request).map(|location| request.bytes.put(location))
    }
}

macro_rules! located {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            fn encode(&self, request: &mut Request) -> Result {
                let location = at_site(self.location, request)?;
                request.bytes.put(Self { location, ..*self });
                Ok(())
            }
        }
    )*};
}

located!(AccessDesc, AllocationProperties, PoolProperties);

impl Outcome for AllocationProperties {
    fn decode(results: &mut Results<'_>) -> Result<Self> {
        let properties: Self = results.take(Reader::get)?;
        Ok(Self {
            location: for_program(properties.location, results)?,
            ..properties
        })
    }
}

macro_rules! returned {
    ($($type:ty),*) => {$(
        impl Outcome for $type {
            fn decode(results: &mut Results<'_>) -> Result<Self> {
                results.take(Reader::get)
            }
        }
    )*};
}

returned!(MemsetNodeParams, ResourceDesc);

impl Argument for Launch {
    #[inline]
    fn encode(&self, request: &mut Request) -> Result {
        request.note_handle(self.function.0, offset_of!(Self, function));
        request.bytes.put(*self);
        Ok(())
    }
}

impl Argument for MemOp {
    fn encode(&self, request: &mut Request) -> Result {
        request.bytes.put(*self);
        request.note_address(self.address)
    }
}

impl Argument for MemsetNodeParams {
    fn encode(&self, request: &mut Request) -> Result {
        request.bytes.put(*self);
        request.note_address(self.destination)
    }
}

impl Argument for ResourceDesc {
    fn encode(&self, request: &mut Request) -> Result {
        request.bytes.put(*self);
        // A texture belongs to the current context, wherever its memory is.
        if matches!(self.kind, ResourceType::LINEAR | ResourceType::PITCH2D) {
            let address: DevicePtr = self.resource.member();
            request.note_words(session()?, &address.to_le_bytes());
        }
        Ok(())
    }
}
