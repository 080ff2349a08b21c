//! Runs kernels without a driver, for tests and benchmarks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

use crate::texture::{Image, Texture};
use crate::{Environment, Geometry, Launch, LaunchError, Module, Program, Region, limits};

/// What every allocation is aligned to. As much again is left unmapped on each side.
const ALIGN: usize = 256;

#[derive(Default)]
struct State {
    /// By address. Memory is kept until the device is dropped, even once it is freed.
    regions: BTreeMap<u64, Region>,
    storage: Vec<Box<[AtomicU8]>>,
    heap: Vec<u64>,
    textures: Vec<Arc<Texture>>,
    output: Vec<u8>,
}

/// A device that owns its memory and keeps what kernels print.
#[derive(Default)]
pub struct Standalone {
    state: Mutex<State>,
    /// Set it to end running kernels.
    pub cancel: AtomicBool,
}

impl Standalone {
    /// The largest allocation that device `malloc` grants.
    pub const HEAP_LIMIT: u64 = 1 << 20;

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn map(&self, len: usize, writable: bool) -> u64 {
        let storage: Box<[_]> = std::iter::repeat_with(AtomicU8::default)
            .take(len + 3 * ALIGN)
            .collect();
        let start = (storage.as_ptr().expose_provenance() + ALIGN).next_multiple_of(ALIGN) as u64;
        let mut state = self.state();
        state.storage.push(storage);
        state.regions.insert(
            start,
            Region {
                start,
                len: len as u64,
                writable,
            },
        );
        start
    }

    /// The pointer to bytes that must lie within one allocation.
    fn pointer(&self, address: u64, len: usize) -> *mut u8 {
        let end = self
            .region(address)
            .map_or(address, |region| region.start + region.len);
        assert!(
            len as u64 <= end - address,
            "{len} bytes at {address:#x} are not allocated"
        );
        std::ptr::with_exposed_provenance_mut(address.try_into().unwrap_or(0))
    }

    /// Allocates a copy of `values`, and returns its address.
    pub fn upload<T: Pod>(&self, values: &[T]) -> u64 {
        let address = self.map(size_of_val(values), true);
        self.write(address, values);
        address
    }

    /// Overwrites allocated memory, and panics on any other.
    pub fn write<T: Pod>(&self, address: u64, values: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        // SAFETY: `pointer` checked the range, which is in cells.
        unsafe {
            self.pointer(address, bytes.len())
                .copy_from(bytes.as_ptr(), bytes.len())
        }
    }

    /// Reads allocated memory, and panics on any other.
    pub fn read<T: Pod>(&self, address: u64, count: usize) -> Vec<T> {
        let mut values = vec![T::zeroed(); count];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        // SAFETY: `pointer` checked the range.
        unsafe {
            self.pointer(address, bytes.len())
                .copy_to(bytes.as_mut_ptr(), bytes.len())
        };
        values
    }

    /// Makes a texture object, whose handle also names its first level as a surface.
    ///
    /// # Panics
    ///
    /// If a level is empty, or does not lie within one allocation.
    pub fn add_texture(&self, texture: Texture) -> u64 {
        for image in &texture.levels {
            let reach = |count: u32, pitch: u64| {
                u128::from(count.checked_sub(1).expect("an element")) * u128::from(pitch)
            };
            let row = u128::from(image.width) * u128::from(image.element_bytes());
            let len =
                reach(image.depth, image.slice_pitch) + reach(image.height, image.row_pitch) + row;
            self.pointer(image.address, len.try_into().unwrap_or(usize::MAX));
        }
        let mut state = self.state();
        state.textures.push(Arc::new(texture));
        state.textures.len() as u64
    }

    /// Gives a program's variables memory, which is read-only for constants.
    pub fn load(&self, program: Program) -> Module {
        let place = |variable: &crate::Variable| {
            let size = variable
                .size
                .try_into()
                .expect("the variable fits in memory");
            self.map(size, variable.kind != crate::VariableKind::Constant)
        };
        let addresses = program.variables().iter().map(place).collect();
        // SAFETY: each address is that of a new allocation of the variable's size.
        unsafe { Module::new(Arc::new(program), addresses, |_| false) }
    }

    /// Runs a kernel, each of whose parameters takes the low bytes of one argument.
    ///
    /// # Panics
    ///
    /// If there is no such kernel, or if its parameters do not match the arguments.
    pub fn run(
        &self,
        module: &Module,
        name: &str,
        geometry: Geometry,
        arguments: &[u64],
    ) -> Result<(), LaunchError> {
        let index = module
            .program()
            .find_kernel(name)
            .expect("the kernel exists");
        let kernel = &module.program().kernels()[index];
        assert_eq!(
            kernel.parameters.len(),
            arguments.len(),
            "the number of arguments"
        );
        let mut parameters = vec![0; kernel.parameter_bytes as usize];
        for (parameter, argument) in kernel.parameters.iter().zip(arguments) {
            let (offset, size) = (parameter.offset as usize, parameter.size as usize);
            parameters[offset..][..size].copy_from_slice(&argument.to_le_bytes()[..size]);
        }
        let (stack_bytes, cancel) = (limits::DEFAULT_STACK_BYTES, &self.cancel);
        module.launch(
            index,
            &Launch {
                geometry,
                parameters: &parameters,
                stack_bytes,
                cancel,
            },
            self,
        )
    }

    /// Takes the text of all `printf`s and failed assertions so far.
    pub fn take_output(&self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.state().output)).into_owned()
    }
}

// SAFETY: regions and images are checked to lie in `storage`, which lasts as long as the device.
unsafe impl Environment for Standalone {
    fn region(&self, address: u64) -> Option<Region> {
        let region = *self.state().regions.range(..=address).next_back()?.1;
        (address - region.start < region.len).then_some(region)
    }

    fn texture(&self, handle: u64) -> Option<Arc<Texture>> {
        self.state()
            .textures
            .get(usize::try_from(handle).ok()?.checked_sub(1)?)
            .cloned()
    }

    fn surface(&self, handle: u64) -> Option<Image> {
        self.texture(handle)?.levels.first().copied()
    }

    fn allocate(&self, size: u64) -> Option<u64> {
        let address = self.map(
            size.try_into().ok().filter(|_| size <= Self::HEAP_LIMIT)?,
            true,
        );
        self.state().heap.push(address);
        Some(address)
    }

    fn free(&self, address: u64) -> bool {
        let mut state = self.state();
        let was_allocated = state
            .heap
            .extract_if(.., |held| *held == address)
            .next()
            .is_some();
        was_allocated && state.regions.remove(&address).is_some()
    }

    fn print(&self, text: &[u8]) {
        self.state().output.extend(text);
    }

    fn report_assertion(&self, text: &[u8]) {
        self.print(text);
    }
}
