//! Arrays and mipmaps. Their elements lie packed in rows, outside the unified address space.

use std::sync::Arc;

use margay_abi::flags::array::{CUBEMAP, DEFERRED_MAPPING, KNOWN, LAYERED, SPARSE, TEXTURE_GATHER};
use margay_abi::{self as abi, Array3DDescriptor, ArrayFormat, Result, Status};
use margay_ptx_machine::texture::{Format, Image};

use super::mapping::Mapping;
use crate::check::{convert, given, known_flags, valid};
use crate::context::Context;
use crate::device::extent;
use crate::output;
use crate::registry::Registry;

/// Every array, the levels of mipmaps included.
pub static ARRAYS: Registry<abi::Array, Array> = Registry::new(Status::INVALID_HANDLE);
/// Every mipmap.
pub static MIPMAPS: Registry<abi::MipmappedArray, Mipmap> = Registry::new(Status::INVALID_HANDLE);

/// Every array of video planes. The planes themselves are in [`ARRAYS`].
pub static PLANAR: Registry<abi::Array, Planar> = Registry::new(Status::INVALID_HANDLE);

/// The array that a handle names, for a use that needs its elements.
pub fn get(handle: abi::Array) -> Result<Arc<Array>> {
    ARRAYS.get(handle).or_else(|_| {
        PLANAR.get(handle)?;
        Err(output::unsupported(
            "using a planar array whole",
            "only its planes have elements; see cuArrayGetPlane",
        ))
    })
}

/// The type of an image's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    /// The type of each channel.
    pub format: Format,
    /// The number of channels.
    pub channels: u32,
    /// Whether integers are always read as fractions.
    pub normalized: bool,
}

impl Element {
    /// Checks a format and a number of channels.
    pub fn new(format: ArrayFormat, channels: u32) -> Result<Self> {
        let normalized =
            (ArrayFormat::UNORM_INT8X1.0..=ArrayFormat::SNORM_INT16X4.0).contains(&format.0);
        let format = match format {
            ArrayFormat::UNSIGNED_INT8 => Format::U8,
            ArrayFormat::UNSIGNED_INT16 => Format::U16,
            ArrayFormat::UNSIGNED_INT32 => Format::U32,
            ArrayFormat::SIGNED_INT8 => Format::S8,
            ArrayFormat::SIGNED_INT16 => Format::S16,
            ArrayFormat::SIGNED_INT32 => Format::S32,
            ArrayFormat::HALF => Format::F16,
            ArrayFormat::FLOAT => Format::F32,
            // These come in threes, with one, two and four channels.
            _ if normalized => {
                let index = format.0 - ArrayFormat::UNORM_INT8X1.0;
                valid(channels == 1 << (index % 3))?;
                [Format::U8, Format::U16, Format::S8, Format::S16][index as usize / 3]
            }
            _ if format.name().is_some() => return Err(unsupported_format(format)),
            _ => return Err(Status::INVALID_VALUE),
        };
        valid(matches!(channels, 1 | 2 | 4))?;
        Ok(Self {
            format,
            channels,
            normalized,
        })
    }

    /// The size of one element.
    pub fn bytes(self) -> usize {
        (self.format.bytes() * self.channels) as usize
    }

    /// An image of such elements.
    pub fn image(
        self,
        address: u64,
        [width, height, depth]: [usize; 3],
        pitch: usize,
    ) -> Result<Image> {
        Ok(Image {
            address,
            format: self.format,
            channels: self.channels,
            width: convert(width)?,
            height: convert(height)?,
            depth: convert(depth)?,
            row_pitch: pitch as u64,
            slice_pitch: (pitch * height) as u64,
        })
    }
}

/// Refuses a format that is not implemented.
pub fn unsupported_format(format: impl std::fmt::Debug) -> Status {
    output::unsupported(
        &format!("the format {format:?}"),
        "only plain channels are implemented",
    )
}

/// An array.
pub struct Array {
    /// The id of its context.
    pub context: u64,
    /// Its shape, as the program gave it.
    pub shape: Array3DDescriptor,
    /// The type of its elements.
    pub element: Element,
    /// Where its elements lie.
    pub image: Image,
    /// Whether it is a level or a plane, and so ends only with the whole.
    pub is_part: bool,
    _memory: Mapping,
}

impl Array {
    /// Checks a shape, and allocates an array of it.
    pub fn new(context: &Context, shape: Array3DDescriptor) -> Result<Self> {
        let element = Element::new(shape.format, shape.channels)?;
        check_shape(&shape)?;
        let extent = [shape.width, shape.height.max(1), shape.depth.max(1)];
        let pitch = shape.width * element.bytes();
        let memory = Mapping::zeroed(pitch * extent[1] * extent[2], Some(context.device))?;
        let image = element.image(memory.start(), extent, pitch)?;
        Ok(Self {
            context: context.id,
            shape,
            element,
            image,
            is_part: false,
            _memory: memory,
        })
    }

    /// Its width in bytes, its height and its depth.
    pub fn extent(&self) -> [usize; 3] {
        let shape = &self.shape;
        [
            shape.width * self.element.bytes(),
            shape.height.max(1),
            shape.depth.max(1),
        ]
    }
}

