//! Kernels and host functions.

use std::ffi::CStr;
use std::hash::BuildHasher;

use margay_abi::*;
use margay_wire::messages::{Bytes, Callback, FunctionInfo, Launch, MAX_KERNEL_ARGS_LEN};
use rustc_hash::FxBuildHasher;

use crate::callbacks::{self, Uses};
use crate::frame::Frame;
use crate::marshal::PackedArguments;
use crate::share;

pub fn margayLaunch(
    frame: &mut Frame<'_>,
    launch: &Launch,
    stream: Stream,
    args: &[u8],
    args_len: usize,
    attributes: &[LaunchAttribute],
    attribute_count: u32,
) -> Result {
    // A kernel's time goes by its grid.
    let kind = FxBuildHasher.hash_one((launch.function.0, launch.grid));
    share::launch(frame.client, stream, kind, || {
        launch_kernel(
            frame,
            launch,
            stream,
            (args, args_len),
            (attributes, attribute_count),
        )
    })
}

#[inline]
fn launch_kernel(
    frame: &Frame<'_>,
    launch: &Launch,
    stream: Stream,
    (args, args_len): (&[u8], usize),
    (attributes, attribute_count): (&[LaunchAttribute], u32),
) -> Result {
    let &Launch {
        function,
        grid: [grid_x, grid_y, grid_z],
        block: [block_x, block_y, block_z],
        shared_bytes,
        ..
    } = launch;
    let mut packed = PackedArguments::default();
    let extra = packed.point_at(HostPtr::new(args.as_ptr()), args_len);
    let driver = frame.driver();
    if attributes.is_empty() {
        // SAFETY: the handles are the driver's, and it copies the arguments before it returns.
        return unsafe {
            driver.cuLaunchKernel(
                function,
                grid_x,
                grid_y,
                grid_z,
                block_x,
                block_y,
                block_z,
                shared_bytes,
                stream,
                HostPtr::NULL,
                extra,
            )
        };
    }
    let attributes = HostPtr::new(attributes.as_ptr());
    let config = LaunchConfig {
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
        ..LaunchConfig::default()
    };
    // SAFETY: as above, and the list has `attribute_count` checked entries.
    unsafe { driver.cuLaunchKernelEx(&config, function, HostPtr::NULL, extra) }
}

/// The library's kernel that was passed for a function, if one was.
fn as_kernel(frame: &Frame<'_>, function: Function) -> Option<Kernel> {
    let kernel = Kernel(function.0);
    frame.objects().id(kernel).map(|_| kernel)
}

pub fn describe_function(frame: &Frame<'_>, function: Function) -> Result<FunctionInfo> {
    if function.is_null() {
        return Err(Status::INVALID_HANDLE);
    }
    let (driver, kernel) = (frame.driver(), as_kernel(frame, function));
    let mut info = FunctionInfo::default();
    for index in 0..MAX_KERNEL_ARGS_LEN {
        let (mut offset, mut len) = (0, 0);
        // SAFETY: the handle is the driver's, and the pointers are to locals.
        let outcome = unsafe {
            match kernel {
                Some(kernel) => driver.cuKernelGetParamInfo(kernel, index, &mut offset, &mut len),
                None => driver.cuFuncGetParamInfo(function, index, &mut offset, &mut len),
            }
        };
        // That is the only way in which the driver tells the count.
        if outcome == Err(Status::INVALID_VALUE) {
            break;
        }
        outcome?;
        let narrow = |value| u32::try_from(value).map_err(|_| Status::INVALID_VALUE);
        info.params.push([narrow(offset)?, narrow(len)?]);
    }
    Ok(info)
}

pub fn margayDescribeFunction(
    frame: &mut Frame<'_>,
    function: Function,
    info: &mut FunctionInfo,
) -> Result {
    describe_function(frame, function).map(|described| *info = described)
}

pub fn margayFunctionName(frame: &mut Frame<'_>, function: Function, name: &mut Bytes) -> Result {
    let mut text = HostPtr::NULL;
    // SAFETY: the handle is the driver's, and on success it returns a C string.
    unsafe {
        match as_kernel(frame, function) {
            Some(kernel) => frame.driver().cuKernelGetName(&mut text, kernel),
            None => frame.driver().cuFuncGetName(&mut text, function),
        }?;
        name.0 = in_str(text.cast())
            .map(CStr::to_bytes_with_nul)
            .unwrap_or_default()
            .to_vec();
    }
    Ok(())
}

pub fn margayHostCall(frame: &mut Frame<'_>, stream: Stream, callback: &Callback) -> Result {
    let driver = frame.driver();
    let mut capture = CaptureStatus::NONE;
    // SAFETY: the handle is the driver's, and the pointer is to a local. If this fails, so will
    // the call itself, with the right consequences.
    let _ = unsafe { driver.cuStreamIsCapturing(stream, &mut capture) };
    let key = callbacks::register(
        *callback,
        if capture == CaptureStatus::NONE {
            Uses::Once
        } else {
            Uses::Many
        },
    )?;
    // SAFETY: the functions are this process's, and take a key.
    let outcome = unsafe {
        match callback.takes_status {
            0 => driver.cuLaunchHostFunc(stream, callbacks::host_function(), key),
            _ => driver.cuStreamAddCallback(stream, callbacks::stream_callback(), key, 0),
        }
    };
    outcome.inspect_err(|_| _ = callbacks::consume(key))
}

pub fn margayGetStreamAttribute(
    frame: &mut Frame<'_>,
    stream: Stream,
    attribute: &mut LaunchAttribute,
) -> Result {
    // SAFETY: the handle is the driver's, and the pointer is to a local.
    unsafe {
        frame
            .driver()
            .cuStreamGetAttribute(stream, attribute.id, &mut attribute.value)
    }
}

pub fn margaySetStreamAttribute(
    frame: &mut Frame<'_>,
    stream: Stream,
    attribute: &LaunchAttribute,
) -> Result {
    // SAFETY: the handle is the driver's, and the attribute was checked.
    unsafe {
        frame
            .driver()
            .cuStreamSetAttribute(stream, attribute.id, &attribute.value)
    }
}

pub fn margayBestBlockSize(
    frame: &mut Frame<'_>,
    min_grid: &mut i32,
    block_size: &mut i32,
    function: Function,
    shared_bytes: usize,
    block_limit: i32,
    flags: u32,
) -> Result {
    // SAFETY: the handle is the driver's, the pointers are to locals, and there is no callback.
    unsafe {
        frame.driver().cuOccupancyMaxPotentialBlockSizeWithFlags(
            min_grid,
            block_size,
            function,
            HostPtr::NULL,
            shared_bytes,
            block_limit,
            flags,
        )
    }
}
