//! A launch in progress, and the workers that take its blocks.

use std::cell::Cell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use super::block::Block;
use super::float_mode::StandardMode;
use super::gang::Halt;
use super::memory::Recent;
use super::pool;
use crate::code::Function;
use crate::compile::Entry;
use crate::limits::{self, MAX_LOCAL_BYTES};
use crate::{Environment, Kernel, Launch, LaunchError, Module, Region, tight};

/// A grid of this many threads is worth waking other cores for at once.
const LARGE_GRID_THREADS: u64 = 1 << 16;
/// A smaller grid wakes them once it has run for this long.
const SOLO_TIME: Duration = Duration::from_micros(20);
/// The most blocks that a worker takes at a time. Neighbours tend to use adjacent memory.
const MAX_CLAIM: u64 = 64;
/// After this many rounds in which no block ends, its blocks may be waiting for one not yet begun.
const STALLED_ROUNDS: u64 = 64;
/// The most host memory that a worker keeps between launches.
const MAX_RETAINED_BYTES: usize = 64 << 20;

/// Keeps a counter that cores contend for off the cache lines that they only read.
#[repr(align(128))]
struct Apart<T>(T);

pub struct Grid<'a> {
    pub module: &'a Module,
    functions: &'a [Function],
    pub kernel: &'a Kernel,
    pub entry: &'a Entry,
    pub launch: &'a Launch<'a>,
    pub environment: &'a dyn Environment,
    /// Tells this launch from every other in the process. It is never 0.
    pub serial: u64,
    /// The valid addresses of shared memory.
    pub shared: Region,
    /// The end of a thread's local memory.
    pub stack_limit: u32,
    /// What the cooperative groups library keeps for a grid: a size, and a barrier.
    workspace: Apart<AtomicU64>,
    next_block: Apart<AtomicU64>,
    workers: AtomicU32,
    failure: OnceLock<LaunchError>,
}

/// Runs a kernel whose launch has been checked.
pub fn run(
    module: &Module,
    kernel: usize,
    launch: &Launch<'_>,
    environment: &dyn Environment,
) -> Halt {
    static LAUNCHES: AtomicU64 = AtomicU64::new(1);
    let program = module.program();
    let (kernel, entry) = (&program.kernels()[kernel], &program.entries[kernel]);
    let grid = Grid {
        module,
        functions: &program.functions,
        kernel,
        entry,
        launch,
        environment,
        serial: LAUNCHES.fetch_add(1, Relaxed),
        shared: entry.shared_region(launch.geometry.dynamic_shared_bytes),
        stack_limit: kernel
            .local_bytes
            .saturating_add(launch.stack_bytes)
            .min(MAX_LOCAL_BYTES),
        workspace: Apart(AtomicU64::new(size_of::<u64>() as u64)),
        next_block: Apart(AtomicU64::new(0)),
        workers: AtomicU32::new(0),
        failure: OnceLock::new(),
    };
    let geometry = &launch.geometry;
    let blocks = geometry.grid.volume();
    if blocks == 1 || limits::multiprocessors() == 1 {
        grid.work(&mut || {});
    } else {
        let large = blocks.saturating_mul(geometry.block.volume()) >= LARGE_GRID_THREADS;
        let started = Instant::now();
        pool::scope(&|| grid.work(&mut || {}), |invitation| {
            grid.work(&mut || {
                if !invitation.is_sent() && (large || started.elapsed() > SOLO_TIME) {
                    invitation.send();
                }
            });
        });
    }
    grid.failure.into_inner().map_or(Ok(()), Err)
}

