//! Kernel launches.

use std::sync::Arc;

use margay_abi::*;
use margay_ptx_machine::{Dim3, Geometry};

use crate::check::{ensure, given};
use crate::work::{Arguments, Attributes, KernelLaunch, Work};
use crate::{caller, code, stream};

/// The shape in the fields that launch configurations and kernel nodes have in common.
macro_rules! geometry {
    ($fields:expr, $cooperative:expr) => {
        margay_ptx_machine::Geometry {
            grid: [$fields.grid_x, $fields.grid_y, $fields.grid_z].into(),
            block: [$fields.block_x, $fields.block_y, $fields.block_z].into(),
            dynamic_shared_bytes: $fields.shared_bytes,
            cooperative: $cooperative,
        }
    };
}

pub(super) use geometry;

pub(super) fn launch(
    function: Function,
    geometry: Geometry,
    stream: Stream,
    arguments: Arguments,
    attributes: Attributes,
) -> Result {
    let stream = stream::get(stream)?;
    let function = code::function(function, || Ok(stream.context.clone()))?;
    ensure(
        function.module.context.id == stream.context.id,
        Status::INVALID_HANDLE,
    )?;
    let launch = KernelLaunch::new(function, geometry, arguments, attributes)?;
    stream.submit(Work::Kernel(Arc::new(launch)))
}

pub fn cuLaunchKernel(
    function: Function,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared_bytes: u32,
    stream: Stream,
    pointers: HostPtr,
    extra: HostPtr,
) -> Result {
    let (grid, block) = (
        Dim3::new(grid_x, grid_y, grid_z),
        Dim3::new(block_x, block_y, block_z),
    );
    let geometry = Geometry {
        grid,
        block,
        dynamic_shared_bytes,
        cooperative: false,
    };
    launch(
        function,
        geometry,
        stream,
        Arguments { pointers, extra },
        Attributes::default(),
    )
}

pub fn cuLaunchCooperativeKernel(
    function: Function,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared_bytes: u32,
    stream: Stream,
    pointers: HostPtr,
) -> Result {
    let (grid, block) = (
        Dim3::new(grid_x, grid_y, grid_z),
        Dim3::new(block_x, block_y, block_z),
    );
    let geometry = Geometry {
        grid,
        block,
        dynamic_shared_bytes,
        cooperative: true,
    };
    launch(
        function,
        geometry,
        stream,
        Arguments {
            pointers,
            extra: HostPtr::NULL,
        },
        Attributes::default(),
    )
}

pub fn cuLaunchKernelEx(
    config: Option<&LaunchConfig>,
    function: Function,
    pointers: HostPtr,
    extra: HostPtr,
    default_stream: Stream,
) -> Result {
    use LaunchAttributeId as Id;
    let config = given(config)?;
    let (mut attributes, mut events) = (Attributes::default(), Vec::new());
    for LaunchAttribute { id, value, .. } in
        caller::slice(config.attributes, config.attribute_count as usize)?
    {
        Attributes::check_for_kernel(*id)?;
        match *id {
            // Such events may fire early, and must have fired by the end of the kernel.
            Id::PROGRAMMATIC_EVENT | Id::LAUNCH_COMPLETION_EVENT => {
                events.push(crate::event::get(value.member::<LaunchEvent>().event)?.handle);
            }
            id => attributes.set(id, value)?,
        }
    }
    let geometry = geometry!(config, attributes.is_cooperative());
    let stream = config.stream.or(default_stream);
    launch(
        function,
        geometry,
        stream,
        Arguments { pointers, extra },
        attributes,
    )?;
    events
        .into_iter()
        .try_for_each(|event| super::cuEventRecordWithFlags(event, stream, 0))
}
