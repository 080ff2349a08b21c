//! Names the library as the exports of `libcublas.so` and the others expect.

fn main() {
    println!(
        "cargo::rustc-cdylib-link-arg=-Wl,-soname,libmargay-libraries.so,-Bsymbolic,-z,nodelete"
    );
}
