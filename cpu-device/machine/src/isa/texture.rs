//! Texture and surface instructions.

use super::memory::{skip_cache_hints, vector_length};
use crate::FaultKind;
use crate::code::{Action, Kind, Op, Slot};
use crate::compile::Decoder;
use crate::error::Checked;
use crate::exec::lanewise::effect;
use crate::exec::mask::{Mask, set_bits};
use crate::exec::simd::{Host, Vectorized};
use crate::exec::{Context, Outcome, Trap, Violation};
use crate::softfloat;
use crate::syntax::Operand;
use crate::texture::interior::Interior;
use crate::texture::sample::{Dimensions, Position, Shape};
use crate::texture::{Filter, Image, Sampler};
use crate::types::Type::{self, *};
use crate::types::low;

fn shape(name: &str) -> Option<Shape> {
    let (layered, name) = name
        .strip_prefix('a')
        .map_or((false, name), |name| (true, name));
    let dimensions = match (name, layered) {
        ("1d", _) => Dimensions::One,
        ("2d", _) => Dimensions::Two,
        ("3d", false) => Dimensions::Three,
        ("cube", _) => Dimensions::Cube,
        _ => return None,
    };
    Some(Shape {
        dimensions,
        layered,
    })
}

/// The first `count` elements of a vector that may be padded to 2 or 4.
fn padded<'a>(d: &mut Decoder<'_, 'a>, vector: &Operand<'a>, types: &[Type]) -> Checked<Vec<Slot>> {
    let elements = match vector {
        Operand::Vector(elements) => &elements[..],
        single => std::slice::from_ref(single),
    };
    if elements.len() < types.len() {
        return Err(d.invalid(format!("expected {} coordinates", types.len())));
    }
    elements
        .iter()
        .zip(types)
        .map(|(element, &ty)| d.read(element, ty))
        .collect()
}

/// The handle, the layer and three coordinates in the brackets at `position`; 0 for those absent.
fn location(
    d: &mut Decoder<'_, '_>,
    position: usize,
    shape: Shape,
    ty: Type,
) -> Checked<Vec<Slot>> {
    let [handle, coordinates] = d.bracketed(position)? else {
        return Err(d.unsupported("expected an object and its coordinates in the brackets"));
    };
    let (mut inputs, zero) = (vec![d.read(handle, U64)?], d.constant(0, B32));
    let types = [U32, ty, ty, ty];
    inputs.extend((!shape.layered).then_some(zero));
    inputs.extend(padded(
        d,
        coordinates,
        &types[usize::from(!shape.layered)..=shape.coordinates()],
    )?);
    inputs.resize(5, zero);
    Ok(inputs)
}

/// How a fetch chooses its mipmap level.
#[derive(Clone, Copy, PartialEq)]
enum Detail {
    Base,
    /// From input 5.
    Level,
    /// From two vectors of three, at inputs 5 and 8.
    Gradients,
}

struct Fetch {
    shape: Shape,
    by_index: bool,
    detail: Detail,
    /// The channel to gather from four elements, for `tld4`.
    gathered: Option<usize>,
    as_halves: bool,
}

impl Vectorized for Fetch {
    #[inline(always)]
    fn run<H: Host>(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        let Some(texture) = self.interior(cx, op) else {
            return self.run_singly(cx, op, cx.active.mask);
        };
        let [layers, xs, ys, zs] = [1, 2, 3, 4].map(|n| cx.register(op.inputs[n]).read::<u32>());
        let outputs = [0, 1, 2, 3].map(|n| cx.register(op.outputs[n]).update::<u32>());
        let mut rest = Mask::NONE;
        for (chunk, lanes) in cx.active.chunks() {
            let coordinates = [xs.chunk(chunk), ys.chunk(chunk), zs.chunk(chunk)];
            let probes = texture.probe::<H>(lanes, layers.chunk(chunk), &coordinates);
            for (channel, output) in (0..).zip(outputs) {
                output.merge_chunk(chunk, probes.inside, probes.fetch(channel));
            }
            for n in set_bits((lanes ^ probes.inside).into()) {
                rest.set(chunk.first() + n, true);
            }
        }
        if rest.is_empty() {
            return Ok(());
        }
        self.run_singly(cx, op, rest)
    }
}

impl Fetch {
    /// The texture, if all lanes name the same one and can fetch from it together.
    fn interior(&self, cx: &mut Context<'_>, op: &Op) -> Option<Interior> {
        if self.detail != Detail::Base || self.gathered.is_some() || self.as_halves {
            return None;
        }
        let handle = cx.register(op.head[1]).linear(&cx.active);
        let handle = handle.filter(|handle| handle.stride == 0)?.base;
        Interior::of(cx.memory.texture(handle).ok()?, self.shape, self.by_index)
    }

