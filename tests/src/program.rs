//! Building test programs. Results are cached by the content of all that goes into them.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Dist, Error, OnFile, Result, cache, repository};

/// The folder of the test programs and of `check.h`.
pub fn programs_dir() -> PathBuf {
    repository().join("tests/programs")
}

/// What builds a program.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Compiler {
    /// `margay cc`, against Margay's libraries.
    Margay,
    /// NVIDIA's, of this major version, against NVIDIA's runtime.
    Nvcc(u32),
}

impl Compiler {
    /// The command and its first arguments. Without the compiler, the test is skipped.
    pub fn command_line(self) -> Result<Vec<String>> {
        let text = |path: PathBuf| path.to_string_lossy().into_owned();
        let dist = Dist::find()?;
        let headers = |major| format!("-I{}", text(cache::library_headers_dir(major)));
        let Self::Nvcc(major) = self else {
            return Ok(vec![text(dist.margay()), "cc".to_owned(), headers(12)]);
        };
        let toolkit = cache::toolkit_dir(major);
        let nvcc = toolkit.join("bin/nvcc");
        if !nvcc.exists() {
            let needs = if major == 12 {
                " where micromamba is on the PATH"
            } else {
                ""
            };
            let cure = format!("`cargo xtask setup` installs it{needs}");
            return Err(Error::Skipped(format!("no nvcc {major}: {cure}")));
        }
        // Only libcuda is taken from the distribution, for want of NVIDIA's.
        let folders =
            [toolkit.join("lib"), dist.libraries()].map(|folder| format!("-L{}", text(folder)));
        let quiet = "-Wno-deprecated-gpu-targets".to_owned();
        Ok([text(nvcc), quiet, headers(major)]
            .into_iter()
            .chain(folders)
            .collect())
    }
}

/// A program to be built from one source file.
///
/// A line `// build: FLAGS` in the source adds flags. `#include "NAME.ptx.h"` defines the string
/// `NAME_ptx`: the PTX of `kernels/NAME.cu`, from beside the source.
#[derive(Clone, Debug)]
pub struct Program {
    source: PathBuf,
    compiler: Compiler,
    flags: Vec<String>,
}

impl Program {
    /// The folders whose programs check themselves, and need nothing but CUDA.
    pub const SELF_CHECKING: [&str; 3] = ["driver", "runtime", "compiler"];

    /// The program in `source`, a path that is absolute or within [`programs_dir`].
    pub fn new(source: impl AsRef<Path>) -> Self {
        Self {
            source: programs_dir().join(source),
            compiler: Compiler::Margay,
            flags: Vec::new(),
        }
    }

    /// Every program that lies directly in a folder of [`programs_dir`].
    pub fn all_in(folder: &str) -> Result<Vec<Self>> {
        let runtime = if folder == "driver" { "none" } else { "shared" };
        let folder = programs_dir().join(folder);
        let sources = if folder.exists() {
            entries(&folder)?
        } else {
            Vec::new()
        };
        let sources = sources
            .into_iter()
            .filter(|path| has_extension(path, &["c", "cpp", "cu"]));
        Ok(sources
            .map(|source| Self::new(source).flags(["-cudart", runtime]))
            .collect())
    }

    /// Its source file.
    pub fn source(&self) -> &Path {
        &self.source
    }

    /// The source's name without its extension.
    pub fn name(&self) -> String {
        let stem = self.source.file_stem().unwrap_or_default();
        stem.to_string_lossy().into_owned()
    }

    /// Builds it with another compiler than `margay cc`.
    pub fn compiler(mut self, compiler: Compiler) -> Self {
        self.compiler = compiler;
        self
    }

    /// Adds flags, spelled as for nvcc.
    pub fn flags(mut self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.flags.extend(flags.into_iter().map(Into::into));
        self
    }