impl<'a> Grid<'a> {
    #[inline(always)]
    pub fn function(&self, index: u32) -> &'a Function {
        &self.functions[index as usize]
    }

    /// The memory of the workspace, which only a cooperative grid has.
    pub fn workspace(&self) -> Region {
        if !self.launch.geometry.cooperative {
            return Region::default();
        }
        let start = self.workspace.0.as_ptr().expose_provenance() as u64;
        Region {
            start,
            len: size_of::<u64>() as u64,
            writable: true,
        }
    }

    /// Whether the launch was cancelled, or has failed on another core.
    #[inline(always)]
    pub fn is_stopping(&self) -> bool {
        self.launch.cancel.load(Relaxed) || self.failure.get().is_some()
    }

    #[inline]
    pub fn check_running(&self) -> Halt {
        if self.is_stopping() {
            Err(LaunchError::Cancelled)
        } else {
            Ok(())
        }
    }

    /// Takes the next few blocks. They go out in order, since a block may wait for earlier ones.
    fn claim(&self) -> Range<u64> {
        let geometry = &self.launch.geometry;
        let (blocks, cores) = (geometry.grid.volume(), u64::from(limits::multiprocessors()));
        let left = blocks.saturating_sub(self.next_block.0.load(Relaxed));
        let count = match left {
            0 => return 0..0,
            _ if geometry.cooperative => blocks.div_ceil(cores),
            _ => (left / (4 * cores)).clamp(1, MAX_CLAIM),
        };
        let start = self.next_block.0.fetch_add(count, Relaxed);
        start..blocks.min(start + count)
    }

    /// Runs blocks on this thread until none is left, calling `between_rounds` now and then.
    fn work(&self, between_rounds: &mut dyn FnMut()) {
        thread_local!(static WORKER: Cell<Option<Box<Worker>>> = const { Cell::new(None) });
        let _mode = StandardMode::enter();
        let mut worker = WORKER
            .try_with(Cell::take)
            .ok()
            .flatten()
            .unwrap_or_default();
        if let Err(error) = worker.run(self, between_rounds) {
            // Only the first failure counts; it makes the others stop.
            self.failure.get_or_init(|| error);
        }
        worker.recent.forget();
        if worker
            .blocks
            .iter()
            .map(Block::retained_bytes)
            .sum::<usize>()
            <= MAX_RETAINED_BYTES
        {
            // This fails only while the thread ends, when there is no use in keeping anything.
            let _ = WORKER.try_with(|kept| kept.set(Some(worker)));
        }
    }
}

/// A thread's state, kept from one launch to the next so that a launch allocates nothing.
#[derive(Default)]
struct Worker {
    blocks: Vec<Block>,
    recent: Recent,
    loops: tight::Workspace,
}

impl Worker {
    /// Runs one block at a time, unless blocks wait for one another: then as many become resident
    /// as the whole device promises, because no other worker is sure to come.
    fn run(&mut self, grid: &Grid<'_>, between_rounds: &mut dyn FnMut()) -> Halt {
        let geometry = &grid.launch.geometry;
        let multiprocessor = grid.workers.fetch_add(1, Relaxed) % limits::multiprocessors();
        let (mut claimed, mut resident, mut stalled) = (0..0, 0, 0u64);
        loop {
            grid.check_running()?;
            let may_add = resident == 0
                || (geometry.cooperative && !claimed.is_empty())
                || (stalled >= STALLED_ROUNDS
                    && (resident as u64) < grid.kernel.resident_blocks(geometry));
            if may_add && claimed.is_empty() {
                claimed = grid.claim();
            }
            if let Some(position) = may_add.then(|| claimed.next()).flatten() {
                if resident == self.blocks.len() {
                    self.blocks.push(Block::default());
                }
                self.blocks[resident].start(grid, position, multiprocessor);
                resident += 1;
            } else if resident == 0 {
                return Ok(());
            }
            between_rounds();
            stalled += 1;
            for position in (0..resident).rev() {
                if self.blocks[position].run(grid, &mut self.recent, &self.loops)? {
                    (resident, stalled) = (resident - 1, 0);
                    if position != resident {
                        self.blocks.swap(position, resident);
                    }
                }
            }
            if stalled >= STALLED_ROUNDS && stalled.is_multiple_of(16) {
                // What the blocks wait for may be a thread that needs this core.
                std::thread::yield_now();
            }
        }
    }
}
