//! Threads inherit their floating-point mode, and a program built with `-ffast-math` flushes
//! subnormals. Kernels must not.

use std::arch::asm;

#[cfg(target_arch = "x86_64")]
const STANDARD: u64 = 0x1f80;
#[cfg(target_arch = "aarch64")]
const STANDARD: u64 = 0;

/// Keeps this thread in IEEE 754's default mode until it is dropped.
pub struct StandardMode(u64);

impl StandardMode {
    pub fn enter() -> Self {
        Self(exchange(STANDARD))
    }
}

impl Drop for StandardMode {
    fn drop(&mut self) {
        exchange(self.0);
    }
}

fn exchange(mode: u64) -> u64 {
    let mut old = 0u64;
    // SAFETY: the mode is the one that Rust assumes, or the one that the caller already had. The
    // pointers are to locals that are longer than the control register.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut old, in(reg) &raw const mode, options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", "msr fpcr, {}", inout(reg) old, in(reg) mode, options(nostack));
    }
    old
}
