//! Texture fetches, as the CUDA programming guide's appendix on them defines.

use super::{AddressMode, Filter, Format, Image, Sampler, Texture};
use crate::exec::simd::widen_half;

/// The bits of four channels: floats, unless the texture is read as integers.
pub type Texel = [u32; 4];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dimensions {
    One,
    Two,
    Three,
    Cube,
}

/// How an instruction sees a texture.
#[derive(Clone, Copy)]
pub struct Shape {
    pub dimensions: Dimensions,
    pub layered: bool,
}

impl Shape {
    /// How many coordinates a position has.
    pub fn coordinates(self) -> usize {
        match self.dimensions {
            Dimensions::One => 1,
            Dimensions::Two => 2,
            Dimensions::Three | Dimensions::Cube => 3,
        }
    }

    /// How many axes are filtered.
    fn axes(self) -> usize {
        if self.dimensions == Dimensions::Cube {
            2
        } else {
            self.coordinates()
        }
    }
}

#[derive(Clone, Copy)]
pub struct Position {
    pub shape: Shape,
    pub layer: u32,
    pub coordinates: [f32; 3],
}

impl Position {
    /// The slice that it lies in, if it is not in a volume, and its coordinates there.
    #[inline(always)]
    fn flatten(self, image: &Image) -> (u32, [f32; 3]) {
        if self.shape.dimensions != Dimensions::Cube {
            return (
                self.layer.min(image.depth.saturating_sub(1)),
                self.coordinates,
            );
        }
        let [x, y, z] = self.coordinates;
        let (face, major, s, t) = if x.abs() > y.abs() && x.abs() > z.abs() {
            if x >= 0.0 {
                (0, x, -z, -y)
            } else {
                (1, -x, z, -y)
            }
        } else if y.abs() > z.abs() {
            if y >= 0.0 {
                (2, y, x, z)
            } else {
                (3, -y, x, -z)
            }
        } else if z >= 0.0 {
            (4, z, x, -y)
        } else {
            (5, -z, -x, -y)
        };
        let layer = self.layer.min((image.depth / 6).saturating_sub(1));
        (
            6 * layer + face,
            [(s / major + 1.0) / 2.0, (t / major + 1.0) / 2.0, 0.0],
        )
    }
}

impl Image {
    pub(crate) fn element_bytes(&self) -> u32 {
        self.channels * self.format.bytes()
    }

    /// The pointer to a byte of a row of a slice.
    #[inline(always)]
    pub(crate) fn pointer(&self, [byte, row, slice]: [u64; 3]) -> *mut u8 {
        let address = self.address + slice * self.slice_pitch + row * self.row_pitch + byte;
        std::ptr::with_exposed_provenance_mut(usize::try_from(address).unwrap_or(0))
    }

    #[inline(always)]
    fn extent(&self) -> [u32; 3] {
        [self.width, self.height, self.depth]
    }

    /// Whether the sampler gives its channels as integers.
    #[inline(always)]
    pub(super) fn gives_integers(&self, sampler: &Sampler) -> bool {
        match self.format {
            Format::F16 | Format::F32 => false,
            Format::U32 | Format::S32 => true,
            _ => sampler.read_as_integer,
        }
    }

    /// An element, or the border colour for any index outside the image.
    #[inline(always)]
    fn read(&self, sampler: &Sampler, [x, y, z]: [u32; 3]) -> Texel {
        if x >= self.width || y >= self.height || z >= self.depth {
            return sampler.border.map(f32::to_bits);
        }
        let element = self.pointer([
            u64::from(x) * u64::from(self.element_bytes()),
            y.into(),
            z.into(),
        ]);
        let integers = self.gives_integers(sampler);
        let mut texel = [0, 0, 0, if integers { 1 } else { 1f32.to_bits() }];
        macro_rules! channels {
            ($stored:ty, $convert:expr) => {
                for channel in 0..4 {
                    if channel < self.channels as usize {
                        // SAFETY: the element is within the image, which the environment keeps mapped.
                        texel[channel] = $convert(unsafe { element.cast::<$stored>().add(channel).read_unaligned() });
                    }
                }
            };
        }
        macro_rules! integers {
            ($stored:ty) => {
                channels!($stored, |value: $stored| match integers {
                    true => i32::from(value).cast_unsigned(),
                    false => (f32::from(value) / f32::from(<$stored>::MAX))
                        .max(-1.0)
                        .to_bits(),
                })
            };
        }
        match self.format {
            Format::U32 | Format::S32 | Format::F32 => channels!(u32, u32::from),
            Format::F16 => channels!(u16, |half: u16| widen_half(half.into()).to_bits()),
            Format::U8 => integers!(u8),
            Format::S8 => integers!(i8),
            Format::U16 => integers!(u16),
            Format::S16 => integers!(i16),
        }
        if sampler.srgb && self.format == Format::U8 && !integers {
            texel[..3]
                .iter_mut()
                .for_each(|bits| *bits = from_srgb(f32::from_bits(*bits)).to_bits());
        }
        texel
    }
}

