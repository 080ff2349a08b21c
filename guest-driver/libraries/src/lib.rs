//! The guest's side of NVIDIA's maths libraries. Each of `libcublas.so` and the others is only a
//! list of exports, which all come here, so that one library's handles work in another.
//!
//! # Safety
//! The arguments of a call are what NVIDIA documents for its function. The `unsafe` blocks that
//! reach the program's memory rest on that.

mod channel;
mod forward;
mod in_place;
mod local;
mod objects;
mod report;
mod request;

use std::slice;

use margay_library_table::{Entry, Library, Refusal, Returns, Service, Trouble};

/// One of a library's functions, as a program has called it.
#[derive(Clone, Copy)]
struct Function {
    library: &'static Library,
    /// The major version of CUDA that the library's soname implies, or zero.
    major: u8,
    entry: &'static Entry,
}

/// What a function returned, or why it was not called.
type Outcome = Result<u64, Refusal>;

/// Runs the function with this key on a word for each of its arguments.
///
/// # Safety
/// See the crate's comment.
#[unsafe(no_mangle)]
unsafe extern "C" fn margayForward_v1(library: u8, major: u8, key: u32, words: *const u64) -> u64 {
    let found =
        Library::find(library).and_then(|library| Some((library, library.table().find(key)?)));
    let Some((library, entry)) = found else {
        report::once("libmargay-libraries.so is from another release than the library that calls it; install Margay again".to_owned());
        return u64::MAX;
    };
    let function = Function {
        library,
        major,
        entry,
    };
    // SAFETY: the export was made from the same entry.
    let words = unsafe { slice::from_raw_parts(words, entry.parameters.len()) };
    let trace = report::Trace::begin();
    let outcome = match &entry.service {
        Service::Forwarded if in_place::is_among(entry, words) => in_place::call(function, words),
        Service::Forwarded => forward::call(function, words),
        Service::Local(routine) => local::call(routine, function, words),
        Service::Missing(reason) => Err(Trouble::Unsupported.because(reason)),
    };
    let value = outcome.unwrap_or_else(|refusal| {
        report::refusal(entry, &refusal);
        match entry.returns {
            Returns::Status => library.table().code(refusal.trouble).into(),
            _ => 0,
        }
    });
    if let Some(trace) = trace {
        trace.end(function, words, value);
    }
    value
}
