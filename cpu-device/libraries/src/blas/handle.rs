//! Handles and their settings.

use std::ffi::{CStr, c_char};

use margay_abi::{HostPtr, Stream};
use margay_cpu_maths::Format;

use super::product::Scalar;
use super::{VERSION, VERSION_NUMBER, code};
use crate::error::{Result, require};
use crate::handles::Handles;
use crate::{caller, device, version_part};

pub static HANDLES: Handles<Settings> = Handles::new();

#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub stream: Stream,
    pub scalars_on_device: bool,
    // These three change no result here, and are only reported back.
    math_mode: u32,
    atomics_mode: u32,
    multiprocessors: i32,
}

impl Settings {
    pub fn scalar(&self, pointer: HostPtr, format: Format) -> Result<Scalar> {
        Scalar::new(pointer, format, self.scalars_on_device)
    }
}

exports! { code, NAME;
    fn cublasCreate_v2(handle: HostPtr) {
        require(!handle.is_null())?;
        device::current()?;
        caller::write(handle, HANDLES.add(Settings::default()))
    }
    fn cublasDestroy_v2(handle: usize) {
        HANDLES.remove(handle)
    }
    fn cublasGetVersion_v2(_handle: usize, version: HostPtr) {
        caller::write(version, VERSION_NUMBER)
    }
    fn cublasGetProperty(part: u32, value: HostPtr) {
        version_part(VERSION, part, value)
    }
    fn cublasSetStream_v2(handle: usize, stream: Stream) {
        HANDLES.with(handle, |settings| settings.stream = stream)
    }
    fn cublasGetStream_v2(handle: usize, stream: HostPtr) {
        caller::write(stream, HANDLES.get(handle)?.stream)
    }
    fn cublasSetPointerMode_v2(handle: usize, mode: u32) {
        require(mode <= 1)?;
        HANDLES.with(handle, |settings| settings.scalars_on_device = mode == 1)
    }
    fn cublasGetPointerMode_v2(handle: usize, mode: HostPtr) {
        caller::write(mode, u32::from(HANDLES.get(handle)?.scalars_on_device))
    }
    fn cublasSetMathMode(handle: usize, mode: u32) {
        require(mode < 32)?;
        HANDLES.with(handle, |settings| settings.math_mode = mode)
    }
    fn cublasGetMathMode(handle: usize, mode: HostPtr) {
        caller::write(mode, HANDLES.get(handle)?.math_mode)
    }
    fn cublasSetAtomicsMode(handle: usize, mode: u32) {
        require(mode <= 1)?;
        HANDLES.with(handle, |settings| settings.atomics_mode = mode)
    }
    fn cublasGetAtomicsMode(handle: usize, mode: HostPtr) {
        caller::write(mode, HANDLES.get(handle)?.atomics_mode)
    }
    fn cublasSetSmCountTarget(handle: usize, count: i32) {
        require(count >= 0)?;
        HANDLES.with(handle, |settings| settings.multiprocessors = count)
    }
    fn cublasGetSmCountTarget(handle: usize, count: HostPtr) {
        caller::write(count, HANDLES.get(handle)?.multiprocessors)
    }
    fn cublasSetWorkspace_v2(handle: usize, workspace: u64, _len: usize) {
        HANDLES.get(handle)?;
        // No routine here needs one.
        require(workspace.is_multiple_of(256))
    }
}

fn status_texts(status: u32) -> [&'static CStr; 2] {
    match status {
        0 => [c"CUBLAS_STATUS_SUCCESS", c"success"],
        1 => [
            c"CUBLAS_STATUS_NOT_INITIALIZED",
            c"no such handle, or no device",
        ],
        7 => [c"CUBLAS_STATUS_INVALID_VALUE", c"an argument is not valid"],
        11 => [c"CUBLAS_STATUS_MAPPING_ERROR", c"the copy failed"],
        13 => [c"CUBLAS_STATUS_EXECUTION_FAILED", c"the work did not run"],
        15 => [c"CUBLAS_STATUS_NOT_SUPPORTED", c"not supported"],
        _ => [c"unknown status"; 2],
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusName(status: u32) -> *const c_char {
    status_texts(status)[0].as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusString(status: u32) -> *const c_char {
    status_texts(status)[1].as_ptr()
}
