//! The driver: loading it, starting it, and its functions with safe types.
//!
//! Why the calls here are sound: each pointer is made from a reference, and each array is checked
//! against its count. What remains are plain addresses and handles. Those are the program's own,
//! which vouches for them to the runtime as it would to the driver, or else they point at locals
//! that outlive the call.

use std::cell::Cell;
use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use margay_abi::*;
use margay_cudart_abi::codes::INSUFFICIENT_DRIVER;

use crate::log;

/// Libraries, by which kernels are loaded, came with CUDA 12.0.
const OLDEST_DRIVER: i32 = 12_000;

static DRIVER: OnceLock<Result<Driver, OpenError>> = OnceLock::new();

fn loaded() -> Result<&'static Driver, &'static OpenError> {
    // SAFETY: a library of this name is a CUDA driver.
    DRIVER
        .get_or_init(|| unsafe { Driver::open(c"libcuda.so.1") })
        .as_ref()
}

/// The driver's version, or zero if there is no driver. This does not start it.
pub fn version() -> i32 {
    let mut version = 0;
    // SAFETY: the result goes to a local.
    let asked = loaded().map(|driver| unsafe { driver.cuDriverGetVersion(&raw mut version) });
    if matches!(asked, Ok(Ok(()))) {
        version
    } else {
        0
    }
}

/// The driver, initialized.
#[inline]
pub fn started() -> Result<&'static Driver> {
    static STARTED: AtomicBool = AtomicBool::new(false);
    match DRIVER.get() {
        Some(Ok(driver)) if STARTED.load(Ordering::Acquire) => Ok(driver),
        _ => initialize().inspect(|_| STARTED.store(true, Ordering::Release)),
    }
}

#[cold]
fn initialize() -> Result<&'static Driver> {
    let driver = loaded().map_err(|error| {
        log::once(format!(
            "there is no CUDA driver ({error}); start the program with `margay run`"
        ));
        INSUFFICIENT_DRIVER
    })?;
    // SAFETY: it takes no pointer, and may be called any number of times.
    unsafe { driver.cuInit(0) }?;
    let version = version();
    if version < OLDEST_DRIVER {
        log::once(format!(
            "the CUDA driver has version {version}; install one of {OLDEST_DRIVER} or later"
        ));
        return Err(INSUFFICIENT_DRIVER);
    }
    Ok(driver)
}

/// The one result of a call.
#[inline]
pub fn get<T: Pod>(call: impl FnOnce(Out<'_, T>) -> Result) -> Result<T> {
    let mut value = T::zeroed();
    call(Out::from(&mut value))?;
    Ok(value)
}

/// The start of an array that must hold `count` values.
fn start<T>(array: Option<&[T]>, count: impl TryInto<usize>) -> Result<*mut T> {
    match (array, count.try_into()) {
        (None | Some([]), Ok(0)) | (None, _) => Ok(null_mut()),
        (Some(array), Ok(count)) if count <= array.len() => Ok(array.as_ptr().cast_mut()),
        _ => Err(Status::INVALID_VALUE),
    }
}

pub use functions::*;

#[allow(
    dead_code,
    non_snake_case,
    clippy::too_many_arguments,
    reason = "these are all of CUDA's"
)]
mod functions {
    use super::*;

    include!(concat!(env!("OUT_DIR"), "/cu.rs"));
}
