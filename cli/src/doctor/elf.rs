//! A program's or library's dynamic section and the names of its symbols. Its code and data, and
//! so its kernels, are never read.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH, EM_X86_64, SHT_DYNAMIC, STB_WEAK};
use elf::endian::AnyEndian;
use elf::{ElfStream, ParseError};

/// How the names of the private symbols of NVIDIA's static runtime begin.
const NVIDIA_RUNTIME: [&str; 2] = ["libcudart_static_", "_ZN6cudart"];
/// How the names of the functions in Margay's libraries begin.
const FAMILIES: [&str; 4] = ["cu", "__cuda", "nvml", "nccl"];

type Stream = ElfStream<AnyEndian, File>;

#[derive(Debug, Default)]
pub struct Object {
    pub needed: Vec<String>,
    pub rpath: Vec<PathBuf>,
    pub runpath: Vec<PathBuf>,
    /// The functions with names like CUDA's that it cannot do without.
    pub imports: Vec<String>,
    /// Those that it offers.
    pub exports: HashSet<String>,
    /// Whose runtime it has built in. Only its symbol table can tell.
    pub runtime: Runtime,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Runtime {
    /// It is stripped.
    #[default]
    Unknown,
    None,
    Nvidia,
    Margay,
}

impl Object {
    pub fn read(path: &Path) -> Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a file");
        let mut file = File::open(path)?;
        let mut magic = Vec::new();
        file.by_ref().take(4).read_to_end(&mut magic)?;
        ensure!(
            magic == b"\x7fELF",
            "it is no ELF file; for a script, name the program or library that calls CUDA"
        );
        let mut stream = Stream::open_stream(file).context("it is damaged")?;
        ensure!(stream.ehdr.e_machine == EM_X86_64, "it is not for x86-64");
        let origin = path.canonicalize()?.with_file_name("");
        let mut object = Self::default();
        (object.read_dynamic_section(&mut stream, &origin))
            .and_then(|()| object.read_symbols(&mut stream))
            .context("it is damaged")?;
        Ok(object)
    }

    fn read_dynamic_section(
        &mut self,
        stream: &mut Stream,
        origin: &Path,
    ) -> Result<(), ParseError> {
        let sections = stream.section_headers();
        let dynamic = sections
            .iter()
            .find(|section| section.sh_type == SHT_DYNAMIC);
        let Some(&strings) = dynamic.and_then(|section| sections.get(section.sh_link as usize))
        else {
            return Ok(());
        };
        let entries: Vec<_> = stream.dynamic()?.into_iter().flatten().collect();
        let strings = stream.section_data_as_strtab(&strings)?;
        let origin = origin.to_string_lossy();
        let folders = |list: &str| {
            let list = list
                .replace("${ORIGIN}", &origin)
                .replace("$ORIGIN", &origin);
            list.split(':').map(PathBuf::from).collect()
        };
        for entry in entries {
            let tag = entry.d_tag;
            let text = || strings.get(entry.d_val().try_into()?);
            match tag {
                DT_NEEDED => self.needed.push(text()?.to_owned()),
                DT_RPATH => self.rpath = folders(text()?),
                DT_RUNPATH => self.runpath = folders(text()?),
                _ => {}
            }
        }
        Ok(())
    }

    fn read_symbols(&mut self, stream: &mut Stream) -> Result<(), ParseError> {
        if let Some((symbols, names)) = stream.dynamic_symbol_table()? {
            for symbol in symbols {
                let name = names.get(symbol.st_name as usize).unwrap_or_default();
                if !FAMILIES.iter().any(|family| name.starts_with(family)) {
                    continue;
                }
                if !symbol.is_undefined() {
                    self.exports.insert(name.to_owned());
                } else if symbol.st_bind() != STB_WEAK {
                    self.imports.push(name.to_owned());
                }
            }
        }
        if let Some((symbols, names)) = stream.symbol_table()? {
            let defined = symbols.iter().filter(|symbol| !symbol.is_undefined());
            self.runtime = Runtime::None;
            for name in defined.flat_map(|symbol| names.get(symbol.st_name as usize)) {
                if NVIDIA_RUNTIME.iter().any(|start| name.starts_with(start)) {
                    self.runtime = Runtime::Nvidia;
                    break;
                } else if name == "cudaGetDeviceCount" {
                    self.runtime = Runtime::Margay;
                }
            }
        }
        Ok(())
    }
}
