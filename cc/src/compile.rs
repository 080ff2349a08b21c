//! From one source file to its object, its PTX or its list of headers.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::build::{Build, read, write};
use crate::error::{Error, OnFile};
use crate::options::{Goal, Language};
use crate::{dialect, managed, precompiled, relocatable};

/// Beginnings of host flags that make no sense for a GPU, or that would slow its code.
const HOST_ONLY: [&str; 10] = [
    "-fwrapv",
    "-O",
    "-g",
    "-m",
    "-pg",
    "-fsanitize",
    "-fstack-",
    "-fcf-protection",
    "-flto",
    "--coverage",
];

/// clang refuses by default some code that nvcc accepts.
const LENIENCE: [&str; 2] = ["-Wno-c++11-narrowing", "-Wno-register"];

impl Build {
    /// Compiles `source` to `object`, on the way to the user's file `target`.
    pub fn compile(
        &self,
        source: &Path,
        language: Language,
        object: &Path,
        target: &Path,
    ) -> Result<(), Error> {
        if language == Language::Cuda {
            return self.compile_cuda(source, object, target);
        }
        let mut command = self.host_pass(source, language);
        command.args(self.dependency_flags(Some(target)));
        self.toolchain
            .run(command.arg("-c").arg("-o").arg(object))?;
        self.tidy_dependencies(self.dependency_file(Some(target)))
    }

    /// Prints or writes each source as preprocessed, or the rule that lists its headers.
    pub fn preprocess(&self, sources: &[(&Path, Language)]) -> Result<(), Error> {
        let mut text = Vec::new();
        for &(source, language) in sources {
            let part = self.scratch_file("i");
            let mut command = self.host_pass(source, language);
            if self.options.goal == Goal::Dependencies {
                command.args(self.dependency_flags(None));
                self.toolchain.run(command.arg("-MF").arg(&part))?;
                self.tidy_dependencies(Some(part.clone()))?;
            } else {
                self.toolchain.run(command.arg("-E").arg("-o").arg(&part))?;
            }
            text.extend(fs::read(&part).on_file(&part)?);
        }
        let dependency_file = self.options.dependencies.file.as_ref();
        let output = dependency_file.filter(|_| self.options.goal == Goal::Dependencies);
        match output.or(self.options.output.as_ref()) {
            Some(path) => write(path, text),
            None => std::io::Write::write_all(&mut std::io::stdout(), &text)
                .on_file(Path::new("standard output")),
        }
    }

    /// A CUDA file's device code as LLVM IR, not yet optimised.
    pub fn device_ir(&self, source: &Path, target: Option<&Path>) -> Result<String, Error> {
        let for_device = |flag: &&String| !HOST_ONLY.iter().any(|host| flag.starts_with(host));
        let host_flags = self.options.host_flags.iter().filter(for_device);
        let mut flags = vec!["--cuda-device-only", "-O3"];
        flags.extend(
            host_flags
                .chain(&self.options.device_flags)
                .map(String::as_str),
        );
        let attempt = |messages: &mut String| {
            let mut command = self.cuda_pass(source, &flags);
            if target.is_some() {
                command.args(self.dependency_flags(target));
            }
            let ir = self.ask_for_ir(&mut command);
            self.toolchain.run_quietly(&mut command, messages)?;
            read(&ir)
        };
        self.respelled.take();
        let mut messages = String::new();
        let mut ir = attempt(&mut messages);
        // If a second attempt fails too, the errors about the user's own text are the clearer.
        if ir.is_err() && self.respell(&messages)? {
            let mut warnings = String::new();
            if let Ok(second) = attempt(&mut warnings) {
                (ir, messages) = (Ok(second), warnings);
            }
        }
        eprint!("{messages}");
        let ir = ir?;
        self.tidy_dependencies(self.dependency_file(target))?;
        Ok(relocatable::unify_static_variables(ir))
    }

