//! Loading and linking images, with the compiler's options and logs.

use std::ffi::CStr;
use std::sync::Arc;

use margay_abi::*;
use margay_wire::messages::{Bytes, JitOptions, MAX_JIT_LOG_LEN};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::frame::{Frame, raw_list, raw_str};
use crate::output;

const MAX_OPTIONS: usize = 256;

/// Options as the driver takes them, with log buffers of this process's.
///
/// Its vectors never grow, so the pointers that the driver keeps for a linker stay good.
struct Options {
    options: Vec<JitOption>,
    values: Vec<HostPtr>,
    info_log: Vec<u8>,
    error_log: Vec<u8>,
}

impl Options {
    fn new(given: &JitOptions) -> Result<Self> {
        if given.options.len() > MAX_OPTIONS {
            return Err(Status::INVALID_VALUE);
        }
        let log_len = |size_option| {
            let sizes = given
                .options
                .iter()
                .zip(&given.values)
                .filter(|(option, _)| **option == size_option);
            // The size is an `unsigned`, and callers leave the rest of the pointer as it comes.
            sizes
                .map(|(_, &size)| {
                    HostPtr::at(size & u64::from(u32::MAX))
                        .0
                        .min(MAX_JIT_LOG_LEN)
                })
                .min()
                .unwrap_or(0)
        };
        let (info_len, error_len) = (
            log_len(JitOption::INFO_LOG_BUFFER_SIZE_BYTES),
            log_len(JitOption::ERROR_LOG_BUFFER_SIZE_BYTES),
        );
        let (mut info_log, mut error_log) = (vec![0; info_len + 1], vec![0; error_len + 1]);
        let translate = |(&option, &value): (&JitOption, &u64)| match option {
            JitOption::INFO_LOG_BUFFER if value != 0 => Ok(HostPtr::new(info_log.as_mut_ptr())),
            JitOption::ERROR_LOG_BUFFER if value != 0 => Ok(HostPtr::new(error_log.as_mut_ptr())),
            JitOption::INFO_LOG_BUFFER_SIZE_BYTES => Ok(HostPtr(info_len)),
            JitOption::ERROR_LOG_BUFFER_SIZE_BYTES => Ok(HostPtr(error_len)),
            JitOption::GLOBAL_SYMBOL_NAMES
            | JitOption::GLOBAL_SYMBOL_ADDRESSES
            | JitOption::REFERENCED_KERNEL_NAMES
            | JitOption::REFERENCED_VARIABLE_NAMES => {
                output::tell(&format!(
                    "the compiler option CU_JIT_{option:?} is not supported"
                ));
                Err(Status::NOT_SUPPORTED)
            }
            // One that is newer than this worker might be a pointer.
            _ => option
                .name()
                .map(|_| HostPtr::at(value))
                .ok_or(Status::INVALID_VALUE),
        };
        let values = given
            .options
            .iter()
            .zip(&given.values)
            .map(translate)
            .collect::<Result<_>>()?;
        Ok(Self {
            options: given.options.clone(),
            values,
            info_log,
            error_log,
        })
    }

    /// The count, the options and the values, for the driver.
    fn raw(&mut self) -> (u32, *const JitOption, *mut HostPtr) {
        let values = if self.values.is_empty() {
            std::ptr::null_mut()
        } else {
            self.values.as_mut_ptr()
        };
        (
            self.options.len().try_into().unwrap_or(0),
            raw_list(Some(&self.options)),
            values,
        )
    }

    /// What the driver has made of them.
    fn report(&self) -> JitOptions {
        let text = |log: &[u8]| {
            CStr::from_bytes_until_nul(log)
                .unwrap_or_default()
                .to_bytes()
                .to_vec()
        };
        let value = |(option, value): (&JitOption, &HostPtr)| match *option {
            JitOption::INFO_LOG_BUFFER | JitOption::ERROR_LOG_BUFFER => 0,
            _ => value.address(),
        };
        JitOptions {
            options: self.options.clone(),
            values: self.options.iter().zip(&self.values).map(value).collect(),
            info_log: text(&self.info_log),
            error_log: text(&self.error_log),
        }
    }

    /// Runs a call that takes the options, and replaces `given` with what it made of them.
    fn apply(
        given: &mut JitOptions,
        call: impl FnOnce(u32, *const JitOption, *mut HostPtr) -> Result,
    ) -> Result<Self> {
        let mut own = Self::new(&std::mem::take(given))?;
        let (count, options, values) = own.raw();
        let outcome = call(count, options, values);
        *given = own.report();
        outcome.map(|()| own)
    }
}

/// The options of each linker, which the driver goes on writing to.
#[derive(Default)]
pub struct Linkers(Mutex<FxHashMap<LinkState, Arc<Mutex<Options>>>>);

impl Linkers {
    /// Runs a call on a linker, and reports its options afterwards.
    fn with(
        &self,
        state: LinkState,
        logs: &mut JitOptions,
        call: impl FnOnce() -> Result,
    ) -> Result {
        let options = self
            .0
            .lock()
            .get(&state)
            .cloned()
            .ok_or(Status::INVALID_HANDLE)?;
        let options = options.lock();
        let outcome = call();
        *logs = options.report();
        outcome
    }
}

/// A copy of `bytes` that is aligned as a binary image needs, and ends in a NUL as text does.
fn aligned(bytes: &[u8]) -> Vec<u128> {
    let mut words = vec![0; bytes.len() / size_of::<u128>() + 1];
    bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
    words
}

