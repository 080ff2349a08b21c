//! Loading and linking images. Files are read here, since their paths mean nothing on the host.

use std::cell::Cell;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::slice;

use margay_abi::image::{self, Format};
use margay_abi::*;
use margay_wire::messages::{Bytes, JitOptions};

use super::{given, images, require};
use crate::forward;
use crate::report::refuse;
use crate::session::session;

/// A caller's options, and where their results go.
#[derive(Clone)]
struct Options {
    sent: JitOptions,
    /// The caller's array of values, which the driver API lets a linker keep.
    values: HostPtr,
}

impl Options {
    fn new(options: Option<&[JitOption]>, values: OutSlice<'_, HostPtr>) -> Result<Self> {
        let (options, values) = (given(options)?, values.unwrap_or_default());
        require(options.len() == values.len())?;
        let sent = JitOptions {
            options: options.to_vec(),
            values: values.iter().map(|value| value.get().address()).collect(),
            ..JitOptions::default()
        };
        Ok(Self {
            sent,
            values: HostPtr::new(values.as_ptr()),
        })
    }

    /// Runs a call that takes the options, and gives the caller what it made of them.
    ///
    /// # Safety
    /// As for [`deliver`](Self::deliver).
    unsafe fn apply(&self, call: impl FnOnce(&mut JitOptions) -> Result) -> Result {
        let mut returned = self.sent.clone();
        let outcome = call(&mut returned);
        // SAFETY: passed on to the caller.
        unsafe { self.deliver(&returned) };
        outcome
    }

    /// # Safety
    /// The caller's array of values, and the log buffers that it named, must still be writable.
    unsafe fn deliver(&self, returned: &JitOptions) {
        let sent = || {
            self.sent
                .options
                .iter()
                .copied()
                .zip(self.sent.values.iter().copied())
        };
        let write_log = |buffer: u64, size_option, text: &[u8]| {
            let size = sent()
                .find(|(option, _)| *option == size_option)
                .map_or(0, |(_, size)| size & u64::from(u32::MAX));
            if buffer != 0 {
                // SAFETY: passed on to the caller.
                write_text(
                    unsafe {
                        slice::from_raw_parts(
                            HostPtr::at(buffer).cast::<Cell<u8>>(),
                            HostPtr::at(size).0,
                        )
                    },
                    text,
                );
            }
        };
        for (index, ((option, before), &after)) in sent().zip(&returned.values).enumerate() {
            match option {
                JitOption::INFO_LOG_BUFFER => write_log(
                    before,
                    JitOption::INFO_LOG_BUFFER_SIZE_BYTES,
                    &returned.info_log,
                ),
                JitOption::ERROR_LOG_BUFFER => write_log(
                    before,
                    JitOption::ERROR_LOG_BUFFER_SIZE_BYTES,
                    &returned.error_log,
                ),
                // SAFETY: passed on to the caller.
                _ if after != before => unsafe {
                    self.values.cast::<u64>().add(index).write(after)
                },
                _ => {}
            }
        }
    }
}

pub struct Linker {
    options: Options,
    /// The last output, which the program may use until it destroys the linker.
    image: Vec<u8>,
}

/// A file's contents. Text gets the NUL that ends an image.
fn read_file(path: Option<&CStr>) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = File::open(OsStr::from_bytes(given(path)?.to_bytes()));
    file.and_then(|file| file.take(image::MAX_LEN as u64).read_to_end(&mut bytes))
        .map_err(|_| Status::FILE_NOT_FOUND)?;
    if Format::of(&bytes) == Format::Text {
        bytes.push(0);
    }
    Ok(bytes)
}

pub fn cuModuleLoad(module: Out<'_, Module>, path: Option<&CStr>) -> Result {
    module.require()?;
    module.set(images::load_module(
        &read_file(path)?,
        &mut JitOptions::default(),
    )?)
}

pub unsafe fn cuModuleLoadDataEx(
    module: Out<'_, Module>,
    image: HostPtr,
    _count: u32,
    options: Option<&[JitOption]>,
    values: OutSlice<'_, HostPtr>,
) -> Result {
    module.require()?;
    let mut loaded = Module::NULL;
    // SAFETY: passed on to the caller.
    unsafe {
        let image = image::at(image)?;
        Options::new(options, values)?
            .apply(|options| images::load_module(image, options).map(|module| loaded = module))?;
    }
    module.set(loaded)
}

