//! Arrays, mipmaps, textures and surfaces.

use margay_abi::*;

use crate::check::{given, valid};
use crate::graph::capture;
use crate::memory::array::{self, ARRAYS, MIPMAPS, Mipmap, PLANAR, Planar};
use crate::texture::{SURFACES, SurfaceObject, TEXTURES, TextureObject};
use crate::{context, device};

pub fn cuArrayCreate_v2(created: Out<Array>, shape: Option<&ArrayDescriptor>) -> Result {
    let ArrayDescriptor {
        width,
        height,
        format,
        channels,
    } = *given(shape)?;
    let shape = Array3DDescriptor {
        width,
        height,
        format,
        channels,
        ..Default::default()
    };
    cuArray3DCreate_v2(created, Some(&shape))
}

pub fn cuArray3DCreate_v2(created: Out<Array>, shape: Option<&Array3DDescriptor>) -> Result {
    capture::forbid_unsafe_call()?;
    let context = context::current()?;
    let shape = *given(shape)?;
    created.require()?.set(match Planar::new(&context, shape)? {
        Some(planar) => PLANAR.add(planar),
        None => ARRAYS.add(array::Array::new(&context, shape)?),
    });
    Ok(())
}

fn shape_of(array: Array) -> Result<Array3DDescriptor> {
    context::current()?;
    PLANAR
        .get(array)
        .map(|planar| planar.shape)
        .or_else(|_| Ok(ARRAYS.get(array)?.shape))
}

pub fn cuArrayGetDescriptor_v2(shape: Out<ArrayDescriptor>, array: Array) -> Result {
    let Array3DDescriptor {
        width,
        height,
        depth,
        format,
        channels,
        ..
    } = shape_of(array)?;
    valid(depth == 0)?;
    shape.set(ArrayDescriptor {
        width,
        height,
        format,
        channels,
    })
}

pub fn cuArray3DGetDescriptor_v2(shape: Out<Array3DDescriptor>, array: Array) -> Result {
    shape.set(shape_of(array)?)
}

pub fn cuArrayGetPlane(plane: Out<Array>, array: Array, index: u32) -> Result {
    shape_of(array)?;
    plane.set(given(PLANAR.get(array).ok())?.planes.handle(index)?)
}

// No array is sparse or without memory, and for any other these questions are invalid.

pub fn cuArrayGetSparseProperties(_properties: Out<SparseProperties>, array: Array) -> Result {
    shape_of(array).and(Err(Status::INVALID_VALUE))
}

pub fn cuArrayGetMemoryRequirements(
    _requirements: Out<MemoryRequirements>,
    array: Array,
    ordinal: Device,
) -> Result {
    shape_of(array)
        .and(device::get(ordinal))
        .and(Err(Status::INVALID_VALUE))
}

pub fn cuMipmappedArrayGetSparseProperties(
    _properties: Out<SparseProperties>,
    mipmap: MipmappedArray,
) -> Result {
    MIPMAPS.get(mipmap).and(Err(Status::INVALID_VALUE))
}

pub fn cuMipmappedArrayGetMemoryRequirements(
    _requirements: Out<MemoryRequirements>,
    mipmap: MipmappedArray,
    ordinal: Device,
) -> Result {
    MIPMAPS
        .get(mipmap)
        .and(device::get(ordinal))
        .and(Err(Status::INVALID_VALUE))
}

pub fn cuArrayDestroy(array: Array) -> Result {
    shape_of(array)?;
    valid(!ARRAYS.get(array).is_ok_and(|array| array.is_part))?;
    capture::forbid_unsafe_call()?;
    context::current()?.drain();
    match PLANAR.remove(array) {
        Ok(planar) => planar.planes.destroy(),
        Err(_) => ARRAYS.remove(array).map(drop),
    }
}

pub fn cuMipmappedArrayCreate(
    created: Out<MipmappedArray>,
    shape: Option<&Array3DDescriptor>,
    levels: u32,
) -> Result {
    let context = context::current()?;
    created
        .require()?
        .set(MIPMAPS.add(Mipmap::new(&context, *given(shape)?, levels)?));
    Ok(())
}

pub fn cuMipmappedArrayGetLevel(array: Out<Array>, mipmap: MipmappedArray, level: u32) -> Result {
    context::current()?;
    array.set(MIPMAPS.get(mipmap)?.levels.handle(level)?)
}

pub fn cuMipmappedArrayDestroy(mipmap: MipmappedArray) -> Result {
    context::current()?.drain();
    MIPMAPS.remove(mipmap)?.levels.destroy()
}

pub fn cuTexObjectCreate(
    created: Out<u64>,
    resource: Option<&ResourceDesc>,
    sampling: Option<&TextureDesc>,
    view: Option<&ResourceViewDesc>,
) -> Result {
    let context = context::current()?;
    let texture = TextureObject::new(
        &context,
        *given(resource)?,
        *given(sampling)?,
        view.copied(),
    )?;
    created.require()?.set(TEXTURES.add(texture));
    Ok(())
}

pub fn cuTexObjectDestroy(texture: u64) -> Result {
    TEXTURES.destroy(texture, &*context::current()?)
}

pub fn cuTexObjectGetResourceDesc(resource: Out<ResourceDesc>, texture: u64) -> Result {
    resource.set(context::current().and(TEXTURES.live.get(texture))?.resource)
}

pub fn cuTexObjectGetTextureDesc(sampling: Out<TextureDesc>, texture: u64) -> Result {
    sampling.set(context::current().and(TEXTURES.live.get(texture))?.sampling)
}

pub fn cuTexObjectGetResourceViewDesc(view: Out<ResourceViewDesc>, texture: u64) -> Result {
    view.set(given(
        context::current().and(TEXTURES.live.get(texture))?.view,
    )?)
}

pub fn cuSurfObjectCreate(created: Out<u64>, resource: Option<&ResourceDesc>) -> Result {
    let context = context::current()?;
    created
        .require()?
        .set(SURFACES.add(SurfaceObject::new(&context, *given(resource)?)?));
    Ok(())
}

pub fn cuSurfObjectDestroy(surface: u64) -> Result {
    SURFACES.destroy(surface, &*context::current()?)
}

pub fn cuSurfObjectGetResourceDesc(resource: Out<ResourceDesc>, surface: u64) -> Result {
    resource.set(context::current().and(SURFACES.live.get(surface))?.resource)
}