    /// Builds the program unless the cache has it, and returns its path.
    pub fn build(&self) -> Result<PathBuf> {
        let text = fs::read_to_string(&self.source).on_file(&self.source)?;
        let own_flags = text
            .lines()
            .filter_map(|line| line.strip_prefix("// build:"));
        let mut flags = vec!["-Xcompiler", "-Wall,-Wextra", "-lcuda", "-lm"];
        flags.extend(self.flags.iter().map(String::as_str));
        flags.extend(own_flags.flat_map(str::split_whitespace));
        let kernels: Vec<_> = text.lines().filter_map(included_kernels).collect();

        let key = self.key(&flags, &kernels)?;
        let folder = cache::cache_dir().join(format!("programs/{}-{key:016x}", self.name()));
        let program = folder.join(self.name());
        let _lock = cache::lock(&folder)?;
        if !program.exists() {
            fs::create_dir_all(&folder).on_file(&folder)?;
            for name in kernels {
                self.embed_kernels(name, &folder)?;
            }
            // An interrupted build must not leave what looks like a program.
            let partial = folder.join("partial");
            let mut command = command_for(self.compiler)?;
            command.arg("-I").arg(&folder).arg(&self.source).args(flags);
            compile(command.arg("-o").arg(&partial))?;
            fs::rename(&partial, &program).on_file(&program)?;
        }
        Ok(program)
    }

    fn kernels_source(&self, name: &str) -> PathBuf {
        self.source.with_file_name(format!("kernels/{name}.cu"))
    }

    fn key(&self, flags: &[&str], kernels: &[&str]) -> Result<u64> {
        let mut inputs = vec![self.source.clone()];
        inputs.extend(kernels.iter().map(|name| self.kernels_source(name)));
        inputs.extend(headers_under(&programs_dir())?);
        if self.compiler == Compiler::Margay && flags.iter().any(|flag| flag.ends_with("static")) {
            inputs.push(Dist::find()?.libraries().join("libcudart_static.a"));
        }
        let mut hasher = DefaultHasher::new();
        (margay_cc::REVISION, self.compiler, flags).hash(&mut hasher);
        for path in inputs {
            fs::read(&path).on_file(&path)?.hash(&mut hasher);
        }
        Ok(hasher.finish())
    }

    fn embed_kernels(&self, name: &str, folder: &Path) -> Result<()> {
        let ptx = folder.join(format!("{name}.ptx"));
        let mut command = command_for(Compiler::Margay)?;
        compile(
            command
                .arg(self.kernels_source(name))
                .args(["-ptx", "-o"])
                .arg(&ptx),
        )?;
        let mut header = format!("static const char {name}_ptx[] =\n");
        for line in fs::read_to_string(&ptx).on_file(&ptx)?.lines() {
            header += &format!(
                "\"{}\\n\"\n",
                line.replace('\\', r"\\").replace('"', "\\\"")
            );
        }
        let path = ptx.with_added_extension("h");
        fs::write(&path, header + ";\n").on_file(&path)
    }
}

fn included_kernels(line: &str) -> Option<&str> {
    Some(line.strip_prefix("#include \"")?.split_once(".ptx.h\"")?.0)
}

fn command_for(compiler: Compiler) -> Result<Command> {
    let words = compiler.command_line()?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).arg("-I").arg(programs_dir());
    Ok(command)
}

/// Runs a compiler. A warning fails the build too.
fn compile(command: &mut Command) -> Result<()> {
    let output = command.output().on_file(command.get_program())?;
    let said = String::from_utf8_lossy(&output.stderr);
    if output.status.success() && !said.contains("warning") {
        Ok(())
    } else {
        Err(Error::Failed(format!(
            "the build is not clean: {command:?}\n{said}"
        )))
    }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let extension = path.extension().unwrap_or_default();
    extensions.iter().any(|each| extension == *each)
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).on_file(folder)?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

fn headers_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut headers = Vec::new();
    for path in entries(folder)? {
        if path.is_dir() {
            headers.extend(headers_under(&path)?);
        } else if has_extension(&path, &["h", "cuh", "hpp"]) {
            headers.push(path);
        }
    }
    Ok(headers)
}
