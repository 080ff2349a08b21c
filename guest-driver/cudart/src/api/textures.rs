//! Arrays, textures and surfaces.

use margay_abi::*;
use margay_cudart_abi::codes::INVALID_FILTER_SETTING;
use margay_cudart_abi::*;

use crate::copy::array_info;
use crate::cu;
use crate::errors::required;

fn shape(
    channels: Option<&ChannelFormat>,
    extent: Extent,
    flags: u32,
) -> Result<Array3DDescriptor> {
    let (format, channels) = required(channels)?.to_driver()?;
    let Extent {
        width,
        height,
        depth,
    } = extent;
    Ok(Array3DDescriptor {
        width,
        height,
        depth,
        format,
        channels,
        flags,
        padding: 0,
    })
}

pub fn cudaMallocArray(
    array: Out<Array>,
    channels: Option<&ChannelFormat>,
    width: usize,
    height: usize,
    flags: u32,
) -> Result {
    cudaMalloc3DArray(
        array,
        channels,
        Extent {
            width,
            height,
            depth: 0,
        },
        flags,
    )
}

pub fn cudaMalloc3DArray(
    array: Out<Array>,
    channels: Option<&ChannelFormat>,
    extent: Extent,
    flags: u32,
) -> Result {
    cu::cuArray3DCreate_v2(array, Some(&shape(channels, extent, flags)?))
}

pub fn cudaMallocMipmappedArray(
    mipmap: Out<MipmappedArray>,
    channels: Option<&ChannelFormat>,
    extent: Extent,
    levels: u32,
    flags: u32,
) -> Result {
    cu::cuMipmappedArrayCreate(mipmap, Some(&shape(channels, extent, flags)?), levels)
}

pub fn cudaFreeArray(array: Array) -> Result {
    if array.is_null() {
        Ok(())
    } else {
        cu::cuArrayDestroy(array)
    }
}

pub fn cudaFreeMipmappedArray(mipmap: MipmappedArray) -> Result {
    if mipmap.is_null() {
        Ok(())
    } else {
        cu::cuMipmappedArrayDestroy(mipmap)
    }
}

pub fn cudaGetChannelDesc(channels: Out<ChannelFormat>, array: Array) -> Result {
    channels.set(array_info(array)?.1)
}

pub fn cudaArrayGetInfo(
    channels: Out<ChannelFormat>,
    extent: Out<Extent>,
    flags: Out<u32>,
    array: Array,
) -> Result {
    let (shape, format) = array_info(array)?;
    channels.offer(format);
    extent.offer(Extent {
        width: shape.width,
        height: shape.height,
        depth: shape.depth,
    });
    flags.offer(shape.flags);
    Ok(())
}

/// The format of the elements that a filter would blend. Linear memory is never filtered.
fn filtered_format(resource: &Resource) -> Result<Option<ChannelFormat>> {
    let array = match resource.kind {
        ResourceType::ARRAY => resource.resource.member(),
        ResourceType::MIPMAPPED_ARRAY => {
            cu::get(|level| cu::cuMipmappedArrayGetLevel(level, resource.resource.member(), 0))?
        }
        ResourceType::PITCH2D => {
            return Ok(Some(resource.resource.member::<PitchedMemory>().channels));
        }
        _ => return Ok(None),
    };
    Ok(Some(array_info(array)?.1))
}

pub fn cudaCreateTextureObject(
    texture: Out<u64>,
    resource: Option<&Resource>,
    sampling: Option<&Sampling>,
    view: Option<&View>,
) -> Result {
    let (resource, sampling) = (required(resource)?, required(sampling)?);
    let backing = resource.to_driver()?;
    let keeps_format = view.is_none_or(|view| view.format == ViewFormat::NONE);
    if (sampling.filter_mode, sampling.read_mode) == (FilterMode::LINEAR, ReadMode::ElementType)
        && keeps_format
        && filtered_format(resource)?.is_some_and(ChannelFormat::is_integer)
    {
        return Err(INVALID_FILTER_SETTING);
    }
    let view = view.copied().map(resize);
    cu::cuTexObjectCreate(
        texture,
        Some(&backing),
        Some(&sampling.to_driver()),
        view.as_ref(),
    )
}

pub fn cudaDestroyTextureObject(texture: u64) -> Result {
    if texture == 0 {
        Ok(())
    } else {
        cu::cuTexObjectDestroy(texture)
    }
}

fn resource_of(object: u64, query: fn(Out<ResourceDesc>, u64) -> Result) -> Result<Resource> {
    Resource::from_driver(cu::get(|resource| query(resource, object))?)
}

pub fn cudaGetTextureObjectResourceDesc_12(resource: Out<Resource>, texture: u64) -> Result {
    resource.set(resource_of(texture, cu::cuTexObjectGetResourceDesc)?)
}

pub fn cudaGetTextureObjectResourceDesc_13(resource: Out<Resource13>, texture: u64) -> Result {
    resource.set(resize(resource_of(
        texture,
        cu::cuTexObjectGetResourceDesc,
    )?))
}

pub fn cudaGetTextureObjectTextureDesc(sampling: Out<Sampling>, texture: u64) -> Result {
    let drivers = cu::get(|drivers| cu::cuTexObjectGetTextureDesc(drivers, texture))?;
    sampling.set(Sampling::from_driver(drivers))
}

pub fn cudaGetTextureObjectResourceViewDesc_12(view: Out<View>, texture: u64) -> Result {
    view.set(resize(cu::get(|view| {
        cu::cuTexObjectGetResourceViewDesc(view, texture)
    })?))
}

pub fn cudaCreateSurfaceObject(surface: Out<u64>, resource: Option<&Resource>) -> Result {
    cu::cuSurfObjectCreate(surface, Some(&required(resource)?.to_driver()?))
}

pub fn cudaDestroySurfaceObject(surface: u64) -> Result {
    if surface == 0 {
        Ok(())
    } else {
        cu::cuSurfObjectDestroy(surface)
    }
}

pub fn cudaGetSurfaceObjectResourceDesc_12(resource: Out<Resource>, surface: u64) -> Result {
    resource.set(resource_of(surface, cu::cuSurfObjectGetResourceDesc)?)
}

pub fn cudaGetSurfaceObjectResourceDesc_13(resource: Out<Resource13>, surface: u64) -> Result {
    resource.set(resize(resource_of(
        surface,
        cu::cuSurfObjectGetResourceDesc,
    )?))
}
