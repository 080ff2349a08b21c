//! Texture and surface references.

use std::ffi::CStr;

use margay_abi::*;

use super::modules::symbol;
use crate::check::{convert, given, known_flags, valid};
use crate::device::TEXTURE_ALIGNMENT;
use crate::memory::array::{self, ARRAYS, Element, MIPMAPS};
use crate::reference::{Reference, SURFACE_REFERENCES, TEXTURE_REFERENCES, TextureState};
use crate::texture::{SurfaceObject, TextureObject};
use crate::{code, context};

/// `CU_TRSA_OVERRIDE_FORMAT`, the only way to bind an array.
const OVERRIDE_FORMAT: u32 = 1;

fn describe(kind: ResourceType, resource: impl Pod) -> ResourceDesc {
    ResourceDesc {
        kind,
        resource: Union::new(resource),
        ..ResourceDesc::default()
    }
}

/// What is bound, if it is of this kind.
fn bound<T: Pod>(resource: Option<ResourceDesc>, kind: ResourceType) -> Result<T> {
    let resource = given(resource.filter(|resource| resource.kind == kind))?;
    Ok(resource.resource.member())
}

fn bound_array(resource: Option<ResourceDesc>) -> Result<Array> {
    let array = bound(resource, ResourceType::ARRAY)?;
    valid(ARRAYS.get(array).is_ok()).and(Ok(array))
}

fn state(reference: TextureRef) -> Result<TextureState> {
    let reference = TEXTURE_REFERENCES.get(reference)?;
    reference.context.health()?;
    Ok(*reference.state.lock())
}

fn update(reference: TextureRef, change: impl FnOnce(&mut TextureState)) -> Result {
    let reference = TEXTURE_REFERENCES.get(reference)?;
    reference.context.health()?;
    change(&mut reference.state.lock());
    Ok(())
}

/// Binds a resource, if a texture object could be made of it.
fn bind(reference: TextureRef, resource: ResourceDesc, element: (ArrayFormat, u32)) -> Result {
    let context = &TEXTURE_REFERENCES.get(reference)?.context;
    TextureObject::new(context, resource, TextureDesc::default(), None)?;
    update(reference, |state| {
        (state.resource, state.element) = (Some(resource), element);
    })
}

fn axis(dimension: i32) -> Result<usize> {
    valid(dimension < 3).and(convert(dimension))
}

pub fn cuModuleGetTexRef(found: Out<TextureRef>, module: Module, name: Option<&CStr>) -> Result {
    found.set(code::module(module)?.references.texture(symbol(name)?)?)
}

pub fn cuTexRefCreate(created: Out<TextureRef>) -> Result {
    let reference = Reference::new(&context::current()?, false);
    created.require()?.set(TEXTURE_REFERENCES.add(reference));
    Ok(())
}

pub fn cuTexRefDestroy(reference: TextureRef) -> Result {
    valid(!TEXTURE_REFERENCES.get(reference)?.in_module)?;
    TEXTURE_REFERENCES.remove(reference).map(drop)
}

pub fn cuTexRefSetArray(reference: TextureRef, array: Array, flags: u32) -> Result {
    valid(flags == OVERRIDE_FORMAT)?;
    let shape = array::get(array)?.shape;
    let resource = describe(ResourceType::ARRAY, array);
    bind(reference, resource, (shape.format, shape.channels))
}

pub fn cuTexRefSetMipmappedArray(
    reference: TextureRef,
    mipmap: MipmappedArray,
    flags: u32,
) -> Result {
    valid(flags == OVERRIDE_FORMAT)?;
    let shape = MIPMAPS.get(mipmap)?.levels.0[0].1.shape;
    let resource = describe(ResourceType::MIPMAPPED_ARRAY, mipmap);
    bind(reference, resource, (shape.format, shape.channels))
}

pub fn cuTexRefSetAddress_v2(
    offset: Out<usize>,
    reference: TextureRef,
    address: DevicePtr,
    len: usize,
) -> Result {
    // This is how programs unbind.
    if address == 0 {
        offset.offer(0);
        return update(reference, |state| state.resource = None);
    }
    let (format, channels) = state(reference)?.element;
    let excess: usize = convert(address % u64::from(TEXTURE_ALIGNMENT))?;
    valid(excess == 0 || !offset.is_null())?;
    let linear = LinearResource {
        address: address - excess as u64,
        format,
        channels,
        len: given(len.checked_add(excess))?,
    };
    bind(
        reference,
        describe(ResourceType::LINEAR, linear),
        (format, channels),
    )?;
    offset.offer(excess);
    Ok(())
}

pub fn cuTexRefSetAddress2D_v3(
    reference: TextureRef,
    shape: Option<&ArrayDescriptor>,
    address: DevicePtr,
    pitch: usize,
) -> Result {
    let ArrayDescriptor {
        width,
        height,
        format,
        channels,
    } = *given(shape)?;
    let pitched = PitchedResource {
        address,
        format,
        channels,
        width,
        height,
        pitch,
    };
    bind(
        reference,
        describe(ResourceType::PITCH2D, pitched),
        (format, channels),
    )
}

pub fn cuTexRefSetFormat(reference: TextureRef, format: ArrayFormat, channels: i32) -> Result {
    let channels = Element::new(format, convert(channels)?)?.channels;
    update(reference, |state| state.element = (format, channels))
}

