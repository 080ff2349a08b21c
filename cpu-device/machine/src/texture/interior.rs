//! Fetches for eight lanes at once, where no element that they need lies outside the image.
//! The results are those of [`super::sample`], which does all other lanes.

use super::sample::{Dimensions, Shape};
use super::{Filter, Format, Image, Texture};
use crate::exec::mask::{CHUNK, Lanes, each, set_bits};
use crate::exec::register::blend;
use crate::exec::simd::{Host, truncate, widen_half};

/// How a coordinate names elements.
#[derive(Clone, Copy, PartialEq)]
enum Lookup {
    Index,
    Nearest,
    Between,
}

/// A texture's base level, as one instruction sees it.
pub struct Interior {
    image: Image,
    axes: usize,
    lookup: Lookup,
    /// What turns a coordinate into elements, or for [`Lookup::Between`] into 256ths of them.
    scales: [f32; 3],
    extents: [u32; 3],
    /// The bytes from one element to the next.
    pitches: [u32; 3],
    gives_integers: bool,
}

/// Where eight lanes' elements are.
pub struct Probes<'a> {
    texture: &'a Interior,
    /// The lanes that can be fetched here.
    pub inside: u8,
    /// Of the first element; 0 in other lanes.
    offsets: Lanes,
    /// Of the next element along each axis; 0 in other lanes.
    weights: [Lanes<f32>; 3],
    /// One bit for each axis on which any lane has a weight.
    weighted: u32,
}

impl Interior {
    /// `None` for the textures that have to be fetched lane by lane.
    pub fn of(texture: &Texture, shape: Shape, by_index: bool) -> Option<Self> {
        let (image, sampler) = (*texture.levels.first()?, &texture.sampler);
        let extents = [image.width, image.height, image.depth];
        let pitch = |bytes: u64| u32::try_from(bytes).ok();
        let pitches = [
            image.element_bytes(),
            pitch(image.row_pitch)?,
            pitch(image.slice_pitch)?,
        ];
        // Every offset must fit 32 bits.
        (0..3).try_fold(0u32, |bytes, axis| {
            let last = extents[axis].checked_sub(1)?;
            bytes.checked_add(last.checked_mul(pitches[axis])?)
        })?;
        if shape.dimensions == Dimensions::Cube || sampler.srgb {
            return None;
        }
        let gives_integers = image.gives_integers(sampler);
        let (lookup, unit) = match sampler.filter {
            _ if by_index => (Lookup::Index, 1.0),
            Filter::Linear if !gives_integers => (Lookup::Between, 256.0),
            _ => (Lookup::Nearest, 1.0),
        };
        let scale = |extent: u32| match sampler.normalized_coordinates {
            true => extent as f32 * unit,
            false => unit,
        };
        Some(Self {
            image,
            axes: shape.coordinates(),
            lookup,
            scales: extents.map(scale),
            extents,
            pitches,
            gives_integers,
        })
    }

    /// Each lane's first element on an axis, and the weight of the next in 256ths. The element is
    /// out of range, or negative, for any coordinate that is.
    #[inline(always)]
    fn locate(&self, axis: usize, bits: Lanes) -> (Lanes, Lanes) {
        if self.lookup == Lookup::Index {
            return (bits, [0; CHUNK]);
        }
        let scaled = each(|lane| f32::from_bits(bits[lane]) * self.scales[axis]);
        let whole = each(|lane| truncate(scaled[lane]));
        let is_usable = |lane: usize| (scaled[lane] >= 0.0) & (scaled[lane] < (1 << 30) as f32);
        let or_outside =
            |lane, index: i32| (if is_usable(lane) { index } else { -1 }).cast_unsigned();
        if self.lookup == Lookup::Nearest {
            return (each(|lane| or_outside(lane, whole[lane])), [0; CHUNK]);
        }
        let fixed = each(|lane| {
            let rounds_up = scaled[lane] - whole[lane] as f32 >= 0.5;
            whole[lane].wrapping_add(i32::from(rounds_up) - 128)
        });
        (
            each(|lane| or_outside(lane, fixed[lane] >> 8)),
            each(|lane| fixed[lane].cast_unsigned() & 0xff),
        )
    }

