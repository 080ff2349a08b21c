//! The CPU device's cuBLAS, cuBLASLt, cuFFT and cuRAND: their commonest routines, behind NVIDIA's
//! C ABI.
//!
//! A call checks its arguments and gives the stream a routine, which loads its operands, computes
//! with `margay-cpu-maths`, and stores the result.

#![allow(
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the functions are NVIDIA's"
)]

/// Defines C functions whose bodies give a [`Result`](error::Result), which `$code` turns into the
/// library's status. `NAME` is the function's name.
macro_rules! exports {
    ($code:path, $NAME:ident; $(fn $name:ident($($param:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($param: $type),*) -> u32 {
            const $NAME: &std::ffi::CStr = $crate::c_name(concat!(stringify!($name), "\0"));
            fn body($($param: $type),*) -> $crate::error::Result $body
            body($($param),*).map_or_else(|error| $code(error.reported($NAME)), |()| 0)
        }
    )*};
}

mod blas;
mod caller;
mod device;
mod error;
mod fft;
mod handles;
mod lt;
mod rand;

use std::ffi::CStr;

use margay_abi::HostPtr;
use margay_cpu_maths::Format;

use crate::error::{Error, Result};

const fn c_name(name: &str) -> &CStr {
    match CStr::from_bytes_with_nul(name.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("a name ends with its only NUL"),
    }
}

/// The format that a `cudaDataType` names.
fn format(data_type: u64) -> Result<Format> {
    Ok(match data_type {
        0 => Format::F32,
        1 => Format::F64,
        2 => Format::F16,
        4 => Format::F32.complex(),
        5 => Format::F64.complex(),
        6 => Format::F16.complex(),
        14 => Format::BF16,
        15 => Format::BF16.complex(),
        _ => {
            return Err(Error::Unsupported(
                "types other than floats of 16 to 64 bits",
            ));
        }
    })
}

/// Answers a `GetProperty` call from the major version, the minor one and the patch level.
fn version_part(version: [i32; 3], part: u32, value: HostPtr) -> Result {
    caller::write(value, *version.get(part as usize).ok_or(Error::Invalid)?)
}
