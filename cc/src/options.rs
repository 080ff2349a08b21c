//! What a command line asks for.

use std::path::{Path, PathBuf};

/// The compute capability of the CPU device, as in `sm_80`.
const CPU_DEVICE_ARCHITECTURE: u32 = 80;
/// The oldest architecture that clang compiles for with CUDA 12's headers.
const OLDEST_ARCHITECTURE: u32 = 50;

/// Where the build stops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Goal {
    Dependencies,
    Preprocessed,
    Ptx,
    /// PTX text too, under the name that a program which loads a fatbin expects.
    Fatbin,
    Objects,
    DeviceLinkedObject,
    Archive,
    #[default]
    Program,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    C,
    Cxx,
    Cuda,
}

/// How the CUDA runtime is linked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runtime {
    None,
    #[default]
    Shared,
    Static,
}

/// A file or library on the command line, where order matters to the linker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    File(PathBuf),
    Library(String),
    LinkerFlag(String),
}

impl Input {
    pub fn file(&self) -> Option<&Path> {
        match self {
            Self::File(path) => Some(path),
            Self::Library(_) | Self::LinkerFlag(_) => None,
        }
    }
}

/// A virtual architecture such as `compute_90a`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Architecture {
    number: u32,
    suffix: String,
}

impl Architecture {
    fn plain(number: u32) -> Self {
        let suffix = String::new();
        Self { number, suffix }
    }

    pub fn parse(name: &str) -> Option<Self> {
        if matches!(name, "native" | "all" | "all-major") {
            return Some(Self::plain(CPU_DEVICE_ARCHITECTURE));
        }
        let rest = name.strip_prefix("sm_").or(name.strip_prefix("compute_"))?;
        let digits = rest.strip_suffix(['a', 'f']).unwrap_or(rest);
        Some(Self {
            number: digits.parse::<u32>().ok()?.max(OLDEST_ARCHITECTURE),
            suffix: rest[digits.len()..].to_owned(),
        })
    }
}

/// Requests for a Makefile rule that lists a source's headers.
#[derive(Debug, Default)]
pub struct Dependencies {
    /// `-M`, `-MM`, `-MD` or `-MMD`, which the compilers spell alike.
    pub flag: Option<&'static str>,
    pub file: Option<PathBuf>,
    pub target: Option<String>,
    pub phony_targets: bool,
}

#[derive(Debug, Default)]
pub struct Options {
    pub goal: Goal,
    pub inputs: Vec<Input>,
    pub output: Option<PathBuf>,
    pub output_dir: Option<PathBuf>,
    pub language: Option<Language>,
    pub standard: Option<String>,
    pub architectures: Vec<Architecture>,
    pub relocatable: bool,
    pub no_device_link: bool,
    pub runtime: Runtime,
    pub shared: bool,
    pub dependencies: Dependencies,
    /// Flags for every compilation: macros and warnings.
    pub common_flags: Vec<String>,
    /// Header folders, and headers to begin with.
    pub include_flags: Vec<String>,
    /// Flags for the host compiler, also when it links.
    pub host_flags: Vec<String>,
    /// Flags for clang's device pass.
    pub device_flags: Vec<String>,
    pub library_dirs: Vec<PathBuf>,
    pub host_compiler: Option<PathBuf>,
    pub sdk: Option<PathBuf>,
    pub forward_unknown: bool,
    pub verbose: bool,
    pub help: bool,
    pub version: bool,
}

impl Options {
    /// The one architecture to write PTX for. PTX also runs on later ones, so this is the newest
    /// of those requested that the CPU device can run, or failing that the oldest.
    pub fn architecture(&self) -> String {
        let requested = self.architectures.iter();
        let default = Architecture::plain(CPU_DEVICE_ARCHITECTURE);
        let runnable = requested.clone().filter(|each| **each <= default);
        let chosen = runnable.max().or(requested.min()).unwrap_or(&default);
        format!("sm_{}{}", chosen.number, chosen.suffix)
    }

    /// Whether the macro is defined that makes stream 0 the calling thread's own.
    pub fn has_per_thread_stream(&self) -> bool {
        let mut flags = self.common_flags.iter().chain(&self.host_flags);
        let last = flags.rfind(|flag| flag.contains("CUDA_API_PER_THREAD_DEFAULT_STREAM"));
        last.is_some_and(|flag| flag.starts_with("-D"))
    }

    /// The language of a source file; `None` for anything else.
    pub fn language_of(&self, path: &Path) -> Option<Language> {
        if is_linkable(path) {
            return None;
        }
        self.language.or(match path.extension()?.to_str()? {
            "c" => Some(Language::C),
            "cc" | "cpp" | "cxx" | "C" => Some(Language::Cxx),
            "cu" => Some(Language::Cuda),
            _ => None,
        })
    }
}

/// Whether the name is that of an object file or a library.
pub fn is_linkable(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let endings = [".o", ".obj", ".lo", ".a", ".so"];
    endings.iter().any(|ending| name.ends_with(ending)) || name.contains(".so.")
}
