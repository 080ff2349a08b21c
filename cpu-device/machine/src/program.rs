//! A linked program, and the module that it becomes once its variables have addresses.

use std::sync::Arc;

use crate::{Dim3, Environment, Launch, LaunchError, LoadError};

/// One PTX text.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    /// What errors call it.
    pub name: &'a str,
    /// The text, without a closing NUL.
    pub text: &'a [u8],
}

/// Where one argument lies in a kernel's parameter bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Its first byte.
    pub offset: u32,
    /// Its size in bytes.
    pub size: u32,
}

/// An entry point of a program.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kernel {
    /// Its name in the PTX text.
    pub name: String,
    /// Its parameters, in order.
    pub parameters: Vec<Parameter>,
    /// The end of its last parameter.
    pub parameter_bytes: u32,
    /// The shared variables that it and its callees use.
    pub static_shared_bytes: u32,
    /// The local memory of a thread, along the deepest chain of calls without recursion.
    pub local_bytes: u32,
    /// The constant memory of its program.
    pub constant_bytes: u32,
    /// A nominal count of registers, never so high that it would limit occupancy.
    pub registers: u32,
    /// The device's limit, lowered by `.maxntid` or `.reqntid`.
    pub max_threads_per_block: u32,
    /// The block that `.reqntid` demands.
    pub required_block: Option<Dim3>,
    /// The architecture in its text's `.target`: 80 for `sm_80`.
    pub target: u32,
}

/// The memory that a module variable lives in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VariableKind {
    /// `.global`.
    Global,
    /// `.global` with the attribute `.managed`.
    Managed,
    /// `.const`.
    Constant,
}

/// A variable to which the driver must give memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Variable {
    /// Its name. Variables private to different texts or functions may share one.
    pub name: String,
    /// Its memory.
    pub kind: VariableKind,
    /// Its size in bytes, which may be 0.
    pub size: u64,
    /// Its alignment, a power of two.
    pub align: u64,
}

/// Checked and linked code. It holds no device memory, so contexts can share it.
#[derive(Debug)]
pub struct Program {
    kernels: Vec<Kernel>,
    variables: Vec<Variable>,
}

impl Program {
    /// Parses, checks and links one or more texts.
    pub fn link(sources: &[Source<'_>]) -> Result<Self, LoadError> {
        Err(LoadError {
            kind: crate::LoadErrorKind::Unsupported,
            file: sources.first().map_or("", |source| source.name).into(),
            line: 1,
            statement: String::new(),
            message: "no instruction is implemented".into(),
        })
    }

    /// Checks the syntax of one text, which may use symbols that it does not define.
    pub fn check_syntax(source: Source<'_>) -> Result<(), LoadError> {
        Self::link(&[source]).map(drop)
    }

    /// The kernels. [`Module::launch`] takes an index into this list.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// The index of the kernel with this name.
    pub fn find_kernel(&self, name: &str) -> Option<usize> {
        self.kernels.iter().position(|kernel| kernel.name == name)
    }

    /// The variables in global and constant memory.
    pub fn variables(&self) -> &[Variable] {
        &self.variables
    }

    /// The index of the first variable with this name.
    pub fn find_variable(&self, name: &str) -> Option<usize> {
        self.variables
            .iter()
            .position(|variable| variable.name == name)
    }
}

/// A program whose variables have memory.
#[derive(Debug)]
pub struct Module {
    program: Arc<Program>,
    addresses: Vec<u64>,
}

impl Module {
    /// Places each of [`Program::variables`] at its address and writes its initial value, which is
    /// zero where the text gives none.
    ///
    /// # Safety
    ///
    /// Each address must be that of writable memory of the variable's size, not otherwise in use.
    ///
    /// # Panics
    ///
    /// If there is not one address for each variable.
    pub unsafe fn new(program: Arc<Program>, addresses: Vec<u64>) -> Self {
        assert_eq!(addresses.len(), program.variables.len());
        Self { program, addresses }
    }

    /// Its program.
    pub fn program(&self) -> &Arc<Program> {
        &self.program
    }

    /// The address of each of [`Program::variables`].
    pub fn addresses(&self) -> &[u64] {
        &self.addresses
    }

    /// Runs a kernel to its end, on this thread and, if it is long enough, on the other cores too.
    /// Any number of threads may launch at once, and each of their kernels makes progress.
    ///
    /// # Panics
    ///
    /// If `kernel` is not an index into [`Program::kernels`].
    pub fn launch(
        &self,
        kernel: usize,
        launch: &Launch<'_>,
        _environment: &dyn Environment,
    ) -> Result<(), LaunchError> {
        self.program.kernels[kernel].check(&launch.geometry)?;
        Err(LaunchError::Cancelled)
    }
}
