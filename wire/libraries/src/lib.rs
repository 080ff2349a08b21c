//! The call tables of NVIDIA's maths libraries. `calls/README.md` describes their language.
//!
//! There are well over a thousand functions, so no code is generated for them but a guest's
//! exports. The guest and the worker each have one interpreter, which walks an [`Entry`].

mod arguments;
pub mod exports;
mod expression;
mod macros;
mod model;
mod parse;
mod tokens;

use std::sync::OnceLock;

pub use arguments::{Argument, MAX_HOST_LEN, Place, Refusal, apply_settings, words};
pub use expression::Expression;
pub use model::*;

/// The major versions of CUDA that have a guest library, newest first.
pub const MAJORS: [u8; 2] = [13, 12];

/// One of NVIDIA's libraries.
#[derive(Debug)]
pub struct Library {
    /// Its number in a request, which never changes.
    pub number: u8,
    /// What NVIDIA calls it.
    pub name: &'static str,
    /// Its soname with each of [`MAJORS`].
    pub sonames: [&'static str; 2],
    text: &'static str,
    table: OnceLock<Table>,
}

macro_rules! libraries {
    ($($number:literal $name:literal $file:literal $sonames:expr;)*) => {
        [$(Library {
            number: $number,
            name: $name,
            sonames: $sonames,
            text: concat!(
                include_str!("../calls/common.calls"),
                include_str!(concat!("../calls/", $file, ".calls"))
            ),
            table: OnceLock::new(),
        }),*]
    };
}

/// Every library that is forwarded.
pub static LIBRARIES: [Library; 7] = libraries! {
    1 "cuBLAS" "cublas" ["libcublas.so.13", "libcublas.so.12"];
    2 "cuBLASLt" "cublaslt" ["libcublasLt.so.13", "libcublasLt.so.12"];
    3 "cuFFT" "cufft" ["libcufft.so.12", "libcufft.so.11"];
    4 "cuRAND" "curand" ["libcurand.so.10", "libcurand.so.10"];
    5 "cuDNN" "cudnn" ["libcudnn.so.9", "libcudnn.so.9"];
    6 "cuSPARSE" "cusparse" ["libcusparse.so.12", "libcusparse.so.12"];
    7 "cuSOLVER" "cusolver" ["libcusolver.so.12", "libcusolver.so.11"];
};

impl Library {
    /// The library with this number, if this build knows it.
    pub fn find(number: u8) -> Option<&'static Self> {
        LIBRARIES.iter().find(|library| library.number == number)
    }

    /// Its table, which is read on first use.
    ///
    /// # Panics
    /// If the table is wrong, which any test shows.
    pub fn table(&self) -> &Table {
        self.table.get_or_init(|| {
            parse::table(self.text).unwrap_or_else(|fault| panic!("{}: {fault}", self.name))
        })
    }

    /// Each different soname, with the major version that it implies, or zero if both share it.
    pub fn releases(&self) -> Vec<(u8, &'static str)> {
        match self.sonames {
            [new, old] if new == old => vec![(0, new)],
            sonames => MAJORS.into_iter().zip(sonames).collect(),
        }
    }
}

/// Every function that a worker runs, with its library.
pub fn forwarded() -> impl Iterator<Item = (&'static Library, &'static Entry)> {
    let entries = |library: &'static Library| {
        library
            .table()
            .entries
            .iter()
            .map(move |entry| (library, entry))
    };
    LIBRARIES
        .iter()
        .flat_map(entries)
        .filter(|(_, entry)| entry.service == Service::Forwarded)
}

/// What stands for a name in a request: its 32-bit FNV-1a hash. A table has no two alike.
pub fn key(name: &str) -> u32 {
    let mix = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    name.bytes().fold(0x811c_9dc5, mix)
}
