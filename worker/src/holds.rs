//! Holds a stream back until the client says so: how it waits for an event on another node.
//!
//! A host function would do, but a driver runs one at a time, so two holds could deadlock.

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use margay_abi::flags::host_register;
use margay_abi::{Context, DevicePtr, HostPtr, Result, Status, Stream};
use margay_wire::messages::HOLD_COUNTERS;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::frame::Frame;
use crate::visit::Relaxed;

/// Counters that streams wait on, in a page of their own.
#[repr(C, align(4096))]
struct Page([AtomicU32; HOLD_COUNTERS]);

#[derive(Default)]
struct Pages {
    /// A page for each context that has held a stream, with its address on the device.
    by_context: FxHashMap<Context, (&'static Page, DevicePtr)>,
    spare: Vec<&'static Page>,
}

#[derive(Default)]
pub struct Holds(Mutex<Pages>);

impl Holds {
    /// Has a stream of the current context wait until one of that context's counters reaches `value`.
    pub fn hold(&self, frame: &Frame<'_>, stream: Stream, counter: usize, value: u32) -> Result {
        (counter < HOLD_COUNTERS)
            .then_some(())
            .ok_or(Status::INVALID_VALUE)?;
        let address = self.page(frame)?.1 + (counter * size_of::<u32>()) as u64;
        // SAFETY: the handle is the driver's, and the counter is registered.
        unsafe { (frame.driver()).cuStreamWaitValue32_v2(stream, address, value, 0) }
    }

    /// Sets a counter of the current context's. It makes no driver call once there has been a hold,
    /// since a call that waits for the held stream may have the driver's locks.
    pub fn release(&self, frame: &Frame<'_>, counter: usize, value: u32) -> Result {
        let counter = self.page(frame)?.0.0.get(counter);
        (counter.ok_or(Status::INVALID_VALUE)?).store(value, Ordering::Release);
        Ok(())
    }

    /// Takes back the page of a context that has ended.
    pub fn forget(&self, context: Context) {
        let pages = &mut *self.0.lock();
        (pages.spare).extend(pages.by_context.remove(&context).map(|(page, _)| page));
    }

    fn page(&self, frame: &Frame<'_>) -> Result<(&'static Page, DevicePtr)> {
        let mut pages = self.0.lock();
        if let Some(&known) = pages.by_context.get(&frame.context) {
            return Ok(known);
        }
        let fresh = || &*Box::leak(Box::new(Page([const { AtomicU32::new(0) }; _])));
        let page = pages.spare.pop().unwrap_or_else(fresh);
        (page.0.iter()).for_each(|counter| counter.store(0, Ordering::Relaxed));
        let (driver, start, mut address) = (frame.driver(), HostPtr::new(ptr::from_ref(page)), 0);
        let _relaxed = Relaxed::new(driver);
        // SAFETY: the page lasts as long as the process, and the pointer is to a local.
        let registered = unsafe {
            (driver.cuMemHostRegister_v2(start, size_of::<Page>(), host_register::DEVICEMAP))
                .and_then(|()| driver.cuMemHostGetDevicePointer_v2(&mut address, start, 0))
        };
        registered.inspect_err(|_| pages.spare.push(page))?;
        pages.by_context.insert(frame.context, (page, address));
        Ok((page, address))
    }
}
