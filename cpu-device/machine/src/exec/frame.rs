//! One call of a function by some lanes of a gang.

use super::grid::Grid;
use super::mask::{Mask, WARP};
use super::register::{Linear, Register};
use crate::code::{Function, Preset};
use crate::types::{index, low};
use crate::{Dim3, limits};

/// Which threads a gang is running.
#[derive(Clone, Copy, Default)]
pub struct Place {
    pub block: Dim3,
    /// The position in the block of lane 0's thread.
    pub first_thread: u32,
    pub threads: u32,
    /// The multiprocessor that it counts as running on.
    pub multiprocessor: u32,
}

/// Where a call came from.
#[derive(Clone, Copy)]
pub struct Caller {
    pub frame: usize,
    pub pc: u32,
}

#[derive(Default)]
pub struct Frame {
    pub function: u32,
    /// The launch whose constants its registers hold.
    pub serial: u64,
    pub registers: Vec<Register>,
    /// The lanes that have not yet returned or exited. Without any, the frame is free.
    pub lanes: Mask,
    pub caller: Option<Caller>,
    pub depth: u32,
    /// Its part of local memory.
    pub base: u32,
    pub top: u32,
}

impl Frame {
    /// Sets up the registers for a function, unless an earlier call in this launch has.
    #[inline]
    pub fn prepare(&mut self, grid: &Grid<'_>, place: &Place, function: u32) {
        let code = grid.function(function);
        if (self.function, self.serial) != (function, grid.serial) {
            (self.function, self.serial) = (function, grid.serial);
            self.install(grid, place, code);
        }
        for &(slot, preset) in &code.call_presets {
            self.preset(grid, place, &self.registers[slot as usize], preset);
        }
    }

    fn install(&mut self, grid: &Grid<'_>, place: &Place, code: &Function) {
        if self.registers.len() < code.registers.len() {
            self.registers
                .resize_with(code.registers.len(), Register::default);
        }
        let warps = place
            .threads
            .div_ceil(limits::WARP_SIZE)
            .try_into()
            .unwrap_or(u8::MAX);
        for (register, &class) in self.registers.iter_mut().zip(&code.registers) {
            register.assign_to(class, warps);
        }
        for &(slot, preset) in &code.launch_presets {
            self.preset(grid, place, &self.registers[slot as usize], preset);
        }
    }

    #[inline]
    fn preset(&self, grid: &Grid<'_>, place: &Place, register: &Register, preset: Preset) {
        let geometry = &grid.launch.geometry;
        let each = |value: &dyn Fn(u32) -> u32| {
            for lane in 0..place.threads as usize {
                register.put(lane, value(place.first_thread + index(lane)).into());
            }
        };
        register.set_all(match preset {
            Preset::Constant(bits) => bits,
            Preset::Variable(variable) => grid.module.addresses()[variable as usize],
            Preset::Shared(variable) => grid.entry.shared_address(variable).into(),
            Preset::Parameter(offset, ty) => {
                let (mut bytes, size) = ([0; 8], ty.bytes() as usize);
                bytes[..size].copy_from_slice(&grid.launch.parameters[offset as usize..][..size]);
                ty.extend(u64::from_le_bytes(bytes))
            }
            Preset::Frame(offset) => (self.base + offset).into(),
            Preset::BlockIndex(axis) => place.block.axis(axis).into(),
            Preset::BlockSize(axis) => geometry.block.axis(axis).into(),
            Preset::GridSize(axis) => geometry.grid.axis(axis).into(),
            Preset::Multiprocessor => place.multiprocessor.into(),
            Preset::LaunchSerial => grid.serial,
            Preset::DynamicSharedBytes => geometry.dynamic_shared_bytes.into(),
            Preset::TotalSharedBytes => {
                (grid.kernel.static_shared_bytes + geometry.dynamic_shared_bytes).into()
            }
            Preset::Workspace(shift) => grid.workspace().start >> shift,
            Preset::ThreadIndex(axis) => {
                let first = geometry.block.point(place.first_thread.into());
                if first.x + place.threads > geometry.block.x {
                    return each(&|thread| geometry.block.point(thread.into()).axis(axis));
                }
                let linear = Linear {
                    base: first.axis(axis).into(),
                    stride: (axis == 0).into(),
                };
                return register.set_linear::<u32>(linear);
            }
            Preset::Lane => return each(&|thread| thread % index(WARP)),
            Preset::Warp => return each(&|thread| thread / index(WARP)),
            Preset::LaneMask([below, at, above]) => {
                return each(&|thread| {
                    let bit = 1u64 << (thread % index(WARP));
                    let parts = [(below, bit - 1), (at, bit), (above, !(2 * bit - 1))];
                    parts
                        .iter()
                        .filter(|part| part.0)
                        .map(|part| low(part.1))
                        .sum()
                });
            }
        });
    }
}
