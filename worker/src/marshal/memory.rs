//! Copies, resources, allocations' properties and IPC handles.

use margay_abi::*;
use margay_wire::codec::Writer;
use margay_wire::handles::Owners;
use margay_wire::messages::LinearCopy;

use super::{Argument, Outcome};
use crate::frame::{Failure, Frame};
use crate::output;

impl Argument for LinearCopy {
    #[inline]
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let copy: Self = frame.arguments.get()?;
        let [to, from] = copy.peers.map(|peer| frame.objects().handle(peer));
        Ok(Self {
            peers: [to?, from?],
            ..copy
        })
    }
}

impl Argument for Memcpy3D {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let copy = frame.arguments.get()?;
        Ok(check_copy(frame, copy)?)
    }
}

pub(super) fn check_copy(frame: &Frame<'_>, copy: Memcpy3D) -> Result<Memcpy3D> {
    let check_side = |side: CopySide| {
        let mut checked = CopySide {
            host: HostPtr::NULL,
            device: 0,
            array: Array::NULL,
            ..side
        };
        checked.context = frame.objects().handle(side.context)?;
        match side.memory {
            MemoryType::DEVICE => checked.device = side.device,
            MemoryType::ARRAY => checked.array = frame.objects().handle(side.array)?,
            MemoryType::HOST => {
                // A driver may read a pitch or height of zero as "packed", and reach further.
                let (pitch, height) = (side.pitch.max(copy.width), side.height.max(copy.height));
                let side = CopySide {
                    pitch,
                    height,
                    ..side
                };
                let reach = copy.reach(&side).ok_or(Status::INVALID_VALUE)?;
                checked.host = frame.client.memory.pointer(side.host.address(), reach)?;
            }
            // With `UNIFIED`, the driver would take any address that it does not know for this process's.
            _ => return Err(Status::INVALID_VALUE),
        }
        Ok(checked)
    };
    Ok(Memcpy3D {
        source: check_side(copy.source)?,
        destination: check_side(copy.destination)?,
        ..copy
    })
}

impl Outcome for Memcpy3D {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
        let reveal = |side: CopySide| {
            let array = if side.memory == MemoryType::ARRAY {
                side.array
            } else {
                Array::NULL
            };
            CopySide {
                array: frame.objects().reveal(array, owners),
                context: Context::NULL,
                ..side
            }
        };
        let copy = Self {
            source: reveal(self.source),
            destination: reveal(self.destination),
            ..*self
        };
        frame.results.put(copy);
        Ok(())
    }
}

impl Argument for ResourceDesc {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let mut desc: Self = frame.arguments.get()?;
        match desc.kind {
            ResourceType::ARRAY => {
                desc.resource = Union::new(frame.objects().handle::<Array>(desc.resource.member())?)
            }
            ResourceType::MIPMAPPED_ARRAY => {
                desc.resource = Union::new(
                    frame
                        .objects()
                        .handle::<MipmappedArray>(desc.resource.member())?,
                )
            }
            ResourceType::LINEAR | ResourceType::PITCH2D => {}
            _ => return Err(Status::INVALID_VALUE.into()),
        }
        Ok(desc)
    }
}

impl Outcome for ResourceDesc {
    fn encode(&self, frame: &mut Frame<'_>, owners: Owners) -> Result {
        let resource = match self.kind {
            ResourceType::ARRAY => Union::new(
                frame
                    .objects()
                    .reveal::<Array>(self.resource.member(), owners),
            ),
            ResourceType::MIPMAPPED_ARRAY => Union::new(
                frame
                    .objects()
                    .reveal::<MipmappedArray>(self.resource.member(), owners),
            ),
            _ => self.resource,
        };
        frame.results.put(Self { resource, ..*self });
        Ok(())
    }
}

impl Argument for MemOp {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let operation: Self = frame.arguments.get()?;
        // One that is newer than this worker might hold a pointer.
        operation.operation.name().ok_or(Status::INVALID_VALUE)?;
        Ok(Self {
            alias: 0,
            ..operation
        })
    }
}

impl Argument for AllocationProperties {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let properties: Self = frame.arguments.get()?;
        forbid(properties.win32_metadata)?;
        require_device_memory(&properties.location, properties.kind)?;
        Ok(properties)
    }
}

impl Outcome for AllocationProperties {
    fn encode(&self, frame: &mut Frame<'_>, _: Owners) -> Result {
        frame.results.put(Self {
            win32_metadata: HostPtr::NULL,
            ..*self
        });
        Ok(())
    }
}

impl Argument for PoolProperties {
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let properties: Self = frame.arguments.get()?;
        forbid(properties.win32_security)?;
        require_device_memory(&properties.location, properties.kind)?;
        Ok(properties)
    }
}

/// Refuses a pointer that only Windows has a use for.
pub(super) fn forbid(pointer: HostPtr) -> Result {
    pointer.is_null().then_some(()).ok_or(Status::INVALID_VALUE)
}

/// Refuses memory that the program would expect its own CPU to reach, and only this process's can.
pub fn require_device_memory(location: &Location, kind: AllocationType) -> Result {
    let is_host = matches!(
        location.kind,
        LocationType::HOST | LocationType::HOST_NUMA | LocationType::HOST_NUMA_CURRENT
    );
    if is_host || kind == AllocationType::MANAGED {
        output::tell(
            "pools and physical allocations of host or managed memory are not supported: use cuMemHostAlloc or cuMemAllocManaged",
        );
        return Err(Status::NOT_SUPPORTED);
    }
    Ok(())
}

macro_rules! exchanged {
    ($($type:ident),*) => {$(
        impl Argument for $type {
            fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
                let token = frame.arguments.get()?;
                Ok(Self { bytes: frame.client.exchange.look_up(stringify!($type), &token)? })
            }
        }

        impl Outcome for $type {
            fn encode(&self, frame: &mut Frame<'_>, _: Owners) -> Result {
                frame.results.put(frame.client.exchange.publish(stringify!($type), self.bytes)?);
                Ok(())
            }
        }
    )*};
}

exchanged!(IpcMemHandle, IpcEventHandle, PoolPointerHandle);

/// NVIDIA's driver does not notice if a memset's rows go past the last address, and never returns.
pub(super) fn require_rows(start: DevicePtr, pitch: usize, height: usize) -> Result {
    let rows = pitch.checked_mul(height.saturating_sub(1));
    let last = rows.and_then(|rows| start.checked_add(rows as u64));
    last.map(drop).ok_or(Status::INVALID_VALUE)
}

impl Argument for MemsetNodeParams {
    #[inline]
    fn decode(frame: &mut Frame<'_>) -> Result<Self, Failure> {
        let fill: Self = frame.arguments.get()?;
        require_rows(fill.destination, fill.pitch, fill.height)?;
        Ok(fill)
    }
}

impl Outcome for MemsetNodeParams {
    fn encode(&self, frame: &mut Frame<'_>, _: Owners) -> Result {
        frame.results.put(*self);
        Ok(())
    }
}
