//! One run of the compiler: from the inputs to the goal.

use std::cell::{Cell, RefCell};
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::error::{Error, OnFile};
use crate::options::{Goal, Input, Language, Options, is_linkable};
use crate::precompiled::PRELUDE;
use crate::toolchain::Toolchain;

pub struct Build {
    pub options: Options,
    pub toolchain: Toolchain,
    /// The flags that give clang respelled copies of files, for the source at hand.
    pub respelled: RefCell<Vec<String>>,
    scratch: TempDir,
    scratch_files: Cell<u32>,
}

impl Build {
    pub fn new(options: Options) -> Result<Self, Error> {
        let build = Self {
            scratch: TempDir::with_prefix("margay-cc.").on_file(&std::env::temp_dir())?,
            scratch_files: Cell::new(0),
            respelled: RefCell::default(),
            toolchain: Toolchain::find(&options)?,
            options,
        };
        build.files().next().ok_or(Error::NoInput)?;
        for path in build.files() {
            fs::metadata(path).on_file(path)?;
            if build.options.language_of(path).is_none() && !is_linkable(path) {
                return Err(Error::UnknownInput(path.to_owned()));
            }
        }
        write(&build.prelude(), PRELUDE)?;
        Ok(build)
    }

    pub fn run(&self) -> Result<(), Error> {
        match self.options.goal {
            Goal::Dependencies | Goal::Preprocessed => self.preprocess(&self.sources()?),
            Goal::Ptx => self.write_ptx("ptx"),
            Goal::Fatbin => self.write_ptx("fatbin"),
            Goal::Objects => self
                .sources()?
                .into_iter()
                .try_for_each(|(source, language)| {
                    let object = self.output_for(source, "o");
                    self.compile(source, language, &object, &object)
                }),
            Goal::DeviceLinkedObject => {
                let output = self.output("a_dlink.o");
                let inputs = self.compiled_inputs(&output)?;
                self.device_link(&self.device_code_in(&inputs)?, &output)
            }
            Goal::Archive => {
                let output = self.output("a.a");
                self.archive(&self.compiled_inputs(&output)?, &output)
            }
            Goal::Program => {
                let output = self.output("a.out");
                self.link(&self.compiled_inputs(&output)?, &output)
            }
        }
    }

    /// The header that every CUDA file begins with.
    pub fn prelude(&self) -> PathBuf {
        self.scratch.path().join("prelude.h")
    }

    /// A fresh name in a folder that is removed when the build ends.
    pub fn scratch_file(&self, extension: &str) -> PathBuf {
        let number = self.scratch_files.replace(self.scratch_files.get() + 1);
        self.scratch.path().join(format!("{number}.{extension}"))
    }

    /// A scratch file that holds `contents`.
    pub fn stash(&self, extension: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf, Error> {
        let path = self.scratch_file(extension);
        write(&path, contents)?;
        Ok(path)
    }

    fn files(&self) -> impl Iterator<Item = &Path> {
        self.options.inputs.iter().filter_map(Input::file)
    }

    /// The source files, for a goal that makes one output from each.
    fn sources(&self) -> Result<Vec<(&Path, Language)>, Error> {
        let with_language = |path| Some((path, self.options.language_of(path)?));
        let sources: Vec<_> = self.files().filter_map(with_language).collect();
        match sources.len() {
            0 => Err(Error::NoInput),
            2.. if self.options.output.is_some() => Err(Error::OneOutputForMany),
            _ => Ok(sources),
        }
    }

    fn output(&self, default: impl AsRef<Path>) -> PathBuf {
        let folder = self.options.output_dir.clone().unwrap_or_default();
        (self.options.output.clone()).unwrap_or_else(|| folder.join(default))
    }

    fn output_for(&self, source: &Path, extension: &str) -> PathBuf {
        let name = Path::new(source.file_name().unwrap_or_default());
        self.output(name.with_extension(extension))
    }

    fn write_ptx(&self, extension: &str) -> Result<(), Error> {
        for (source, language) in self.sources()? {
            if language != Language::Cuda {
                return Err(Error::NotCuda(source.to_owned()));
            }
            let output = self.output_for(source, extension);
            let mut ptx = self.lower(&self.device_ir(source, Some(&output))?)?;
            if self.options.goal == Goal::Fatbin {
                // Programs pass a fatbin's bytes to the driver as they are, and PTX is a C string.
                ptx.push('\0');
            }
            write(&output, ptx)?;
        }
        Ok(())
    }

    /// The inputs, with each source replaced by its object.
    fn compiled_inputs(&self, output: &Path) -> Result<Vec<Input>, Error> {
        let mut inputs = self.options.inputs.clone();
        for input in &mut inputs {
            if let Input::File(path) = input
                && let Some(language) = self.options.language_of(path)
            {
                let object = self.scratch_file("o");
                self.compile(path, language, &object, output)?;
                *path = object;
            }
        }
        Ok(inputs)
    }
}

pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<(), Error> {
    fs::write(path, contents).on_file(path)
}

pub fn read(path: &Path) -> Result<String, Error> {
    fs::read_to_string(path).on_file(path)
}