/// The driver takes an image without its length, so the image must not claim more than is here.
fn whole_image(bytes: &[u8]) -> Result<Vec<u128>> {
    image::is_whole(bytes)
        .then(|| aligned(bytes))
        .ok_or(Status::INVALID_IMAGE)
}

/// The image that an earlier remote client left on the shelf.
fn shelved(frame: &Frame<'_>, digest: &[u8]) -> Result<Vec<u8>> {
    let digest = blake3::Hash::from_slice(digest).map_err(|_| Status::INVALID_VALUE)?;
    let image = frame
        .client
        .shelf
        .as_ref()
        .and_then(|shelf| shelf.take(digest));
    image.ok_or(Status::FILE_NOT_FOUND)
}

fn shelve(frame: &Frame<'_>, image: &[u8]) {
    frame.client.shelf.iter().for_each(|shelf| shelf.put(image));
}

pub fn margayLoadModule(
    frame: &mut Frame<'_>,
    module: &mut Module,
    image: &[u8],
    _: usize,
    options: &mut JitOptions,
) -> Result {
    load_module(frame, module, image, options).map(|()| shelve(frame, image))
}

pub fn margayLoadLibrary(
    frame: &mut Frame<'_>,
    library: &mut Library,
    image: &[u8],
    _: usize,
    options: &mut JitOptions,
) -> Result {
    load_library(frame, library, image, options).map(|()| shelve(frame, image))
}

pub fn margayLoadShelvedModule(
    frame: &mut Frame<'_>,
    module: &mut Module,
    digest: &[u8],
    _: usize,
    options: &mut JitOptions,
) -> Result {
    load_module(frame, module, &shelved(frame, digest)?, options)
}

pub fn margayLoadShelvedLibrary(
    frame: &mut Frame<'_>,
    library: &mut Library,
    digest: &[u8],
    _: usize,
    options: &mut JitOptions,
) -> Result {
    load_library(frame, library, &shelved(frame, digest)?, options)
}

fn load_module(
    frame: &Frame<'_>,
    module: &mut Module,
    image: &[u8],
    options: &mut JitOptions,
) -> Result {
    let image = whole_image(image)?;
    // SAFETY: the image is whole, and the options were checked.
    let load = |count, options, values| unsafe {
        frame.driver().cuModuleLoadDataEx(
            module,
            HostPtr::new(image.as_ptr()),
            count,
            options,
            values,
        )
    };
    Options::apply(options, load).map(drop)
}

fn load_library(
    frame: &Frame<'_>,
    library: &mut Library,
    image: &[u8],
    options: &mut JitOptions,
) -> Result {
    let image = whole_image(image)?;
    // SAFETY: the image is whole, the options were checked, and the driver is not told that it may
    // keep the image's address.
    let load = |count, options, values| unsafe {
        frame.driver().cuLibraryLoadData(
            library,
            HostPtr::new(image.as_ptr()),
            options,
            values,
            count,
            std::ptr::null(),
            std::ptr::null(),
            0,
        )
    };
    Options::apply(options, load).map(drop)
}

pub fn margayLinkCreate(
    frame: &mut Frame<'_>,
    state: &mut LinkState,
    options: &mut JitOptions,
) -> Result {
    // SAFETY: the options were checked, and are kept for as long as the linker.
    let kept = Options::apply(options, |count, options, values| unsafe {
        frame
            .driver()
            .cuLinkCreate_v2(count, options, values, state)
    })?;
    frame
        .client
        .linkers
        .0
        .lock()
        .insert(*state, Arc::new(Mutex::new(kept)));
    Ok(())
}

#[expect(clippy::too_many_arguments, reason = "they are the call's")]
pub fn margayLinkAdd(
    frame: &mut Frame<'_>,
    state: LinkState,
    kind: JitInputType,
    data: &[u8],
    len: usize,
    name: Option<&CStr>,
    options: &mut JitOptions,
    logs: &mut JitOptions,
) -> Result {
    let data = aligned(data);
    // SAFETY: the handle is the driver's, the data has `len` bytes, and the options were checked.
    let add = |count, options, values| unsafe {
        frame.driver().cuLinkAddData_v2(
            state,
            kind,
            data.as_ptr().cast(),
            len,
            raw_str(name),
            count,
            options,
            values,
        )
    };
    frame
        .client
        .linkers
        .with(state, logs, || Options::apply(options, add).map(drop))
}

pub fn margayLinkComplete(
    frame: &mut Frame<'_>,
    state: LinkState,
    image: &mut Bytes,
    logs: &mut JitOptions,
) -> Result {
    frame.client.linkers.with(state, logs, || {
        let (mut start, mut len) = (HostPtr::NULL, 0);
        // SAFETY: the handle is the driver's, and the image that it returns lasts as long as the linker.
        unsafe {
            frame.driver().cuLinkComplete(state, &mut start, &mut len)?;
            image.0 = start.slice(len)?.to_vec();
        }
        Ok(())
    })
}

pub fn cuLinkDestroy(frame: &mut Frame<'_>, state: LinkState) -> Result {
    // Taken out first, because the driver may at once give the address to another thread's linker.
    let options = frame
        .client
        .linkers
        .0
        .lock()
        .remove(&state)
        .ok_or(Status::INVALID_HANDLE)?;
    let _unused = options.lock();
    // SAFETY: the handle is the driver's.
    unsafe { frame.driver().cuLinkDestroy(state) }
}
