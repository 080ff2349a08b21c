//! From objects to a program, a library, or the object that holds their linked device code.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::build::{Build, read};
use crate::error::{Error, OnFile};
use crate::options::{Input, Language, Runtime};
use crate::relocatable::{self, Unit};

impl Build {
    pub fn link(&self, inputs: &[Input], output: &Path) -> Result<(), Error> {
        let mut command = self.toolchain.host_compiler(Language::Cxx);
        command.args(&self.options.host_flags).arg("-o").arg(output);
        command.args(self.options.shared.then_some("-shared"));
        if self.uses_openmp() {
            // clang compiles the OpenMP in CUDA files into calls to its own runtime, which also
            // serves gcc's. Two runtimes in one program would not know of each other's threads.
            command.arg("-Wl,--push-state,--no-as-needed,-l:libomp.so.5,--pop-state");
        }

        let units = self.device_code_in(inputs)?;
        if !units.is_empty() && !self.options.no_device_link {
            // It comes first, to pull the members whose device code it holds out of archives.
            let object = self.scratch_file("o");
            self.device_link(&units, &object)?;
            command.arg(object);
        }

        // Ours come first, since Makefiles name a toolkit's folder by habit. There is no rpath:
        // the environment chooses among NVIDIA's libraries, Margay's and the CPU device.
        let ours = &self.toolchain.libraries;
        command.arg("-L").arg(ours);
        command
            .args(["-Xlinker", "-rpath-link", "-Xlinker"])
            .arg(ours);
        for folder in &self.options.library_dirs {
            command.arg("-L").arg(folder);
        }
        for input in inputs {
            match input {
                Input::File(path) => command.arg(path),
                Input::LinkerFlag(flag) => command.args(["-Xlinker", flag]),
                // NVIDIA's library for launches from kernels, which Makefiles add unasked.
                Input::Library(name) if name == "cudadevrt" => continue,
                Input::Library(name) => command.arg(format!("-l{name}")),
            };
        }
        command.arg("-Wl,--as-needed");
        command.args(match self.options.runtime {
            Runtime::None => None,
            Runtime::Shared => Some("-lcudart"),
            Runtime::Static => Some("-lcudart_static"),
        });
        self.toolchain
            .run(command.args(["-lrt", "-lpthread", "-ldl"]))
    }

    pub fn archive(&self, inputs: &[Input], output: &Path) -> Result<(), Error> {
        if output.exists() {
            fs::remove_file(output).on_file(output)?;
        }
        let mut command = Command::new("ar");
        command.arg("qcs").arg(output);
        self.toolchain
            .run(command.args(inputs.iter().filter_map(Input::file)))
    }

    /// The separately compiled device code in the inputs that none of them has linked already.
    pub fn device_code_in(&self, inputs: &[Input]) -> Result<Vec<Unit>, Error> {
        let mut found = relocatable::Collection::default();
        for path in inputs.iter().filter_map(|input| self.static_file(input)) {
            let bytes = fs::read(&path).on_file(&path)?;
            found.scan(&bytes).ok_or(Error::DamagedObject(path))?;
        }
        Ok(found.into_unlinked())
    }

    /// Links the units into one PTX module, and writes the object that registers it.
    pub fn device_link(&self, units: &[Unit], object: &Path) -> Result<(), Error> {
        let ptx = match units.split_first() {
            Some((first, others)) => self.lower(&self.merge(first, others)?)?,
            None => String::new(),
        };
        let undefined = relocatable::undefined_symbols(&ptx);
        if !undefined.is_empty() {
            return Err(Error::UndefinedDeviceSymbols(undefined.join(", ")));
        }
        let source = self.stash("c", relocatable::registration(units, &ptx))?;
        let mut command = self.toolchain.host_compiler(Language::C);
        command.args(["-x", "c", "-fPIC", "-c", "-o"]).arg(object);
        self.toolchain.run(command.arg(source))
    }

    fn merge(&self, first: &Unit, others: &[Unit]) -> Result<String, Error> {
        const UNOPTIMISED: [&str; 4] = ["-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o"];
        let merged = self.scratch_file("ll");
        let mut merge = self.device_backend(&first.ir);
        for unit in others {
            let bitcode = self.scratch_file("bc");
            let mut assemble = self.device_backend(&unit.ir);
            assemble.arg("-c").args(UNOPTIMISED).arg(&bitcode);
            self.toolchain
                .run(assemble.arg(self.stash("ll", &unit.ir)?))?;
            merge
                .args(["-Xclang", "-mlink-bitcode-file", "-Xclang"])
                .arg(bitcode);
        }
        merge.arg("-S").args(UNOPTIMISED).arg(&merged);
        self.toolchain
            .run(merge.arg(self.stash("ll", &first.ir)?))?;
        read(&merged)
    }

    /// The object or archive that an input stands for.
    fn static_file(&self, input: &Input) -> Option<PathBuf> {
        let is_shared = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.ends_with(".so") || name.contains(".so.")
        };
        let path = match input {
            Input::File(path) => path.clone(),
            Input::LinkerFlag(_) => return None,
            Input::Library(name) => (self.options.library_dirs.iter())
                .flat_map(|folder| ["so", "a"].map(|kind| folder.join(format!("lib{name}.{kind}"))))
                .find(|path| path.exists())?,
        };
        (!is_shared(&path)).then_some(path)
    }

    fn uses_openmp(&self) -> bool {
        self.options.inputs.contains(&Input::Library("gomp".into()))
            || self
                .options
                .host_flags
                .iter()
                .any(|flag| flag == "-fopenmp")
    }
}
