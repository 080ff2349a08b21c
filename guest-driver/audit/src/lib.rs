//! An `LD_AUDIT` library that makes programs load Margay's CUDA libraries.
//!
//! Wheels and toolkits bundle NVIDIA's libraries, and find them by RPATH or by absolute path, both
//! of which beat `LD_LIBRARY_PATH`. The dynamic loader asks an auditor before either; see
//! rtld-audit(7). This one replaces each library of NVIDIA's that has a file of the same soname
//! beside its own.
//!
//! It is loaded into every process under `margay run`, so the release build goes without `std`.

#![cfg_attr(panic = "abort", no_std)]

use core::ffi::{CStr, c_char, c_uint};
use core::mem::MaybeUninit;

/// How the names of the libraries that Margay may have begin.
const FAMILIES: [&[u8]; 4] = [b"libcu", b"libnv", b"libnccl", b"libmargay-"];

/// The driver's files are named after its release, not after their sonames.
const OF_THE_DRIVER: [&[u8]; 2] = [b"libcuda", b"libnvidia-ml"];

/// The loader's first question about a name, before it searches any folder.
const LA_SER_ORIG: c_uint = 1;

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// A library's file name, taken apart.
#[derive(Debug, PartialEq)]
struct Name<'a> {
    stem: &'a [u8],
    /// The soname's version, with its dot. It is empty if the name has none.
    major: &'a [u8],
    /// Whether a wheel has put a hash after the stem, to keep its copy apart from others.
    is_renamed: bool,
}

impl<'a> Name<'a> {
    /// The last part of `path`, if it could stand for one of Margay's libraries.
    fn of(path: &'a [u8]) -> Option<Self> {
        let file = path.rsplit(|&byte| byte == b'/').next()?;
        FAMILIES.iter().find(|family| file.starts_with(family))?;
        let (stem, rest) = file.split_at(file.windows(3).position(|part| part == b".so")?);
        let version = &rest[3..];
        let mut numbers = version.split(|&byte| byte == b'.');
        let is_number = |part: &[u8]| !part.is_empty() && part.iter().all(u8::is_ascii_digit);
        if !numbers.next()?.is_empty() || !numbers.clone().all(is_number) {
            return None;
        }
        let (stem, is_renamed) = match stem.split_last_chunk::<9>() {
            Some((stem, [b'-' | b'.', hash @ ..])) if hash.iter().all(u8::is_ascii_hexdigit) => {
                (stem, true)
            }
            _ => (stem, false),
        };
        let major = match numbers.next() {
            _ if OF_THE_DRIVER.contains(&stem) => b".1",
            Some(number) => &version[..=number.len()],
            None => version,
        };
        Some(Self {
            stem,
            major,
            is_renamed,
        })
    }
}

/// The path of Margay's library in place of the one at `wanted`, if there is one.
fn replacement<'a>(wanted: &CStr, step: c_uint, buffer: &'a mut [u8]) -> Option<&'a CStr> {
    let mut name = Name::of(wanted.to_bytes())?;
    let is_path = wanted.to_bytes().contains(&b'/');
    // A library's users look it up again by the name that they asked for, to check its versions.
    // The loader remembers that name only if it is changed during the search.
    if step == LA_SER_ORIG && name.is_renamed && !is_path {
        return None;
    }
    let mut target = [0; PATH_MAX];
    if name.major.is_empty() && !name.stem.starts_with(b"libmargay-") {
        // Only the file that such a link leads to says which version is meant.
        // SAFETY: `wanted` is a C string, and `target` has room for any path.
        let mut follow = || unsafe { libc::realpath(wanted.as_ptr(), target.as_mut_ptr().cast()) };
        if !is_path || follow().is_null() {
            return None;
        }
        name = Name::of(CStr::from_bytes_until_nul(&target).ok()?.to_bytes())?;
        name.major.first()?;
    }
    beside_us(&[name.stem, b".so", name.major], buffer)
}

/// The path of a file in this library's own folder, if it exists.
fn beside_us<'a>(file: &[&[u8]], buffer: &'a mut [u8]) -> Option<&'a CStr> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `dladdr` fills `info` in, with a name that lasts as long as this library.
    let own_path = unsafe {
        if libc::dladdr(la_version as *const _, info.as_mut_ptr()) == 0 {
            return None;
        }
        CStr::from_ptr(info.assume_init().dli_fname).to_bytes()
    };
    let folder = &own_path[..=own_path.iter().rposition(|&byte| byte == b'/')?];
    for (place, &byte) in buffer.iter_mut().zip(
        folder
            .iter()
            .chain(file.iter().copied().flatten())
            .chain(&[0]),
    ) {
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
    // The loader has copied one answer before it asks the next question.
    static mut PATH: [u8; PATH_MAX] = [0; PATH_MAX];
    // SAFETY: the loader passes a C string, and holds its lock, so no other call runs meanwhile.
    let (wanted, buffer) = unsafe {
        (
            CStr::from_ptr(name),
            core::slice::from_raw_parts_mut((&raw mut PATH).cast(), PATH_MAX),
        )
    };
    let path = replacement(wanted, step, buffer);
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
    fn names_are_reduced_to_their_sonames() {
        for (wanted, expected) in [
            ("libcuda.so", Some("libcuda.1")),
            ("/usr/lib/libcuda.so.580.65.06", Some("libcuda.1")),
            ("libnvidia-ml.so.580.65.06", Some("libnvidia-ml.1")),
            ("/wheel/lib/libcudart.so.12", Some("libcudart.12")),
            ("libcublasLt.so.13.0.96", Some("libcublasLt.13")),
            ("libcudart-d0da41ae.so.12.0", Some("libcudart.12")),
            ("libcudart.41118559.so.12", Some("libcudart.12")),
            ("libcudart-profiler.so.12", Some("libcudart-profiler.12")),
            ("libcudart.so", Some("libcudart")),
            ("libcudart.so.120", Some("libcudart.120")),
            ("libcuda.so.helper", None),
            ("libcuda.socket", None),
            ("/libcuda.so.1/libm.so.6", None),
        ] {
            let found = Name::of(wanted.as_bytes()).map(|name| [name.stem, name.major].concat());
            assert_eq!(found.as_deref(), expected.map(str::as_bytes), "{wanted}");
        }
    }
}