    /// Prepares copies of the files whose errors are a matter of dialect, and says if there are any.
    fn respell(&self, errors: &str) -> Result<bool, Error> {
        let mut flags = self.respelled.borrow_mut();
        for (file, text) in dialect::respell(errors) {
            let mapping = format!("{file};{}", self.stash("cu", text)?.display());
            flags.extend(["-Xclang", "-remap-file", "-Xclang", &mapping].map(String::from));
        }
        Ok(!flags.is_empty())
    }

    /// Optimises device IR and turns it into PTX.
    pub fn lower(&self, ir: &str) -> Result<String, Error> {
        let ptx = self.scratch_file("ptx");
        let mut command = self.device_backend(ir);
        command.args(["-O3", "-mllvm", "-enable-memcpyopt-without-libcalls"]);
        // Without this, libdevice's sqrtf is approximate. nvcc's is rounded correctly.
        command.args(["-mllvm", "-nvvm-reflect-add=__CUDA_PREC_SQRT=1"]);
        // clang has marked the operations that may be fused; the back end must not add to them.
        command.args(["-ffp-contract=on", "-S", "-o"]).arg(&ptx);
        self.toolchain.run(command.arg(self.stash("ll", ir)?))?;
        Ok(managed::mark_in_ptx(&read(&ptx)?, ir))
    }

    /// clang, ready to take device IR for the architecture that `ir` was compiled for.
    pub fn device_backend(&self, ir: &str) -> Command {
        let mut command = self.toolchain.clang();
        let compiled_for = relocatable::architecture_of(ir).map(str::to_owned);
        let architecture = compiled_for.unwrap_or_else(|| self.options.architecture());
        command.args([
            "--target=nvptx64-nvidia-cuda",
            &format!("-march={architecture}"),
        ]);
        command
    }

    fn compile_cuda(&self, source: &Path, object: &Path, target: &Path) -> Result<(), Error> {
        let device_ir = self.device_ir(source, None)?;
        let unit = (self.options.relocatable).then(|| self.unit_id(source));
        let image = match unit {
            Some(unit) => relocatable::pack(unit, &device_ir),
            None => self.lower(&device_ir)? + "\0",
        };

        let mut command = self.host_pass(source, Language::Cuda);
        command.args(self.dependency_flags(Some(target)));
        command.args(["-Xclang", "-fcuda-include-gpubinary", "-Xclang"]);
        command.arg(self.stash("image", image)?);
        if unit.is_some() || managed::any_in(&device_ir) {
            let mut ir = managed::redirect_on_host(&self.emit_ir(command)?)?;
            if let Some(unit) = unit {
                ir = relocatable::name_unit(&ir, unit);
            }
            command = self.toolchain.clang();
            command.args(&self.options.host_flags);
            command.arg(self.stash("ll", ir)?);
        }
        self.toolchain
            .run(command.arg("-c").arg("-o").arg(object))?;
        self.tidy_dependencies(self.dependency_file(Some(target)))
    }

    fn emit_ir(&self, mut command: Command) -> Result<String, Error> {
        let ir = self.ask_for_ir(&mut command);
        self.toolchain.run(&mut command)?;
        read(&ir)
    }

    /// Has a pass write its IR, and says where.
    fn ask_for_ir(&self, command: &mut Command) -> PathBuf {
        let ir = self.scratch_file("ll");
        command.args(["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o"]);
        command.arg(&ir);
        ir
    }

    /// Tells this compilation of `source` from all others in a program, the same in both passes.
    fn unit_id(&self, source: &Path) -> u64 {
        let mut hasher = DefaultHasher::new();
        (fs::canonicalize(source).ok(), &self.options.common_flags).hash(&mut hasher);
        hasher.finish()
    }

