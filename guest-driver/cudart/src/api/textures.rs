//! Arrays, textures and surfaces.

use margay_abi::flags::texture::*;
use margay_abi::*;

use crate::copy::array_info;
use crate::cu;
use crate::errors::{INVALID_FILTER_SETTING, required};
use crate::types::*;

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

impl Resource {
    fn to_driver(self) -> Result<ResourceDesc> {
        let resource = match self.kind {
            ResourceType::ARRAY | ResourceType::MIPMAPPED_ARRAY => {
                Union::new(self.resource.member::<u64>())
            }
            ResourceType::LINEAR => {
                let LinearMemory {
                    address,
                    channels,
                    len,
                    ..
                } = self.resource.member();
                let (format, channels) = channels.to_driver()?;
                Union::new(LinearResource {
                    address,
                    format,
                    channels,
                    len,
                })
            }
            ResourceType::PITCH2D => {
                let PitchedMemory {
                    address,
                    channels,
                    width,
                    height,
                    pitch,
                    ..
                } = self.resource.member();
                let (format, channels) = channels.to_driver()?;
                Union::new(PitchedResource {
                    address,
                    format,
                    channels,
                    width,
                    height,
                    pitch,
                })
            }
            _ => return Err(Status::INVALID_VALUE),
        };
        Ok(ResourceDesc {
            kind: self.kind,
            resource,
            ..ResourceDesc::default()
        })
    }

    fn from_driver(drivers: ResourceDesc) -> Result<Self> {
        let padding = 0;
        let resource = match drivers.kind {
            ResourceType::LINEAR => {
                let LinearResource {
                    address,
                    format,
                    channels,
                    len,
                } = drivers.resource.member();
                let channels = ChannelFormat::from_driver(format, channels)?;
                Union::new(LinearMemory {
                    address,
                    channels,
                    padding,
                    len,
                })
            }
            ResourceType::PITCH2D => {
                let PitchedResource {
                    address,
                    format,
                    channels,
                    width,
                    height,
                    pitch,
                } = drivers.resource.member();
                let channels = ChannelFormat::from_driver(format, channels)?;
                Union::new(PitchedMemory {
                    address,
                    channels,
                    padding,
                    width,
                    height,
                    pitch,
                })
            }
            _ => Union::new(drivers.resource.member::<u64>()),
        };
        Ok(Self {
            kind: drivers.kind,
            padding,
            resource,
        })
    }

    /// The format of the elements that a filter would blend. Linear memory is never filtered.
    fn filtered_format(self) -> Result<Option<ChannelFormat>> {
        let array = match self.kind {
            ResourceType::ARRAY => self.resource.member(),
            ResourceType::MIPMAPPED_ARRAY => {
                cu::get(|level| cu::cuMipmappedArrayGetLevel(level, self.resource.member(), 0))?
            }
            ResourceType::PITCH2D => {
                return Ok(Some(self.resource.member::<PitchedMemory>().channels));
            }
            _ => return Ok(None),
        };
        Ok(Some(array_info(array)?.1))
    }
}

impl Sampling {
    fn to_driver(self) -> TextureDesc {
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        TextureDesc {
            address_mode: self.address_mode,
            filter_mode: self.filter_mode,
            flags: flag(self.read_mode == ReadMode::ElementType, READ_AS_INTEGER)
                | flag(self.normalized_coordinates != 0, NORMALIZED_COORDINATES)
                | flag(self.srgb != 0, SRGB)
                | flag(
                    self.disable_trilinear_optimization != 0,
                    DISABLE_TRILINEAR_OPTIMIZATION,
                )
                | flag(self.seamless_cubemap != 0, SEAMLESS_CUBEMAP),
            max_anisotropy: self.max_anisotropy,
            mipmap_filter_mode: self.mipmap_filter_mode,
            mipmap_level_bias: self.mipmap_level_bias,
            min_mipmap_level: self.min_mipmap_level,
            max_mipmap_level: self.max_mipmap_level,
            border_color: self.border_color,
            ..TextureDesc::default()
        }
    }

    fn from_driver(drivers: TextureDesc) -> Self {
        let has = |flag: u32| drivers.flags & flag != 0;
        Self {
            address_mode: drivers.address_mode,
            filter_mode: drivers.filter_mode,
            read_mode: if has(READ_AS_INTEGER) {
                ReadMode::ElementType
            } else {
                ReadMode::NormalizedFloat
            },
            srgb: has(SRGB).into(),
            border_color: drivers.border_color,
            normalized_coordinates: has(NORMALIZED_COORDINATES).into(),
            max_anisotropy: drivers.max_anisotropy,
            mipmap_filter_mode: drivers.mipmap_filter_mode,
            mipmap_level_bias: drivers.mipmap_level_bias,
            min_mipmap_level: drivers.min_mipmap_level,
            max_mipmap_level: drivers.max_mipmap_level,
            disable_trilinear_optimization: has(DISABLE_TRILINEAR_OPTIMIZATION).into(),
            seamless_cubemap: has(SEAMLESS_CUBEMAP).into(),
        }
    }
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
        && resource
            .filtered_format()?
            .is_some_and(ChannelFormat::is_integer)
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
