//! Error codes, their names, and each thread's last error.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::sync::LazyLock;

use margay_abi::{Result, Status};
use margay_cudart_abi::codes::Code;

thread_local! {
    static LAST: Cell<Status> = const { Cell::new(Status::SUCCESS) };
}

/// A call's result as its code, which becomes the thread's last error if it is one.
#[inline]
pub fn record(result: Result) -> Status {
    let status = result.into();
    if status != Status::SUCCESS && status != Status::NOT_READY {
        LAST.set(status);
    }
    status
}

/// The thread's last error.
pub fn last() -> Status {
    LAST.get()
}

/// The thread's last error, which is then forgotten.
pub fn take_last() -> Status {
    LAST.replace(Status::SUCCESS)
}

/// An argument that may not be null.
pub fn required<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or(Status::INVALID_VALUE)
}

/// The documented answer for a code that does not exist.
const UNRECOGNIZED: &CStr = c"unrecognized error code";

/// Words for the codes whose names say too little. The rest are spelled out from their names.
const WORDS: [(Code, &str); 16] = [
    (Code::InvalidValue, "invalid argument"),
    (Code::MemoryAllocation, "out of memory"),
    (
        Code::InitializationError,
        "CUDA could not be initialized in this process",
    ),
    (Code::CudartUnloading, "the driver is shutting down"),
    (
        Code::InvalidConfiguration,
        "the device cannot run a grid or block of this shape",
    ),
    (
        Code::InvalidSymbol,
        "the address is not that of a device variable",
    ),
    (
        Code::InsufficientDriver,
        "the CUDA driver is missing or too old",
    ),
    (Code::NoDevice, "no CUDA device was found"),
    (Code::DeviceUninitialized, "there is no valid context"),
    (Code::InvalidPtx, "the PTX could not be compiled"),
    (Code::NotReady, "the work has not finished yet"),
    (
        Code::IllegalAddress,
        "a kernel made an illegal memory access",
    ),
    (Code::Assert, "a device-side assert failed"),
    (Code::LaunchFailure, "a kernel ended with a fault"),
    (
        Code::StreamCaptureUnsupported,
        "the call is not allowed during stream capture",
    ),
    (Code::Unknown, "unknown error"),
];

/// The name and the description of each code.
static TEXTS: LazyLock<BTreeMap<u32, [CString; 2]>> = LazyLock::new(|| {
    let errors = Code::VALUES.iter().map(|&(name, code)| {
        let chosen = WORDS.iter().find(|(known, _)| known.0 == code);
        let words = chosen.map_or_else(|| spell_out(name), |(_, words)| (*words).to_owned());
        let texts = [format!("cudaError{name}"), words];
        (
            code,
            texts.map(|text| CString::new(text).unwrap_or_default()),
        )
    });
    let success = (0, [c"cudaSuccess".into(), c"no error".into()]);
    errors.chain([success]).collect()
});

fn spell_out(name: &str) -> String {
    let mut words = String::new();
    for (at, letter) in name.char_indices() {
        let starts_word = letter.is_uppercase() && name[at + 1..].starts_with(char::is_lowercase);
        if at > 0 && starts_word {
            words.push(' ');
        }
        words.push(if starts_word {
            letter.to_ascii_lowercase()
        } else {
            letter
        });
    }
    words
}

/// The name of a code's C constant.
pub fn name(code: Status) -> &'static CStr {
    TEXTS.get(&code.0).map_or(UNRECOGNIZED, |[name, _]| name)
}

/// A code in words.
pub fn description(code: Status) -> &'static CStr {
    TEXTS.get(&code.0).map_or(UNRECOGNIZED, |[_, words]| words)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_spelled_out_with_their_acronyms_kept() {
        assert_eq!(description(Status(214)), c"ECC uncorrectable");
        assert_eq!(description(Status(704)), c"peer access already enabled");
    }
}
