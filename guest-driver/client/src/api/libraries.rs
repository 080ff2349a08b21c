//! Libraries and their kernels, which belong to no context, and so exist at every site.

use std::ffi::CStr;

use margay_abi::*;
use margay_wire::messages::{Bytes, JitOptions};
use margay_wire::sites::Site;
use rustc_hash::FxHashMap;

use super::modules::{forget, variable};
use crate::report::refuse;
use crate::session::{Session, session};
use crate::{forward, thread};

/// With several sites, the ids that one library or kernel has at each.
#[derive(Default)]
pub struct Namesakes {
    /// By any of those ids: its library, and all of them by site. Zero where it is missing.
    ids: FxHashMap<u64, (Library, Vec<u64>)>,
    /// The one site that may use each library whose managed variables the program has asked for.
    homes: FxHashMap<Library, Site>,
}

impl Namesakes {
    /// The id at `site`. If there is none it stays as it is, for the worker to refuse.
    pub fn at(&self, site: Site, id: u64) -> u64 {
        let there = self.ids.get(&id).map(|(_, ids)| ids[site.index()]);
        there.filter(|&id| id != 0).unwrap_or(id)
    }

    /// The id by which the program knows it.
    pub fn public(&self, id: u64) -> u64 {
        let all = self.ids.get(&id).map_or(&[][..], |(_, ids)| ids);
        all.iter().copied().find(|&id| id != 0).unwrap_or(id)
    }

    fn insert(&mut self, library: Library, ids: &[u64]) {
        let entries = ids.iter().map(|&id| (id, (library, ids.to_vec())));
        self.ids.extend(entries.filter(|&(id, _)| id != 0));
    }

    fn confine(&mut self, library: Library, site: Site) {
        self.homes.entry(library).or_insert(site);
    }

    /// Fails if `id` is of a library that is kept to another site.
    pub fn require_at(&self, site: Site, id: u64) -> Result {
        let home = (self.ids.get(&id)).and_then(|(library, _)| self.homes.get(library));
        match home {
            Some(&home) if home != site => Err(refuse(
                "using code with __managed__ variables on GPUs of several nodes",
                "allocate the data with cudaMallocManaged",
            )),
            _ => Ok(()),
        }
    }

    fn remove(&mut self, library: Library) {
        self.homes.remove(&library);
        self.ids.retain(|_, (owner, _)| *owner != library);
    }
}

/// Makes a call at every site, and notes the ids that it gives as one object's. It fails only if
/// it does everywhere, since one node's GPUs may lack code in a library that they never use.
fn everywhere<H: Handle>(
    session: &Session,
    library: Option<Library>,
    mut call: impl FnMut() -> Result<H>,
) -> Result<H> {
    let outcomes: Vec<_> = (session.channels.sites())
        .map(|site| thread::at_site(site, &mut call))
        .collect();
    let first = *outcomes
        .iter()
        .find(|id| id.is_ok())
        .unwrap_or(&outcomes[0]);
    let first = first?;
    if session.channels.are_several() {
        let ids: Vec<_> = outcomes.iter().map(|id| id.map_or(0, H::bits)).collect();
        let library = library.unwrap_or(Library(first.bits()));
        session.registry.write().namesakes.insert(library, &ids);
    }
    Ok(first)
}

/// Loads a library. What comes back in `options` is from the last site.
pub(super) fn load(image: &[u8], options: &mut JitOptions) -> Result<Library> {
    let asked = options.clone();
    everywhere(session()?, None, || {
        options.clone_from(&asked);
        super::images::load_library(image, options)
    })
}

pub fn cuLibraryUnload(library: Library) -> Result {
    let session = session()?;
    everywhere(session, Some(library), || {
        forward::cuLibraryUnload(library).map(|()| Library::NULL)
    })?;
    session.registry.write().namesakes.remove(library);
    forget(library.0)
}

pub fn cuLibraryGetKernel(
    kernel: Out<'_, Kernel>,
    library: Library,
    name: Option<&CStr>,
) -> Result {
    let session = session()?;
    kernel.require()?;
    kernel.set(everywhere(session, Some(library), || {
        let mut found = Kernel::NULL;
        forward::cuLibraryGetKernel((&mut found).into(), library, name).map(|()| found)
    })?)
}

pub fn cuLibraryEnumerateKernels(
    kernels: OutSlice<'_, Kernel>,
    count: u32,
    library: Library,
) -> Result {
    forward::cuLibraryEnumerateKernels(kernels, count, library)?;
    if !session()?.channels.are_several() {
        return Ok(());
    }
    // Only its name finds a kernel at the other sites.
    let mut listed = kernels.unwrap_or_default().iter();
    listed.try_for_each(|place| {
        let (mut kernel, mut name) = (place.get(), Bytes::default());
        if !kernel.is_null() {
            forward::margayFunctionName(Function(kernel.0), &mut name)?;
            let name = CStr::from_bytes_until_nul(&name.0).ok();
            cuLibraryGetKernel((&mut kernel).into(), library, name)?;
            place.set(kernel);
        }
        Ok(())
    })
}

/// Each site has a managed variable of its own, and the program can share only one. So the library
/// is then kept to this site: at another, its kernels would work on values that nobody sees.
pub fn cuLibraryGetManaged(
    address: Out<'_, DevicePtr>,
    len: Out<'_, usize>,
    library: Library,
    name: Option<&CStr>,
) -> Result {
    let session = session()?;
    variable(address, len, library.0, |address, len| {
        forward::cuLibraryGetManaged(address, len, library, name)
    })?;
    if session.channels.are_several() {
        session
            .registry
            .write()
            .namesakes
            .confine(library, thread::site());
    }
    Ok(())
}
