//! Descriptions of textures and surfaces. The driver owns their memory; the machine samples it.

pub(crate) mod interior;
pub(crate) mod sample;

/// How one channel of an element is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// An unsigned 8-bit integer.
    U8,
    /// An unsigned 16-bit integer.
    U16,
    /// An unsigned 32-bit integer.
    U32,
    /// A signed 8-bit integer.
    S8,
    /// A signed 16-bit integer.
    S16,
    /// A signed 32-bit integer.
    S32,
    /// A half-precision float.
    F16,
    /// A single-precision float.
    F32,
}

impl Format {
    /// The size of one channel.
    pub const fn bytes(self) -> u32 {
        match self {
            Self::U8 | Self::S8 => 1,
            Self::U16 | Self::S16 | Self::F16 => 2,
            Self::U32 | Self::S32 | Self::F32 => 4,
        }
    }
}

/// Elements in memory: an array, one level of a mipmap, or linear or pitched memory.
///
/// Element (x, y, z) lies at `address + z * slice_pitch + y * row_pitch + x * element size`.
/// Layers are slices, also for layered 1D images, whose height is 1. Face `f` of cubemap `n` is
/// slice `6 * n + f`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Image {
    /// The address of the first element.
    pub address: u64,
    /// The format of each channel.
    pub format: Format,
    /// Channels in an element: 1, 2 or 4.
    pub channels: u32,
    /// Elements in a row.
    pub width: u32,
    /// Rows in a slice; 1 for a 1D image.
    pub height: u32,
    /// Slices, layers or faces; 1 for a plain 1D or 2D image.
    pub depth: u32,
    /// Bytes from one row to the next.
    pub row_pitch: u64,
    /// Bytes from one slice to the next.
    pub slice_pitch: u64,
}

/// What a coordinate outside the image reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AddressMode {
    /// The image repeats. Without normalized coordinates this acts as `Clamp`.
    #[default]
    Wrap,
    /// The nearest edge.
    Clamp,
    /// The image repeats, mirrored. Without normalized coordinates this acts as `Clamp`.
    Mirror,
    /// The border colour.
    Border,
}

/// How neighbouring elements or levels are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Filter {
    /// The nearest one.
    #[default]
    Point,
    /// Linear interpolation, with weights of 8 fractional bits.
    Linear,
}

/// How a texture is read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampler {
    /// The address mode of each dimension.
    pub address_modes: [AddressMode; 3],
    /// The filter within a level.
    pub filter: Filter,
    /// Whether coordinates run from 0 to 1, rather than to the extent.
    pub normalized_coordinates: bool,
    /// Whether 8-bit and 16-bit integers are read as they are, rather than scaled to floats.
    pub read_as_integer: bool,
    /// Whether the colour channels of unsigned 8-bit elements are converted from sRGB.
    pub srgb: bool,
    /// The colour of [`AddressMode::Border`].
    pub border: [f32; 4],
    /// The filter between levels.
    pub mip_filter: Filter,
    /// What is added to the level of detail.
    pub mip_bias: f32,
    /// The lowest level of detail.
    pub min_mip_level: f32,
    /// The highest level of detail.
    pub max_mip_level: f32,
}

/// A texture object.
#[derive(Clone, Debug, PartialEq)]
pub struct Texture {
    /// The mipmap levels, largest first; one image unless it is mipmapped.
    pub levels: Vec<Image>,
    /// How it is read.
    pub sampler: Sampler,
}
