//! The runtime's many forms of copy, as the driver's one general form.

use margay_abi::*;
use margay_cudart_abi::codes::{INVALID_MEMCPY_DIRECTION, INVALID_PITCH_VALUE};
use margay_cudart_abi::*;

use crate::{cu, log, registry};

/// When a copy or memset runs.
#[derive(Clone, Copy)]
pub enum Order {
    /// As the plain calls do, on this default stream.
    Plain(Stream),
    /// As the `Async` calls do, on this stream.
    Async(Stream),
}

/// One side of a copy, before the direction says what memory it is in. `x` is in bytes.
#[derive(Clone, Copy)]
pub struct Side(Operand);

impl Side {
    /// Rows of linear memory.
    pub fn rows(address: DevicePtr, pitch: usize) -> Self {
        let linear = PitchedPtr {
            address,
            pitch,
            width: pitch,
            height: 0,
        };
        Self(Operand {
            linear,
            ..Operand::default()
        })
    }

    /// An array, from `x` bytes along row `y`.
    pub fn array(array: Array, x: usize, y: usize) -> Result<Self> {
        if array.is_null() {
            return Err(Status::INVALID_HANDLE);
        }
        let position = Position { x, y, z: 0 };
        Ok(Self(Operand {
            array,
            position,
            ..Operand::default()
        }))
    }

    fn to_driver(self, memory: MemoryType, extent: Extent) -> Result<CopySide> {
        let Operand {
            array,
            position: Position { x, y, z },
            linear,
        } = self.0;
        let mut side = CopySide {
            x,
            y,
            z,
            memory,
            ..CopySide::default()
        };
        if !array.is_null() {
            return match memory {
                MemoryType::HOST => Err(INVALID_MEMCPY_DIRECTION),
                _ => Ok(CopySide {
                    memory: MemoryType::ARRAY,
                    array,
                    ..side
                }),
            };
        }
        match memory {
            MemoryType::HOST => side.host = HostPtr::at(linear.address),
            _ => side.device = linear.address,
        }
        // The driver checks the pitch and the height even where they lead to no other byte.
        let one_slice = z == 0 && extent.depth <= 1;
        let one_row = one_slice && y == 0 && extent.height <= 1;
        side.pitch = if one_row {
            linear.pitch.max(x.saturating_add(extent.width))
        } else {
            linear.pitch
        };
        side.height = if one_slice {
            linear.height.max(y.saturating_add(extent.height))
        } else {
            linear.height
        };
        if side.pitch < extent.width {
            return Err(INVALID_PITCH_VALUE);
        }
        Ok(side)
    }
}

/// The copy of a box whose width is in bytes.
pub fn describe(
    destination: Side,
    source: Side,
    extent: Extent,
    kind: CopyKind,
) -> Result<Memcpy3D> {
    let [to, from] = kind.memories()?;
    Ok(Memcpy3D {
        source: source.to_driver(from, extent)?,
        destination: destination.to_driver(to, extent)?,
        width: extent.width,
        height: extent.height,
        depth: extent.depth,
    })
}

/// Whether a copy moves nothing.
pub fn is_empty(copy: &Memcpy3D) -> bool {
    copy.width == 0 || copy.height == 0 || copy.depth == 0
}

/// Performs a copy.
pub fn run(copy: &Memcpy3D, order: Order) -> Result {
    match order {
        _ if is_empty(copy) => Ok(()),
        Order::Plain(default_stream) => cu::cuMemcpy3D_v2(Some(copy), default_stream),
        Order::Async(stream) => cu::cuMemcpy3DAsync_v2(Some(copy), stream),
    }
}

/// A copy of contiguous bytes.
#[derive(Clone, Copy)]
pub struct Linear {
    pub destination: DevicePtr,
    pub source: DevicePtr,
    pub len: usize,
    pub kind: CopyKind,
}

impl Linear {
    /// A copy into a variable.
    pub fn to_symbol(
        symbol: HostPtr,
        source: DevicePtr,
        len: usize,
        offset: usize,
        kind: CopyKind,
    ) -> Result<Self> {
        let destination = within_symbol(symbol, offset, len, kind.memories()?[0])?;
        Ok(Self {
            destination,
            source,
            len,
            kind,
        })
    }

