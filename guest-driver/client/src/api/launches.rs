//! Launches. The first of each shape waits for the driver's verdict, and the rest are deferred.

use std::mem::transmute;

use margay_abi::flags::launch_extra;
use margay_abi::*;
use margay_wire::messages::{FunctionInfo, Launch, MAX_KERNEL_ARGS_LEN};
use rustc_hash::FxHashSet;

use super::devices::attribute;
use super::{given, require};
use crate::call::Wait;
use crate::registry::Registry;
use crate::route::site_of_stream;
use crate::session::{Session, session};
use crate::{forward, memory, thread};

/// The most shapes that are remembered for one kernel. Past that it starts afresh.
const MAX_SHAPES: usize = 1024;

/// All that decides whether a launch is accepted, apart from its stream and its grid's limits.
#[derive(PartialEq, Eq, Hash)]
struct Shape {
    context: Context,
    /// Without attributes, the grid is left out: any within the device's limits will do.
    launch: Launch,
    args_len: usize,
    attributes: Vec<u8>,
}

pub struct KnownFunction {
    info: FunctionInfo,
    args_len: usize,
    /// The last shape to be accepted. Most kernels have no other.
    newest: Option<Shape>,
    accepted: FxHashSet<Shape>,
}

impl KnownFunction {
    /// Lays a launch's arguments out as the kernel takes them, from whichever list is given.
    ///
    /// # Safety
    /// `params` and `extra` must be null or what `cuLaunchKernel` documents.
    #[inline]
    unsafe fn pack(&self, params: HostPtr, extra: HostPtr, packed: &mut Vec<u8>) -> Result {
        packed.clear();
        // SAFETY: the caller vouches for the lists, and the driver gave each parameter's size.
        unsafe {
            if !extra.is_null() {
                require(params.is_null())?;
                packed.extend_from_slice(packed_buffer(extra)?);
                return Ok(());
            }
            packed.resize(self.args_len, 0);
            let layout = &self.info.params;
            for (&[offset, size], param) in
                layout.iter().zip(params.slice::<HostPtr>(layout.len())?)
            {
                let place = &mut packed[offset as usize..];
                // The usual sizes are moved without a call.
                match size as usize {
                    8 => place[..8].copy_from_slice(param.slice(8)?),
                    4 => place[..4].copy_from_slice(param.slice(4)?),
                    size => place[..size].copy_from_slice(param.slice(size)?),
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn has_accepted(&self, shape: &Shape) -> bool {
        self.newest.as_ref() == Some(shape) || self.accepted.contains(shape)
    }

    fn accept(&mut self, shape: Shape) {
        if self.accepted.len() >= MAX_SHAPES {
            self.accepted.clear();
        }
        self.accepted.extend(self.newest.replace(shape));
    }

    fn forget_shapes(&mut self) {
        self.newest = None;
        self.accepted.clear();
    }
}

/// Runs `body` with the registry and what it knows of a function, which is asked for if need be.
#[inline]
fn with_known<T>(
    session: &Session,
    function: Function,
    body: impl FnOnce(&Registry, &KnownFunction) -> Result<T>,
) -> Result<T> {
    loop {
        let registry = session.registry.read();
        if let Some(known) = registry.functions.get(&function) {
            return body(&registry, known);
        }
        drop(registry);
        learn(session, function)?;
    }
}

#[cold]
fn learn(session: &Session, function: Function) -> Result {
    let mut info = FunctionInfo::default();
    forward::margayDescribeFunction(function, &mut info)?;
    let known = KnownFunction {
        args_len: info.args_len(),
        info,
        newest: None,
        accepted: FxHashSet::default(),
    };
    session.registry.write().functions.insert(function, known);
    Ok(())
}

/// Lays a launch's arguments out as the kernel takes them.
///
/// # Safety
/// `params` and `extra` must be null or what `cuLaunchKernel` documents.
pub(crate) unsafe fn pack_arguments(
    session: &Session,
    function: Function,
    params: HostPtr,
    extra: HostPtr,
    packed: &mut Vec<u8>,
) -> Result {
    // SAFETY: passed on to the caller.
    with_known(session, function, |_, known| unsafe {
        known.pack(params, extra, packed)
    })
}

/// # Safety
/// `extra` must be what `cuLaunchKernel` documents.
unsafe fn packed_buffer<'a>(mut extra: HostPtr) -> Result<&'a [u8]> {
    let (mut buffer, mut len) = (HostPtr::NULL, 0);
    // SAFETY: the caller vouches for the list, which is read no further than its end.
    unsafe {
        while let key @ 1.. = extra.read::<u64>()? {
            let value: HostPtr = HostPtr(extra.0 + 8).read()?;
            match u32::try_from(key) {
                Ok(launch_extra::BUFFER_POINTER_AS_INT) => buffer = value,
                // Callers also pass the address of an `int`, and no kernel takes more than one holds.
                Ok(launch_extra::BUFFER_SIZE_AS_INT) => len = value.read::<u32>()? as usize,
                _ => return Err(Status::INVALID_VALUE),
            }
            extra.0 += 16;
        }
        require(len <= MAX_KERNEL_ARGS_LEN)?;
        buffer.slice(len)
    }
}

fn grid_fits(session: &Session, device: Device, grid: [u32; 3]) -> bool {
    let limits = [
        DeviceAttribute::MAX_GRID_DIM_X,
        DeviceAttribute::MAX_GRID_DIM_Y,
        DeviceAttribute::MAX_GRID_DIM_Z,
    ];
    session.device(device).is_ok_and(|info| {
        let limit = |index| info.attribute(limits[index]).unwrap_or(0).cast_unsigned();
        (0..grid.len()).all(|index| (1..=limit(index)).contains(&grid[index]))
    })
}

/// # Safety
/// As for [`pack_arguments`].
unsafe fn launch(
    launch: Launch,
    stream: Stream,
    attributes: &[LaunchAttribute],
    params: HostPtr,
    extra: HostPtr,
) -> Result {
    let session = session()?;
    let mut args = thread::take_scratch();
    let mut untried = None;
    let is_valid = with_known(session, launch.function, |registry, known| {
        // SAFETY: passed on to the caller.
        unsafe { known.pack(params, extra, &mut args) }?;
        let ready = registry.ready(stream);
        let Some((context, _)) =
            ready.filter(|&(_, device)| grid_fits(session, device, launch.grid))
        else {
            return Ok(false);
        };
        let grid = if attributes.is_empty() {
            [0; 3]
        } else {
            launch.grid
        };
        let shape = Shape {
            context,
            launch: Launch { grid, ..launch },
            args_len: args.len(),
            attributes: bytemuck::cast_slice(attributes).to_vec(),
        };
        let is_valid = known.has_accepted(&shape);
        if !is_valid {
            untried = Some(shape);
        }
        Ok(is_valid)
    })?;

    if !session.channels.is_plain() {
        let addresses = memory::host_addresses(session, &args);
        memory::name(session, site_of_stream(stream), addresses)?;
    }
    session.mirrors.before_submit(session)?;
    let count = attributes
        .len()
        .try_into()
        .map_err(|_| Status::INVALID_VALUE)?;
    forward::margayLaunch(
        Wait::unless(is_valid),
        &launch,
        stream,
        &args,
        args.len(),
        attributes,
        count,
    )?;
    thread::return_scratch(args);

    // An event in an attribute may be destroyed, and the launch would then fail.
    let names_event = |attribute: &LaunchAttribute| {
        matches!(
            attribute.id,
            LaunchAttributeId::PROGRAMMATIC_EVENT | LaunchAttributeId::LAUNCH_COMPLETION_EVENT
        )
    };
    if let Some(shape) = untried
        && !attributes.iter().any(names_event)
        && let Some(known) = session.registry.write().functions.get_mut(&launch.function)
    {
        known.accept(shape);
    }
    Ok(())
}

pub unsafe fn cuLaunchKernel(
    function: Function,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Stream,
    params: HostPtr,
    extra: HostPtr,
) -> Result {
    let shape = Launch {
        function,
        grid: [grid_x, grid_y, grid_z],
        block: [block_x, block_y, block_z],
        shared_bytes,
        reserved: 0,
    };
    // SAFETY: passed on to the caller.
    unsafe { launch(shape, stream, &[], params, extra) }
}

pub unsafe fn cuLaunchCooperativeKernel(
    function: Function,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: Stream,
    params: HostPtr,
) -> Result {
    let shape = Launch {
        function,
        grid: [grid_x, grid_y, grid_z],
        block: [block_x, block_y, block_z],
        shared_bytes,
        reserved: 0,
    };
    let cooperative = LaunchAttribute {
        id: LaunchAttributeId::COOPERATIVE,
        reserved: 0,
        value: Union::new(1_i32),
    };
    // SAFETY: passed on to the caller.
    unsafe { launch(shape, stream, &[cooperative], params, HostPtr::NULL) }
}

pub unsafe fn cuLaunchKernelEx(
    config: Option<&LaunchConfig>,
    function: Function,
    params: HostPtr,
    extra: HostPtr,
    default_stream: Stream,
) -> Result {
    let &LaunchConfig {
        grid_x,
        grid_y,
        grid_z,
        block_x,
        block_y,
        block_z,
        shared_bytes,
        stream,
        attributes,
        attribute_count,
        ..
    } = given(config)?;
    let shape = Launch {
        function,
        grid: [grid_x, grid_y, grid_z],
        block: [block_x, block_y, block_z],
        shared_bytes,
        reserved: 0,
    };
    // SAFETY: passed on to the caller.
    unsafe {
        launch(
            shape,
            stream.or(default_stream),
            attributes.slice(attribute_count as usize)?,
            params,
            extra,
        )
    }
}

/// Notes an attribute's new value. A change may make accepted shapes invalid, under any of the
/// kernel's handles.
fn note_attribute(handle: u64, attribute: FunctionAttribute, device: Device, value: i32) -> Result {
    let mut registry = session()?.registry.write();
    let before = registry
        .function_attributes
        .insert((handle, attribute.0, device), value);
    let only_widens = attribute == FunctionAttribute::MAX_DYNAMIC_SHARED_SIZE_BYTES
        && before.is_some_and(|before| before <= value);
    if before != Some(value) && !only_widens {
        registry
            .functions
            .values_mut()
            .for_each(KnownFunction::forget_shapes);
    }
    Ok(())
}

pub fn cuFuncSetAttribute(function: Function, attribute: FunctionAttribute, value: i32) -> Result {
    forward::cuFuncSetAttribute(function, attribute, value)?;
    note_attribute(function.0, attribute, DEVICE_INVALID, value)
}

pub fn cuKernelSetAttribute(
    attribute: FunctionAttribute,
    value: i32,
    kernel: Kernel,
    device: Device,
) -> Result {
    forward::cuKernelSetAttribute(attribute, value, kernel, device)?;
    note_attribute(kernel.0, attribute, device, value)
}

/// With a callback, which only this process can call, the search is made here.
pub unsafe fn cuOccupancyMaxPotentialBlockSizeWithFlags(
    min_grid: Out<'_, i32>,
    block_size: Out<'_, i32>,
    function: Function,
    shared_for_block: HostPtr,
    shared_bytes: usize,
    block_limit: i32,
    flags: u32,
) -> Result {
    let (mut grid, mut block) = (0, 0);
    if shared_for_block.is_null() {
        forward::margayBestBlockSize(
            &mut grid,
            &mut block,
            function,
            shared_bytes,
            block_limit,
            flags,
        )?;
        return min_grid.set(grid).and(block_size.set(block));
    }
    // SAFETY: the caller vouches for the function.
    let shared_for_block =
        unsafe { transmute::<*mut (), extern "C" fn(i32) -> usize>(shared_for_block.cast()) };
    let device = session()?.registry.read().context(Context::NULL)?.device;
    let (warp, mut largest) = (attribute(DeviceAttribute::WARP_SIZE, device)?.max(1), 0);
    forward::cuFuncGetAttribute(
        (&mut largest).into(),
        FunctionAttribute::MAX_THREADS_PER_BLOCK,
        function,
    )?;
    require(block_limit >= 0)?;
    let mut size = if block_limit == 0 {
        largest
    } else {
        largest.min(block_limit)
    };
    while size > 0 {
        let mut resident = 0;
        forward::cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            (&mut resident).into(),
            function,
            size,
            shared_for_block(size),
            flags,
        )?;
        if resident * size > grid * block {
            (grid, block) = (resident, size);
        }
        size = (size - 1) / warp * warp;
    }
    min_grid
        .set(grid * attribute(DeviceAttribute::MULTIPROCESSOR_COUNT, device)?)
        .and(block_size.set(block))
}
