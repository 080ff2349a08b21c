//! The methods of `margay_abi::Driver`.

use super::{c_signature, c_type, join, public};
use crate::{Entry, Service};

/// One method for each symbol that has a signature.
pub fn driver(entries: &[Entry]) -> String {
    let callable =
        public(entries).filter(|entry| !matches!(entry.service, Service::Unsupported(..)));
    let symbols: Vec<_> = callable
        .flat_map(|entry| entry.symbols().map(move |name| (entry, name)))
        .collect();
    let methods = join(
        symbols.iter().enumerate(),
        "\n",
        |(index, (entry, name))| method(index, entry, name),
    );
    format!(
        "const FUNCTION_COUNT: usize = {};
        #[allow(non_snake_case, clippy::too_many_arguments, reason = \"the signatures are CUDA's\")]
        impl Driver {{ {methods} }}",
        symbols.len()
    )
}

fn method(index: usize, entry: &Entry, name: &str) -> String {
    let signature = c_signature(entry);
    let types = join(entry.c_params(), ", ", c_type);
    let args = join(entry.c_params(), ", ", |param| param.name.clone());
    format!(
        "/// Calls `{name}`.
        ///
        /// # Safety
        /// The arguments must be what CUDA documents for the function.
        #[inline]
        pub unsafe fn {name}(&self, {signature}) -> Result {{
            type Signature = unsafe extern \"C\" fn({types}) -> Status;
            let resolved = self.function({index}, c\"{name}\")?;
            // SAFETY: the table gives this symbol's signature; the caller vouches for the arguments.
            unsafe {{ std::mem::transmute::<NonNull<c_void>, Signature>(resolved)({args}) }}.ok()
        }}"
    )
}