    #[inline(never)]
    fn run_singly(&self, cx: &mut Context<'_>, op: &Op, lanes: Mask) -> Outcome {
        let registers = cx.head(op);
        let handles = registers[1].read::<u64>();
        let [layers, xs, ys, zs] = [1, 2, 3, 4].map(|n| cx.register(op.inputs[n]).read::<u32>());
        let outputs = [0, 1, 2, 3].map(|n| cx.register(op.outputs[n]).update::<u32>());
        let details: Vec<_> = op.inputs[5..]
            .iter()
            .map(|&slot| cx.register(slot).read::<f32>())
            .collect();
        let mut lanes = lanes.lanes().peekable();
        while let Some(&first) = lanes.peek() {
            let handle = handles.lane(first);
            let texture = cx
                .memory
                .texture(handle)
                .map_err(|why| Trap::new(first, why))?;
            while let Some(lane) = lanes.next_if(|&lane| handles.lane(lane) == handle) {
                let coordinates = [xs.lane(lane), ys.lane(lane), zs.lane(lane)];
                let layer = layers.lane(lane);
                let position = Position {
                    shape: self.shape,
                    layer,
                    coordinates: coordinates.map(f32::from_bits),
                };
                let mut texel = match (self.gathered, self.detail) {
                    _ if self.by_index => {
                        texture.element(self.shape, layer, coordinates.map(u32::cast_signed))
                    }
                    (Some(channel), _) => texture.gather(position, channel),
                    (_, Detail::Base) => texture.sample(position),
                    (_, Detail::Level) => texture.sample_level(position, details[0].lane(lane)),
                    (_, Detail::Gradients) => {
                        let gradients =
                            [0, 3].map(|at| [0, 1, 2].map(|n| details[at + n].lane(lane)));
                        texture.sample_level(position, texture.level_of(self.shape, gradients))
                    }
                };
                if self.as_halves {
                    texel =
                        texel.map(|bits| low(softfloat::F16.round(f32::from_bits(bits).into())));
                }
                outputs
                    .iter()
                    .zip(texel)
                    .for_each(|(output, bits)| output.set_lane(lane, bits));
            }
        }
        Ok(())
    }
}

/// `tex` and `tld4`.
pub fn fetch(d: &mut Decoder<'_, '_>) -> Checked {
    let channel = |name: &str| ["r", "g", "b", "a"].iter().position(|&known| known == name);
    let gathered = (d.opcode() == "tld4").then(|| {
        d.take(channel)
            .ok_or_else(|| d.invalid("expected a channel"))
    });
    let shape = d
        .take(shape)
        .ok_or_else(|| d.unsupported("the geometry is missing or unknown"))?;
    let detail = match d.choice(&["base", "level", "grad"]) {
        Some("level") => Detail::Level,
        Some("grad") => Detail::Gradients,
        _ => Detail::Base,
    };
    d.require("v4")?;
    let (ty, coordinate) = (d.ty(&[U32, S32, F16, F32])?, d.ty(&[S32, F32])?);
    if coordinate == S32 && (detail != Detail::Base || gathered.is_some()) {
        return Err(d.unsupported("integer coordinates with a level or a gather"));
    }
    let mut inputs = location(d, 1, shape, coordinate)?;
    if detail == Detail::Level {
        inputs.push(d.input(2, F32)?);
    } else if detail == Detail::Gradients {
        for position in [2, 3] {
            let gradient = d.operand(position)?;
            inputs.extend(padded(d, gradient, &[F32; 3][..shape.coordinates()])?);
            inputs.resize(3 * position + 2, d.constant(0, F32));
        }
    }
    let (gathered, by_index, as_halves) = (gathered.transpose()?, coordinate == S32, ty == F16);
    let fetch = Fetch {
        shape,
        by_index,
        detail,
        gathered,
        as_halves,
    };
    let outputs = [ty; 4].map(|ty| d.temporary(ty));
    d.emit(Kind::Compute(d.simd.compile(fetch)), &outputs, &inputs);
    let (texel, is_resident) = d.output_pair()?;
    d.write(texel, ty, &outputs)?;
    let always = d.constant(1, Pred);
    is_resident.map_or(Ok(()), |predicate| d.write(predicate, Pred, &[always]))
}

fn surface_image(cx: &mut Context<'_>, handle: u64) -> Result<Image, Violation> {
    cx.memory
        .surface(handle)
        .ok_or((FaultKind::IllegalAddress, Some(handle)))
}

