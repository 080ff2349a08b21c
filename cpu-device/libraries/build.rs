//! Names the library, which the ones with NVIDIA's sonames depend on.

fn main() {
    // Queued work runs this library's code, so it is never unloaded.
    println!(
        "cargo::rustc-cdylib-link-arg=-Wl,-soname,libmargay-cpu-libraries.so,-Bsymbolic,-z,nodelete"
    );
}
