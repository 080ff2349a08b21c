//! Tests that are text files: a kernel, its inputs, and the outputs that the PTX manual demands.
//!
//! A `.ptx` file is a module with its launches in comments, and a `.table` file lists operands and
//! results for short pieces of code. `docs/cpu-device.md` describes both. Any [`Device`] runs them.

mod kernel;
mod table;
mod value;

use std::path::Path;

use self::value::{Expected, Kind};

/// Why a file does not pass.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It cannot be read.
    #[error(transparent)]
    Read(#[from] std::io::Error),
    /// It is not in the format.
    #[error("cannot understand `{0}`")]
    Syntax(String),
    /// The device refused a kernel, or the kernel faulted.
    #[error("{0}")]
    Device(String),
    /// A result is not the expected one.
    #[error("{place}: expected {expected}, got {actual}")]
    Mismatch {
        /// Which result.
        place: String,
        /// What the file says.
        expected: String,
        /// What the kernel wrote.
        actual: String,
    },
}

/// The result of this crate's functions.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// A kernel's argument.
#[derive(Clone, Debug)]
pub enum Argument {
    /// Passed as its low bytes.
    Value(u64),
    /// Passed as its address.
    Buffer(Vec<u8>),
}

/// The kernel to launch, and how.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// The kernel's name.
    pub kernel: String,
    /// Blocks in the grid.
    pub grid: [u32; 3],
    /// Threads in a block.
    pub block: [u32; 3],
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// Whether the launch is cooperative.
    pub cooperative: bool,
}

/// Something that runs PTX.
pub trait Device {
    /// Loads a module and runs one kernel, after which the buffers hold what it left in them.
    fn run(&mut self, ptx: &str, launch: &Launch, arguments: &mut [Argument]) -> Result;
}

/// What a buffer must hold afterwards.
struct Check {
    argument: usize,
    /// The distance between its elements.
    stride: usize,
    /// Each element's type and value, and where the file says so.
    elements: Vec<(Kind, Expected, String)>,
}

/// One launch, and the checks on its results.
pub struct Case {
    /// What it is called in its file.
    pub name: String,
    /// The module.
    pub ptx: String,
    /// The launch.
    pub launch: Launch,
    /// The arguments before the launch.
    pub arguments: Vec<Argument>,
    checks: Vec<Check>,
}

impl Case {
    /// Reads the cases of a file. Each has something to check, and there is at least one.
    pub fn read(path: &Path) -> Result<Vec<Self>> {
        let text = std::fs::read_to_string(path)?;
        let is_table = path
            .extension()
            .is_some_and(|extension| extension == "table");
        let cases = if is_table {
            table::parse(&text)?
        } else {
            kernel::parse(&text)?
        };
        let is_vacuous = |case: &Self| case.checks.iter().all(|check| check.elements.is_empty());
        if cases.is_empty() || cases.iter().any(is_vacuous) {
            return Err(Error::Syntax("a test that expects nothing".into()));
        }
        Ok(cases)
    }

    /// Runs it, and reports the first result that is wrong.
    pub fn run(&self, device: &mut dyn Device) -> Result {
        let mut arguments = self.arguments.clone();
        device.run(&self.ptx, &self.launch, &mut arguments)?;
        for check in &self.checks {
            let Argument::Buffer(bytes) = &arguments[check.argument] else {
                continue;
            };
            for ((kind, expected, place), bytes) in
                check.elements.iter().zip(bytes.chunks(check.stride))
            {
                let actual = kind.decode(bytes);
                if !expected.admits(*kind, actual) {
                    let (expected, actual) = (expected.show(*kind), kind.show(actual));
                    return Err(Error::Mismatch {
                        place: place.clone(),
                        expected,
                        actual,
                    });
                }
            }
        }
        Ok(())
    }
}

/// Runs every case of the files, and returns the number of cases and a line for each failure.
pub fn run_files(paths: &[impl AsRef<Path>], device: &mut dyn Device) -> (usize, Vec<String>) {
    let (mut count, mut failures) = (0, Vec::new());
    for path in paths.iter().map(AsRef::as_ref) {
        let cases = Case::read(path).unwrap_or_else(|error| {
            failures.push(format!("{}: {error}", path.display()));
            Vec::new()
        });
        count += cases.len();
        for case in cases {
            if let Err(error) = case.run(device) {
                failures.push(format!("{}: {}: {error}", path.display(), case.name));
            }
        }
    }
    (count, failures)
}

fn syntax(text: &str) -> Error {
    Error::Syntax(text.into())
}