/// `txq` and `suq`.
pub fn query(d: &mut Decoder<'_, '_>) -> Checked {
    let property = d.take(|name| {
        let property: fn(&Image, &Sampler, usize) -> u64 = match name {
            "width" => |image, _, _| image.width.into(),
            "height" => |image, _, _| image.height.into(),
            "depth" | "array_size" => |image, _, _| image.depth.into(),
            "normalized_coords" => |_, sampler, _| sampler.normalized_coordinates.into(),
            "filter_mode" => |_, sampler, _| (sampler.filter == Filter::Linear).into(),
            "num_mipmap_levels" => |_, _, levels| levels as u64,
            "num_samples" => |_, _, _| 1,
            _ => return None,
        };
        Some(property)
    });
    let property = property.ok_or_else(|| d.unsupported("the query is missing or unknown"))?;
    let (ty, is_surface) = (d.ty(&[B32])?, d.opcode() == "suq");
    let [handle] = d.bracketed(1)? else {
        return Err(d.invalid("expected an object in the brackets"));
    };
    let inputs = [
        d.read(handle, U64)?,
        if d.flag("level") {
            d.input(2, U32)?
        } else {
            d.constant(0, U32)
        },
    ];
    let action = effect(move |cx, _, [handle, level, ..]| {
        if is_surface {
            return Ok(property(
                &surface_image(cx, handle)?,
                &Sampler::default(),
                1,
            ));
        }
        let texture = cx.memory.texture(handle)?;
        let image = texture.levels.get(low(level) as usize);
        Ok(image.map_or(0, |image| {
            property(image, &texture.sampler, texture.levels.len())
        }))
    });
    d.compute(action, ty, &inputs)
}

/// What a surface access outside the image does.
#[derive(Clone, Copy, PartialEq)]
enum Beyond {
    Trap,
    Clamp,
    Zero,
}

struct SurfaceAccess {
    layered: bool,
    beyond: Beyond,
    /// The size of each of the vector's elements.
    size: usize,
    count: usize,
}

impl SurfaceAccess {
    /// One lane's bytes, or `None` if they are outside the image and that is no fault.
    fn place(
        &self,
        cx: &mut Context<'_>,
        op: &Op,
        lane: usize,
    ) -> Result<Option<*mut u8>, Violation> {
        let [handle, layer, x, y, z] = cx.inputs(op, lane);
        let (image, len) = (surface_image(cx, handle)?, (self.size * self.count) as i64);
        let mut at =
            [x, y, if self.layered { layer } else { z }].map(|n| i64::from(low(n).cast_signed()));
        let row_bytes = i64::from(image.width) * i64::from(image.element_bytes());
        let last = [
            row_bytes - len,
            i64::from(image.height) - 1,
            i64::from(image.depth) - 1,
        ];
        if at[0] % len != 0 {
            return Err((FaultKind::MisalignedAddress, Some(x)));
        }
        if self.beyond == Beyond::Clamp {
            at = [0, 1, 2].map(|axis| at[axis].min(last[axis]).max(0));
        }
        if (0..3).all(|axis| (0..=last[axis]).contains(&at[axis])) {
            return Ok(Some(image.pointer(at.map(i64::cast_unsigned))));
        }
        if self.beyond == Beyond::Zero {
            Ok(None)
        } else {
            Err((FaultKind::IllegalAddress, Some(handle)))
        }
    }

    /// Loads to the op's outputs, or stores its inputs after the location.
    fn run(&self, cx: &mut Context<'_>, op: &Op) -> Outcome {
        for lane in cx.active.mask.lanes() {
            let place = self
                .place(cx, op, lane)
                .map_err(|why| Trap::new(lane, why))?;
            let element = |n: usize| place.map(|place| place.wrapping_add(n * self.size));
            for (n, &output) in op.outputs.iter().enumerate() {
                let mut bytes = [0; 8];
                // SAFETY: `place` checked that the vector lies in the image, which is mapped.
                element(n).inspect(|from| unsafe { from.copy_to(bytes.as_mut_ptr(), self.size) });
                cx.register(output).put(lane, u64::from_le_bytes(bytes));
            }
            for (n, &input) in op.inputs[5..].iter().enumerate() {
                let bytes = cx.register(input).get(lane).to_le_bytes();
                // SAFETY: as above; a surface's memory is writable.
                element(n).inspect(|to| unsafe { to.copy_from(bytes.as_ptr(), self.size) });
            }
        }
        Ok(())
    }
}

/// `suld.b` and `sust.b`.
pub fn surface(d: &mut Decoder<'_, '_>) -> Checked {
    if !d.flag("b") {
        return Err(d.unsupported("only unformatted surface accesses, with `.b`, are supported"));
    }
    let shape = d.take(|name| shape(name).filter(|shape| shape.dimensions != Dimensions::Cube));
    let shape = shape.ok_or_else(|| d.invalid("expected a geometry"))?;
    let (count, ty) = (vector_length(d), d.ty(&[B8, B16, B32, B64])?);
    let beyond = match d.choice(&["trap", "clamp", "zero"]) {
        Some("clamp") => Beyond::Clamp,
        Some("zero") => Beyond::Zero,
        _ => Beyond::Trap,
    };
    skip_cache_hints(d, 2)?;
    let is_load = d.opcode() == "suld";
    let mut inputs = location(d, is_load.into(), shape, S32)?;
    let access = SurfaceAccess {
        layered: shape.layered,
        beyond,
        size: ty.bytes() as usize,
        count,
    };
    let action = Action::new(move |cx: &mut Context<'_>, op: &Op| access.run(cx, op));
    if is_load {
        return d.compute_vector(action, ty, count, &inputs);
    }
    inputs.extend(d.input_vector(1, ty, count)?);
    d.perform(action, &inputs);
    Ok(())
}
