//! Asks a compiler what one toolkit's headers declare.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// With this macro the headers declare every version and twin of each function.
const DRIVER_INCLUDES: &str = "#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <cudaTypedefs.h>
#include <cudaProfiler.h>
#include <cudaProfilerTypedefs.h>
";

/// These are only preprocessed, so empty files can stand in for the headers that they include.
const GRAPHICS_INCLUDES: &str = "#include <cudaEGLTypedefs.h>
#include <cudaGLTypedefs.h>
#include <cudaVDPAUTypedefs.h>
";
const GRAPHICS_HEADERS: [&str; 4] = ["EGL/egl.h", "EGL/eglext.h", "GL/gl.h", "vdpau/vdpau.h"];

/// One API's headers of one release.
pub struct Toolkit {
    include: PathBuf,
    includes: &'static str,
    /// Every identifier and macro name.
    pub names: BTreeSet<String>,
    /// Every function, by the name of its symbol.
    pub symbols: BTreeSet<String>,
}

/// A C structure's size, and the offsets of its own members.
#[derive(Debug, Default)]
pub struct Record {
    pub size: usize,
    pub offsets: BTreeSet<usize>,
}

impl Toolkit {
    /// The driver API.
    pub fn read(include: PathBuf) -> Self {
        Self::read_api(include, DRIVER_INCLUDES, "CUresult")
    }

    /// What `includes` declare. Their functions return `status`, and begin with the same two letters.
    pub fn read_api(include: PathBuf, includes: &'static str, status: &str) -> Self {
        let mut toolkit = Self {
            include,
            includes,
            names: BTreeSet::new(),
            symbols: BTreeSet::new(),
        };
        let stand_ins = tempfile::tempdir().unwrap();
        for path in GRAPHICS_HEADERS.map(|name| stand_ins.path().join(name)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "").unwrap();
        }
        let search = format!("-I{}", stand_ins.path().display());
        let graphics = if status == "nvmlReturn_t" {
            ""
        } else {
            GRAPHICS_INCLUDES
        };
        let text = toolkit.clang(&["-xc", "-E", "-P", "-dD", &search], graphics);
        let words: Vec<&str> = text
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| !word.is_empty())
            .collect();
        toolkit.symbols = (words.windows(2))
            .filter(|pair| {
                pair[0] == status && pair[1].get(..2) == Some(&status[..2].to_lowercase())
            })
            .map(|pair| pair[1].to_owned())
            .collect();
        toolkit.names = words.into_iter().map(str::to_owned).collect();
        toolkit
    }

    /// Panics with the compiler's errors unless the C++ `source` compiles after the headers.
    pub fn compile(&self, source: &str) {
        self.clang(&["-xc++", "-std=c++20", "-fsyntax-only"], source);
    }

    /// The layouts of C types, each given as `TYPE` or `TYPE.member`.
    pub fn records<'a>(&self, types: &[&'a str]) -> BTreeMap<&'a str, Record> {
        let probe = |(index, name): (usize, &&str)| {
            let c_type = match name.split_once('.') {
                Some((outer, member)) => format!("__typeof__((({outer} *)0)->{member})"),
                None => (*name).to_owned(),
            };
            format!(
                "struct probe{index} {{ {c_type} it; }}; int size{index} = sizeof(struct probe{index});\n"
            )
        };
        let source: String = types.iter().enumerate().map(probe).collect();
        let flags = ["-xc", "-fsyntax-only", "-Xclang", "-fdump-record-layouts"];
        let dump = self.clang(&flags, &source);
        (dump.split("| struct probe").skip(1))
            .map(|block| {
                let (index, members) = block.split_once('\n').unwrap();
                (types[index.parse::<usize>().unwrap()], record(members))
            })
            .collect()
    }

    fn clang(&self, flags: &[&str], source: &str) -> String {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        write!(file, "{}{source}", self.includes).unwrap();
        let output = Command::new(margay_cc::CLANG)
            .args(flags)
            .args(["-w", "-ferror-limit=0", "-fno-caret-diagnostics", "-I"])
            .args([&self.include, file.path()])
            .stdin(Stdio::null())
            .output()
            .expect("clang runs");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success(),
            "against {}:\n{errors}",
            self.include.display()
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}

/// Reads a probe's lines in clang's dump: `OFFSET | MEMBER`, indented by depth, then the size.
fn record(lines: &str) -> Record {
    const MEMBER_INDENT: usize = 5;
    let mut record = Record::default();
    for (offset, text) in lines.lines().filter_map(|line| line.split_once('|')) {
        if let Some(size) = text.strip_prefix(" [sizeof=") {
            record.size = size.split(',').next().unwrap().parse().unwrap();
            break;
        }
        if text.len() - text.trim_start().len() == MEMBER_INDENT {
            record.offsets.insert(offset.trim().parse().unwrap());
        }
    }
    record
}
