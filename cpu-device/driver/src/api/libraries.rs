//! Libraries and their kernels.

use std::ffi::CStr;

use margay_abi::*;
use margay_ptx_machine::VariableKind;

use super::functions::give_parameter;
use super::modules::{UNNAMED, enumerate, read_image, symbol};
use crate::check::{convert, ensure, given, valid};
use crate::code::jit::{self, Options};
use crate::code::library::{self, KERNELS, LIBRARIES};
use crate::{caller, context, device};

fn load(
    library: Out<Library>,
    name: &str,
    image: &[u8],
    options: &Options,
    own_options: Option<&[LibraryOption]>,
) -> Result {
    valid(
        given(own_options)?
            .iter()
            .all(|option| option.name().is_some()),
    )?;
    library
        .require()?
        .set(library::Library::create(jit::compile(
            name, image, options,
        )?));
    Ok(())
}

pub fn cuLibraryLoadData(
    library: Out<Library>,
    image: HostPtr,
    options: Option<&[JitOption]>,
    values: OutSlice<HostPtr>,
    _count: u32,
    own_options: Option<&[LibraryOption]>,
    _own_values: Option<&[HostPtr]>,
    _own_count: u32,
) -> Result {
    load(
        library,
        UNNAMED,
        caller::image(image)?,
        &Options::new(options, values)?,
        own_options,
    )
}

pub fn cuLibraryLoadFromFile(
    library: Out<Library>,
    path: Option<&CStr>,
    options: Option<&[JitOption]>,
    values: OutSlice<HostPtr>,
    _count: u32,
    own_options: Option<&[LibraryOption]>,
    _own_values: Option<&[HostPtr]>,
    _own_count: u32,
) -> Result {
    let (name, image) = read_image(path)?;
    load(
        library,
        &name,
        &image,
        &Options::new(options, values)?,
        own_options,
    )
}

pub fn cuLibraryUnload(library: Library) -> Result {
    LIBRARIES.remove(library)?.unload();
    Ok(())
}

pub fn cuLibraryGetKernel(kernel: Out<Kernel>, library: Library, name: Option<&CStr>) -> Result {
    let library = LIBRARIES.get(library)?;
    let index = library.program.find_kernel(symbol(name)?);
    kernel.set(library.kernels[index.ok_or(Status::NOT_FOUND)?])
}

pub fn cuLibraryGetKernelCount(count: Out<u32>, library: Library) -> Result {
    count.set(convert(LIBRARIES.get(library)?.kernels.len())?)
}

pub fn cuLibraryEnumerateKernels(
    kernels: OutSlice<Kernel>,
    _count: u32,
    library: Library,
) -> Result {
    enumerate(kernels, &LIBRARIES.get(library)?.kernels)
}

fn module_here(library: Library) -> Result<std::sync::Arc<crate::code::Module>> {
    LIBRARIES.get(library)?.module(&context::current()?)
}

pub fn cuLibraryGetModule(module: Out<Module>, library: Library) -> Result {
    module.set(module_here(library)?.handle)
}

pub fn cuLibraryGetGlobal(
    address: Out<DevicePtr>,
    len: Out<usize>,
    library: Library,
    name: Option<&CStr>,
) -> Result {
    super::cuModuleGetGlobal_v2(address, len, module_here(library)?.handle, name)
}

pub fn cuLibraryGetManaged(
    address: Out<DevicePtr>,
    len: Out<usize>,
    library: Library,
    name: Option<&CStr>,
) -> Result {
    let (.., kind) = module_here(library)?.variable(symbol(name)?)?;
    ensure(kind == VariableKind::Managed, Status::NOT_FOUND)?;
    cuLibraryGetGlobal(address, len, library, name)
}

/// Unified functions need compute capability 9.0, so no program that loads here has one.
pub fn cuLibraryGetUnifiedFunction(
    _address: Out<u64>,
    library: Library,
    _name: Option<&CStr>,
) -> Result {
    LIBRARIES.get(library)?;
    Err(Status::NOT_FOUND)
}

pub fn cuKernelGetFunction(function: Out<Function>, kernel: Kernel) -> Result {
    function.set(KERNELS.get(kernel)?.function(&context::current()?)?.handle)
}

pub fn cuKernelGetLibrary(library: Out<Library>, kernel: Kernel) -> Result {
    library.set(KERNELS.get(kernel)?.library.handle)
}

pub fn cuKernelGetAttribute(
    value: Out<i32>,
    attribute: FunctionAttribute,
    kernel: Kernel,
    ordinal: Device,
) -> Result {
    let kernel = KERNELS.get(kernel)?;
    let settings = kernel.library.settings(kernel.index, device::get(ordinal)?);
    value.set(settings.lock().get(kernel.kernel(), attribute)?)
}

pub fn cuKernelSetAttribute(
    attribute: FunctionAttribute,
    value: i32,
    kernel: Kernel,
    ordinal: Device,
) -> Result {
    let kernel = KERNELS.get(kernel)?;
    let settings = kernel.library.settings(kernel.index, device::get(ordinal)?);
    settings.lock().set(kernel.kernel(), attribute, value)
}

/// A preference, which a device is free to ignore.
pub fn cuKernelSetCacheConfig(kernel: Kernel, config: CacheConfig, ordinal: Device) -> Result {
    KERNELS.get(kernel).and(device::get(ordinal))?;
    valid(config.name().is_some())
}

pub fn cuKernelGetParamInfo(
    kernel: Kernel,
    index: usize,
    offset: Out<usize>,
    len: Out<usize>,
) -> Result {
    give_parameter(KERNELS.get(kernel)?.kernel(), index, offset, len)
}

pub fn cuKernelGetName(name: Out<HostPtr>, kernel: Kernel) -> Result {
    name.set(HostPtr::new(KERNELS.get(kernel)?.name.as_ptr()))
}
