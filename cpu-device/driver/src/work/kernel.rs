//! Kernel launches, and what a running kernel may reach.

use std::collections::BTreeMap;
use std::sync::Arc;

use margay_abi::flags::launch_extra;
use margay_abi::{Access, HostPtr, Limit, Result, Status};
use margay_ptx_machine::texture::{Image, Texture};
use margay_ptx_machine::{
    Environment, FaultKind, Geometry, InvalidLaunch, Kernel, Launch, LaunchError, Region,
};
use parking_lot::Mutex;

use super::Attributes;
use crate::check::{convert, ensure, given, valid};
use crate::code::Function;
use crate::context::Context;
use crate::memory::heap::Heap;
use crate::memory::{Hold, space};
use crate::reference::Bindings;
use crate::texture::{SURFACES, TEXTURES};
use crate::{caller, output};

/// The two ways in which a program passes a kernel's arguments.
#[derive(Clone, Copy)]
pub struct Arguments {
    /// An array of pointers, one to each argument.
    pub pointers: HostPtr,
    /// A list of keys and values that names one packed buffer.
    pub extra: HostPtr,
}

impl Arguments {
    fn pack(self, kernel: &Kernel) -> Result<Arc<[u8]>> {
        valid(self.pointers.is_null() || self.extra.is_null())?;
        let mut buffer: Arc<[u8]> =
            std::iter::repeat_n(0, kernel.parameter_bytes as usize).collect();
        let packed = Arc::make_mut(&mut buffer);
        if self.extra.is_null() {
            let pointers = caller::slice(self.pointers, kernel.parameters.len())?;
            for (parameter, &pointer) in kernel.parameters.iter().zip(pointers) {
                let bytes = caller::slice(pointer, parameter.size as usize)?;
                packed[parameter.offset as usize..][..bytes.len()].copy_from_slice(bytes);
            }
        } else {
            let bytes = given(self.buffer()?.get(..packed.len()))?;
            packed.copy_from_slice(bytes);
        }
        Ok(buffer)
    }

    fn buffer<'call>(self) -> Result<&'call [u8]> {
        let (mut buffer, mut len) = (HostPtr::NULL, 0);
        let word = |index: usize| {
            caller::read::<HostPtr>(HostPtr(self.extra.0 + index * size_of::<HostPtr>()))
        };
        for index in (0..).step_by(2) {
            match convert(word(index)?.0)? {
                launch_extra::END_AS_INT => break,
                launch_extra::BUFFER_POINTER_AS_INT => buffer = word(index + 1)?,
                launch_extra::BUFFER_SIZE_AS_INT => len = caller::read(word(index + 1)?)?,
                _ => return Err(Status::INVALID_VALUE),
            }
        }
        caller::slice(buffer, len)
    }
}

/// A checked launch, with its own copy of the arguments.
pub struct KernelLaunch {
    /// The kernel.
    pub function: Arc<Function>,
    /// Its shape.
    pub geometry: Geometry,
    /// Its packed arguments.
    pub parameters: Arc<[u8]>,
    hints: Attributes,
    bindings: Bindings,
}

impl KernelLaunch {
    /// Checks a launch.
    pub fn new(
        function: Arc<Function>,
        geometry: Geometry,
        arguments: Arguments,
        attributes: Attributes,
    ) -> Result<Self> {
        check_geometry(&function, &geometry)?;
        let parameters = arguments.pack(function.kernel())?;
        Ok(Self {
            bindings: function
                .module
                .references
                .bindings(&function.module.context),
            function,
            geometry,
            parameters,
            hints: attributes,
        })
    }

    /// Its attributes, of which being cooperative is one.
    pub fn attributes(&self) -> Attributes {
        self.hints
            .clone()
            .with_cooperative(self.geometry.cooperative)
    }

    /// The same launch with other attributes.
    pub fn with_attributes(&self, attributes: Attributes) -> Result<Self> {
        let geometry = Geometry {
            cooperative: attributes.is_cooperative(),
            ..self.geometry
        };
        check_geometry(&self.function, &geometry)?;
        Ok(Self {
            function: self.function.clone(),
            geometry,
            parameters: self.parameters.clone(),
            bindings: self.bindings.clone(),
            hints: attributes,
        })
    }

