//! Modules and the linker.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;

use margay_abi::*;
use parking_lot::Mutex;

use crate::check::{convert, ensure, given, valid};
use crate::code::jit::{self, LINKS, Link, Options};
use crate::{caller, code, context, output};

/// What errors call an image that came from memory.
pub(super) const UNNAMED: &str = "image";

/// A name to search for. One that is not text matches nothing.
pub(super) fn symbol(name: Option<&CStr>) -> Result<&str> {
    given(name)?.to_str().or(Err(Status::NOT_FOUND))
}

/// The name and the contents of a file.
pub(super) fn read_image(path: Option<&CStr>) -> Result<(String, Vec<u8>)> {
    let path = given(path)?;
    let contents = std::fs::read(OsStr::from_bytes(path.to_bytes()));
    Ok((
        path.to_string_lossy().into(),
        contents.or(Err(Status::FILE_NOT_FOUND))?,
    ))
}

/// Gives a caller as many handles as it has room for.
pub(super) fn enumerate<H: Copy>(places: OutSlice<H>, handles: &[H]) -> Result {
    given(places)?
        .iter()
        .zip(handles)
        .for_each(|(place, &handle)| place.set(handle));
    Ok(())
}

fn load(module: Out<Module>, name: &str, image: &[u8], options: &Options) -> Result {
    let context = context::current()?;
    module.require()?;
    module.set(code::Module::load(&context, &jit::compile(name, image, options)?, None)?.handle)
}

pub fn cuModuleLoad(module: Out<Module>, path: Option<&CStr>) -> Result {
    context::current()?;
    let (name, image) = read_image(path)?;
    load(module, &name, &image, &Options::default())
}

pub fn cuModuleLoadDataEx(
    module: Out<Module>,
    image: HostPtr,
    _count: u32,
    options: Option<&[JitOption]>,
    values: OutSlice<HostPtr>,
) -> Result {
    load(
        module,
        UNNAMED,
        caller::image(image)?,
        &Options::new(options, values)?,
    )
}

pub fn cuModuleUnload(module: Module) -> Result {
    let module = code::module(module)?;
    ensure(!module.in_library, Status::NOT_PERMITTED)?;
    module.unload();
    output::flush();
    Ok(())
}

pub fn cuModuleGetLoadingMode(mode: Out<ModuleLoadingMode>) -> Result {
    mode.set(ModuleLoadingMode::EAGER_LOADING)
}

pub fn cuModuleGetFunction(function: Out<Function>, module: Module, name: Option<&CStr>) -> Result {
    let module = code::module(module)?;
    let index = module.code.program().find_kernel(symbol(name)?);
    function.set(module.functions[index.ok_or(Status::NOT_FOUND)?])
}

pub fn cuModuleGetFunctionCount(count: Out<u32>, module: Module) -> Result {
    count.set(convert(code::module(module)?.functions.len())?)
}

pub fn cuModuleEnumerateFunctions(
    functions: OutSlice<Function>,
    _count: u32,
    module: Module,
) -> Result {
    enumerate(functions, &code::module(module)?.functions)
}

pub fn cuModuleGetGlobal_v2(
    address: Out<DevicePtr>,
    len: Out<usize>,
    module: Module,
    name: Option<&CStr>,
) -> Result {
    let (start, size, _) = code::module(module)?.variable(symbol(name)?)?;
    address.offer(start);
    len.offer(size);
    valid(!address.is_null() || !len.is_null())
}

pub fn cuLinkCreate_v2(
    _count: u32,
    options: Option<&[JitOption]>,
    values: OutSlice<HostPtr>,
    state: Out<LinkState>,
) -> Result {
    context::current()?;
    state
        .require()?
        .set(LINKS.add(Mutex::new(Link::new(Options::new(options, values)?))));
    Ok(())
}

fn add_input(state: LinkState, kind: JitInputType, name: &str, image: &[u8]) -> Result {
    let link = LINKS.get(state)?;
    valid(kind.0 < JitInputType::NUM_INPUT_TYPES.0 && !image.is_empty())?;
    link.lock().add(name, image)
}

pub fn cuLinkAddData_v2(
    state: LinkState,
    kind: JitInputType,
    data: Option<&[u8]>,
    _len: usize,
    name: Option<&CStr>,
    _count: u32,
    options: Option<&[JitOption]>,
    values: OutSlice<HostPtr>,
) -> Result {
    Options::new(options, values)?;
    add_input(
        state,
        kind,
        &name.map_or(UNNAMED.into(), CStr::to_string_lossy),
        given(data)?,
    )
}

pub fn cuLinkAddFile_v2(
    state: LinkState,
    kind: JitInputType,
    path: Option<&CStr>,
    _count: u32,
    options: Option<&[JitOption]>,
    values: OutSlice<HostPtr>,
) -> Result {
    Options::new(options, values)?;
    let (name, image) = read_image(path)?;
    add_input(state, kind, &name, &image)
}

pub fn cuLinkComplete(state: LinkState, image: Out<HostPtr>, len: Out<usize>) -> Result {
    let link = LINKS.get(state)?;
    let mut link = link.lock();
    let linked = link.complete()?;
    len.offer(linked.len());
    image.set(HostPtr::new(linked.as_ptr()))
}

pub fn cuLinkDestroy(state: LinkState) -> Result {
    LINKS.remove(state).map(drop)
}