    /// Finds the elements of those of `lanes` that are inside.
    #[inline(always)]
    pub fn probe<H: Host>(&self, lanes: u8, layers: Lanes, coordinates: &[Lanes; 3]) -> Probes<'_> {
        let last_layer = if self.axes < 3 {
            self.extents[2] - 1
        } else {
            0
        };
        let mut offsets = each(|lane| layers[lane].min(last_layer) * self.pitches[2]);
        let (mut inside, mut fractions) = (lanes, [[0; CHUNK]; 3]);
        for axis in 0..self.axes.min(3) {
            let (first, fraction) = self.locate(axis, coordinates[axis]);
            let end = |lane: usize| self.extents[axis] - u32::from(fraction[lane] != 0);
            inside &= H::signs(each(|lane| -i32::from(first[lane] < end(lane))));
            let step = |lane: usize| first[lane].wrapping_mul(self.pitches[axis]);
            offsets = each(|lane| offsets[lane].wrapping_add(step(lane)));
            fractions[axis] = fraction;
        }
        let only_inside = |values| blend(inside, values, [0; CHUNK]);
        let (mut weights, mut weighted) = ([[0.0; CHUNK]; 3], 0);
        if self.lookup == Lookup::Between {
            for axis in 0..self.axes.min(3) {
                let fraction = only_inside(fractions[axis]);
                weights[axis] = each(|lane| fraction[lane].cast_signed() as f32 / 256.0);
                let any = H::signs(each(|lane| -fraction[lane].cast_signed())) != 0;
                weighted |= u32::from(any) << axis;
            }
        }
        Probes {
            texture: self,
            inside,
            offsets: only_inside(offsets),
            weights,
            weighted,
        }
    }

    /// One channel of the elements at some offsets.
    ///
    /// # Safety
    ///
    /// The image must have the channel, and an element at each offset.
    #[inline(always)]
    unsafe fn read(&self, channel: u32, offsets: Lanes) -> Lanes {
        let format = self.image.format;
        let start = self
            .image
            .pointer([(channel * format.bytes()).into(), 0, 0]);
        // SAFETY: the caller's promise; the environment keeps the image mapped.
        let raw = unsafe {
            let at = |lane: usize| start.add(offsets[lane] as usize);
            match format.bytes() {
                4 => return each(|lane| at(lane).cast::<u32>().read_unaligned()),
                2 => each(|lane| u32::from(at(lane).cast::<u16>().read_unaligned())),
                _ => each(|lane| u32::from(at(lane).read())),
            }
        };
        let (spare, largest) = match format {
            Format::F16 => return each(|lane| widen_half(raw[lane]).to_bits()),
            Format::U8 => (0, f32::from(u8::MAX)),
            Format::S8 => (24, f32::from(i8::MAX)),
            Format::S16 => (16, f32::from(i16::MAX)),
            _ => (0, f32::from(u16::MAX)),
        };
        let values = each(|lane| raw[lane].cast_signed() << spare >> spare);
        if self.gives_integers {
            return each(|lane| values[lane].cast_unsigned());
        }
        each(|lane| (values[lane] as f32 / largest).max(-1.0).to_bits())
    }
}

impl Probes<'_> {
    /// One channel of the filtered values.
    #[inline(always)]
    pub fn fetch(&self, channel: u32) -> Lanes {
        let texture = self.texture;
        if channel >= texture.image.channels {
            let one = if texture.gives_integers {
                1
            } else {
                1f32.to_bits()
            };
            return [if channel == 3 { one } else { 0 }; CHUNK];
        }
        // Visits the corners in order, and mixes each pair of finished halves along its axis.
        let (mut corner, mut halves) = (0u32, [[0; CHUNK]; 3]);
        loop {
            let mut offsets = self.offsets;
            for axis in set_bits(corner).map(|axis| axis % 3) {
                let is_needed = |lane: usize| self.weights[axis][lane] != 0.0;
                let step = |lane| {
                    if is_needed(lane) {
                        texture.pitches[axis]
                    } else {
                        0
                    }
                };
                offsets = each(|lane| offsets[lane].wrapping_add(step(lane)));
            }
            // SAFETY: `probe` checked each lane's first element, and the next one on each axis where
            // it has a weight. Other lanes read element 0, and the image is not empty.
            let mut values = unsafe { texture.read(channel, offsets) };
            let pending = self.weighted & !corner;
            let next = pending.trailing_zeros();
            let finished = corner & !u32::MAX.unbounded_shl(next);
            for axis in set_bits(finished).map(|axis| axis % 3) {
                values = mix(halves[axis], values, self.weights[axis]);
            }
            if pending == 0 {
                return values;
            }
            halves[next as usize % 3] = values;
            corner ^= finished | 1 << next;
        }
    }
}

#[inline(always)]
fn mix(near: Lanes, far: Lanes, weights: Lanes<f32>) -> Lanes {
    each(|lane| {
        let (a, b) = (f32::from_bits(near[lane]), f32::from_bits(far[lane]));
        let mixed = ((1.0 - weights[lane]) * a + weights[lane] * b).to_bits();
        if weights[lane] == 0.0 {
            near[lane]
        } else {
            mixed
        }
    })
}
