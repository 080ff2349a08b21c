//! Turns the tables into Rust source, for the runtime's build script.

use margay_table::emit::{c_signature, c_type, join, safe_type, safe_value};
use margay_table::{Entry, Length, Mode, Param, Service, Trait};

use crate::{Function, Symbol, functions};

/// Every export that is not written by hand.
pub fn exports(_driver: &[Entry]) -> String {
    let by_hand = |function: &Function| !function.is_drivers() && function.entry.is(Trait::Guest);
    let generated = functions()
        .into_iter()
        .filter(|function| !by_hand(function));
    join(generated, "\n", |function| {
        join(function.symbols(), "\n", |symbol| {
            export(&function, &symbol)
        })
    })
}

fn export(function: &Function, symbol: &Symbol) -> String {
    let Symbol {
        public, internal, ..
    } = symbol;
    let entry = &function.entry;
    if let Service::Unsupported(_, reason) = &entry.service {
        return format!(
            "#[unsafe(no_mangle)] extern \"C\" fn {internal}() -> Status {{ refuse({public:?}, {reason:?}) }}"
        );
    }
    let omitted = function.target.c_params().filter(|param| {
        let mut kept = entry.c_params();
        !kept.any(|other| other.name == param.name)
    });
    let zeros = join(omitted, "", |param| {
        format!(
            "let {}: {} = std::mem::zeroed();",
            param.name,
            c_type(param)
        )
    });
    let (runner, call) = match function.is_drivers() {
        true => driver_call(&function.target, symbol),
        false => own_call(&function.target, symbol),
    };
    format!(
        "#[unsafe(no_mangle)]
        unsafe extern \"C\" fn {internal}({signature}) -> Status {{
            let started = log::start();
            // SAFETY: the C caller promises what CUDA documents for this function.
            let result = {runner}(&|| unsafe {{ {zeros} {call} }});
            if let Some(started) = started {{
                // SAFETY: as above, and results are read only once they have been written.
                unsafe {{ log::call({public:?}, &[{shown}], result, started) }};
            }}
            errors::record(result)
        }}",
        signature = c_signature(entry),
        shown = join(entry.c_params(), ", ", shown),
    )
}

/// What a call runs under, and the call, for one of the driver's functions.
fn driver_call(target: &Entry, symbol: &Symbol) -> (&'static str, String) {
    let is_device = |param: &Param| param.mode == Mode::Value && param.type_name == "Device";
    // Advice and prefetches name a device too, but they are about a context's memory.
    let needs_context = !target.c_params().any(is_device) || target.name.starts_with("cuMem");
    let suffix = target.twin.filter(|_| symbol.is_twin).unwrap_or_default();
    let args = join(target.c_params(), ", ", |param| param.name.clone());
    (
        if needs_context {
            "context::within"
        } else {
            "directly"
        },
        format!("cu::started()?.{}{suffix}({args})", target.name),
    )
}

/// What a call runs under, and the call, for a function in `api`.
fn own_call(target: &Entry, symbol: &Symbol) -> (&'static str, String) {
    let mut args = join(&target.params, "", |param| {
        match symbol.is_twin && param.is_stream() {
            true => format!("{}.or(Stream::PER_THREAD),", param.name),
            false => format!("{},", safe_value(param)),
        }
    });
    if target.takes_default_stream() {
        args += if symbol.is_twin {
            "Stream::PER_THREAD"
        } else {
            "Stream::LEGACY"
        };
    }
    let needs_context = target.service == Service::Composed;
    (
        if needs_context {
            "context::within"
        } else {
            "directly"
        },
        format!("api::{}({args})", target.name.replace('@', "_")),
    )
}

/// The parameter's name and value, for the trace.
fn shown(param: &Param) -> String {
    let name = &param.name;
    let hex = if param.type_name == "DevicePtr" {
        ".map(HostPtr::at)"
    } else {
        ""
    };
    let value = match (param.mode, &param.len) {
        (Mode::Value, _) if !hex.is_empty() => format!("HostPtr::at({name})"),
        (Mode::Value, _) | (_, Some(_)) => name.clone(),
        (Mode::Str, _) => format!("log::Given(in_str({name}))"),
        (Mode::In, _) => format!("log::Given({name}.as_ref())"),
        _ => format!("log::Given(written({name}, result){hex})"),
    };
    format!("({name:?}, &{value})")
}

/// The driver's functions, with the types that implementations use in place of raw pointers.
pub fn safe_driver(driver: &[Entry]) -> String {
    let is_counted = |param: &Param| matches!(param.len, Some(Length::Pointee(_)));
    let wrapped = driver.iter().filter(|entry| {
        let unsupported = matches!(entry.service, Service::Unsupported(..));
        !(unsupported || entry.is_internal() || entry.params.iter().any(is_counted))
    });
    join(wrapped, "\n", |entry| {
        let name = &entry.name;
        let mut params = join(entry.c_params(), "", |param| {
            format!("{}: {}, ", param.name, safe_type(param))
        });
        let args = join(entry.c_params(), ", ", raw_value);
        let mut call = format!("driver.{name}({args})");
        if let Some(suffix) = entry.twin.filter(|_| entry.takes_default_stream()) {
            params += "default_stream: Stream";
            call = format!(
                "if default_stream == Stream::PER_THREAD {{ driver.{name}{suffix}({args}) }} else {{ {call} }}"
            );
        }
        format!(
            "#[inline] pub fn {name}({params}) -> Result {{
                let driver = started()?;
                // SAFETY: see the top of this module.
                unsafe {{ {call} }}
            }}"
        )
    })
}

/// An expression that turns a safe argument into the raw one.
fn raw_value(param: &Param) -> String {
    let name = &param.name;
    match (param.mode, &param.len) {
        (Mode::Value, _) => name.clone(),
        (Mode::Str, _) => format!("{name}.map_or(null(), CStr::as_ptr)"),
        (Mode::In, None) => format!("{name}.map_or(null(), std::ptr::from_ref)"),
        (_, None) => format!("{name}.require().map_or(null_mut(), Cell::as_ptr)"),
        (_, Some(Length::Value(len) | Length::Pointee(len))) => {
            format!("start({name}, {len})?.cast()")
        }
    }
}
