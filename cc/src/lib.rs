//! `margay cc`: builds CUDA source with clang, from nvcc's command line.
//!
//! A CUDA file is compiled twice. The device pass ends in PTX text, and the host pass embeds that
//! text where nvcc would put a fatbin, so the program runs on NVIDIA's driver and on the CPU device
//! alike. Two things that clang lacks are added by editing its LLVM IR: managed variables, and the
//! linking of separately compiled device code.

mod build;
mod compile;
mod dialect;
mod error;
mod flags;
mod link;
mod managed;
mod options;
mod precompiled;
mod relocatable;
mod toolchain;

use std::env;

pub use error::Error;
pub use flags::help;
pub use toolchain::{CLANG, cache_dir, sdk_dir};

/// Rises whenever the same command line comes to produce different output, for build caches.
pub const REVISION: u32 = 1;

/// Does what nvcc would do with `arguments`, with the additions that its environment variables
/// `NVCC_PREPEND_FLAGS` and `NVCC_APPEND_FLAGS` ask for.
pub fn run(arguments: &[String]) -> Result<(), Error> {
    let from_environment = |name| flags::split_words(&env::var(name).unwrap_or_default());
    let mut words = from_environment("NVCC_PREPEND_FLAGS");
    words.extend_from_slice(arguments);
    words.extend(from_environment("NVCC_APPEND_FLAGS"));

    let options = flags::parse(words)?;
    if options.help {
        print!("{}", flags::help());
        Ok(())
    } else if options.version {
        let version = env!("CARGO_PKG_VERSION");
        println!("margay cc {version}, revision {REVISION}, on {CLANG}");
        Ok(())
    } else {
        build::Build::new(options)?.run()
    }
}
