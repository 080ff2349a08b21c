//! cuBLAS.

mod copies;
mod handle;
mod matrices;
pub mod product;
mod vectors;

use margay_cpu_maths::Format;

use crate::error::Error;

/// The release whose interface this follows.
pub const VERSION: [i32; 3] = [13, 0, 0];
pub const VERSION_NUMBER: i32 = VERSION[0] * 10_000 + VERSION[1] * 100 + VERSION[2];

// The formats, by the letters in the functions' names.
const H: Format = Format::F16;
const S: Format = Format::F32;
const D: Format = Format::F64;
const C: Format = S.complex();
const Z: Format = D.complex();

/// The `cublasStatus_t` of an error.
pub fn code(error: Error) -> u32 {
    match error {
        Error::Handle | Error::NoDevice => 1,
        Error::Invalid => 7,
        Error::Execution => 13,
        Error::Unsupported(_) => 15,
        Error::Code(code) => code,
    }
}
