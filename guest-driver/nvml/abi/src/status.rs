//! NVML's result codes, as a range of [`Status`] that CUDA does not use. A call that crosses the
//! channel can then fail with either's codes.

use std::ffi::CStr;

use margay_abi::{Result, Status};

const FIRST: u32 = 0x4e56_0000;

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(
            #[doc = concat!("`NVML_ERROR_", stringify!($name), "`")]
            pub const $name: Status = Status(FIRST + $code);
        )*

        /// The names without their prefix, and the `nvmlReturn_t` values.
        pub const VALUES: &[(&str, u32)] = &[$((stringify!($name), $code)),*];

        /// An `nvmlReturn_t` in words.
        pub fn description(code: u32) -> &'static CStr {
            match code {
                0 => c"Success",
                $($code => $text,)*
                _ => c"Unknown Error",
            }
        }
    };
}

statuses! {
    UNINITIALIZED = 1, c"Uninitialized";
    INVALID_ARGUMENT = 2, c"Invalid Argument";
    NOT_SUPPORTED = 3, c"Not Supported";
    NO_PERMISSION = 4, c"Insufficient Permissions";
    NOT_FOUND = 6, c"Not Found";
    INSUFFICIENT_SIZE = 7, c"Insufficient Size";
    DRIVER_NOT_LOADED = 9, c"Driver Not Loaded";
    LIBRARY_NOT_FOUND = 12, c"NVML Shared Library Not Found";
    GPU_IS_LOST = 15, c"GPU is lost";
    LIB_RM_VERSION_MISMATCH = 18, c"Driver/library version mismatch";
    MEMORY = 20, c"Insufficient Memory";
    ARGUMENT_VERSION_MISMATCH = 25, c"Argument version mismatch";
    UNKNOWN = 999, c"Unknown Error";
}

/// What an `nvmlReturn_t` says.
pub fn of(code: u32) -> Result {
    match code {
        0 => Ok(()),
        1..=999 => Err(Status(FIRST + code)),
        _ => Err(UNKNOWN),
    }
}

/// The `nvmlReturn_t` of an outcome, or the nearest to one of CUDA's.
pub fn code(outcome: Result) -> u32 {
    let Err(status) = outcome else { return 0 };
    let own = match status {
        Status(FIRST..) => status,
        Status::INVALID_VALUE | Status::INVALID_DEVICE => INVALID_ARGUMENT,
        Status::NOT_INITIALIZED => UNINITIALIZED,
        Status::NOT_SUPPORTED => NOT_SUPPORTED,
        Status::OUT_OF_MEMORY => MEMORY,
        Status::NO_DEVICE | Status::SYSTEM_NOT_READY => DRIVER_NOT_LOADED,
        Status::SYSTEM_DRIVER_MISMATCH => LIB_RM_VERSION_MISMATCH,
        Status::DEVICE_UNAVAILABLE => GPU_IS_LOST,
        _ => UNKNOWN,
    };
    own.0 - FIRST
}

/// A status in words.
pub fn describe(status: Status) -> &'static str {
    description(code(Err(status))).to_str().unwrap_or_default()
}
