//! Loaded code: modules, their functions, and libraries.

pub mod jit;
pub mod library;
pub mod staged;

use std::ffi::CString;
use std::sync::Arc;

use margay_abi::{self as abi, DevicePtr, FunctionAttribute as A, Result, Status};
use margay_ptx_machine::{self as machine, Program, Variable, VariableKind, limits};
use parking_lot::Mutex;

use crate::check::{convert, valid};
use crate::context::Context;
use crate::memory::mapping::{Mapping, whole_pages};
use crate::memory::space::{self, Block, Kind, Listed};
use crate::reference::References;
use crate::registry::{Registry, new_handle};

/// Every module.
pub static MODULES: Registry<abi::Module, Module> = Registry::new(Status::INVALID_HANDLE);
/// The kernels of every module.
pub static FUNCTIONS: Registry<abi::Function, Function> = Registry::new(Status::INVALID_HANDLE);

/// A program with memory for its variables in one context.
pub struct Module {
    /// Its handle.
    pub handle: abi::Module,
    /// Its context.
    pub context: Arc<Context>,
    /// What runs.
    pub code: machine::Module,
    /// A handle for each of the program's kernels.
    pub functions: Vec<abi::Function>,
    /// Whether it ends with a library, and so cannot be unloaded.
    pub in_library: bool,
    /// Its texture and surface references.
    pub references: References,
    variables: Vec<Arc<Listed>>,
}

impl Module {
    /// Loads a program. A library's modules share its managed variables and its kernels' settings.
    pub fn load(
        context: &Arc<Context>,
        program: &Arc<Program>,
        library: Option<&library::Library>,
    ) -> Result<Arc<Self>> {
        let sibling = library.and_then(library::Library::managed_variables);
        let place = |(index, variable): (usize, &Variable)| match (variable.kind, &sibling) {
            (VariableKind::Managed, Some(shared)) => Ok(shared[&index].clone()),
            _ => place_variable(variable, context, library.is_some()),
        };
        let variables: Vec<_> = program
            .variables()
            .iter()
            .enumerate()
            .map(place)
            .collect::<Result<_>>()?;
        let addresses = variables.iter().map(|variable| variable.0.start).collect();
        let keep =
            |variable: &Variable| sibling.is_some() && variable.kind == VariableKind::Managed;
        // SAFETY: each address is that of a block of its variable's size, which the module holds.
        let code = unsafe { machine::Module::new(program.clone(), addresses, keep) };
        let module = Arc::new(Self {
            handle: new_handle(),
            context: context.clone(),
            references: References::declared_by(&code, context),
            code,
            functions: program.kernels().iter().map(|_| new_handle()).collect(),
            in_library: library.is_some(),
            variables,
        });
        for (index, &handle) in module.functions.iter().enumerate() {
            let name = c_name(&program.kernels()[index]);
            FUNCTIONS.insert(
                handle,
                Function {
                    handle,
                    module: module.clone(),
                    index,
                    name,
                    library_kernel: library
                        .map_or(abi::Kernel::NULL, |library| library.kernels[index]),
                    own: Mutex::default(),
                    staged: Mutex::default(),
                    inherited: library.map(|library| library.settings(index, context.device)),
                },
            );
        }
        Ok(MODULES.insert(module.handle, module))
    }

    /// Ends its handles. Work that is already queued still runs.
    pub fn unload(&self) {
        let _ = MODULES.remove(self.handle);
        self.references.release();
        for &function in &self.functions {
            let _ = FUNCTIONS.remove(function);
        }
    }

    /// The address and size of a variable, and its kind.
    pub fn variable(&self, name: &str) -> Result<(DevicePtr, usize, VariableKind)> {
        let program = self.code.program();
        let index = program.find_variable(name).ok_or(Status::NOT_FOUND)?;
        let (block, kind) = (&self.variables[index].0, program.variables()[index].kind);
        match kind {
            VariableKind::Texture | VariableKind::Surface => Err(Status::NOT_FOUND),
            _ => Ok((block.start, block.len, kind)),
        }
    }
}

fn c_name(kernel: &machine::Kernel) -> CString {
    CString::new(kernel.name.as_str()).unwrap_or_default()
}

fn place_variable(variable: &Variable, context: &Context, in_library: bool) -> Result<Arc<Listed>> {
    let (len, align): (usize, usize) = (convert(variable.size)?, convert(variable.align)?);
    let is_managed = variable.kind == VariableKind::Managed;
    let reach = whole_pages(len.max(1))?;
    let slack = if whole_pages(align)? == align {
        align
    } else {
        0
    };
    let mapping = Mapping::zeroed(reach + slack, (!is_managed).then_some(context.device))?;
    let start = mapping.start().next_multiple_of(variable.align);
    let kind = if is_managed {
        Kind::Managed(Mutex::default())
    } else {
        Kind::Internal
    };
    let mut block = Block::of(mapping, len, kind, context.device);
    (block.start, block.reach) = (start, reach);
    if !(is_managed && in_library) {
        block = block.owned_by(context);
    }
    Ok(Arc::new(Listed(space::insert(block))))
}

