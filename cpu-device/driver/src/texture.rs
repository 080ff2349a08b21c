//! Texture and surface objects.

use std::sync::Arc;

use margay_abi::flags::{array::SURFACE_LDST, texture as flag};
use margay_abi::{
    self as abi, Access, FilterMode, LinearResource, PitchedResource, ResourceDesc, ResourceType,
    ResourceViewDesc, Result, Status, TextureDesc, ViewFormat,
};
use margay_ptx_machine::texture::{AddressMode, Filter, Format, Image, Sampler, Texture};

use crate::check::{convert, given, known_flags, valid};
use crate::context::Context;
use crate::device::{TEXTURE_ALIGNMENT, TEXTURE_PITCH_ALIGNMENT, extent};
use crate::memory::Hold;
use crate::memory::array::{self, ARRAYS, Array, Element, MIPMAPS, PLANAR, unsupported_format};
use crate::memory::space::{self, Span};
use crate::registry::Registry;

/// Every texture object.
pub static TEXTURES: Objects<TextureObject> = Objects::new();
/// Every surface object.
pub static SURFACES: Objects<SurfaceObject> = Objects::new();

/// Objects that kernels name by number. One that is destroyed stays for the kernels queued before.
pub struct Objects<T> {
    /// Those that the program may name.
    pub live: Registry<u64, T>,
    /// Those that kernels may name.
    pub reachable: Registry<u64, T>,
}

impl<T: Send + Sync> Objects<T> {
    const fn new() -> Self {
        Self {
            live: Registry::new(Status::INVALID_VALUE),
            reachable: Registry::new(Status::INVALID_VALUE),
        }
    }

    /// Adds an object under a new number.
    pub fn add(&self, object: T) -> u64 {
        let object = Arc::new(object);
        let number = self.reachable.add(object.clone());
        self.live.insert(number, object);
        number
    }

    /// Destroys an object of a context. Zero names none.
    pub fn destroy(&'static self, number: u64, context: &Context) -> Result {
        if number != 0 {
            self.live.remove(number)?;
            context.after_work(move || drop(self.reachable.remove(number)));
        }
        Ok(())
    }

    fn remove_if(&self, doomed: impl Fn(&T) -> bool) {
        self.live.remove_if(&doomed);
        self.reachable.remove_if(&doomed);
    }
}

/// A texture object.
pub struct TextureObject {
    /// The id of its context.
    pub context: u64,
    /// What backs it, as the program described that.
    pub resource: ResourceDesc,
    /// How it is read, as the program described that.
    pub sampling: TextureDesc,
    /// The part that it sees, as the program described that.
    pub view: Option<ResourceViewDesc>,
    /// What kernels sample.
    pub texture: Arc<Texture>,
    _memory: Hold,
}

impl TextureObject {
    /// Checks the descriptions.
    pub fn new(
        context: &Context,
        resource: ResourceDesc,
        sampling: TextureDesc,
        view: Option<ResourceViewDesc>,
    ) -> Result<Self> {
        let mut backing = Backing::new(&resource)?;
        if let Some(view) = &view {
            valid(matches!(
                resource.kind,
                ResourceType::ARRAY | ResourceType::MIPMAPPED_ARRAY
            ))?;
            backing.narrow(view)?;
        }
        let mut sampler = sampler(&sampling, backing.element)?;
        if resource.kind == ResourceType::LINEAR {
            // Linear memory is only fetched by index, and reads as zero out of range.
            let Sampler {
                read_as_integer,
                srgb,
                ..
            } = sampler;
            let address_modes = [AddressMode::Border; 3];
            sampler = Sampler {
                read_as_integer,
                srgb,
                address_modes,
                ..Sampler::default()
            };
        }
        let gives_floats = match backing.element.format {
            Format::F16 | Format::F32 => true,
            Format::U32 | Format::S32 => false,
            _ => !sampler.read_as_integer,
        };
        valid(gives_floats || sampler.filter == Filter::Point)?;
        let texture = Arc::new(Texture {
            levels: backing.levels,
            sampler,
        });
        Ok(Self {
            context: context.id,
            resource,
            sampling,
            view,
            texture,
            _memory: backing.memory,
        })
    }
}

/// The elements under a texture.
struct Backing {
    element: Element,
    levels: Vec<Image>,
    memory: Hold,
}

impl Backing {
    fn new(description: &ResourceDesc) -> Result<Self> {
        valid(description.flags == 0)?;
        let resource = &description.resource;
        match description.kind {
            ResourceType::ARRAY => {
                let array = array::get(resource.member())?;
                Ok(Self {
                    element: array.element,
                    levels: vec![array.image],
                    memory: array,
                })
            }
            ResourceType::MIPMAPPED_ARRAY => {
                let mipmap = MIPMAPS.get(resource.member())?;
                let levels = mipmap
                    .levels
                    .0
                    .iter()
                    .map(|(_, array)| array.image)
                    .collect();
                Ok(Self {
                    element: mipmap.levels.0[0].1.element,
                    levels,
                    memory: mipmap,
                })
            }
            ResourceType::LINEAR => {
                let LinearResource {
                    address,
                    format,
                    channels,
                    len,
                } = resource.member();
                let element = Element::new(format, channels)?;
                valid(len / element.bytes() <= extent::LINEAR_WIDTH as usize)?;
                // Programs give lengths that run past their allocations, and fetch nothing there.
                let (start, allocated) = given(space::find(address))?.range();
                let len = len.min(allocated.saturating_sub(convert(address - start)?));
                Self::in_memory(element, address, [len / element.bytes(), 1], len)
            }
            ResourceType::PITCH2D => {
                let PitchedResource {
                    address,
                    format,
                    channels,
                    width,
                    height,
                    pitch,
                } = resource.member();
                let element = Element::new(format, channels)?;
                valid(
                    width <= extent::WIDTH as usize && height <= extent::PITCHED_HEIGHT as usize,
                )?;
                valid((width * element.bytes()..=extent::PITCH as usize).contains(&pitch))?;
                valid(pitch.is_multiple_of(TEXTURE_PITCH_ALIGNMENT as usize))?;
                Self::in_memory(element, address, [width, height], pitch)
            }
            _ => Err(Status::INVALID_VALUE),
        }
    }

