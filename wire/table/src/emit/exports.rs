//! The C exports of a library that implements the driver API.
//!
//! Each export turns its raw pointers into safe types and calls the function of the same name in
//! `crate::api`, or failing that in `fallback`. The including module supplies:
//!
//! - `fallback`, a module;
//! - `fn enter(name, body: impl FnOnce() -> Result, args: impl Fn() -> String) -> Status`, which
//!   runs every call;
//! - `fn unsupported(name, reason) -> Status`.

use super::{c_signature, c_type, join, public, safe_type};
use crate::{Entry, Length, Mode, Param, Service};

/// Every export, and `find_export`, the lookup behind `cuGetProcAddress`.
pub fn exports(entries: &[Entry]) -> String {
    let functions = join(public(entries), "\n", |entry| {
        join(
            entry
                .symbols()
                .zip(["Stream::LEGACY", "Stream::PER_THREAD"]),
            "\n",
            |(symbol, default)| export(entry, &symbol, default),
        )
    });
    let rows = join(public(entries), "\n", |entry| {
        let (plain, twin) = (&entry.name, entry.symbols().last().unwrap_or_default());
        format!(
            "({:?}, {}, {plain} as *const (), {twin} as *const ()),",
            entry.base_name(),
            entry.since
        )
    });
    format!(
        "{functions}

        /// The export that a name means in a version of CUDA, or why there is none.
        pub(crate) fn find_export(name: &[u8], version: i32, per_thread: bool) -> Result<HostPtr, SymbolStatus> {{
            const EXPORTS: &[(&str, i32, *const (), *const ())] = &[{rows}];
            let mut versions = EXPORTS.iter().filter(|export| export.0.as_bytes() == name).peekable();
            versions.peek().ok_or(SymbolStatus::SYMBOL_NOT_FOUND)?;
            let newest = versions.filter(|export| export.1 <= version).max_by_key(|export| export.1);
            let &(_, _, plain, twin) = newest.ok_or(SymbolStatus::VERSION_NOT_SUFFICIENT)?;
            Ok(HostPtr::new(if per_thread {{ twin }} else {{ plain }}))
        }}"
    )
}

fn export(entry: &Entry, symbol: &str, default_stream: &str) -> String {
    let target = match &entry.service {
        Service::Unsupported(_, reason) => {
            return format!(
                "#[unsafe(no_mangle)] extern \"C\" fn {symbol}() -> Status {{ unsupported({symbol:?}, {reason:?}) }}"
            );
        }
        Service::Alias(target) => target,
        _ => &entry.name,
    };
    let omitted = join(
        entry.params.iter().filter(|param| param.omitted),
        "",
        |param| {
            format!(
                "let {}: {} = std::mem::zeroed();",
                param.name,
                c_type(param)
            )
        },
    );
    let is_twin = symbol != entry.name;
    let mut args = join(&entry.params, "", |param| {
        match is_twin && param.is_stream() {
            true => format!("{}.or({default_stream}),", param.name),
            false => format!("{},", safe_value(param)),
        }
    });
    if entry.takes_default_stream() {
        args += default_stream;
    }
    let shown = join(entry.c_params(), ", ", |param| {
        format!("{0}: {{{0}:?}}", param.name)
    });
    let signature = c_signature(entry);
    // An inner block's imports hide an outer one's, which is what lets `api` win over `fallback`.
    format!(
        "#[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_imports, clippy::useless_format, reason = \"generated\")]
        unsafe extern \"C\" fn {symbol}({signature}) -> Status {{
            use fallback::*;
            // SAFETY: the C caller promises what CUDA documents for this function.
            let body = || unsafe {{ use crate::api::*; {omitted} {target}({args}) }};
            enter({symbol:?}, body, || format!({shown:?}))
        }}"
    )
}

/// An expression that turns the raw argument into its safe type.
pub fn safe_value(param: &Param) -> String {
    let name = &param.name;
    let len = param.len.as_ref().map(|len| match len {
        Length::Value(len) => len.clone(),
        Length::Pointee(pointer) => format!("Out::from_raw({pointer}).get().unwrap_or(0)"),
    });
    match (param.mode, len) {
        (Mode::Value, _) => name.clone(),
        (Mode::Str, _) => format!("in_str({name})"),
        (Mode::In, None) => format!("{name}.as_ref()"),
        (Mode::In, Some(len)) => format!("in_slice({name}, {len})?"),
        (_, None) => format!("Out::from_raw({name})"),
        (_, Some(len)) => format!("out_slice({name}, {len})?"),
    }
}

/// For each function that an implementation can provide, one that reports it as unsupported.
pub fn fallbacks(entries: &[Entry]) -> String {
    let provided = public(entries)
        .filter(|entry| !matches!(entry.service, Service::Unsupported(..) | Service::Alias(_)));
    join(provided, "\n", |entry| {
        let mut params = join(&entry.params, "", |param| {
            format!("_{}: {}, ", param.name, safe_type(param))
        });
        if entry.takes_default_stream() {
            params += "_default_stream: Stream";
        }
        format!(
            "#[allow(dead_code, non_snake_case, clippy::too_many_arguments, reason = \"generated\")]
            pub(super) fn {0}({params}) -> Result {{ Err(super::unsupported({0:?}, \"it is not implemented\")) }}",
            entry.name
        )
    })
}
