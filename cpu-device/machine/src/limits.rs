//! What the device reports about itself, and the bounds on what it loads.

use std::num::NonZero;
use std::sync::LazyLock;
use std::time::Instant;

use crate::Dim3;

/// The compute capability, as (major, minor).
pub const COMPUTE_CAPABILITY: (u32, u32) = (8, 0);
/// Threads in a warp.
pub const WARP_SIZE: u32 = 32;
/// Threads in a block.
pub const MAX_THREADS_PER_BLOCK: u32 = 1024;
/// The largest extent of a block.
pub const MAX_BLOCK: Dim3 = Dim3::new(1024, 1024, 64);
/// The largest extent of a grid.
pub const MAX_GRID: Dim3 = Dim3::new(0x7fff_ffff, 65535, 65535);
/// Threads resident on one multiprocessor.
pub const MAX_THREADS_PER_MULTIPROCESSOR: u32 = 2048;
/// Blocks resident on one multiprocessor.
pub const MAX_BLOCKS_PER_MULTIPROCESSOR: u32 = 32;
/// Registers of a block, and of a multiprocessor.
pub const MAX_REGISTERS: u32 = 65536;
/// A block's static shared memory, and its total unless the kernel opts in to more.
pub const MAX_SHARED_BYTES: u32 = 48 << 10;
/// A block's shared memory after opting in. The driver checks the opt-in.
pub const MAX_SHARED_BYTES_OPT_IN: u32 = 163 << 10;
/// Shared memory of a multiprocessor.
pub const SHARED_BYTES_PER_MULTIPROCESSOR: u32 = 164 << 10;
/// Shared memory that each resident block costs beyond its own.
pub const RESERVED_SHARED_BYTES_PER_BLOCK: u32 = 1 << 10;
/// A program's constant memory.
pub const MAX_CONSTANT_BYTES: u32 = 64 << 10;
/// A kernel's parameters.
pub const MAX_PARAMETER_BYTES: u32 = 32764;
/// A thread's local memory, stack included.
pub const MAX_LOCAL_BYTES: u32 = 512 << 10;
/// The stack of a thread unless the program sets another limit.
pub const DEFAULT_STACK_BYTES: u32 = 1024;
/// The rate of `%clock` and `%clock64`, which count nanoseconds.
pub const CLOCK_RATE_KHZ: u32 = 1_000_000;

/// One PTX text.
pub const MAX_TEXT_BYTES: usize = 256 << 20;
/// Nesting of braces and parentheses.
pub const MAX_NESTING: usize = 64;
/// Instructions in one function.
pub const MAX_INSTRUCTIONS: usize = 1 << 21;
/// Distinct constants plus values alive at once in one function. Each costs 2 KiB per 256 threads.
pub const MAX_LIVE_VALUES: usize = 1 << 16;
/// One variable in global memory.
pub const MAX_VARIABLE_BYTES: u64 = 1 << 40;
/// Calls in progress in one thread, whatever its stack limit.
pub const MAX_CALL_DEPTH: u32 = 4096;

/// The number of multiprocessors: one for each core that this process may use.
pub fn multiprocessors() -> u32 {
    static CORES: LazyLock<u32> = LazyLock::new(|| {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        u32::try_from(cores).unwrap_or(1)
    });
    *CORES
}

/// How many such blocks one multiprocessor holds at once; 0 if it cannot hold one.
pub fn resident_blocks(threads: u32, shared_bytes: u32) -> u32 {
    if threads == 0 || threads > MAX_THREADS_PER_BLOCK || shared_bytes > MAX_SHARED_BYTES_OPT_IN {
        return 0;
    }
    let by_threads = MAX_THREADS_PER_MULTIPROCESSOR / threads.next_multiple_of(WARP_SIZE);
    let by_shared =
        SHARED_BYTES_PER_MULTIPROCESSOR / (shared_bytes + RESERVED_SHARED_BYTES_PER_BLOCK);
    by_threads.min(by_shared).min(MAX_BLOCKS_PER_MULTIPROCESSOR)
}

/// The device's clock: nanoseconds since its first reading in this process.
pub fn clock() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    u64::try_from(START.elapsed().as_nanos()).unwrap_or(u64::MAX)
}
