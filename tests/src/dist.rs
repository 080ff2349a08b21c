//! The distribution under test.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// The root of this checkout.
pub fn repository() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().unwrap_or(package)
}

/// A folder laid out by `cargo xtask dist`.
#[derive(Clone, Debug)]
pub struct Dist {
    root: PathBuf,
}

impl Dist {
    /// Where `cargo xtask dist` writes.
    pub fn default_root() -> PathBuf {
        repository().join("target/dist")
    }

    /// The one that `$MARGAY_DIST` names, or this checkout's.
    pub fn find() -> Result<Self> {
        let root = env::var_os("MARGAY_DIST").map_or_else(Self::default_root, PathBuf::from);
        let root = root.canonicalize().unwrap_or(root);
        let dist = Self { root };
        if dist.margay().exists() {
            Ok(dist)
        } else {
            Err(Error::NoDist(dist.margay()))
        }
    }

    /// The folder that holds `bin` and `lib`.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The `margay` command.
    pub fn margay(&self) -> PathBuf {
        self.root.join("bin/margay")
    }

    /// The folder of the guest libraries.
    pub fn libraries(&self) -> PathBuf {
        self.root.join("lib/margay")
    }

    /// The `LD_LIBRARY_PATH` that gives a program the CPU device alone, under our runtime.
    pub fn native_library_path(&self) -> OsString {
        let mut path = self.libraries().join("cpu").into_os_string();
        path.push(":");
        path.push(self.libraries());
        path
    }
}
