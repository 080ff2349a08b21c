//! Why a build stops.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

/// Why a build stops.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("`{flag}` cannot be `{value}`: it takes {expected}")]
    BadValue {
        flag: String,
        value: String,
        expected: &'static str,
    },
    #[error("{}: the device code in this file is damaged or from another release; compile it again", .0.display())]
    DamagedObject(PathBuf),
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error(
        "the address of the managed variable `{0}` is not a constant; take it inside a function"
    )]
    ManagedAddressInConstant(String),
    #[error("`{0}` needs a value")]
    MissingValue(String),
    #[error("no input files; `margay cc --help` lists the flags")]
    NoInput,
    #[error(
        "no CUDA 12 headers and libdevice in {0}; run `cargo xtask setup`, or name a toolkit's \
         folder with --cuda-path or CUDA_PATH"
    )]
    NoSdk(String),
    #[error("{} is not a CUDA file, and only those have device code; `-x cu` makes it one", .0.display())]
    NotCuda(PathBuf),
    #[error(
        "`-o` names one file, but each of several inputs gets an output; compile them one by one"
    )]
    OneOutputForMany,
    #[error("options files name each other more than {0} times; is there a cycle?")]
    OptionsFileCycle(usize),
    #[error("{program} failed ({status})")]
    ToolFailed { program: String, status: ExitStatus },
    #[error("cannot start {program}: {cause}; `cargo xtask setup` installs the compilers")]
    ToolMissing { program: String, cause: io::Error },
    #[error(
        "device code refers to {0}, which no input defines; add the file that does, compiled with -dc"
    )]
    UndefinedDeviceSymbols(String),
    #[error("clang's output lacks {0}; margay cc needs clang 22")]
    UnexpectedIr(&'static str),
    #[error(
        "unknown flag `{0}`; pass the host compiler's flags with -Xcompiler, and see `margay cc --help`"
    )]
    UnknownFlag(String),
    #[error("{}: unknown kind of file; name its language with -x c, -x c++ or -x cu", .0.display())]
    UnknownInput(PathBuf),
    #[error("`{flag}` is not supported: {reason}")]
    Unsupported { flag: String, reason: &'static str },
}

/// Names the file in an I/O error.
pub(crate) trait OnFile<T> {
    fn on_file(self, path: &Path) -> Result<T, Error>;
}

impl<T> OnFile<T> for io::Result<T> {
    fn on_file(self, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::File {
            path: path.to_owned(),
            cause,
        })
    }
}