/// # Safety
/// As for [`Options::deliver`].
unsafe fn load_library(
    library: Out<'_, Library>,
    image: &[u8],
    options: &Options,
    library_options: Option<&[LibraryOption]>,
) -> Result {
    library.require()?;
    // That the program keeps the image is only a hint, and of no use to another process.
    if given(library_options)?
        .iter()
        .any(|option| *option != LibraryOption::BINARY_IS_PRESERVED)
    {
        return Err(refuse(
            "a library with a table of host functions",
            "the host cannot call into the guest",
        ));
    }
    let mut loaded = Library::NULL;
    // SAFETY: passed on to the caller.
    unsafe {
        options.apply(|options| super::libraries::load(image, options).map(|id| loaded = id))
    }?;
    library.set(loaded)
}

pub unsafe fn cuLibraryLoadData(
    library: Out<'_, Library>,
    image: HostPtr,
    options: Option<&[JitOption]>,
    values: OutSlice<'_, HostPtr>,
    _count: u32,
    library_options: Option<&[LibraryOption]>,
    _library_values: Option<&[HostPtr]>,
    _library_count: u32,
) -> Result {
    // SAFETY: passed on to the caller.
    unsafe {
        load_library(
            library,
            image::at(image)?,
            &Options::new(options, values)?,
            library_options,
        )
    }
}

pub unsafe fn cuLibraryLoadFromFile(
    library: Out<'_, Library>,
    path: Option<&CStr>,
    options: Option<&[JitOption]>,
    values: OutSlice<'_, HostPtr>,
    _count: u32,
    library_options: Option<&[LibraryOption]>,
    _library_values: Option<&[HostPtr]>,
    _library_count: u32,
) -> Result {
    // SAFETY: passed on to the caller.
    unsafe {
        load_library(
            library,
            &read_file(path)?,
            &Options::new(options, values)?,
            library_options,
        )
    }
}

pub unsafe fn cuLinkCreate_v2(
    _count: u32,
    options: Option<&[JitOption]>,
    values: OutSlice<'_, HostPtr>,
    state: Out<'_, LinkState>,
) -> Result {
    state.require()?;
    let (options, mut created) = (Options::new(options, values)?, LinkState::NULL);
    // SAFETY: passed on to the caller.
    unsafe { options.apply(|options| forward::margayLinkCreate(&mut created, options)) }?;
    session()?.registry.write().linkers.insert(
        created,
        Linker {
            options,
            image: Vec::new(),
        },
    );
    state.set(created)
}

/// Runs a call on a linker, and brings the logs that it was created with up to date.
///
/// # Safety
/// As for [`Options::deliver`].
unsafe fn with_linker(state: LinkState, call: impl FnOnce(&mut JitOptions) -> Result) -> Result {
    let options = session()?
        .registry
        .read()
        .linkers
        .get(&state)
        .ok_or(Status::INVALID_HANDLE)?
        .options
        .clone();
    let mut logs = JitOptions::default();
    let outcome = call(&mut logs);
    // SAFETY: passed on to the caller.
    unsafe { options.deliver(&logs) };
    outcome
}

pub unsafe fn cuLinkAddData_v2(
    state: LinkState,
    kind: JitInputType,
    data: Option<&[u8]>,
    len: usize,
    name: Option<&CStr>,
    _count: u32,
    options: Option<&[JitOption]>,
    values: OutSlice<'_, HostPtr>,
) -> Result {
    let (data, options) = (given(data)?, Options::new(options, values)?);
    // SAFETY: passed on to the caller.
    unsafe {
        with_linker(state, |logs| {
            options.apply(|options| {
                forward::margayLinkAdd(state, kind, data, len, name, options, logs)
            })
        })
    }
}

pub unsafe fn cuLinkAddFile_v2(
    state: LinkState,
    kind: JitInputType,
    path: Option<&CStr>,
    count: u32,
    options: Option<&[JitOption]>,
    values: OutSlice<'_, HostPtr>,
) -> Result {
    let data = read_file(path)?;
    // SAFETY: passed on to the caller.
    unsafe {
        cuLinkAddData_v2(
            state,
            kind,
            Some(&data),
            data.len(),
            path,
            count,
            options,
            values,
        )
    }
}

pub unsafe fn cuLinkComplete(
    state: LinkState,
    image: Out<'_, HostPtr>,
    len: Out<'_, usize>,
) -> Result {
    let mut linked = Bytes::default();
    // SAFETY: passed on to the caller.
    unsafe {
        with_linker(state, |logs| {
            forward::margayLinkComplete(state, &mut linked, logs)
        })
    }?;
    len.offer(linked.0.len());
    linked.0.push(0);
    let mut registry = session()?.registry.write();
    let linker = registry
        .linkers
        .get_mut(&state)
        .ok_or(Status::INVALID_HANDLE)?;
    linker.image = linked.0;
    image.set(HostPtr::new(linker.image.as_ptr()))
}

pub fn cuLinkDestroy(state: LinkState) -> Result {
    forward::cuLinkDestroy(state)?;
    session()?.registry.write().linkers.remove(&state);
    Ok(())
}
