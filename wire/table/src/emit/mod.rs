//! Turns the table into Rust source, for build scripts.

mod calls;
mod dispatch;
mod driver;
mod exports;
pub mod nvml;
mod stubs;

pub use calls::calls;
pub use dispatch::dispatch;
pub use driver::driver;
pub use exports::{exports, fallbacks, safe_value};
pub use stubs::stubs;

use crate::{Entry, Mode, Param};

/// The parameter's type in the C function.
pub fn c_type(param: &Param) -> String {
    let name = &param.type_name;
    match param.mode {
        Mode::Value => name.clone(),
        Mode::Str => "*const std::ffi::c_char".to_owned(),
        Mode::In => format!("*const {name}"),
        Mode::Out | Mode::InOut | Mode::New => format!("*mut {name}"),
    }
}

/// The parameter's type in an implementation, where no raw pointer is left.
pub fn safe_type(param: &Param) -> String {
    let name = &param.type_name;
    match (param.mode, &param.len) {
        (Mode::Value, _) => name.clone(),
        (Mode::Str, _) => "Option<&std::ffi::CStr>".to_owned(),
        (Mode::In, None) => format!("Option<&{name}>"),
        (Mode::In, Some(_)) => format!("Option<&[{name}]>"),
        (_, None) => format!("Out<'_, {name}>"),
        (_, Some(_)) => format!("OutSlice<'_, {name}>"),
    }
}

/// Formats each item, and joins the texts.
pub fn join<T>(
    items: impl IntoIterator<Item = T>,
    separator: &str,
    format: impl Fn(T) -> String,
) -> String {
    items
        .into_iter()
        .map(format)
        .collect::<Vec<_>>()
        .join(separator)
}

/// The parameter list of the C function.
pub fn c_signature(entry: &Entry) -> String {
    join(entry.c_params(), ", ", |param| {
        format!("{}: {}", param.name, c_type(param))
    })
}

fn public(entries: &[Entry]) -> impl Iterator<Item = &Entry> {
    entries.iter().filter(|entry| !entry.is_internal())
}
