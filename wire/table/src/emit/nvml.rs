//! NVML's part of the table: the methods that call a library, both ends of its forwarded calls,
//! and a library's exports.

use super::{c_signature, c_type, join, safe_type, safe_value};
use crate::{Entry, Mode, Param, Service};

/// NVML's functions, with each `Device` as the handle that C has for it.
pub fn functions(entries: &[Entry]) -> Vec<Entry> {
    let mut functions = entries.to_vec();
    functions.retain(|entry| entry.name.starts_with("nvml"));
    for param in functions.iter_mut().flat_map(|entry| &mut entry.params) {
        if param.type_name == "Device" {
            param.type_name = "Gpu".to_owned();
        }
    }
    functions
}

fn forwarded(entries: &[Entry]) -> impl Iterator<Item = Entry> {
    (functions(entries).into_iter()).filter(|entry| entry.number().is_some())
}

fn is_gpu(param: &Param) -> bool {
    param.type_name == "Gpu"
}

/// The methods of `margay_nvml_abi::Nvml`.
pub fn methods(entries: &[Entry]) -> String {
    let methods = join(&functions(entries), "\n", |entry| {
        let (name, signature) = (&entry.name, c_signature(entry));
        let types = join(entry.c_params(), ", ", c_type);
        let args = join(entry.c_params(), ", ", |param| param.name.clone());
        format!(
            "/// Calls `{name}`.
            ///
            /// # Safety
            /// The arguments must be what NVML documents for the function.
            pub unsafe fn {name}(&self, {signature}) -> Result {{
                type Signature = unsafe extern \"C\" fn({types}) -> u32;
                let resolved = self.function(c\"{name}\")?;
                // SAFETY: the table gives this symbol's signature; the caller vouches for the arguments.
                status::of(unsafe {{ std::mem::transmute::<NonNull<c_void>, Signature>(resolved)({args}) }})
            }}"
        )
    });
    format!("#[allow(non_snake_case, reason = \"the names are NVML's\")] impl Nvml {{ {methods} }}")
}

/// The worker's hook for each forwarded function. The including module supplies `Frame`, and
/// `find`, which gives the host's NVML and its handle for an ordinal.
pub fn hooks(entries: &[Entry]) -> String {
    join(forwarded(entries), "\n", |entry| {
        let params = join(&entry.params, ", ", |param| {
            let Param {
                name, type_name, ..
            } = param;
            match (param.mode, &param.len) {
                _ if is_gpu(param) => format!("{name}: Device"),
                (Mode::Value, _) => format!("{name}: {type_name}"),
                (_, None) => format!("{name}: &mut {type_name}"),
                (_, Some(_)) => format!("{name}: &mut [{type_name}]"),
            }
        });
        let args = join(&entry.params, ", ", |param| match param.len {
            Some(_) => format!("{}.as_mut_ptr()", param.name),
            None => param.name.clone(),
        });
        format!(
            "pub fn {0}(frame: &mut Frame<'_>, {params}) -> Result {{
                let (nvml, device) = find(frame, device)?;
                // SAFETY: the handle is NVML's, and pointers are to storage of the checked length.
                unsafe {{ nvml.{0}({args}) }}
            }}",
            entry.name
        )
    })
}

/// The guest's implementation of each forwarded function. The including module supplies `forward`,
/// and `ordinal`, which checks a handle.
pub fn stubs(entries: &[Entry]) -> String {
    join(forwarded(entries), "\n", |entry| {
        let results = || entry.params.iter().filter(|param| param.mode == Mode::Out);
        let make = join(results(), "", |param| match param.len {
            Some(_) => format!(
                "let {0} = {0}.ok_or(Status::INVALID_VALUE)?; let mut {0}_ = vec![0; {0}.len()];",
                param.name
            ),
            None => format!("let mut {}_ = 0;", param.name),
        });
        let args = join(&entry.params, ", ", |param| match param.mode {
            _ if is_gpu(param) => format!("ordinal({})?", param.name),
            Mode::Out => format!("&mut {}_", param.name),
            _ => param.name.clone(),
        });
        let deliver = join(results(), "", |param| match param.len {
            Some(_) => format!(
                "{0}.iter().zip({0}_).for_each(|(place, it)| place.set(it));",
                param.name
            ),
            None => format!("{0}.set({0}_)?;", param.name),
        });
        format!(
            "pub fn {0}({1}) -> Result {{ {make} forward::{0}({args})?; {deliver} Ok(()) }}",
            entry.name,
            safe_signature(&entry, "")
        )
    })
}

fn safe_signature(entry: &Entry, prefix: &str) -> String {
    join(&entry.params, ", ", |param| {
        format!("{prefix}{}: {}", param.name, safe_type(param))
    })
}

/// Every export. Each calls the function of its name in `api`, and is not supported if there is
/// none. The including module supplies `api`, and `fn enter(name, body) -> Result`.
pub fn exports(entries: &[Entry]) -> String {
    let functions = functions(entries);
    let exports = join(&functions, "\n", |entry| {
        let target = match &entry.service {
            Service::Alias(target) => target,
            _ => &entry.name,
        };
        let args = join(&entry.params, ", ", |param| match param.omitted {
            true => "0".to_owned(),
            false => safe_value(param),
        });
        format!(
            "#[unsafe(no_mangle)]
            #[allow(unused_unsafe, unused_imports, reason = \"generated\")]
            unsafe extern \"C\" fn {0}({1}) -> u32 {{
                use fallback::*;
                // SAFETY: the C caller promises what NVML documents for this function.
                status::code(enter({0:?}, || unsafe {{ use self::api::*; {target}({args}) }}))
            }}",
            entry.name,
            c_signature(entry)
        )
    });
    let provided = (functions.iter()).filter(|entry| !matches!(entry.service, Service::Alias(_)));
    let fallbacks = join(provided, "\n", |entry| {
        let (name, params) = (&entry.name, safe_signature(entry, "_"));
        format!("pub fn {name}({params}) -> Result {{ Err(status::NOT_SUPPORTED) }}")
    });
    format!(
        "{exports}
        #[allow(dead_code, non_snake_case, reason = \"generated\")]
        mod fallback {{ use super::*; {fallbacks} }}"
    )
}
