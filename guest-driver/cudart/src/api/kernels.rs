//! Kernels and their launches. An `entry` is a `__global__` function's address, or a kernel's handle.

use std::cell::Cell;

use margay_abi::*;
use margay_cudart_abi::codes::{INVALID_CONFIGURATION, MISSING_CONFIGURATION};
use margay_cudart_abi::*;

use crate::errors::required;
use crate::{context, cu, registry};

/// How deep launches may nest, in each other's arguments.
const MAX_NESTED_LAUNCHES: usize = 16;

/// What `<<<...>>>` holds.
type Configuration = (Dim3, Dim3, usize, Stream);

thread_local! {
    // These have no destructor, so that exit handlers can still launch.
    static CONFIGURATIONS: [Cell<Option<Configuration>>; MAX_NESTED_LAUNCHES] =
        const { [const { Cell::new(None) }; MAX_NESTED_LAUNCHES] };
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

pub fn __cudaPushCallConfiguration(
    grid: Dim3,
    block: Dim3,
    shared_bytes: usize,
    stream: Stream,
) -> Result {
    let depth = DEPTH.get();
    if depth == MAX_NESTED_LAUNCHES {
        return Err(Status::OUT_OF_MEMORY);
    }
    CONFIGURATIONS.with(|stack| stack[depth].set(Some((grid, block, shared_bytes, stream))));
    DEPTH.set(depth + 1);
    Ok(())
}

pub fn __cudaPopCallConfiguration(
    grid: Out<Dim3>,
    block: Out<Dim3>,
    shared_bytes: Out<usize>,
    stream: Out<Stream>,
) -> Result {
    let depth = DEPTH.get().saturating_sub(1);
    let top = CONFIGURATIONS
        .with(|stack| stack[depth].take())
        .ok_or(MISSING_CONFIGURATION)?;
    DEPTH.set(depth);
    grid.set(top.0)?;
    block.set(top.1)?;
    shared_bytes.set(top.2)?;
    stream.set(top.3)
}

/// Generated code asks once, and ignores an error. So the handle is the entry itself, and the
/// launch does the loading and reports what goes wrong.
pub fn __cudaGetKernel(handle: Out<HostPtr>, entry: HostPtr) -> Result {
    handle.set(entry)
}

fn narrow(shared_bytes: usize) -> Result<u32> {
    shared_bytes.try_into().or(Err(Status::INVALID_VALUE))
}

/// Launches an entry's kernel, which the driver takes in place of a function.
#[inline]
fn launch(
    entry: HostPtr,
    grid: Dim3,
    block: Dim3,
    call: impl FnOnce(Function) -> Result,
) -> Result {
    match call(Function(registry::kernel(entry)?.0)) {
        Err(Status::INVALID_VALUE) if !fits_device(grid, block)? => Err(INVALID_CONFIGURATION),
        result => result,
    }
}

/// Whether the device can run this shape. The runtime has a code of its own for when it cannot.
#[cold]
fn fits_device(grid: Dim3, block: Dim3) -> Result<bool> {
    let device = context::device()?;
    let threads = block.x.saturating_mul(block.y).saturating_mul(block.z);
    for (size, attribute) in [
        (grid.x, DeviceAttribute::MAX_GRID_DIM_X),
        (grid.y, DeviceAttribute::MAX_GRID_DIM_Y),
        (grid.z, DeviceAttribute::MAX_GRID_DIM_Z),
        (block.x, DeviceAttribute::MAX_BLOCK_DIM_X),
        (block.y, DeviceAttribute::MAX_BLOCK_DIM_Y),
        (block.z, DeviceAttribute::MAX_BLOCK_DIM_Z),
        (threads, DeviceAttribute::MAX_THREADS_PER_BLOCK),
    ] {
        let limit = cu::get(|limit| cu::cuDeviceGetAttribute(limit, attribute, device))?;
        if !(1..=limit.unsigned_abs()).contains(&size) {
            return Ok(false);
        }
    }
    Ok(true)
}

pub fn cudaLaunchKernel(
    entry: HostPtr,
    grid: Dim3,
    block: Dim3,
    params: HostPtr,
    shared_bytes: usize,
    stream: Stream,
) -> Result {
    let (shared, extra) = (narrow(shared_bytes)?, HostPtr::NULL);
    launch(entry, grid, block, |kernel| {
        cu::cuLaunchKernel(
            kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, stream, params,
            extra,
        )
    })
}

pub fn cudaLaunchCooperativeKernel(
    entry: HostPtr,
    grid: Dim3,
    block: Dim3,
    params: HostPtr,
    shared_bytes: usize,
    stream: Stream,
) -> Result {
    let shared = narrow(shared_bytes)?;
    launch(entry, grid, block, |kernel| {
        cu::cuLaunchCooperativeKernel(
            kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, stream, params,
        )
    })
}

pub fn cudaLaunchKernelExC(
    shape: Option<&Launch>,
    entry: HostPtr,
    params: HostPtr,
    default_stream: Stream,
) -> Result {
    let shape = required(shape)?;
    let config = shape.to_driver()?;
    launch(entry, shape.grid, shape.block, |kernel| {
        cu::cuLaunchKernelEx(Some(&config), kernel, params, HostPtr::NULL, default_stream)
    })
}

/// It converted a double for devices that had none. Every device has them now.
pub fn cudaSetDoubleForDevice_12(_value: Out<f64>) -> Result {
    Ok(())
}

pub fn cudaGetKernel(kernel: Out<Kernel>, entry: HostPtr) -> Result {
    kernel.set(registry::kernel(entry)?)
}

pub fn cudaGetFuncBySymbol(function: Out<Function>, entry: HostPtr) -> Result {
    function.set(registry::function(entry)?)
}

pub fn cudaFuncGetAttributes(attributes: Out<FunctionAttributes>, entry: HostPtr) -> Result {
    use FunctionAttribute as A;
    attributes.require()?;
    let function = registry::function(entry)?;
    let get = |attribute| cu::get(|value| cu::cuFuncGetAttribute(value, attribute, function));
    let len = |attribute| get(attribute).map(|len| len.unsigned_abs() as usize);
    attributes.set(FunctionAttributes {
        shared_bytes: len(A::SHARED_SIZE_BYTES)?,
        constant_bytes: len(A::CONST_SIZE_BYTES)?,
        local_bytes: len(A::LOCAL_SIZE_BYTES)?,
        max_threads_per_block: get(A::MAX_THREADS_PER_BLOCK)?,
        registers: get(A::NUM_REGS)?,
        ptx_version: get(A::PTX_VERSION)?,
        binary_version: get(A::BINARY_VERSION)?,
        cache_mode_ca: get(A::CACHE_MODE_CA)?,
        max_dynamic_shared_bytes: get(A::MAX_DYNAMIC_SHARED_SIZE_BYTES)?,
        preferred_carveout: get(A::PREFERRED_SHARED_MEMORY_CARVEOUT)?,
        cluster_size_must_be_set: get(A::CLUSTER_SIZE_MUST_BE_SET)?,
        cluster_width: get(A::REQUIRED_CLUSTER_WIDTH)?,
        cluster_height: get(A::REQUIRED_CLUSTER_HEIGHT)?,
        cluster_depth: get(A::REQUIRED_CLUSTER_DEPTH)?,
        cluster_scheduling_policy: get(A::CLUSTER_SCHEDULING_POLICY_PREFERENCE)?,
        non_portable_cluster_size: get(A::NON_PORTABLE_CLUSTER_SIZE_ALLOWED)?,
        ..FunctionAttributes::default()
    })
}

pub fn cudaFuncSetAttribute(entry: HostPtr, attribute: FunctionAttribute, value: i32) -> Result {
    cu::cuFuncSetAttribute(registry::function(entry)?, attribute, value)
}

pub fn cudaFuncSetCacheConfig(entry: HostPtr, config: CacheConfig) -> Result {
    cu::cuFuncSetCacheConfig(registry::function(entry)?, config)
}

pub fn cudaFuncSetSharedMemConfig(entry: HostPtr, config: SharedConfig) -> Result {
    cu::cuFuncSetSharedMemConfig(registry::function(entry)?, config)
}

pub fn cudaFuncGetName(name: Out<HostPtr>, entry: HostPtr) -> Result {
    cu::cuKernelGetName(name, registry::kernel(entry)?)
}

pub fn cudaFuncGetParamInfo(
    entry: HostPtr,
    index: usize,
    offset: Out<usize>,
    len: Out<usize>,
) -> Result {
    cu::cuKernelGetParamInfo(registry::kernel(entry)?, index, offset, len)
}

pub fn cudaKernelSetAttributeForDevice(
    kernel: Kernel,
    attribute: FunctionAttribute,
    value: i32,
    device: Device,
) -> Result {
    cu::cuKernelSetAttribute(attribute, value, kernel, device)
}

pub fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    blocks: Out<i32>,
    entry: HostPtr,
    block_size: i32,
    shared_bytes: usize,
    flags: u32,
) -> Result {
    let function = registry::function(entry)?;
    cu::cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks,
        function,
        block_size,
        shared_bytes,
        flags,
    )
}

pub fn cudaOccupancyAvailableDynamicSMemPerBlock(
    shared_bytes: Out<usize>,
    entry: HostPtr,
    blocks: i32,
    block_size: i32,
) -> Result {
    let function = registry::function(entry)?;
    cu::cuOccupancyAvailableDynamicSMemPerBlock(shared_bytes, function, blocks, block_size)
}

pub fn cudaOccupancyMaxPotentialClusterSize(
    size: Out<i32>,
    entry: HostPtr,
    shape: Option<&Launch>,
) -> Result {
    let config = required(shape)?.to_driver()?;
    cu::cuOccupancyMaxPotentialClusterSize(size, registry::function(entry)?, Some(&config))
}

pub fn cudaOccupancyMaxActiveClusters(
    clusters: Out<i32>,
    entry: HostPtr,
    shape: Option<&Launch>,
) -> Result {
    let config = required(shape)?.to_driver()?;
    cu::cuOccupancyMaxActiveClusters(clusters, registry::function(entry)?, Some(&config))
}
