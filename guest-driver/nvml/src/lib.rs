//! The guest's `libnvidia-ml.so.1`.
//!
//! It has its own copy of the client, and so its own channel and worker. That lets it see the
//! devices that `CUDA_VISIBLE_DEVICES` hides, and leaves CUDA usable in a child forked afterwards.

#![allow(non_snake_case, reason = "the names are NVML's")]

mod api;

use std::ffi::c_char;

use margay_abi::{HostPtr, Out, OutSlice, Result, in_str, out_slice};
use margay_nvml_abi::*;

include!(concat!(env!("OUT_DIR"), "/exports.rs"));
include!(concat!(env!("OUT_DIR"), "/refusals.rs"));

fn enter(name: &str, body: impl FnOnce() -> Result) -> Result {
    api::USERS.admit(name)?;
    match margay_client::monitor::open().and_then(|()| body()) {
        Err(status::LIBRARY_NOT_FOUND) => {
            let reason = format!("the GPU's host has no working {SONAME} beside its driver");
            Err(margay_client::unsupported(name, &reason))
        }
        outcome => outcome,
    }
}

fn refuse(name: &str, reason: Option<&str>) -> u32 {
    if let Some(reason) = reason {
        margay_client::unsupported(name, reason);
    }
    status::code(Err(status::NOT_SUPPORTED))
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    status::description(code).as_ptr()
}