fn from_srgb(value: f32) -> f32 {
    if value <= 0.04045 {
        value / 12.92
    } else {
        ((value + 0.055) / 1.055).powf(2.4)
    }
}

/// The index that a possibly outlying one stands for; `u32::MAX` for the border.
#[inline(always)]
fn address(mode: AddressMode, normalized: bool, index: i64, extent: u32) -> u32 {
    let extent = i64::from(extent.max(1));
    let inside = match mode {
        _ if (0..extent).contains(&index) => index,
        AddressMode::Border => -1,
        AddressMode::Wrap if normalized => index.rem_euclid(extent),
        AddressMode::Mirror if normalized => {
            let folded = index.rem_euclid(2 * extent);
            folded.min(2 * extent - 1 - folded)
        }
        _ => index.clamp(0, extent - 1),
    };
    crate::types::low(inside.cast_unsigned())
}

/// The largest whole number that is not above `x`, saturating.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the cast is the rounding")]
fn floor(x: f64) -> i64 {
    let truncated = x as i64;
    truncated.saturating_sub((truncated as f64 > x).into())
}

#[inline(always)]
fn mix(a: Texel, b: Texel, weight: f32) -> Texel {
    [0, 1, 2, 3]
        .map(|n| ((1.0 - weight) * f32::from_bits(a[n]) + weight * f32::from_bits(b[n])).to_bits())
}

/// A position in one level, in units of elements.
struct Probe<'a> {
    image: &'a Image,
    sampler: &'a Sampler,
    shape: Shape,
    slice: u32,
    coordinates: [f32; 3],
}

impl<'a> Probe<'a> {
    #[inline(always)]
    fn new(image: &'a Image, sampler: &'a Sampler, position: Position) -> Self {
        let (slice, mut coordinates) = position.flatten(image);
        if sampler.normalized_coordinates || position.shape.dimensions == Dimensions::Cube {
            coordinates = [0, 1, 2].map(|axis| coordinates[axis] * image.extent()[axis] as f32);
        }
        Self {
            image,
            sampler,
            shape: position.shape,
            slice,
            coordinates,
        }
    }

    #[inline(always)]
    fn index(&self, axis: usize, index: i64) -> u32 {
        if axis >= self.shape.axes() {
            return if axis == 2 { self.slice } else { 0 };
        }
        let is_cube = self.shape.dimensions == Dimensions::Cube;
        let mode = if is_cube {
            AddressMode::Clamp
        } else {
            self.sampler.address_modes[axis]
        };
        address(
            mode,
            self.sampler.normalized_coordinates,
            index,
            self.image.extent()[axis],
        )
    }

    /// The two elements around the position on an axis, and the weight of the second.
    #[inline(always)]
    fn neighbours(&self, axis: usize) -> ([u32; 2], f32) {
        if axis >= self.shape.axes() {
            return ([self.index(axis, 0); 2], 0.0);
        }
        // Fixed point with 8 fractional bits, measured from the centre of element 0.
        let fixed = floor((f64::from(self.coordinates[axis]) - 0.5) * 256.0 + 0.5);
        let first = fixed >> 8;
        (
            [self.index(axis, first), self.index(axis, first + 1)],
            (fixed & 0xff) as f32 / 256.0,
        )
    }

