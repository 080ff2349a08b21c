//! A linked program, and the module that it becomes once its variables have addresses.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use crate::code::Function;
use crate::compile::{self, Entry, Initializer};
use crate::{Dim3, Environment, InvalidLaunch, Launch, LaunchError, LoadError, Simd, exec};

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
    /// `.texref`. Its address is the handle that [`Environment::texture`] is asked for.
    Texture,
    /// `.surfref`. Its address is the handle that [`Environment::surface`] is asked for.
    Surface,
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
pub struct Program {
    pub(crate) kernels: Vec<Kernel>,
    pub(crate) kernel_names: HashMap<String, usize>,
    pub(crate) entries: Vec<Entry>,
    pub(crate) functions: Vec<Function>,
    pub(crate) variables: Vec<Variable>,
    pub(crate) initializers: Vec<Initializer>,
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Program");
        fields
            .field("kernels", &self.kernels)
            .field("variables", &self.variables);
        fields.finish_non_exhaustive()
    }
}

impl Program {
    /// Parses, checks and links one or more texts.
    pub fn link(sources: &[Source<'_>]) -> Result<Self, LoadError> {
        Self::link_for(sources, Simd::best())
    }

    /// As [`Program::link`], for a chosen set of the host's vector instructions.
    pub fn link_for(sources: &[Source<'_>], simd: Simd) -> Result<Self, LoadError> {
        compile::link(sources, simd)
    }

    /// The kernels. [`Module::launch`] takes an index into this list.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }

    /// The index of the kernel with this name.
    pub fn find_kernel(&self, name: &str) -> Option<usize> {
        self.kernel_names.get(name).copied()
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
    /// zero where the text gives none. Variables that `keep` picks are left as they are.
    ///
    /// # Safety
    ///
    /// Each address must be that of writable memory of the variable's size, which unless it is kept
    /// is not otherwise in use.
    ///
    /// # Panics
    ///
    /// If there is not one address for each variable.
    pub unsafe fn new(
        program: Arc<Program>,
        addresses: Vec<u64>,
        keep: impl Fn(&Variable) -> bool,
    ) -> Self {
        assert_eq!(addresses.len(), program.variables.len());
        let host = |value: u64| usize::try_from(value).expect("the memory exists");
        let variables = program.variables.iter().zip(&program.initializers);
        for ((variable, initializer), &address) in variables.zip(&addresses) {
            if variable.size == 0 || keep(variable) {
                continue;
            }
            let start = std::ptr::with_exposed_provenance_mut::<u8>(host(address));
            // SAFETY: the caller's promise.
            let bytes = unsafe { std::slice::from_raw_parts_mut(start, host(variable.size)) };
            bytes.fill(0);
            let size = initializer.element_bytes;
            for &(offset, term) in &initializer.elements {
                let value = term.value(&addresses).to_le_bytes();
                bytes[host(offset)..][..size].copy_from_slice(&value[..size]);
            }
        }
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

    pub(crate) fn is_constant(&self, address: u64) -> bool {
        self.program
            .variables
            .iter()
            .zip(&self.addresses)
            .any(|(variable, &start)| {
                variable.kind == VariableKind::Constant
                    && address.wrapping_sub(start) < variable.size
            })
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
        environment: &dyn Environment,
    ) -> Result<(), LaunchError> {
        let described = &self.program.kernels[kernel];
        described.check(&launch.geometry)?;
        let (expected, given) = (described.parameter_bytes as usize, launch.parameters.len());
        if given < expected {
            return Err(InvalidLaunch::Parameters { expected, given }.into());
        }
        exec::grid::run(self, kernel, launch, environment)
    }
}
