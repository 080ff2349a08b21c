//! What is in modules and libraries.

use std::ffi::CStr;

use margay_abi::*;
use margay_wire::calls;
use margay_wire::messages::Bytes;

use crate::marshal::keep;
use crate::session::session;
use crate::{forward, memory, thread};

pub(super) fn forget(owner: u64) -> Result {
    let session = session()?;
    session.registry.write().forget_functions();
    memory::forget_owned_by(session, owner);
    Ok(())
}

pub fn cuModuleUnload(module: Module) -> Result {
    forward::cuModuleUnload(module)?;
    forget(module.0)
}

pub(super) fn variable(
    address: Out<'_, DevicePtr>,
    len: Out<'_, usize>,
    owner: u64,
    find: impl FnOnce(Out<'_, DevicePtr>, Out<'_, usize>) -> Result,
) -> Result {
    super::require(!address.is_null() || !len.is_null())?;
    let (mut start, mut size) = (0, 0);
    find((&mut start).into(), (&mut size).into())?;
    memory::note_variable(session()?, start, size, [thread::context().0, owner])?;
    address.offer(start);
    len.offer(size);
    Ok(())
}

pub fn cuModuleGetGlobal_v2(
    address: Out<'_, DevicePtr>,
    len: Out<'_, usize>,
    module: Module,
    name: Option<&CStr>,
) -> Result {
    variable(address, len, module.0, |address, len| {
        forward::cuModuleGetGlobal_v2(address, len, module, name)
    })
}

pub fn cuLibraryGetGlobal(
    address: Out<'_, DevicePtr>,
    len: Out<'_, usize>,
    library: Library,
    name: Option<&CStr>,
) -> Result {
    variable(address, len, library.0, |address, len| {
        forward::cuLibraryGetGlobal(address, len, library, name)
    })
}

pub fn cuFuncGetName(name: Out<'_, HostPtr>, function: Function) -> Result {
    let mut text = Bytes::default();
    forward::margayFunctionName(function, &mut text)?;
    name.set(keep(
        (function.0, calls::margayFunctionName.number),
        0,
        &text.0,
    ))
}

pub fn cuKernelGetName(name: Out<'_, HostPtr>, kernel: Kernel) -> Result {
    cuFuncGetName(name, Function(kernel.0))
}