fn check_shape(shape: &Array3DDescriptor) -> Result {
    let Array3DDescriptor {
        width,
        height,
        depth,
        flags,
        ..
    } = *shape;
    known_flags(flags, KNOWN)?;
    if flags & (SPARSE | DEFERRED_MAPPING) != 0 {
        return Err(output::unsupported(
            "an array without memory",
            "mapping one is not implemented",
        ));
    }
    let has = |flag| flags & flag != 0;
    let limits = if has(CUBEMAP) {
        valid(width == height && depth > 0 && depth % 6 == 0 && (has(LAYERED) || depth == 6))?;
        [extent::SIDE, extent::SIDE, extent::LAYERS]
    } else if has(LAYERED) {
        valid(depth > 0)?;
        [extent::SIDE, extent::SIDE, extent::LAYERS]
    } else if depth > 0 {
        valid(height > 0)?;
        [extent::SIDE_3D; 3]
    } else if has(TEXTURE_GATHER) {
        [extent::SIDE, extent::SIDE, 0]
    } else {
        [extent::WIDTH, extent::HEIGHT, 0]
    };
    valid(!has(TEXTURE_GATHER) || (height > 0 && depth == 0))?;
    let fits = [width, height, depth]
        .into_iter()
        .zip(limits)
        .all(|(side, limit)| side <= limit as usize);
    valid(width > 0 && fits)
}

/// The levels of a mipmap, or the planes of an array, with their handles.
pub struct Parts(pub Vec<(abi::Array, Arc<Array>)>);

impl Parts {
    fn new(context: &Context, shapes: impl IntoIterator<Item = Array3DDescriptor>) -> Result<Self> {
        let part = |shape| {
            Ok(Arc::new(Array {
                is_part: true,
                ..Array::new(context, shape)?
            }))
        };
        let arrays = shapes.into_iter().map(part).collect::<Result<Vec<_>>>()?;
        Ok(Self(
            arrays
                .into_iter()
                .map(|array| (ARRAYS.add(array.clone()), array))
                .collect(),
        ))
    }

    /// The handle of one part.
    pub fn handle(&self, index: u32) -> Result<abi::Array> {
        Ok(given(self.0.get(index as usize))?.0)
    }

    /// Ends their handles.
    pub fn destroy(&self) -> Result {
        self.0
            .iter()
            .try_for_each(|&(part, _)| ARRAYS.remove(part).map(drop))
    }
}

/// A video frame: a plane of brightness, and one of pairs of colour differences at half the width.
pub struct Planar {
    /// The id of its context.
    pub context: u64,
    /// Its shape, as the program gave it.
    pub shape: Array3DDescriptor,
    /// Its two planes.
    pub planes: Parts,
}

impl Planar {
    /// Checks a shape and allocates its planes, unless its format has none.
    pub fn new(context: &Context, shape: Array3DDescriptor) -> Result<Option<Self>> {
        let (format, rows_per_colour) = match shape.format {
            ArrayFormat::NV12 => (ArrayFormat::UNSIGNED_INT8, 2),
            ArrayFormat::NV16 => (ArrayFormat::UNSIGNED_INT8, 1),
            ArrayFormat::P010 | ArrayFormat::P016 => (ArrayFormat::UNSIGNED_INT16, 2),
            ArrayFormat::P210 | ArrayFormat::P216 => (ArrayFormat::UNSIGNED_INT16, 1),
            _ => return Ok(None),
        };
        valid(shape.channels == 3 && shape.height > 0 && shape.depth == 0)?;
        valid(shape.width.is_multiple_of(2) && shape.height.is_multiple_of(rows_per_colour))?;
        let brightness = Array3DDescriptor {
            format,
            channels: 1,
            ..shape
        };
        let (width, height) = (shape.width / 2, shape.height / rows_per_colour);
        let colour = Array3DDescriptor {
            width,
            height,
            channels: 2,
            ..brightness
        };
        Ok(Some(Self {
            context: context.id,
            shape,
            planes: Parts::new(context, [brightness, colour])?,
        }))
    }
}

/// A series of arrays, each half as large as the last.
pub struct Mipmap {
    /// The id of its context.
    pub context: u64,
    /// Its levels, largest first.
    pub levels: Parts,
}

impl Mipmap {
    /// Allocates as many of `count` levels as the shape allows, and at least one.
    pub fn new(context: &Context, shape: Array3DDescriptor, count: u32) -> Result<Self> {
        let depth_shrinks = shape.flags & (LAYERED | CUBEMAP) == 0;
        let longest =
            shape
                .width
                .max(shape.height)
                .max(if depth_shrinks { shape.depth } else { 0 });
        let level = |level: u32| {
            let shrink = |side: usize| (side >> level).max(side.min(1));
            let depth = if depth_shrinks {
                shrink(shape.depth)
            } else {
                shape.depth
            };
            Array3DDescriptor {
                width: shrink(shape.width),
                height: shrink(shape.height),
                depth,
                ..shape
            }
        };
        let count = count.clamp(1, longest.max(1).ilog2() + 1);
        let levels = Parts::new(context, (0..count).map(level))?;
        Ok(Self {
            context: context.id,
            levels,
        })
    }
}
