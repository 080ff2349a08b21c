//! Why a program does not load, and why a launch does not finish.

use std::fmt;

use thiserror::Error;

use crate::{Dim3, Source};

/// Why PTX was refused. It displays as one line for the JIT log.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
#[error("{file}, line {line}: {kind}: {message}, in `{statement}`")]
pub struct LoadError {
    /// The class of the error.
    pub kind: LoadErrorKind,
    /// The name of the text, from [`crate::Source::name`].
    pub file: String,
    /// The line, counted from 1.
    pub line: u32,
    /// The text of that line, shortened and with control characters replaced.
    pub statement: String,
    /// What is wrong with it.
    pub message: String,
}

/// The classes of [`LoadError`].
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum LoadErrorKind {
    /// The text is not PTX.
    #[error("invalid PTX")]
    Invalid,
    /// The text may be PTX, but this machine does not run it.
    #[error("unsupported PTX")]
    Unsupported,
    /// `.target` names a later architecture than the device's.
    #[error("unsupported target")]
    Target,
    /// A bound in [`crate::limits`] is exceeded.
    #[error("limit exceeded")]
    Limit,
    /// A symbol is used but defined nowhere, or defined twice.
    #[error("link error")]
    Link,
}

/// Why a launch is refused before any thread runs.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum InvalidLaunch {
    /// The grid is empty or too large.
    #[error("a grid of {0} blocks is outside the device's limits")]
    Grid(Dim3),
    /// The block is empty, too large, or against the kernel's `.maxntid` or `.reqntid`.
    #[error("a block of {0} threads is outside the limits of the device or the kernel")]
    Block(Dim3),
    /// Static and dynamic shared memory together are too large.
    #[error("{0} bytes of shared memory are more than a block can have")]
    SharedMemory(u64),
    /// Fewer parameter bytes were given than the kernel takes.
    #[error("the kernel takes {expected} bytes of parameters, but {given} were given")]
    Parameters {
        /// What the kernel takes.
        expected: usize,
        /// What was given.
        given: usize,
    },
    /// The blocks of a cooperative grid cannot all be resident.
    #[error("a cooperative grid can have {limit} such blocks, not {blocks}")]
    CooperativeTooLarge {
        /// The blocks in the grid.
        blocks: u64,
        /// How many can be resident.
        limit: u64,
    },
}

/// Why a launch did not run to its end.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub enum LaunchError {
    /// Nothing ran.
    #[error(transparent)]
    Invalid(#[from] InvalidLaunch),
    /// A thread did something that ends the kernel.
    #[error(transparent)]
    Fault(Box<Fault>),
    /// [`crate::Launch::cancel`] was set.
    #[error("the kernel was cancelled")]
    Cancelled,
}

/// What ended a kernel, and where.
#[derive(Clone, Debug, Error, PartialEq, Eq)]
pub struct Fault {
    /// What happened.
    pub kind: FaultKind,
    /// The name of the kernel.
    pub kernel: String,
    /// The index of the block.
    pub block: Dim3,
    /// The index of the thread in its block.
    pub thread: Dim3,
    /// The address or handle at fault, if there is one.
    pub address: Option<u64>,
    /// The line of the instruction in its PTX text.
    pub line: u32,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        if let Some(address) = self.address {
            write!(f, " at {address:#x}")?;
        }
        write!(
            f,
            " in kernel {}, block {}, thread {}, PTX line {}",
            self.kernel, self.block, self.thread, self.line
        )
    }
}

/// The kinds of [`Fault`], each with the error that a GPU reports for it.
#[derive(Clone, Copy, Debug, Error, PartialEq, Eq)]
pub enum FaultKind {
    /// An access outside the client's memory, a store to read-only memory, or an unknown texture
    /// or surface: `CUDA_ERROR_ILLEGAL_ADDRESS`.
    #[error("illegal address")]
    IllegalAddress,
    /// `CUDA_ERROR_MISALIGNED_ADDRESS`.
    #[error("misaligned address")]
    MisalignedAddress,
    /// An atomic on local memory, for one: `CUDA_ERROR_INVALID_ADDRESS_SPACE`.
    #[error("wrong address space")]
    InvalidAddressSpace,
    /// An indirect call or branch to no fitting target: `CUDA_ERROR_INVALID_PC`.
    #[error("invalid call or branch target")]
    InvalidPc,
    /// An operand that the instruction cannot take: `CUDA_ERROR_ILLEGAL_INSTRUCTION`.
    #[error("illegal instruction")]
    IllegalInstruction,
    /// `CUDA_ERROR_ILLEGAL_ADDRESS`, since a GPU's stack overflows into unmapped memory.
    #[error("stack overflow")]
    StackOverflow,
    /// `trap` or `brkpt`: `CUDA_ERROR_LAUNCH_FAILED`.
    #[error("trap")]
    Trap,
    /// `CUDA_ERROR_ASSERT`.
    #[error("failed assertion")]
    Assert,
    /// Every thread of a block waits at a barrier that none can complete. A GPU would hang;
    /// report `CUDA_ERROR_LAUNCH_FAILED`.
    #[error("deadlock at a barrier")]
    Deadlock,
}

/// A [`LoadError`] that does not yet know its text.
#[derive(Debug)]
pub(crate) struct Problem {
    pub kind: LoadErrorKind,
    pub line: u32,
    pub message: String,
}

pub(crate) type Checked<T = ()> = Result<T, Problem>;

impl LoadErrorKind {
    pub(crate) fn at(self, line: u32, message: impl Into<String>) -> Problem {
        Problem {
            kind: self,
            line,
            message: message.into(),
        }
    }
}

impl Problem {
    pub fn locate(self, source: &Source<'_>) -> LoadError {
        let mut lines = source.text.split(|&byte| byte == b'\n');
        let line = lines
            .nth(self.line.saturating_sub(1) as usize)
            .unwrap_or_default();
        LoadError {
            kind: self.kind,
            file: printable(source.name),
            line: self.line,
            statement: printable(&String::from_utf8_lossy(line)),
            message: printable(&self.message),
        }
    }
}

/// The start of a user's text, made safe for one line of a log.
fn printable(text: &str) -> String {
    const LONGEST: usize = 300;
    let words = text
        .split_whitespace()
        .flat_map(|word| " ".chars().chain(word.chars()));
    let tame = |c: char| if c.is_control() { '?' } else { c };
    words.skip(1).take(LONGEST).map(tame).collect()
}