    #[inline(always)]
    fn filtered(&self) -> Texel {
        if self.sampler.filter == Filter::Point || self.image.gives_integers(self.sampler) {
            let index = |axis: usize| self.index(axis, floor(self.coordinates[axis].into()));
            return self
                .image
                .read(self.sampler, [index(0), index(1), index(2)]);
        }
        let (xs, ys, zs) = (self.neighbours(0), self.neighbours(1), self.neighbours(2));
        between(zs, |z| {
            between(ys, |y| {
                between(xs, |x| self.image.read(self.sampler, [x, y, z]))
            })
        })
    }
}

/// Interpolates along one axis, without reading an element that has no weight.
#[inline(always)]
fn between(([first, second], weight): ([u32; 2], f32), read: impl Fn(u32) -> Texel) -> Texel {
    let near = read(first);
    if weight == 0.0 {
        near
    } else {
        mix(near, read(second), weight)
    }
}

impl Texture {
    #[inline(always)]
    fn level(&self, level: usize, position: Position) -> Option<Probe<'_>> {
        self.levels
            .get(level)
            .map(|image| Probe::new(image, &self.sampler, position))
    }

    /// The element at whole coordinates. Beyond the end of a one-dimensional image it is zero.
    #[inline]
    pub(crate) fn element(&self, shape: Shape, layer: u32, coordinates: [i32; 3]) -> Texel {
        let position = Position {
            shape,
            layer,
            coordinates: [0.0; 3],
        };
        let Some(probe) = self.level(0, position) else {
            return [0; 4];
        };
        if shape.dimensions == Dimensions::One
            && coordinates[0].cast_unsigned() >= probe.image.width
        {
            return [0; 4];
        }
        probe.image.read(
            &self.sampler,
            [0, 1, 2].map(|axis| probe.index(axis, coordinates[axis].into())),
        )
    }

    /// The filtered value in the base level.
    #[inline]
    pub(crate) fn sample(&self, position: Position) -> Texel {
        self.sample_in(0, position)
    }

    fn sample_in(&self, level: usize, position: Position) -> Texel {
        self.level(level, position)
            .map_or([0; 4], |probe| probe.filtered())
    }

    /// The filtered value at a level of detail.
    pub(crate) fn sample_level(&self, position: Position, level: f32) -> Texel {
        let Sampler {
            mip_bias,
            min_mip_level,
            max_mip_level,
            mip_filter,
            ..
        } = self.sampler;
        let last = self.levels.len().saturating_sub(1) as f32;
        let level = (level + mip_bias)
            .max(min_mip_level)
            .min(max_mip_level)
            .min(last)
            .max(0.0);
        let fixed = crate::types::low(floor(f64::from(level) * 256.0 + 0.5).cast_unsigned());
        let read = |level: u32| self.sample_in(level as usize, position);
        if mip_filter == Filter::Point
            || self
                .levels
                .iter()
                .any(|image| image.gives_integers(&self.sampler))
        {
            return read((fixed + 128) >> 8);
        }
        between(
            (
                [fixed >> 8, (fixed >> 8) + 1],
                (fixed & 0xff) as f32 / 256.0,
            ),
            read,
        )
    }

    /// The level of detail at which the longer of two gradients spans one element.
    pub(crate) fn level_of(&self, shape: Shape, gradients: [[f32; 3]; 2]) -> f32 {
        let [x, y] = gradients.map(|coordinates| {
            let flat = Shape {
                dimensions: Dimensions::Three,
                ..shape
            };
            let probe = self.level(
                0,
                Position {
                    shape: flat,
                    layer: 0,
                    coordinates,
                },
            );
            probe.map_or(0.0, |probe| {
                probe.coordinates[..shape.axes()]
                    .iter()
                    .map(|c| c * c)
                    .sum()
            })
        });
        f32::max(x, y).log2() / 2.0
    }

    /// One channel of the four elements that linear filtering would use, anticlockwise from the
    /// one with the lower x and the higher y.
    pub(crate) fn gather(&self, position: Position, channel: usize) -> Texel {
        let Some(probe) = self.level(0, position) else {
            return [0; 4];
        };
        let [xs, ys, zs] = [0, 1, 2].map(|axis| probe.neighbours(axis).0);
        [(0, 1), (1, 1), (1, 0), (0, 0)]
            .map(|(x, y)| probe.image.read(&self.sampler, [xs[x], ys[y], zs[0]])[channel])
    }
}
