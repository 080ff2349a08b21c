//! Copies, all of which are described as three-dimensional.

use std::ptr;
use std::sync::Arc;

use margay_abi::{Access, CopySide, DevicePtr, HostPtr, Memcpy3D, MemoryType, Result, Status};

use crate::check::{given, valid};
use crate::device::MAX_PITCH;
use crate::memory::array;
use crate::memory::mapping::Mapping;
use crate::memory::space::{Place, Residence, Span};

/// Width in bytes, height and depth.
type Extent = [usize; 3];

/// Where the rows of one side lie.
#[derive(Clone)]
struct Rows {
    first: DevicePtr,
    pitch: usize,
    slice_pitch: usize,
    span: Span,
}

impl Rows {
    fn new(side: &CopySide, extent: Extent, wanted: Access) -> Result<Self> {
        valid(side.level == 0)?;
        match side.memory {
            MemoryType::HOST => Self::linear(side, side.host.address(), extent, wanted, Span::any),
            MemoryType::UNIFIED => Self::linear(side, side.device, extent, wanted, Span::any),
            MemoryType::DEVICE => Self::linear(side, side.device, extent, wanted, Span::known),
            MemoryType::ARRAY => Self::array(side, extent),
            _ => Err(Status::INVALID_VALUE),
        }
    }

    fn linear(
        side: &CopySide,
        base: DevicePtr,
        [width, height, depth]: Extent,
        wanted: Access,
        check: fn(DevicePtr, usize, Access) -> Result<Span>,
    ) -> Result<Self> {
        let uses_slices = depth > 1 || side.z > 0;
        if uses_slices || height > 1 || side.y > 0 {
            valid(fits(side.x, width, side.pitch) && side.pitch <= MAX_PITCH as usize)?;
        } else {
            valid(side.pitch == 0 || width <= side.pitch)?;
        }
        valid(!uses_slices || fits(side.y, height, side.height))?;
        let pitch = side.pitch;
        let slice_pitch = if uses_slices {
            given(pitch.checked_mul(side.height))?
        } else {
            0
        };
        let offset = |x: usize, y: usize, z: usize| {
            x.checked_add(y.checked_mul(pitch)?)?
                .checked_add(z.checked_mul(slice_pitch)?)
        };
        valid(base != 0)?;
        let first = given(base.checked_add(given(offset(side.x, side.y, side.z))? as u64))?;
        let span = check(first, given(offset(width, height - 1, depth - 1))?, wanted)?;
        Ok(Self {
            first,
            pitch,
            slice_pitch,
            span,
        })
    }

    fn array(side: &CopySide, [width, height, depth]: Extent) -> Result<Self> {
        let array = array::get(side.array)?;
        let [pitch, rows, slices] = array.extent();
        valid(
            fits(side.x, width, pitch) && fits(side.y, height, rows) && fits(side.z, depth, slices),
        )?;
        let element = array.element.bytes();
        valid(side.x.is_multiple_of(element) && width.is_multiple_of(element))?;
        let first = array.image.address + (side.x + (side.y + side.z * rows) * pitch) as u64;
        Ok(Self {
            first,
            pitch,
            slice_pitch: pitch * rows,
            span: Span::private(array),
        })
    }

    fn row(&self, y: usize, z: usize) -> *mut u8 {
        HostPtr::at(self.first + (y * self.pitch + z * self.slice_pitch) as u64).cast()
    }
}

fn fits(offset: usize, len: usize, limit: usize) -> bool {
    offset.checked_add(len).is_some_and(|end| end <= limit)
}

/// A checked copy of at least one byte.
pub struct Transfer {
    /// The copy as the program described it.
    pub description: Memcpy3D,
    source: Rows,
    destination: Rows,
}

impl Transfer {
    /// Checks a description. A copy of nothing is `None`.
    pub fn new(description: &Memcpy3D) -> Result<Option<Self>> {
        let extent = [description.width, description.height, description.depth];
        if extent.contains(&0) {
            return Ok(None);
        }
        Ok(Some(Self {
            description: *description,
            source: Rows::new(&description.source, extent, Access::READ)?,
            destination: Rows::new(&description.destination, extent, Access::READWRITE)?,
        }))
    }

    /// Where the source and the destination live, exactly.
    pub fn places(&self) -> [Place; 2] {
        [self.source.span.place, self.destination.span.place]
    }

    /// Where the source and the destination live.
    pub fn residences(&self) -> [Residence; 2] {
        self.places().map(|place| place.residence)
    }

    /// Whether the program has asked that plain copies of either side always wait.
    pub fn sync_memops(&self) -> bool {
        self.source.span.sync_memops || self.destination.span.sync_memops
    }

    /// The number of bytes that it moves.
    pub fn len(&self) -> usize {
        self.description.width * self.description.height * self.description.depth
    }

    /// Reads the source now, and returns the copy that delivers those bytes.
    pub fn staged(&self) -> Result<Self> {
        let Memcpy3D { width, height, .. } = self.description;
        let buffer = Mapping::zeroed(self.len(), None)?;
        let source = Rows {
            first: buffer.start(),
            pitch: width,
            slice_pitch: width * height,
            span: Span::private(Arc::new(buffer)),
        };
        self.copy_rows(&self.source, &source);
        Ok(Self {
            description: self.description,
            source,
            destination: self.destination.clone(),
        })
    }

    /// Moves the bytes.
    pub fn run(&self) {
        self.copy_rows(&self.source, &self.destination);
    }

    fn copy_rows(&self, from: &Rows, to: &Rows) {
        let Memcpy3D {
            mut width,
            mut height,
            depth,
            ..
        } = self.description;
        if from.pitch == width && to.pitch == width {
            (width, height) = (width * height, 1);
        }
        for z in 0..depth {
            for y in 0..height {
                // SAFETY: each row lies in a span that was checked for this extent and is held,
                // or in pageable memory that the C caller vouches for. The rows may overlap.
                unsafe { ptr::copy(from.row(y, z), to.row(y, z), width) };
            }
        }
    }
}