    /// One of the two passes over a CUDA file.
    fn cuda_pass(&self, source: &Path, side_flags: &[&str]) -> Command {
        let options = &self.options;
        let mut command = self.toolchain.clang();
        command.arg(format!("--cuda-gpu-arch={}", options.architecture()));
        command.arg(format!("-std={}", cuda_standard(&options.standard)));
        command.args(LENIENCE).arg("--no-offload-new-driver");
        if options.relocatable {
            command.args(["-fgpu-rdc", "-D__CUDACC_RDC__"]);
        }
        if options.has_per_thread_stream() {
            // The macro renames the calls in the source, but not those that clang makes for <<<>>>.
            command.args(["-Xclang", "-fgpu-default-stream=per-thread"]);
        }
        command.args(&options.common_flags).args(side_flags);

        // Text and lists of headers must come from the headers themselves.
        let may_precompile =
            options.goal != Goal::Preprocessed && options.dependencies.flag.is_none();
        let header = may_precompile.then(|| precompiled::header_for(&command, &self.toolchain.sdk));
        match header.flatten() {
            Some(header) => command
                .args(["-Xclang", "-include-pch", "-Xclang"])
                .arg(header),
            None => command.arg("-include").arg(self.prelude()),
        };
        command.arg(format!("-cuid={:x}", self.unit_id(source)));
        command.args(&options.include_flags);
        command.args(&*self.respelled.borrow());
        command.args(["-x", "cuda"]).arg(source);
        command
    }

    fn host_pass(&self, source: &Path, language: Language) -> Command {
        let options = &self.options;
        if language == Language::Cuda {
            let mut flags = vec!["--cuda-host-only"];
            flags.extend(options.host_flags.iter().map(String::as_str));
            return self.cuda_pass(source, &flags);
        }
        let mut command = self.toolchain.host_compiler(language);
        command
            .args(&options.common_flags)
            .args(&options.include_flags);
        command
            .arg("-isystem")
            .arg(self.toolchain.sdk.join("include"));
        if language == Language::C {
            command.args(["-x", "c"]);
        } else {
            command.args(options.standard.iter().map(|s| format!("-std={s}")));
            command.args(["-x", "c++"]);
        }
        command.arg(source).args(&options.host_flags);
        command
    }

    /// Where the rule for `target` goes, if one is wanted.
    fn dependency_file(&self, target: Option<&Path>) -> Option<PathBuf> {
        let wanted = &self.options.dependencies;
        let target = wanted.flag.and(target)?;
        Some((wanted.file.clone()).unwrap_or_else(|| target.with_extension("d")))
    }

    fn dependency_flags(&self, target: Option<&Path>) -> Vec<PathBuf> {
        let wanted = &self.options.dependencies;
        let Some(flag) = wanted.flag else {
            return Vec::new();
        };
        let mut flags = vec![flag.into()];
        if let Some(file) = self.dependency_file(target) {
            flags.extend(["-MF".into(), file]);
        }
        match (&wanted.target, target) {
            (Some(name), _) => flags.extend(["-MT".into(), name.into()]),
            (None, Some(target)) => flags.extend(["-MQ".into(), target.into()]),
            (None, None) => {}
        }
        flags.extend(wanted.phony_targets.then(|| "-MP".into()));
        flags
    }

    /// Takes the prelude out of a rule: it is gone after this build, and make would miss it.
    fn tidy_dependencies(&self, file: Option<PathBuf>) -> Result<(), Error> {
        let Some(file) = file else { return Ok(()) };
        let prelude = self.prelude().to_string_lossy().replace(' ', "\\ ");
        let rule = read(&file)?.replace(&format!("{prelude}:"), "");
        write(&file, rule.replace(&prelude, ""))
    }
}

/// The dialect for CUDA files. NVIDIA's C++ headers need C++17 under clang, so older requests get
/// that; like nvcc, it has the GNU extensions.
fn cuda_standard(requested: &Option<String>) -> String {
    match requested.as_deref() {
        None | Some("c++03" | "c++11" | "c++14") => "gnu++17".to_owned(),
        Some(standard) => standard.replace("c++", "gnu++"),
    }
}