    /// Runs the kernel to its end. A fault is reported, and becomes a sticky error.
    pub fn run(&self) {
        let module = &self.function.module;
        let context = &*module.context;
        let stack_bytes = context
            .limit(Limit::STACK_SIZE)
            .and_then(|bytes| bytes.try_into().ok());
        let launch = Launch {
            geometry: self.geometry,
            parameters: &self.parameters,
            stack_bytes: stack_bytes.unwrap_or(0),
            cancel: &context.cancel,
        };
        let surroundings = Surroundings {
            context,
            bindings: &self.bindings,
            held: Mutex::default(),
        };
        let (error, status) = match module
            .code
            .launch(self.function.index, &launch, &surroundings)
        {
            Ok(()) | Err(LaunchError::Cancelled) => return,
            Err(LaunchError::Fault(fault)) => (fault.to_string(), fault_status(fault.kind)),
            Err(LaunchError::Invalid(error)) => (error.to_string(), Status::LAUNCH_FAILED),
        };
        // An assertion has said where it failed.
        if status != Status::ASSERT {
            output::report(error);
        }
        context.fail(status);
    }
}

fn check_geometry(function: &Function, geometry: &Geometry) -> Result {
    valid(geometry.dynamic_shared_bytes <= function.max_dynamic_shared_bytes())?;
    let outcome = function.kernel().check(geometry);
    let too_large = matches!(outcome, Err(InvalidLaunch::CooperativeTooLarge { .. }));
    ensure(!too_large, Status::COOPERATIVE_LAUNCH_TOO_LARGE)?;
    valid(outcome.is_ok())
}

fn fault_status(kind: FaultKind) -> Status {
    match kind {
        FaultKind::IllegalAddress | FaultKind::StackOverflow => Status::ILLEGAL_ADDRESS,
        FaultKind::MisalignedAddress => Status::MISALIGNED_ADDRESS,
        FaultKind::InvalidAddressSpace => Status::INVALID_ADDRESS_SPACE,
        FaultKind::InvalidPc => Status::INVALID_PC,
        FaultKind::IllegalInstruction => Status::ILLEGAL_INSTRUCTION,
        FaultKind::Trap | FaultKind::Deadlock => Status::LAUNCH_FAILED,
        FaultKind::Assert => Status::ASSERT,
    }
}

/// One launch's view of its context.
struct Surroundings<'a> {
    context: &'a Context,
    bindings: &'a Bindings,
    /// Whatever the kernel has been told of, by block id or handle.
    held: Mutex<BTreeMap<u64, Hold>>,
}

// SAFETY: every block, texture and surface that is described stays in `held` until the launch
// returns, and keeps its memory mapped. Registered memory is the program's, which must keep it
// mapped until it is unregistered, and unregistering waits for running kernels.
unsafe impl Environment for Surroundings<'_> {
    fn region(&self, address: u64) -> Option<Region> {
        let block = space::reached_at(address)?;
        let access = block.kernel_access(self.context);
        let region = Region {
            start: block.start,
            len: block.reach as u64,
            writable: access == Access::READWRITE,
        };
        self.held.lock().insert(block.id, block);
        (access != Access::NONE).then_some(region)
    }

    fn texture(&self, handle: u64) -> Option<Arc<Texture>> {
        let object = self
            .bindings
            .textures
            .get(&handle)
            .cloned()
            .or_else(|| TEXTURES.reachable.get(handle).ok())
            .filter(|object| object.context == self.context.id)?;
        self.held.lock().insert(handle, object.clone());
        Some(object.texture.clone())
    }

    fn surface(&self, handle: u64) -> Option<Image> {
        let object = self
            .bindings
            .surfaces
            .get(&handle)
            .cloned()
            .or_else(|| SURFACES.reachable.get(handle).ok())
            .filter(|object| object.context == self.context.id)?;
        self.held.lock().insert(handle, object.clone());
        Some(object.array.image)
    }

    fn allocate(&self, size: u64) -> Option<u64> {
        let mut heap = self.context.heap.lock();
        if heap.is_none() {
            *heap = Heap::new(self.context).ok();
        }
        heap.as_mut()?.ranges.allocate(size)
    }

    fn free(&self, address: u64) -> bool {
        self.context
            .heap
            .lock()
            .as_mut()
            .is_some_and(|heap| heap.ranges.free(address))
    }

    fn print(&self, text: &[u8]) {
        output::print(text);
    }

    fn report_assertion(&self, text: &[u8]) {
        output::print_error(text);
    }
}
