//! Libraries: programs that are loaded into each context that first uses them.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use margay_abi::{self as abi, Result, Status};
use margay_ptx_machine::{self as machine, Program};
use parking_lot::Mutex;

use super::{FUNCTIONS, Function, Module, Settings, c_name};
use crate::context::Context;
use crate::device::Device;
use crate::memory::space::{Kind, Listed};
use crate::registry::{Registry, new_handle};

/// Every library.
pub static LIBRARIES: Registry<abi::Library, Library> = Registry::new(Status::INVALID_HANDLE);
/// The kernels of every library.
pub static KERNELS: Registry<abi::Kernel, Kernel> = Registry::new(Status::INVALID_HANDLE);

/// A library.
pub struct Library {
    /// Its handle.
    pub handle: abi::Library,
    /// Its code.
    pub program: Arc<Program>,
    /// A handle for each of the program's kernels.
    pub kernels: Vec<abi::Kernel>,
    /// Its modules, by the id of their context.
    modules: Mutex<BTreeMap<u64, Arc<Module>>>,
    /// The managed variables of its first module, by index, which serve every context.
    managed: OnceLock<BTreeMap<usize, Arc<Listed>>>,
    /// By the index of a kernel and the ordinal of a device.
    settings: Mutex<BTreeMap<(usize, abi::Device), SharedSettings>>,
}

type SharedSettings = Arc<Mutex<Settings>>;

impl Library {
    /// Makes a library of a program.
    pub fn create(program: Arc<Program>) -> abi::Library {
        let handle = new_handle();
        let library = LIBRARIES.insert(
            handle,
            Self {
                handle,
                kernels: program.kernels().iter().map(|_| new_handle()).collect(),
                program,
                modules: Mutex::default(),
                managed: OnceLock::new(),
                settings: Mutex::default(),
            },
        );
        for (index, &kernel) in library.kernels.iter().enumerate() {
            let name = c_name(&library.program.kernels()[index]);
            KERNELS.insert(
                kernel,
                Kernel {
                    library: library.clone(),
                    index,
                    name,
                },
            );
        }
        handle
    }

    /// Its module in a context.
    pub fn module(&self, context: &Arc<Context>) -> Result<Arc<Module>> {
        let mut modules = self.modules.lock();
        if let Some(module) = modules.get(&context.id) {
            return Ok(module.clone());
        }
        let module = Module::load(context, &self.program, Some(self))?;
        let variables = module.variables.iter().cloned().enumerate();
        let managed = variables.filter(|(_, variable)| matches!(variable.0.kind, Kind::Managed(_)));
        self.managed.get_or_init(|| managed.collect());
        modules.insert(context.id, module.clone());
        Ok(module)
    }

    /// Ends its kernels and its modules.
    pub fn unload(&self) {
        KERNELS.remove_if(|kernel| kernel.library.handle == self.handle);
        std::mem::take(&mut *self.modules.lock())
            .values()
            .for_each(|module| module.unload());
    }

    /// What has been set on one of its kernels for a device.
    pub fn settings(&self, kernel: usize, device: &Device) -> SharedSettings {
        self.settings
            .lock()
            .entry((kernel, device.ordinal))
            .or_default()
            .clone()
    }

    pub(super) fn managed_variables(&self) -> Option<&BTreeMap<usize, Arc<Listed>>> {
        self.managed.get()
    }

    pub(super) fn forget(&self, context: &Context) {
        self.modules.lock().remove(&context.id);
    }
}

/// A kernel of a library.
pub struct Kernel {
    /// Its library.
    pub library: Arc<Library>,
    /// Its index among the program's kernels.
    pub index: usize,
    /// Its name.
    pub name: CString,
}

impl Kernel {
    /// The kernel.
    pub fn kernel(&self) -> &machine::Kernel {
        &self.library.program.kernels()[self.index]
    }

    /// Its function in a context.
    pub fn function(&self, context: &Arc<Context>) -> Result<Arc<Function>> {
        FUNCTIONS.get(self.library.module(context)?.functions[self.index])
    }
}
