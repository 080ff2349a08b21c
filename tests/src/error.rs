//! Why a test does not pass.

use std::io;
use std::path::{Path, PathBuf};

/// Why a test does not pass.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A build or a program went wrong; the text says how and quotes its output.
    #[error("{0}")]
    Failed(String),
    /// A file could not be read, written or executed.
    #[error("{}: {}", .0.display(), .1)]
    File(PathBuf, io::Error),
    /// There is nothing to test.
    #[error("{} is missing; run `cargo xtask dist`", .0.display())]
    NoDist(PathBuf),
    /// This machine lacks something that the test needs.
    #[error("skipped: {0}")]
    Skipped(String),
}

/// The result of a step of a test.
pub type Result<T> = std::result::Result<T, Error>;

/// Names the file in an I/O error.
pub trait OnFile<T> {
    /// Names the file in an I/O error.
    fn on_file(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T> OnFile<T> for io::Result<T> {
    fn on_file(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|cause| Error::File(path.as_ref().to_owned(), cause))
    }
}
