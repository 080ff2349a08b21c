//! The life of contexts. The stack of current ones is the client's; this thread has only its top.

use margay_abi::*;

use crate::frame::{Frame, raw_list, raw_mut};

pub fn cuDevicePrimaryCtxRetain(
    frame: &mut Frame<'_>,
    primary: Option<&mut Context>,
    device: Device,
) -> Result {
    let primary = primary.ok_or(Status::INVALID_VALUE)?;
    let mut primaries = frame.client.primaries.lock();
    // SAFETY: the pointer is to a local.
    unsafe { frame.driver().cuDevicePrimaryCtxRetain(primary, device) }?;
    primaries.insert(device, frame.objects().reveal(*primary, [0, 0]));
    Ok(())
}

pub fn cuDevicePrimaryCtxRelease_v2(frame: &mut Frame<'_>, device: Device) -> Result {
    let primaries = frame.client.primaries.lock();
    let _events = frame.client.meter.hold();
    let (mut flags, mut active) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe {
        frame.driver().cuDevicePrimaryCtxRelease_v2(device)?;
        frame
            .driver()
            .cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)?;
    }
    if let Some(&primary) = primaries.get(&device).filter(|_| active == 0) {
        frame.client.forget_contents(primary);
    }
    Ok(())
}

pub fn cuDevicePrimaryCtxReset_v2(frame: &mut Frame<'_>, device: Device) -> Result {
    let primaries = frame.client.primaries.lock();
    let _events = frame.client.meter.hold();
    // SAFETY: the call takes no pointer.
    unsafe { frame.driver().cuDevicePrimaryCtxReset_v2(device) }?;
    if let Some(&primary) = primaries.get(&device) {
        frame.client.forget_contents(primary);
    }
    Ok(())
}

pub fn cuCtxCreate_v3(
    frame: &mut Frame<'_>,
    created: Option<&mut Context>,
    affinities: Option<&[ExecAffinity]>,
    count: i32,
    flags: u32,
    device: Device,
) -> Result {
    let driver = frame.driver();
    // SAFETY: the pointers are null or to locals, and the list has `count` entries.
    unsafe {
        match count {
            0 => driver.cuCtxCreate_v2(raw_mut(created), flags, device),
            _ => {
                driver.cuCtxCreate_v3(raw_mut(created), raw_list(affinities), count, flags, device)
            }
        }?;
        driver.cuCtxPopCurrent_v2(&mut Context::default())
    }
}

pub fn cuCtxDestroy_v2(frame: &mut Frame<'_>, target: Context) -> Result {
    let id = frame.objects().id(target).unwrap_or_default();
    let _events = frame.client.meter.hold();
    frame.changed_context = true;
    // SAFETY: the handle is the driver's, or null.
    unsafe { frame.driver().cuCtxDestroy_v2(target) }?;
    frame.client.forget_contents(id);
    Ok(())
}

/// Made of calls that drivers before CUDA 13 have.
pub fn cuCtxSynchronize_v2(frame: &mut Frame<'_>, target: Context) -> Result {
    if !target.is_null() {
        switch_to(frame, target)?;
    }
    // SAFETY: the call takes nothing.
    unsafe { frame.driver().cuCtxSynchronize() }
}

/// Makes one of the driver's contexts current for the rest of this call.
pub(super) fn switch_to(frame: &mut Frame<'_>, context: Context) -> Result {
    frame.changed_context = true;
    // SAFETY: the handle is the driver's.
    unsafe { frame.driver().cuCtxSetCurrent(context) }
}
