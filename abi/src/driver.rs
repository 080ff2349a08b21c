//! The one way to call a driver: NVIDIA's, the CPU device, or Margay's own guest library.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::*;

/// A loaded library with the driver API's C ABI. It is never unloaded.
///
/// Each function in the call table is a method, found on first use. One that the library lacks
/// returns `NOT_SUPPORTED`.
pub struct Driver {
    library: NonNull<c_void>,
    functions: [AtomicPtr<c_void>; FUNCTION_COUNT],
}

// SAFETY: `dlsym` may be given a library's handle from any thread.
unsafe impl Send for Driver {}
// SAFETY: as for `Send`; the rest is atomic.
unsafe impl Sync for Driver {}

/// The dynamic loader's reason for not loading a driver.
#[derive(Debug)]
pub struct OpenError(String);

impl fmt::Display for OpenError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OpenError {}

impl Driver {
    /// Loads the library at a path, or the one that the dynamic loader finds by a name.
    ///
    /// # Safety
    /// The library's initializers run, and its `cu` functions must follow the driver API.
    pub unsafe fn open(name: &CStr) -> Result<Self, OpenError> {
        // SAFETY: `name` is a C string, and the caller vouches for the library.
        let library = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
        let library = NonNull::new(library).ok_or_else(|| {
            // SAFETY: `dlerror` returns null or a string that lasts until this thread's next call.
            let reason = unsafe { in_str(libc::dlerror()) };
            OpenError(reason.unwrap_or(name).to_string_lossy().into_owned())
        })?;
        let functions = [const { AtomicPtr::new(null_mut()) }; FUNCTION_COUNT];
        Ok(Self { library, functions })
    }

    /// The address of one of the library's symbols.
    pub fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the library is open, and `name` is a C string.
        NonNull::new(unsafe { libc::dlsym(self.library.as_ptr(), name.as_ptr()) })
    }

    #[inline]
    fn function(&self, index: usize, name: &CStr) -> Result<NonNull<c_void>> {
        let slot = &self.functions[index];
        NonNull::new(slot.load(Ordering::Relaxed)).map_or_else(|| self.resolve(slot, name), Ok)
    }

    #[cold]
    fn resolve(&self, slot: &AtomicPtr<c_void>, name: &CStr) -> Result<NonNull<c_void>> {
        let found = self.symbol(name).ok_or(Status::NOT_SUPPORTED)?;
        slot.store(found.as_ptr(), Ordering::Relaxed);
        Ok(found)
    }
}

include!(concat!(env!("OUT_DIR"), "/driver.rs"));
