//! Whether a program will run, judged by what it and its libraries link.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use margay_node::Installation;

use super::elf::{Object, Runtime};
use super::loader::{self, Loader};
use super::report::{Link, Report};

const RELINK: &str = "link it again with `nvcc -cudart shared`, or a whole project with \
    NVCC_APPEND_FLAGS='-cudart shared'";
/// Margay's libraries that are there only so that programs load.
const REFUSING: [&str; 5] = [
    "libcufile",
    "libcupti",
    "libcusparseLt",
    "libnccl",
    "libnvshmem_host",
];
/// How the names begin of NVIDIA's libraries that need its own driver, and that Margay lacks.
const UNREPLACED: [&str; 8] = [
    "libcusolverMg",
    "libcutensor",
    "libnpp",
    "libnvcuvid",
    "libnvidia-encode",
    "libnvinfer",
    "libnvjpeg",
    "libnvoptix",
];
/// How many missing functions a message names.
const NAMED: usize = 8;

/// A program, and all that the loader would add to it.
struct Survey<'a> {
    link: Link<'a>,
    loader: Loader,
    /// Margay's libraries: their folder, and their sonames.
    folder: &'a Path,
    sonames: Vec<String>,
    seen: HashSet<String>,
    /// Those that it uses.
    used: Vec<String>,
    imports: BTreeSet<String>,
    exports: HashSet<String>,
}

/// A guest's programs start as they are, and a host's under `margay run`.
pub fn check(
    report: &mut Report,
    installation: &Installation,
    path: &Path,
    is_guest: bool,
) -> Result<()> {
    let program = Object::read(path).with_context(|| format!("cannot judge {path:?}"))?;
    let (folder, runtime) = (installation.libraries(), program.runtime);
    let mut survey = Survey {
        link: report.on("program"),
        loader: match is_guest {
            true => Loader::current(),
            false => Loader::under_run(folder),
        },
        folder,
        sonames: loader::sonames_in(folder),
        seen: HashSet::new(),
        used: Vec::new(),
        imports: BTreeSet::new(),
        exports: HashSet::new(),
    };
    survey.walk(path.to_owned(), program);
    let Survey {
        mut used,
        mut imports,
        exports,
        ..
    } = survey;
    if report.faults() > 0 {
        return Ok(());
    }

    let mut link = report.on("program");
    imports.retain(|name| !exports.contains(name));
    used.extend((runtime == Runtime::Margay).then(|| "Margay's static runtime".to_owned()));
    let has_runtime = used.iter().any(|name| name.starts_with("libcudart."));
    if !imports.is_empty() && !used.is_empty() {
        let named: Vec<_> = imports.iter().take(NAMED).map(String::as_str).collect();
        link.fault(format_args!(
            "it imports {} function(s) that Margay lacks ({}): build it with CUDA 12 or 13.0, or \
             upgrade Margay",
            imports.len(),
            named.join(", ")
        ));
    } else if runtime == Runtime::Unknown && !has_runtime {
        link.warning(format_args!(
            "it is stripped, so there is no telling whether NVIDIA's runtime is built in, as it is \
             by nvcc's default: if so, {RELINK}"
        ));
    } else if used.is_empty() {
        link.warning("it links no CUDA library: if it opens one later, check that one");
    } else {
        let how = if is_guest {
            "here"
        } else {
            "under `margay run`"
        };
        link.ok(format_args!("it will load {how}, with {}", used.join(", ")));
    }
    Ok(())
}

impl Survey<'_> {
    /// Visits the program's libraries breadth first, as the loader does.
    fn walk(&mut self, path: PathBuf, program: Object) {
        let mut queue = VecDeque::from([(path, program)]);
        while let Some((path, object)) = queue.pop_front() {
            if object.runtime == Runtime::Nvidia {
                self.link.fault(format_args!(
                    "{path:?} has NVIDIA's runtime built in, which works only on NVIDIA's own \
                     driver: {RELINK}"
                ));
            }
            for name in &object.needed {
                if self.seen.insert(name.clone())
                    && let Some((path, mut library)) = self.resolve(name, &object)
                {
                    // An RPATH also serves what its libraries need.
                    library.rpath.extend(object.rpath.iter().cloned());
                    queue.push_back((path, library));
                }
            }
            self.imports.extend(object.imports);
            self.exports.extend(object.exports);
        }
    }

    /// Judges a library that `user` needs, and returns it if there is more to see in it.
    fn resolve(&mut self, name: &str, user: &Object) -> Option<(PathBuf, Object)> {
        let (stem, soname) = (loader::stem(name), loader::soname(name));
        let is_kin = |ours: &&String| loader::stem(ours) == stem;
        let kin: Vec<_> = self.sonames.iter().filter(is_kin).cloned().collect();
        let is_replaced = kin.contains(&soname);
        let rpath = match user.runpath.is_empty() {
            true => &user.rpath[..],
            false => &[],
        };
        let fault = match self.loader.find(name, rpath, &user.runpath) {
            _ if UNREPLACED.iter().any(|start| stem.starts_with(start)) => {
                format!(
                    "{name} needs NVIDIA's own driver, and Margay has none like it: build without it"
                )
            }
            Some(path) if loader::is_ours(&path) || kin.is_empty() => {
                if REFUSING.contains(&stem) {
                    self.link.warning(format_args!(
                        "Margay's {name} refuses every call: leave off what uses it"
                    ));
                }
                self.used.extend((!kin.is_empty()).then_some(soname));
                match Object::read(&path) {
                    Ok(library) => return Some((path, library)),
                    Err(error) => format!("cannot read {path:?} ({error}): install it again"),
                }
            }
            Some(path) if is_replaced => loader::shadowing(&path, self.folder),
            None if is_replaced => loader::unfound(name, self.folder),
            None if kin.is_empty() => {
                format!(
                    "the loader does not find {name}: install it, or add its folder to LD_LIBRARY_PATH"
                )
            }
            _ => format!(
                "it needs {name}, and Margay has {}: build it with CUDA 12 or 13",
                kin.join(" and ")
            ),
        };
        self.link.fault(fault);
        None
    }
}
