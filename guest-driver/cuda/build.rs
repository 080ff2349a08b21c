//! Generates the exports from the call table, and names the library as NVIDIA's is named.

fn main() {
    margay_table::generate("exports.rs", margay_table::emit::exports);
    // `nodelete`, because threads and exit handlers of ours outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
}
