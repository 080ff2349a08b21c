//! The C exports, generated from the call table.

#![allow(non_snake_case, reason = "the names are C's")]

use margay_abi::*;

use crate::{output, process};

mod fallback {
    use margay_abi::*;

    include!(concat!(env!("OUT_DIR"), "/fallbacks.rs"));
}

include!(concat!(env!("OUT_DIR"), "/exports.rs"));

#[inline(always)]
fn enter(name: &str, body: impl FnOnce() -> Result, _arguments: impl Fn() -> String) -> Status {
    let works_before_init = matches!(
        name,
        "cuInit"
            | "cuDriverGetVersion"
            | "cuGetErrorName"
            | "cuGetErrorString"
            | "cuGetProcAddress"
            | "cuGetProcAddress_v2"
    );
    if !works_before_init && let Err(status) = process::admit_call() {
        return status;
    }
    error_log::note(name, body().into())
}

fn unsupported(name: &str, reason: &str) -> Status {
    // Libraries such as NVRTC ask for an export table, and carry on when they get none.
    if name == "cuGetExportTable" {
        return Status::NOT_SUPPORTED;
    }
    output::unsupported(name, reason)
}