pub fn cuTexRefSetAddressMode(reference: TextureRef, dimension: i32, mode: AddressMode) -> Result {
    let axis = axis(dimension)?;
    given(mode.name())?;
    update(reference, |state| state.sampling.address_mode[axis] = mode)
}

pub fn cuTexRefSetFilterMode(reference: TextureRef, mode: FilterMode) -> Result {
    given(mode.name())?;
    update(reference, |state| state.sampling.filter_mode = mode)
}

pub fn cuTexRefSetMipmapFilterMode(reference: TextureRef, mode: FilterMode) -> Result {
    given(mode.name())?;
    update(reference, |state| state.sampling.mipmap_filter_mode = mode)
}

pub fn cuTexRefSetMipmapLevelBias(reference: TextureRef, bias: f32) -> Result {
    update(reference, |state| state.sampling.mipmap_level_bias = bias)
}

pub fn cuTexRefSetMipmapLevelClamp(reference: TextureRef, min: f32, max: f32) -> Result {
    update(reference, |state| {
        state.sampling.min_mipmap_level = min;
        state.sampling.max_mipmap_level = max;
    })
}

pub fn cuTexRefSetMaxAnisotropy(reference: TextureRef, anisotropy: u32) -> Result {
    update(reference, |state| {
        state.sampling.max_anisotropy = anisotropy
    })
}

pub fn cuTexRefSetBorderColor(reference: TextureRef, color: Option<&[f32]>) -> Result {
    let color = convert(given(color)?)?;
    update(reference, |state| state.sampling.border_color = color)
}

pub fn cuTexRefSetFlags(reference: TextureRef, flags: u32) -> Result {
    known_flags(flags, flags::texture::KNOWN)?;
    update(reference, |state| state.sampling.flags = flags)
}

pub fn cuTexRefGetArray(array: Out<Array>, reference: TextureRef) -> Result {
    array.set(bound_array(state(reference)?.resource)?)
}

pub fn cuTexRefGetMipmappedArray(mipmap: Out<MipmappedArray>, reference: TextureRef) -> Result {
    let handle = bound(state(reference)?.resource, ResourceType::MIPMAPPED_ARRAY)?;
    valid(MIPMAPS.get(handle).is_ok())?;
    mipmap.set(handle)
}

pub fn cuTexRefGetAddress_v2(address: Out<DevicePtr>, reference: TextureRef) -> Result {
    let resource = state(reference)?.resource;
    // Both descriptions start with the address.
    address.set(bound(resource, ResourceType::LINEAR).or(bound(resource, ResourceType::PITCH2D))?)
}

pub fn cuTexRefGetFormat(
    format: Out<ArrayFormat>,
    channels: Out<i32>,
    reference: TextureRef,
) -> Result {
    let element = state(reference)?.element;
    format.offer(element.0);
    channels.offer(convert(element.1)?);
    Ok(())
}

pub fn cuTexRefGetAddressMode(
    mode: Out<AddressMode>,
    reference: TextureRef,
    dimension: i32,
) -> Result {
    mode.set(state(reference)?.sampling.address_mode[axis(dimension)?])
}

pub fn cuTexRefGetFilterMode(mode: Out<FilterMode>, reference: TextureRef) -> Result {
    mode.set(state(reference)?.sampling.filter_mode)
}

pub fn cuTexRefGetMipmapFilterMode(mode: Out<FilterMode>, reference: TextureRef) -> Result {
    mode.set(state(reference)?.sampling.mipmap_filter_mode)
}

pub fn cuTexRefGetMipmapLevelBias(bias: Out<f32>, reference: TextureRef) -> Result {
    bias.set(state(reference)?.sampling.mipmap_level_bias)
}

pub fn cuTexRefGetMipmapLevelClamp(min: Out<f32>, max: Out<f32>, reference: TextureRef) -> Result {
    let sampling = state(reference)?.sampling;
    min.set(sampling.min_mipmap_level)?;
    max.set(sampling.max_mipmap_level)
}

pub fn cuTexRefGetMaxAnisotropy(anisotropy: Out<i32>, reference: TextureRef) -> Result {
    anisotropy.set(state(reference)?.sampling.max_anisotropy.cast_signed())
}

pub fn cuTexRefGetBorderColor(color: OutSlice<f32>, reference: TextureRef) -> Result {
    super::modules::enumerate(color, &state(reference)?.sampling.border_color)
}

pub fn cuTexRefGetFlags(flags: Out<u32>, reference: TextureRef) -> Result {
    flags.set(state(reference)?.sampling.flags)
}

pub fn cuModuleGetSurfRef(found: Out<SurfaceRef>, module: Module, name: Option<&CStr>) -> Result {
    found.set(code::module(module)?.references.surface(symbol(name)?)?)
}

pub fn cuSurfRefSetArray(reference: SurfaceRef, array: Array, flags: u32) -> Result {
    let reference = SURFACE_REFERENCES.get(reference)?;
    reference.context.health()?;
    valid(flags == 0)?;
    let surface = SurfaceObject::new(&reference.context, describe(ResourceType::ARRAY, array))?;
    *reference.state.lock() = Some(surface.resource);
    Ok(())
}

pub fn cuSurfRefGetArray(array: Out<Array>, reference: SurfaceRef) -> Result {
    let reference = SURFACE_REFERENCES.get(reference)?;
    reference.context.health()?;
    array.set(bound_array(*reference.state.lock())?)
}
