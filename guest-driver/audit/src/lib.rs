//! An `LD_AUDIT` library that makes programs load Margay's CUDA libraries.
//!
//! Wheels and toolkits bundle NVIDIA's libraries, and find them by RPATH or by absolute path, both
//! of which beat `LD_LIBRARY_PATH`. The dynamic loader asks an auditor before either; see
//! rtld-audit(7). The copies that this one names lie beside its own file.
//!
//! It is loaded into every process under `margay run`, so the release build goes without `std`.

#![cfg_attr(panic = "abort", no_std)]

use core::ffi::{CStr, c_char, c_uint};
use core::mem::MaybeUninit;

/// The names that Margay's copies have.
const LIBRARIES: [&[u8]; 3] = [b"libcuda.so.1", b"libcudart.so.12", b"libcudart.so.13"];

/// The loader's first question about a name, before it searches any folder.
const LA_SER_ORIG: c_uint = 1;

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// Which of Margay's libraries stands for the one that a program asks for, by name or by path.
fn replacement(wanted: &[u8]) -> Option<&'static [u8]> {
    let file = wanted.rsplit(|&byte| byte == b'/').next()?;
    let is_release_of = |name: &[u8]| {
        let is_version = |rest: &[u8]| {
            rest.iter()
                .all(|&byte| byte == b'.' || byte.is_ascii_digit())
        };
        let rest = file.strip_prefix(name);
        rest.is_some_and(|rest| rest.first().is_none_or(|&byte| byte == b'.') && is_version(rest))
    };
    // The driver's file is named after the driver's release, not after its soname.
    if is_release_of(b"libcuda.so") {
        return Some(LIBRARIES[0]);
    }
    LIBRARIES.into_iter().find(|name| is_release_of(name))
}

/// The path of `file` in this library's own folder, if it exists.
fn beside_us<'a>(file: &[u8], buffer: &'a mut [u8]) -> Option<&'a CStr> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `dladdr` fills `info` in, with a name that lasts as long as this library.
    let own_path = unsafe {
        if libc::dladdr(la_version as *const _, info.as_mut_ptr()) == 0 {
            return None;
        }
        CStr::from_ptr(info.assume_init().dli_fname).to_bytes()
    };
    let folder = &own_path[..=own_path.iter().rposition(|&byte| byte == b'/')?];
    for (place, &byte) in buffer.iter_mut().zip(folder.iter().chain(file).chain(&[0])) {
        *place = byte;
    }
    let path = CStr::from_bytes_until_nul(buffer).ok()?;
    // SAFETY: `path` is a C string.
    (unsafe { libc::access(path.as_ptr(), libc::R_OK) } == 0).then_some(path)
}

/// Agrees on the interface's version. Every version has what this library needs.
#[unsafe(no_mangle)]
extern "C" fn la_version(_newest: c_uint) -> c_uint {
    1
}

/// Gives the name that the loader should look for in place of `name`.
#[unsafe(no_mangle)]
unsafe extern "C" fn la_objsearch(
    name: *const c_char,
    _: *mut usize,
    step: c_uint,
) -> *const c_char {
    // One buffer for each library: the loader may keep a path while it asks about another.
    static mut PATHS: [[u8; PATH_MAX]; LIBRARIES.len()] = [[0; PATH_MAX]; LIBRARIES.len()];
    let redirected = || {
        // SAFETY: the loader passes a C string.
        let file = replacement(unsafe { CStr::from_ptr(name) }.to_bytes())?;
        let index = LIBRARIES.iter().position(|&library| library == file)?;
        // SAFETY: the loader holds its lock around this call, so no other runs meanwhile.
        beside_us(file, unsafe { &mut PATHS[index] })
    };
    let path = (step == LA_SER_ORIG).then(redirected).flatten();
    path.map_or(name, CStr::as_ptr)
}

/// What `std` would otherwise supply.
#[cfg(panic = "abort")]
mod without_std {
    #[link(name = "c")]
    unsafe extern "C" {}

    #[panic_handler]
    fn panic(_: &core::panic::PanicInfo) -> ! {
        // SAFETY: `abort` has no preconditions.
        unsafe { libc::abort() }
    }

    /// The precompiled `core` refers to this. Nothing unwinds, so nothing calls it.
    #[unsafe(no_mangle)]
    extern "C" fn rust_eh_personality() {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_driver_and_known_runtimes_are_replaced() {
        for (wanted, expected) in [
            ("libcuda.so", Some("libcuda.so.1")),
            ("/usr/lib/libcuda.so.580.65.06", Some("libcuda.so.1")),
            ("/wheel/lib/libcudart.so.12", Some("libcudart.so.12")),
            ("libcudart.so.13.0.96", Some("libcudart.so.13")),
            ("libcudart.so", None),
            ("libcudart.so.11.0", None),
            ("libcudart.so.120", None),
            ("libcuda.so.helper", None),
            ("/libcuda.so.1/libm.so.6", None),
        ] {
            assert_eq!(
                replacement(wanted.as_bytes()),
                expected.map(str::as_bytes),
                "{wanted}"
            );
        }
    }
}
