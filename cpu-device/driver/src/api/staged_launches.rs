//! The deprecated way to launch, in which a function keeps its block's shape and its arguments.

use std::sync::Arc;

use margay_abi::flags::launch_extra::{BUFFER_POINTER_AS_INT, BUFFER_SIZE_AS_INT, END_AS_INT};
use margay_abi::*;
use margay_ptx_machine::Geometry;

use crate::check::{convert, given, valid};
use crate::reference::TEXTURE_REFERENCES;
use crate::work::{Arguments, Attributes};
use crate::{code, context};

/// `CU_PARAM_TR_DEFAULT`, the only texture unit.
const DEFAULT_TEXTURE_UNIT: i32 = -1;

fn get(function: Function) -> Result<Arc<code::Function>> {
    code::function(function, context::current)
}

pub fn cuFuncSetBlockShape(function: Function, x: i32, y: i32, z: i32) -> Result {
    let function = get(function)?;
    valid(x > 0 && y > 0 && z > 0)?;
    function.staged.lock().block = [x, y, z].map(i32::cast_unsigned);
    Ok(())
}

pub fn cuFuncSetSharedSize(function: Function, shared_bytes: u32) -> Result {
    get(function)?.staged.lock().shared_bytes = shared_bytes;
    Ok(())
}

pub fn cuParamSetSize(function: Function, len: u32) -> Result {
    get(function)?.staged.lock().set_len(len)
}

pub fn cuParamSeti(function: Function, offset: i32, value: u32) -> Result {
    cuParamSetv(function, offset, Some(&value.to_ne_bytes()), 4)
}

pub fn cuParamSetf(function: Function, offset: i32, value: f32) -> Result {
    cuParamSeti(function, offset, value.to_bits())
}

pub fn cuParamSetv(function: Function, offset: i32, bytes: Option<&[u8]>, _len: u32) -> Result {
    get(function)?.staged.lock().write(offset, given(bytes)?)
}

/// A kernel can reach all of its module's references, so there is only something to check.
pub fn cuParamSetTexRef(function: Function, unit: i32, reference: TextureRef) -> Result {
    get(function)?;
    valid(TEXTURE_REFERENCES.get(reference)?.in_module && unit == DEFAULT_TEXTURE_UNIT)
}

pub fn cuLaunch(function: Function) -> Result {
    cuLaunchGrid(function, 1, 1)
}

pub fn cuLaunchGrid(function: Function, grid_x: i32, grid_y: i32) -> Result {
    cuLaunchGridAsync(function, grid_x, grid_y, Stream::LEGACY)
}

pub fn cuLaunchGridAsync(function: Function, grid_x: i32, grid_y: i32, stream: Stream) -> Result {
    let staged = get(function)?.staged.lock().clone();
    let geometry = Geometry {
        grid: [convert(grid_x)?, convert(grid_y)?, 1].into(),
        block: staged.block.into(),
        dynamic_shared_bytes: staged.shared_bytes,
        cooperative: false,
    };
    let bytes = staged.into_arguments();
    let len = bytes.len();
    let extra = [
        HostPtr(BUFFER_POINTER_AS_INT as usize),
        HostPtr::new(bytes.as_ptr()),
        HostPtr(BUFFER_SIZE_AS_INT as usize),
        HostPtr::new(&raw const len),
        HostPtr(END_AS_INT as usize),
    ];
    let arguments = Arguments {
        pointers: HostPtr::NULL,
        extra: HostPtr::new(extra.as_ptr()),
    };
    super::launches::launch(function, geometry, stream, arguments, Attributes::default())
}
