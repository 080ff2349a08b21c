//! Generates the exports, and links the library as a driver.

use margay_table::{emit, generate};

fn main() {
    generate("exports.rs", emit::exports);
    generate("fallbacks.rs", emit::fallbacks);
    generate("nvml.rs", emit::nvml::exports);
    // Another library with the same symbols may share the process, so ours bind to themselves.
    // The library's threads outlive any `dlclose`, so it is never unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
}
