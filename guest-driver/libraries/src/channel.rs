//! `libcuda`, which holds the channel, and what the program has done with it.

use std::ffi::{CString, c_void};
use std::sync::{LazyLock, OnceLock};
use std::{mem, slice};

use margay_abi::{Context, Driver, Status};
use margay_library_table::{LIBRARIES, MAJORS, Refusal, Trouble};
use margay_wire::libraries::{INTERFACE_SYMBOL, Interface, Submission};

use crate::report;

pub struct Channel {
    pub driver: Driver,
    pub interface: &'static Interface,
}

/// The channel, which is opened now if the program has not opened it.
pub fn open() -> Result<&'static Channel, Refusal> {
    static CHANNEL: OnceLock<Result<Channel, Refusal>> = OnceLock::new();
    CHANNEL
        .get_or_init(Channel::open)
        .as_ref()
        .map_err(Refusal::clone)
}

impl Channel {
    fn open() -> Result<Self, Refusal> {
        let absent = |cause: &str| {
            Trouble::Absent.because(format_args!("{cause}; start the program with `margay run`"))
        };
        // SAFETY: a library of this name is a CUDA driver.
        let driver =
            unsafe { Driver::open(c"libcuda.so.1") }.map_err(|error| absent(&error.to_string()))?;
        let export = driver.symbol(INTERFACE_SYMBOL);
        let export = export.ok_or_else(|| {
            absent("this library works only with the libcuda.so.1 that it came with")
        })?;
        // SAFETY: the export's version stands for this type, and `cuInit` takes no pointer.
        let interface = unsafe {
            driver.cuInit(0).map_err(|status| {
                Trouble::Absent.because(format_args!("CUDA does not start ({status})"))
            })?;
            mem::transmute::<*mut c_void, extern "C" fn() -> &'static Interface>(export.as_ptr())()
        };
        Ok(Self { driver, interface })
    }

    /// The thread's context. Without one it gets a device's primary context, as the runtime that is
    /// built into NVIDIA's libraries would give it.
    pub fn ensure_context(&self) -> Result<Context, Refusal> {
        let (mut context, mut device) = ((self.interface.context)(), 0);
        if !context.is_null() {
            return Ok(context);
        }
        // SAFETY: the results go to locals.
        let outcome = unsafe {
            // A primary context that has been reset still knows its device.
            let _ = self.driver.cuCtxGetDevice(&mut device);
            let retained = self.driver.cuDevicePrimaryCtxRetain(&mut context, device);
            retained.and_then(|()| self.driver.cuCtxSetCurrent(context))
        };
        outcome.map_err(|status| {
            Trouble::Absent.because(format_args!("there is no context ({status})"))
        })?;
        Ok(context)
    }

    /// Sends a call, and returns its reply unless it was deferred.
    ///
    /// # Safety
    /// The submission's pointers have their lengths.
    pub unsafe fn submit(&self, submission: &Submission) -> Result<Option<Vec<u8>>, Refusal> {
        unsafe extern "C" fn receive(reply: *mut c_void, bytes: *const u8, len: usize) {
            report::count_wait();
            // SAFETY: `reply` is the local below, and `libcuda` passes a slice.
            unsafe { *reply.cast() = Some(slice::from_raw_parts(bytes, len).to_vec()) };
        }
        let mut reply: Option<Vec<u8>> = None;
        // SAFETY: the caller's promise, and `receive` is given what it expects.
        match unsafe { (self.interface.submit)(submission, receive, (&raw mut reply).cast()) } {
            Status::SUCCESS => Ok(reply),
            status => Err(failure(status)),
        }
    }
}

/// What a call of the driver's that failed means for a library's.
pub fn failure(status: Status) -> Refusal {
    let trouble = match status {
        Status::INVALID_VALUE => Trouble::Invalid,
        Status::NOT_SUPPORTED => Trouble::Unsupported,
        Status::NOT_INITIALIZED => Trouble::Absent,
        _ => Trouble::Failed,
    };
    trouble.because(format_args!("CUDA returned {status}"))
}

/// The major version of CUDA that the program's other libraries show, or zero.
///
/// cuDNN, cuRAND and cuSPARSE have one soname for both.
pub fn major_in_use() -> u8 {
    static MAJOR: LazyLock<u8> = LazyLock::new(|| {
        let runtimes = MAJORS.map(|major| (major, format!("libcudart.so.{major}")));
        let others = LIBRARIES.iter().flat_map(|library| library.releases());
        let mut sonames = runtimes
            .into_iter()
            .chain(others.map(|(major, soname)| (major, soname.to_owned())));
        sonames
            .find(|(major, soname)| *major != 0 && is_loaded(soname))
            .map_or(0, |(major, _)| major)
    });
    *MAJOR
}

fn is_loaded(soname: &str) -> bool {
    let soname = CString::new(soname).unwrap_or_default();
    // SAFETY: nothing is loaded, and the reference that a success adds is given back.
    unsafe {
        let library = libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        !library.is_null() && libc::dlclose(library) == 0
    }
}
