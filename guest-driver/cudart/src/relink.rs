//! Has the driver link a separately compiled program's images for the current device.

use margay_abi::*;

use crate::cu;

/// Links the images in a list, and gives `load` the result, which lasts until that returns.
///
/// # Safety
/// `parts` must point at addresses of fatbins, and after them a null.
pub unsafe fn with_linked<T>(
    mut parts: HostPtr,
    load: impl FnOnce(HostPtr) -> Result<T>,
) -> Result<T> {
    let state = cu::get(|state| cu::cuLinkCreate_v2(0, None, None, state))?;
    let link = || {
        // SAFETY: passed on to the caller.
        while let part @ HostPtr(1..) = unsafe { parts.read() }? {
            // SAFETY: likewise.
            let part = unsafe { image::at(part) }?;
            let kind = JitInputType::INPUT_FATBINARY;
            cu::cuLinkAddData_v2(state, kind, Some(part), part.len(), None, 0, None, None)?;
            parts.0 += size_of::<HostPtr>();
        }
        load(cu::get(|image| {
            cu::cuLinkComplete(state, image, (&mut 0).into())
        })?)
    };
    let loaded = link();
    cu::cuLinkDestroy(state).and(loaded)
}