/// The attributes of a kernel that a program has set.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    max_dynamic_shared_bytes: Option<u32>,
    carveout_percent: Option<i32>,
}

impl Settings {
    /// Checks a value and keeps it.
    pub fn set(&mut self, kernel: &machine::Kernel, attribute: A, value: i32) -> Result {
        match attribute {
            A::MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                let bytes: u32 = convert(value)?;
                valid(bytes + kernel.static_shared_bytes <= limits::MAX_SHARED_BYTES_OPT_IN)?;
                self.max_dynamic_shared_bytes = Some(bytes);
            }
            A::PREFERRED_SHARED_MEMORY_CARVEOUT => {
                valid((-1..=100).contains(&value))?;
                self.carveout_percent = Some(value);
            }
            _ => return Err(Status::INVALID_VALUE),
        }
        Ok(())
    }

    /// The value of any attribute.
    pub fn get(self, kernel: &machine::Kernel, attribute: A) -> Result<i32> {
        convert(match attribute {
            A::MAX_THREADS_PER_BLOCK => kernel.max_threads_per_block,
            A::SHARED_SIZE_BYTES => kernel.static_shared_bytes,
            A::CONST_SIZE_BYTES => kernel.constant_bytes,
            A::LOCAL_SIZE_BYTES => kernel.local_bytes,
            A::NUM_REGS => kernel.registers,
            A::PTX_VERSION => kernel.target,
            A::BINARY_VERSION => limits::COMPUTE_CAPABILITY.0 * 10 + limits::COMPUTE_CAPABILITY.1,
            A::MAX_DYNAMIC_SHARED_SIZE_BYTES => self.max_dynamic_shared_bytes(kernel),
            A::PREFERRED_SHARED_MEMORY_CARVEOUT => return Ok(self.carveout_percent.unwrap_or(-1)),
            _ if attribute.name().is_some() => 0,
            _ => return Err(Status::INVALID_VALUE),
        })
    }

    fn max_dynamic_shared_bytes(self, kernel: &machine::Kernel) -> u32 {
        let default = limits::MAX_SHARED_BYTES.saturating_sub(kernel.static_shared_bytes);
        self.max_dynamic_shared_bytes.unwrap_or(default)
    }
}

/// A kernel of a module.
pub struct Function {
    /// Its handle.
    pub handle: abi::Function,
    /// Its module.
    pub module: Arc<Module>,
    /// Its index among the program's kernels.
    pub index: usize,
    /// Its name.
    pub name: CString,
    /// The library's kernel that it stands for, or null.
    pub library_kernel: abi::Kernel,
    /// What has been set on this function.
    pub own: Mutex<Settings>,
    /// What `cuLaunchGrid` would launch it with.
    pub staged: Mutex<staged::Staged>,
    /// What has been set on its library's kernel, which counts for less.
    inherited: Option<Arc<Mutex<Settings>>>,
}

impl Function {
    /// The kernel.
    pub fn kernel(&self) -> &machine::Kernel {
        &self.module.code.program().kernels()[self.index]
    }

    /// The settings in force.
    pub fn settings(&self) -> Settings {
        let own = *self.own.lock();
        let inherited = self
            .inherited
            .as_ref()
            .map(|settings| *settings.lock())
            .unwrap_or_default();
        Settings {
            max_dynamic_shared_bytes: own
                .max_dynamic_shared_bytes
                .or(inherited.max_dynamic_shared_bytes),
            carveout_percent: own.carveout_percent.or(inherited.carveout_percent),
        }
    }

    /// The most dynamic shared memory that a launch may ask for.
    pub fn max_dynamic_shared_bytes(&self) -> u32 {
        self.settings().max_dynamic_shared_bytes(self.kernel())
    }
}

/// The function that a handle names. A library's kernel is loaded into `context` if need be.
pub fn function(
    handle: abi::Function,
    context: impl FnOnce() -> Result<Arc<Context>>,
) -> Result<Arc<Function>> {
    let function = FUNCTIONS.get(handle).or_else(|_| {
        library::KERNELS
            .get(abi::Kernel(handle.0))?
            .function(&context()?)
    })?;
    function.module.context.health()?;
    Ok(function)
}

/// The module that a handle names, unless its context has a sticky error.
pub fn module(handle: abi::Module) -> Result<Arc<Module>> {
    let module = MODULES.get(handle)?;
    module.context.health()?;
    Ok(module)
}

/// Unloads a context's modules.
pub fn release_context(context: &Context) {
    library::LIBRARIES
        .all()
        .iter()
        .for_each(|library| library.forget(context));
    FUNCTIONS.remove_if(|function| function.module.context.id == context.id);
    MODULES.remove_if(|module| module.context.id == context.id);
}
