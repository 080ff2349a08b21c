//! Questions about a module's kernels, their occupancy included.

use std::sync::Arc;

use margay_abi::*;
use margay_ptx_machine::{self as machine, limits};

use crate::check::{convert, given, known_flags, valid};
use crate::{caller, code, context, output};

fn get(function: Function) -> Result<Arc<code::Function>> {
    code::function(function, context::current)
}

pub(super) fn give_parameter(
    kernel: &machine::Kernel,
    index: usize,
    offset: Out<usize>,
    len: Out<usize>,
) -> Result {
    let parameter = given(kernel.parameters.get(index))?;
    len.offer(parameter.size as usize);
    offset.set(parameter.offset as usize)
}

pub fn cuFuncGetAttribute(
    value: Out<i32>,
    attribute: FunctionAttribute,
    function: Function,
) -> Result {
    let function = get(function)?;
    value.set(function.settings().get(function.kernel(), attribute)?)
}

pub fn cuFuncSetAttribute(function: Function, attribute: FunctionAttribute, value: i32) -> Result {
    let function = get(function)?;
    function.own.lock().set(function.kernel(), attribute, value)
}

/// A preference, which a device is free to ignore.
pub fn cuFuncSetCacheConfig(function: Function, config: CacheConfig) -> Result {
    get(function)?;
    valid(config.name().is_some())
}

/// The size of banks is fixed, and for such a device the call is defined to do nothing.
pub fn cuFuncSetSharedMemConfig(function: Function, config: SharedConfig) -> Result {
    get(function)?;
    valid(config.name().is_some())
}

pub fn cuFuncGetModule(module: Out<Module>, function: Function) -> Result {
    module.set(get(function)?.module.handle)
}

pub fn cuFuncGetParamInfo(
    function: Function,
    index: usize,
    offset: Out<usize>,
    len: Out<usize>,
) -> Result {
    give_parameter(get(function)?.kernel(), index, offset, len)
}

pub fn cuFuncIsLoaded(state: Out<FunctionLoadingState>, function: Function) -> Result {
    get(function)?;
    state.set(FunctionLoadingState::LOADED)
}

/// Functions are loaded with their module.
pub fn cuFuncLoad(function: Function) -> Result {
    get(function).map(drop)
}

pub fn cuFuncGetName(name: Out<HostPtr>, function: Function) -> Result {
    name.set(HostPtr::new(get(function)?.name.as_ptr()))
}

/// How many such blocks one multiprocessor holds.
fn resident_blocks(function: &code::Function, threads: u32, dynamic_shared_bytes: usize) -> u32 {
    let kernel = function.kernel();
    match u32::try_from(dynamic_shared_bytes) {
        Ok(bytes)
            if bytes <= function.max_dynamic_shared_bytes()
                && threads <= kernel.max_threads_per_block =>
        {
            limits::resident_blocks(threads, kernel.static_shared_bytes + bytes)
        }
        _ => 0,
    }
}

pub fn cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: Out<i32>,
    function: Function,
    block_size: i32,
    shared_bytes: usize,
    flags: u32,
) -> Result {
    let function = get(function)?;
    known_flags(flags, flags::occupancy::KNOWN)?;
    valid(block_size > 0)?;
    blocks.set(convert(resident_blocks(
        &function,
        convert(block_size)?,
        shared_bytes,
    ))?)
}

pub fn cuOccupancyMaxPotentialBlockSizeWithFlags(
    min_grid: Out<i32>,
    block_size: Out<i32>,
    function: Function,
    shared_for_block: HostPtr,
    shared_bytes: usize,
    block_limit: i32,
    flags: u32,
) -> Result {
    let function = get(function)?;
    known_flags(flags, flags::occupancy::KNOWN)?;
    let most = function.kernel().max_threads_per_block;
    let most = if block_limit == 0 {
        most
    } else {
        most.min(convert(block_limit)?)
    };
    let shared_for_block = caller::shared_bytes_for_block(shared_for_block);
    let (mut best_threads, mut best_blocks) = (0, 0);
    for warps in (1..=most.div_ceil(limits::WARP_SIZE)).rev() {
        let threads = most.min(warps * limits::WARP_SIZE);
        let shared_bytes = shared_for_block.map_or(shared_bytes, |ask| ask(threads.cast_signed()));
        let blocks = resident_blocks(&function, threads, shared_bytes);
        if threads * blocks > best_threads * best_blocks {
            (best_threads, best_blocks) = (threads, blocks);
        }
    }
    min_grid.set(convert(best_blocks * limits::multiprocessors())?)?;
    block_size.set(convert(best_threads)?)
}

pub fn cuOccupancyAvailableDynamicSMemPerBlock(
    shared_bytes: Out<usize>,
    function: Function,
    blocks: i32,
    block_size: i32,
) -> Result {
    let function = get(function)?;
    let blocks: u32 = convert(blocks)?;
    valid((1..=resident_blocks(&function, convert(block_size)?, 0)).contains(&blocks))?;
    let fixed = limits::RESERVED_SHARED_BYTES_PER_BLOCK + function.kernel().static_shared_bytes;
    let available = (limits::SHARED_BYTES_PER_MULTIPROCESSOR / blocks).saturating_sub(fixed);
    shared_bytes.set(available.min(function.max_dynamic_shared_bytes()) as usize)
}

pub fn cuOccupancyMaxPotentialClusterSize(
    _size: Out<i32>,
    function: Function,
    config: Option<&LaunchConfig>,
) -> Result {
    get(function).and(given(config))?;
    Err(output::unsupported(
        "a cluster of blocks",
        "it needs compute capability 9.0",
    ))
}

pub use cuOccupancyMaxPotentialClusterSize as cuOccupancyMaxActiveClusters;
