//! Texture and surface references: the textures and surfaces that a module's code names.
//!
//! To a kernel, a reference is an object whose handle is the address of its variable. Each launch
//! makes those objects from what is bound at that moment, so no later change reaches it.

use std::collections::BTreeMap;
use std::sync::Arc;

use margay_abi::{
    AddressMode, ArrayFormat, LinearResource, ResourceDesc, ResourceType, Result, Status,
    SurfaceRef, TextureDesc, TextureRef, Union,
};
use margay_ptx_machine::{self as machine, VariableKind};
use parking_lot::Mutex;

use crate::context::Context;
use crate::registry::Registry;
use crate::texture::{SurfaceObject, TextureObject};

/// Every texture reference.
pub static TEXTURE_REFERENCES: Registry<TextureRef, Reference<TextureState>> =
    Registry::new(Status::INVALID_HANDLE);
/// Every surface reference, with the array that is bound to it.
pub static SURFACE_REFERENCES: Registry<SurfaceRef, Reference<Option<ResourceDesc>>> =
    Registry::new(Status::INVALID_HANDLE);

/// A texture or surface reference.
pub struct Reference<State> {
    /// Its context.
    pub context: Arc<Context>,
    /// Whether a module declares it, and so it ends only with that.
    pub in_module: bool,
    /// What the program has set.
    pub state: Mutex<State>,
}

impl<State: Default> Reference<State> {
    /// One to which nothing is bound.
    pub fn new(context: &Arc<Context>, in_module: bool) -> Self {
        Self {
            context: context.clone(),
            in_module,
            state: Mutex::default(),
        }
    }
}

/// What a program has set on a texture reference.
#[derive(Clone, Copy)]
pub struct TextureState {
    /// What is bound.
    pub resource: Option<ResourceDesc>,
    /// The format of a channel, and the number of channels.
    pub element: (ArrayFormat, u32),
    /// How it is read.
    pub sampling: TextureDesc,
}

impl Default for TextureState {
    fn default() -> Self {
        Self {
            resource: None,
            element: (ArrayFormat::FLOAT, 1),
            sampling: TextureDesc {
                address_mode: [AddressMode::CLAMP; 3],
                ..TextureDesc::default()
            },
        }
    }
}

impl TextureState {
    fn object(self, context: &Context) -> Option<TextureObject> {
        let mut bound = self.resource?;
        // Linear memory has no format of its own, and may be given one after it is bound.
        if bound.kind == ResourceType::LINEAR {
            let mut linear: LinearResource = bound.resource.member();
            (linear.format, linear.channels) = self.element;
            bound.resource = Union::new(linear);
        }
        TextureObject::new(context, bound, self.sampling, None).ok()
    }
}

/// A reference as a module declares it.
struct Declared<H> {
    name: String,
    address: u64,
    handle: H,
}

fn find<H: Copy>(declared: &[Declared<H>], name: &str) -> Result<H> {
    let found = declared.iter().find(|reference| reference.name == name);
    Ok(found.ok_or(Status::NOT_FOUND)?.handle)
}

/// The references of one module.
#[derive(Default)]
pub struct References {
    textures: Vec<Declared<TextureRef>>,
    surfaces: Vec<Declared<SurfaceRef>>,
}

impl References {
    /// Gives a handle to each reference that the code declares.
    pub fn declared_by(code: &machine::Module, context: &Arc<Context>) -> Self {
        let mut references = Self::default();
        for (variable, &address) in code.program().variables().iter().zip(code.addresses()) {
            match variable.kind {
                VariableKind::Texture => references.textures.push(Declared {
                    name: variable.name.clone(),
                    address,
                    handle: TEXTURE_REFERENCES.add(Reference::new(context, true)),
                }),
                VariableKind::Surface => references.surfaces.push(Declared {
                    name: variable.name.clone(),
                    address,
                    handle: SURFACE_REFERENCES.add(Reference::new(context, true)),
                }),
                _ => {}
            }
        }
        references
    }

    /// The texture reference with this name.
    pub fn texture(&self, name: &str) -> Result<TextureRef> {
        find(&self.textures, name)
    }

    /// The surface reference with this name.
    pub fn surface(&self, name: &str) -> Result<SurfaceRef> {
        find(&self.surfaces, name)
    }

    /// What is bound now. A reference whose memory is gone, or whose settings do not suit its
    /// elements, counts as unbound: a kernel faults only if it uses that one.
    pub fn bindings(&self, context: &Context) -> Bindings {
        let textures = self.textures.iter().filter_map(|declared| {
            let state = *TEXTURE_REFERENCES.get(declared.handle).ok()?.state.lock();
            Some((declared.address, Arc::new(state.object(context)?)))
        });
        let surfaces = self.surfaces.iter().filter_map(|declared| {
            let bound = *SURFACE_REFERENCES.get(declared.handle).ok()?.state.lock();
            let object = SurfaceObject::new(context, bound?).ok()?;
            Some((declared.address, Arc::new(object)))
        });
        Bindings {
            textures: textures.collect(),
            surfaces: surfaces.collect(),
        }
    }

    /// Ends their handles.
    pub fn release(&self) {
        for declared in &self.textures {
            let _ = TEXTURE_REFERENCES.remove(declared.handle);
        }
        for declared in &self.surfaces {
            let _ = SURFACE_REFERENCES.remove(declared.handle);
        }
    }
}

/// The objects that a module's references stand for in one launch, by their variables' addresses.
#[derive(Clone)]
pub struct Bindings {
    /// The bound texture references.
    pub textures: BTreeMap<u64, Arc<TextureObject>>,
    /// The bound surface references.
    pub surfaces: BTreeMap<u64, Arc<SurfaceObject>>,
}

/// Ends a context's references.
pub fn release_context(context: &Context) {
    TEXTURE_REFERENCES.remove_if(|reference| reference.context.id == context.id);
    SURFACE_REFERENCES.remove_if(|reference| reference.context.id == context.id);
}