    fn in_memory(
        element: Element,
        address: u64,
        [width, height]: [usize; 2],
        pitch: usize,
    ) -> Result<Self> {
        valid(width > 0 && height > 0 && address.is_multiple_of(TEXTURE_ALIGNMENT.into()))?;
        let span = Span::known(
            address,
            (height - 1) * pitch + width * element.bytes(),
            Access::READ,
        )?;
        let levels = vec![element.image(address, [width, height, 1], pitch)?];
        Ok(Self {
            element,
            levels,
            memory: Arc::new(span),
        })
    }

    /// Keeps the levels and layers that a view names, and gives them its format.
    fn narrow(&mut self, view: &ResourceViewDesc) -> Result {
        let element = view_element(view.format)?.unwrap_or(self.element);
        let whole = self.levels[0];
        valid(element.bytes() == self.element.bytes() && view.width == whole.width as usize)?;
        valid(view.height.max(1) == whole.height as usize)?;
        valid(view.first_level <= view.last_level && view.first_layer <= view.last_layer)?;
        let levels = given(
            self.levels
                .get(view.first_level as usize..=view.last_level as usize),
        )?;
        self.levels = levels.to_vec();
        self.element = element;
        for level in &mut self.levels {
            (level.format, level.channels) = (element.format, element.channels);
            if view.last_layer > 0 {
                valid(view.last_layer < level.depth)?;
                level.address += u64::from(view.first_layer) * level.slice_pitch;
                level.depth = view.last_layer - view.first_layer + 1;
            }
        }
        Ok(())
    }
}

fn view_element(format: ViewFormat) -> Result<Option<Element>> {
    use Format::*;
    valid(format.name().is_some())?;
    let Some(index) = format.0.checked_sub(ViewFormat::UINT_1X8.0) else {
        return Ok(None);
    };
    // The plain formats come in threes, with one, two and four channels.
    match [U8, S8, U16, S16, U32, S32, F16, F32].get(convert::<usize>(index / 3)?) {
        Some(&format) => Ok(Some(Element {
            format,
            channels: 1 << (index % 3),
            normalized: false,
        })),
        None => Err(unsupported_format(format)),
    }
}

fn sampler(description: &TextureDesc, element: Element) -> Result<Sampler> {
    known_flags(description.flags, flag::KNOWN)?;
    let has = |flag| description.flags & flag != 0;
    let filter = |mode| match mode {
        FilterMode::POINT => Ok(Filter::Point),
        FilterMode::LINEAR => Ok(Filter::Linear),
        _ => Err(Status::INVALID_VALUE),
    };
    let [x, y, z] = description.address_mode.map(|mode| match mode {
        abi::AddressMode::WRAP => Ok(AddressMode::Wrap),
        abi::AddressMode::CLAMP => Ok(AddressMode::Clamp),
        abi::AddressMode::MIRROR => Ok(AddressMode::Mirror),
        abi::AddressMode::BORDER => Ok(AddressMode::Border),
        _ => Err(Status::INVALID_VALUE),
    });
    Ok(Sampler {
        address_modes: [x?, y?, z?],
        filter: filter(description.filter_mode)?,
        normalized_coordinates: has(flag::NORMALIZED_COORDINATES),
        read_as_integer: has(flag::READ_AS_INTEGER) && !element.normalized,
        srgb: has(flag::SRGB),
        border: description.border_color,
        mip_filter: filter(description.mipmap_filter_mode)?,
        mip_bias: description.mipmap_level_bias,
        min_mip_level: description.min_mipmap_level,
        max_mip_level: description.max_mipmap_level,
    })
}

/// A surface object.
pub struct SurfaceObject {
    /// The id of its context.
    pub context: u64,
    /// What backs it, as the program described that.
    pub resource: ResourceDesc,
    /// Its array.
    pub array: Arc<Array>,
}

impl SurfaceObject {
    /// Checks a description.
    pub fn new(context: &Context, resource: ResourceDesc) -> Result<Self> {
        valid(resource.kind == ResourceType::ARRAY && resource.flags == 0)?;
        let array = array::get(resource.resource.member())?;
        valid(array.shape.flags & SURFACE_LDST != 0)?;
        Ok(Self {
            context: context.id,
            resource,
            array,
        })
    }
}

/// Ends a context's textures, surfaces and arrays.
pub fn release_context(context: &Context) {
    TEXTURES.remove_if(|texture| texture.context == context.id);
    SURFACES.remove_if(|surface| surface.context == context.id);
    MIPMAPS.remove_if(|mipmap| mipmap.context == context.id);
    PLANAR.remove_if(|planar| planar.context == context.id);
    ARRAYS.remove_if(|array| array.context == context.id);
}
