//! Where the compilers, NVIDIA's headers and Margay's libraries are.

use std::env;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use crate::error::{Error, OnFile};
use crate::options::{Language, Options};

/// The compiler of CUDA source. Its version is fixed because its IR is edited.
pub const CLANG: &str = "clang++-22";

/// The folder for downloads and cached builds: `$MARGAY_CACHE`, or `margay` in the user's cache.
pub fn cache_dir() -> PathBuf {
    let folder = |name| env::var_os(name).filter(|value| !value.is_empty());
    let user_cache = folder("XDG_CACHE_HOME").map(PathBuf::from);
    let home_cache = || env::home_dir().unwrap_or_default().join(".cache");
    match folder("MARGAY_CACHE") {
        Some(cache) => cache.into(),
        None => user_cache.unwrap_or_else(home_cache).join("margay"),
    }
}

/// Where `cargo xtask setup` puts NVIDIA's headers and libdevice.
pub fn sdk_dir() -> PathBuf {
    cache_dir().join("sdk")
}

pub struct Toolchain {
    /// A folder laid out like NVIDIA's toolkit.
    pub sdk: PathBuf,
    /// The folder of Margay's libcuda and libcudart.
    pub libraries: PathBuf,
    host_compiler: Option<PathBuf>,
    verbose: bool,
}

impl Toolchain {
    pub fn find(options: &Options) -> Result<Self, Error> {
        let candidates: Vec<PathBuf> = match &options.sdk {
            Some(sdk) => vec![sdk.clone()],
            None => (env::var_os("CUDA_PATH").map(PathBuf::from).into_iter())
                .chain([sdk_dir(), "/usr/local/cuda".into()])
                .collect(),
        };
        let sdk = candidates.iter().find(|sdk| is_sdk(sdk)).ok_or_else(|| {
            let names: Vec<_> = candidates.iter().map(|sdk| sdk.to_string_lossy()).collect();
            Error::NoSdk(names.join(" or "))
        })?;
        let executable = env::current_exe().on_file(Path::new("/proc/self/exe"))?;
        let prefix = executable.ancestors().nth(2).unwrap_or(Path::new("/"));
        Ok(Self {
            sdk: sdk.clone(),
            libraries: prefix.join("lib/margay"),
            host_compiler: options.host_compiler.clone(),
            verbose: options.verbose,
        })
    }

    /// clang, told where the SDK is.
    pub fn clang(&self) -> Command {
        let mut command = Command::new(CLANG);
        command.arg(format!("--cuda-path={}", self.sdk.display()));
        command.args([
            "-Wno-unknown-cuda-version",
            "-Wno-unknown-warning-option",
            "-Wno-unused-command-line-argument",
        ]);
        command
    }

    /// The compiler of C and C++ files, which also links.
    pub fn host_compiler(&self, language: Language) -> Command {
        let default = match language {
            Language::C => "gcc",
            Language::Cxx | Language::Cuda => "g++",
        };
        Command::new(match &self.host_compiler {
            Some(folder) if folder.is_dir() => folder.join(default),
            Some(program) => program.clone(),
            None => default.into(),
        })
    }

    /// Runs a tool, whose own messages go to the user.
    pub fn run(&self, command: &mut Command) -> Result<(), Error> {
        self.run_by(command, Command::status)
    }

    /// Runs clang, and keeps its messages.
    pub fn run_quietly(&self, command: &mut Command, messages: &mut String) -> Result<(), Error> {
        command.args(io::stderr().is_terminal().then_some("-fcolor-diagnostics"));
        self.run_by(command, |command| {
            let output = command.stdout(Stdio::inherit()).output()?;
            *messages = String::from_utf8_lossy(&output.stderr).into_owned();
            Ok(output.status)
        })
    }

    fn run_by(
        &self,
        command: &mut Command,
        run: impl FnOnce(&mut Command) -> io::Result<ExitStatus>,
    ) -> Result<(), Error> {
        if self.verbose {
            eprintln!("#$ {command:?}");
        }
        let program = command.get_program().to_string_lossy().into_owned();
        match run(command) {
            Ok(status) if status.success() => Ok(()),
            Ok(status) => Err(Error::ToolFailed { program, status }),
            Err(cause) => Err(Error::ToolMissing { program, cause }),
        }
    }
}

/// Whether clang can compile against the folder. It needs a header that CUDA 13 dropped.
fn is_sdk(folder: &Path) -> bool {
    let parts = ["bin", "include/texture_fetch_functions.h", "nvvm/libdevice"];
    parts.iter().all(|part| folder.join(part).exists())
}
