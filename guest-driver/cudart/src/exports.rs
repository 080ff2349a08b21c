//! The C exports: where raw pointers become safe types, and results become the last error.
//!
//! Most are generated from the table. Those below return something other than an error code, or
//! must leave the last error alone.

#![allow(non_snake_case, reason = "the names are CUDA's")]

use std::ffi::c_char;

use margay_abi::*;
use margay_cudart_abi::*;

use crate::registry::{self, ImageId, Kind};
use crate::{api, context, cu, errors, log};

#[allow(unused_unsafe, clippy::redundant_closure, reason = "generated")]
mod generated {
    use super::*;

    fn directly(call: &dyn Fn() -> Result) -> Result {
        call()
    }

    fn refuse(name: &str, reason: &str) -> Status {
        errors::record(Err(log::unsupported(name, reason)))
    }

    /// What a call wrote through a pointer, if it succeeded.
    ///
    /// # Safety
    /// Unless null, `place` must be readable.
    unsafe fn written<T: Pod>(place: *mut T, result: Result) -> Option<T> {
        // SAFETY: passed on to the caller.
        result
            .and_then(|()| unsafe { HostPtr::new(place).read() })
            .ok()
    }

    include!(concat!(env!("OUT_DIR"), "/exports.rs"));
}

fn traced(name: &str, last_error: Status) -> Status {
    if let Some(started) = log::start() {
        log::call(name, &[], last_error.ok(), started);
    }
    last_error
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> Status {
    traced("cudaGetLastError", errors::take_last())
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> Status {
    traced("cudaPeekAtLastError", errors::last())
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: Status) -> *const c_char {
    traced("cudaGetErrorName", Status::SUCCESS);
    errors::name(code).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: Status) -> *const c_char {
    traced("cudaGetErrorString", Status::SUCCESS);
    errors::description(code).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaCreateChannelDesc(
    x: i32,
    y: i32,
    z: i32,
    w: i32,
    kind: ChannelKind,
) -> ChannelFormat {
    traced("cudaCreateChannelDesc", Status::SUCCESS);
    ChannelFormat { x, y, z, w, kind }
}

/// What compilers register: NVIDIA's `__fatBinC_Wrapper_t`, as far as it matters here.
#[repr(C)]
struct Wrapper {
    magic: u32,
    version: u32,
    image: HostPtr,
    /// In a linked image's version, the list of the images that it was linked from.
    parts: HostPtr,
}

const LINKED_VERSION: u32 = 2;

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: &Wrapper) -> ImageId {
    let parts = (wrapper.version == LINKED_VERSION).then_some(wrapper.parts);
    registry::add_image(wrapper.image, parts.filter(|parts| !parts.is_null()))
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_image: ImageId) {}

#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(image: ImageId) {
    registry::remove_image(image);
}

/// Compilers pass these functions more arguments, which say nothing that the image does not.
macro_rules! registrations {
    ($($name:ident => $kind:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(image: ImageId, host: HostPtr, _: HostPtr, name: *const c_char) {
            // SAFETY: the name is a constant of the object that holds the image. It lasts until
            // the image is unregistered, which drops every reference to it.
            if let Some(name) = unsafe { in_str(name) } {
                registry::add_symbol(image, host, name, $kind);
            }
        }
    )*};
}

registrations! {
    __cudaRegisterFunction => Kind::Kernel;
    __cudaRegisterVar => Kind::Variable;
    __cudaRegisterManagedVar => Kind::Managed;
}

/// Called before the host touches a managed variable. Returns whether it has an address now.
#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule(image: ImageId) -> bool {
    let result = registry::place_managed(image);
    if let Err(status) = result {
        let name = errors::name(status).to_string_lossy();
        log::once(format!(
            "__managed__ variables have no memory, because of {name}"
        ));
    }
    errors::record(result) == Status::SUCCESS
}
