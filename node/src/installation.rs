//! Where Margay's own files are.

use std::path::{Path, PathBuf};
use std::{env, io};

/// A `margay` program, and the libraries in `../lib/margay` from it.
#[derive(Clone, Debug)]
pub struct Installation {
    program: PathBuf,
    libraries: PathBuf,
}

impl Installation {
    /// The installation that the running program belongs to.
    pub fn current() -> io::Result<Self> {
        env::current_exe().map(Self::of)
    }

    /// The installation that the `margay` program at this path belongs to.
    pub fn of(program: PathBuf) -> Self {
        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
        let libraries = prefix.join("lib/margay");
        Self { program, libraries }
    }

    /// The `margay` program.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// The folder of the guest libraries.
    pub fn libraries(&self) -> &Path {
        &self.libraries
    }

    /// The driver that only counts launches, on which call costs are measured.
    pub fn counting_driver(&self) -> PathBuf {
        self.libraries.join("counting/libcuda.so.1")
    }

    /// The CPU device.
    pub fn cpu_driver(&self) -> PathBuf {
        self.libraries.join("cpu/libcuda.so.1")
    }
}