    /// A copy out of a variable.
    pub fn from_symbol(
        destination: DevicePtr,
        symbol: HostPtr,
        len: usize,
        offset: usize,
        kind: CopyKind,
    ) -> Result<Self> {
        let source = within_symbol(symbol, offset, len, kind.memories()?[1])?;
        Ok(Self {
            destination,
            source,
            len,
            kind,
        })
    }

    /// The copy in the general form, for a graph's node.
    pub fn describe(self) -> Result<Memcpy3D> {
        let extent = Extent {
            width: self.len,
            height: 1,
            depth: 1,
        };
        let [destination, source] =
            [self.destination, self.source].map(|at| Side::rows(at, self.len));
        describe(destination, source, extent, self.kind)
    }

    /// Performs the copy.
    pub fn run(self, order: Order) -> Result {
        use Order::{Async, Plain};
        let Self {
            destination: to,
            source: from,
            len,
            kind,
        } = self;
        kind.memories()?;
        match (kind, order) {
            _ if len == 0 => Ok(()),
            _ if to == 0 || from == 0 => Err(Status::INVALID_VALUE),
            (CopyKind::HostToDevice, Plain(on)) => {
                cu::cuMemcpyHtoD_v2(to, HostPtr::at(from), len, on)
            }
            (CopyKind::HostToDevice, Async(on)) => {
                cu::cuMemcpyHtoDAsync_v2(to, HostPtr::at(from), len, on)
            }
            (CopyKind::DeviceToHost, Plain(on)) => {
                cu::cuMemcpyDtoH_v2(HostPtr::at(to), from, len, on)
            }
            (CopyKind::DeviceToHost, Async(on)) => {
                cu::cuMemcpyDtoHAsync_v2(HostPtr::at(to), from, len, on)
            }
            (CopyKind::DeviceToDevice, Plain(on)) => cu::cuMemcpyDtoD_v2(to, from, len, on),
            (CopyKind::DeviceToDevice, Async(on)) => cu::cuMemcpyDtoDAsync_v2(to, from, len, on),
            (_, Plain(on)) => cu::cuMemcpy(to, from, len, on),
            (_, Async(on)) => cu::cuMemcpyAsync(to, from, len, on),
        }
    }
}

/// The address of `len` bytes at an offset in a variable, which the direction puts in `memory`.
fn within_symbol(
    symbol: HostPtr,
    offset: usize,
    len: usize,
    memory: MemoryType,
) -> Result<DevicePtr> {
    let variable = registry::variable(symbol)?;
    if offset.checked_add(len).is_none_or(|end| end > variable.len) {
        return Err(Status::INVALID_VALUE);
    }
    if memory == MemoryType::HOST {
        return Err(INVALID_MEMCPY_DIRECTION);
    }
    Ok(variable.address + offset as u64)
}

/// An array's shape, and the format of its elements.
pub fn array_info(array: Array) -> Result<(Array3DDescriptor, ChannelFormat)> {
    let shape = cu::get(|shape| cu::cuArray3DGetDescriptor_v2(shape, array))?;
    Ok((
        shape,
        ChannelFormat::from_driver(shape.format, shape.channels)?,
    ))
}

/// The bytes in one unit of a 3D copy's width: the arrays' element, or one if there is no array.
fn unit_len(arrays: [Array; 2]) -> Result<usize> {
    let mut unit = None;
    for array in arrays.into_iter().filter(|array| !array.is_null()) {
        let len = element_len(array_info(array)?.1)?;
        if unit.replace(len).is_some_and(|other| other != len) {
            return Err(Status::INVALID_VALUE);
        }
    }
    Ok(unit.unwrap_or(1))
}

/// A 3D copy in the driver's form.
pub fn to_driver(copy: &Copy3D) -> Result<Memcpy3D> {
    let unit = unit_len([copy.source.array, copy.destination.array])?;
    let in_bytes = |count: usize| count.checked_mul(unit).ok_or(Status::INVALID_VALUE);
    let extent = Extent {
        width: in_bytes(copy.extent.width)?,
        ..copy.extent
    };
    let is_empty = extent.width == 0 || extent.height == 0 || extent.depth == 0;
    let side = |mut operand: Operand| {
        if !is_empty && operand.array.is_null() == (operand.linear.address == 0) {
            return Err(Status::INVALID_VALUE);
        }
        if !operand.array.is_null() {
            operand.position.x = in_bytes(operand.position.x)?;
        }
        Ok(Side(operand))
    };
    describe(
        side(copy.destination)?,
        side(copy.source)?,
        extent,
        copy.kind,
    )
}

