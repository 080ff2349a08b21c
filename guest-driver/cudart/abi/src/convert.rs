//! The runtime's structures in the driver's form, where that takes no call to the driver.

use margay_abi::flags::texture::*;
use margay_abi::*;

use crate::codes::INVALID_MEMCPY_DIRECTION;
use crate::types::*;

impl CopyKind {
    /// The memory that the destination and the source are in.
    pub fn memories(self) -> Result<[MemoryType; 2]> {
        Ok(match self {
            Self::HostToHost => [MemoryType::HOST; 2],
            Self::HostToDevice => [MemoryType::DEVICE, MemoryType::HOST],
            Self::DeviceToHost => [MemoryType::HOST, MemoryType::DEVICE],
            Self::DeviceToDevice => [MemoryType::DEVICE; 2],
            Self::Default => [MemoryType::UNIFIED; 2],
            _ => return Err(INVALID_MEMCPY_DIRECTION),
        })
    }
}

impl Launch {
    /// The same, in the driver's form.
    pub fn to_driver(self) -> Result<LaunchConfig> {
        Ok(LaunchConfig {
            grid_x: self.grid.x,
            grid_y: self.grid.y,
            grid_z: self.grid.z,
            block_x: self.block.x,
            block_y: self.block.y,
            block_z: self.block.z,
            shared_bytes: self
                .shared_bytes
                .try_into()
                .or(Err(Status::INVALID_VALUE))?,
            stream: self.stream,
            attributes: self.attributes,
            attribute_count: self.attribute_count,
            ..LaunchConfig::default()
        })
    }
}

impl Resource {
    /// The same, in the driver's form.
    pub fn to_driver(self) -> Result<ResourceDesc> {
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

    /// The same as the driver's, in the runtime's form.
    pub fn from_driver(drivers: ResourceDesc) -> Result<Self> {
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
}

impl Sampling {
    /// The same, in the driver's form.
    pub fn to_driver(self) -> TextureDesc {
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

    /// The same as the driver's, in the runtime's form.
    pub fn from_driver(drivers: TextureDesc) -> Self {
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