/// The driver's copy in the runtime's form.
pub fn from_driver(copy: &Memcpy3D) -> Result<Copy3D> {
    let array = |side: &CopySide| match side.memory {
        MemoryType::ARRAY => side.array,
        _ => Array::NULL,
    };
    let unit = unit_len([array(&copy.source), array(&copy.destination)])?;
    let operand = |side: &CopySide| {
        let &CopySide {
            x,
            y,
            z,
            pitch,
            height,
            ..
        } = side;
        let address = match side.memory {
            MemoryType::ARRAY => {
                return Operand {
                    array: side.array,
                    position: Position { x: x / unit, y, z },
                    linear: PitchedPtr::default(),
                };
            }
            MemoryType::HOST => side.host.address(),
            _ => side.device,
        };
        let linear = PitchedPtr {
            address,
            pitch,
            width: pitch,
            height,
        };
        Operand {
            array: Array::NULL,
            position: Position { x, y, z },
            linear,
        }
    };
    let kind = match (copy.source.memory, copy.destination.memory) {
        (MemoryType::UNIFIED, _) | (_, MemoryType::UNIFIED) => CopyKind::Default,
        (MemoryType::HOST, MemoryType::HOST) => CopyKind::HostToHost,
        (MemoryType::HOST, _) => CopyKind::HostToDevice,
        (_, MemoryType::HOST) => CopyKind::DeviceToHost,
        _ => CopyKind::DeviceToDevice,
    };
    Ok(Copy3D {
        source: operand(&copy.source),
        destination: operand(&copy.destination),
        extent: Extent {
            width: copy.width / unit,
            height: copy.height,
            depth: copy.depth,
        },
        kind,
        padding: 0,
    })
}

fn element_len(channels: ChannelFormat) -> Result<usize> {
    channels.element_len().ok_or_else(|| {
        let what = "a copy that counts the elements of a planar or compressed array";
        log::unsupported(what, "they have no size; use cudaMemcpy2DToArray")
    })
}

/// A run of bytes in linear memory, or in an array, where it wraps from row to row.
#[derive(Clone, Copy)]
pub enum Run {
    Linear(DevicePtr),
    Array {
        array: Array,
        start: usize,
        row_len: usize,
    },
}

impl Run {
    /// The `len` bytes of an array that start `x` bytes along row `y`.
    pub fn in_array(array: Array, x: usize, y: usize, len: usize) -> Result<Self> {
        let (shape, channels) = array_info(array)?;
        let row_len = shape.width * element_len(channels)?;
        let height = shape.height.max(1);
        if x >= row_len || y >= height || len > (height - y) * row_len - x {
            return Err(Status::INVALID_VALUE);
        }
        Ok(Self::Array {
            array,
            start: y * row_len + x,
            row_len,
        })
    }

    /// The length of a row, and how much of one is left after `done` bytes.
    fn row(self, done: usize) -> Option<(usize, usize)> {
        match self {
            Self::Linear(_) => None,
            Self::Array { start, row_len, .. } => {
                Some((row_len, row_len - (start + done) % row_len))
            }
        }
    }

    fn side(self, done: usize, width: usize) -> Result<Side> {
        match self {
            Self::Linear(address) => Ok(Side::rows(address.wrapping_add(done as u64), width)),
            Self::Array {
                array,
                start,
                row_len,
            } => Side::array(array, (start + done) % row_len, (start + done) / row_len),
        }
    }
}

/// Copies one run to another, as many whole rows at a time as both allow.
pub fn run_wrapping(
    destination: Run,
    source: Run,
    len: usize,
    kind: CopyKind,
    order: Order,
) -> Result {
    let mut done = 0;
    while done < len {
        let rows = || {
            [destination, source]
                .into_iter()
                .filter_map(|run| run.row(done))
        };
        let width = rows().map(|(_, left)| left).fold(len - done, usize::min);
        let whole_rows = rows().all(|(row_len, _)| row_len == width);
        let height = if whole_rows { (len - done) / width } else { 1 };
        let extent = Extent {
            width,
            height,
            depth: 1,
        };
        run(
            &describe(
                destination.side(done, width)?,
                source.side(done, width)?,
                extent,
                kind,
            )?,
            order,
        )?;
        done += width * height;
    }
    Ok(())
}
