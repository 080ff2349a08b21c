//! Lets the worker make calls of its own on a client's thread, and leave that thread as it was.

use margay_abi::{CaptureMode, CaptureStatus, Context, Driver, Result, Stream};

/// A context that is current until this is dropped.
pub struct Visit<'a> {
    driver: &'a Driver,
    pub context: Context,
    is_pushed: bool,
}

impl<'a> Visit<'a> {
    /// Makes one of the driver's contexts current.
    pub fn to(driver: &'a Driver, context: Context) -> Result<Self> {
        let mut current = Context::NULL;
        // SAFETY: the handle is the driver's, and the pointer is to a local.
        unsafe {
            driver.cuCtxGetCurrent(&mut current)?;
            if current != context {
                driver.cuCtxPushCurrent_v2(context)?;
            }
        }
        Ok(Self {
            driver,
            context,
            is_pushed: current != context,
        })
    }

    /// Makes the context of one of the driver's streams current.
    pub fn owner_of(driver: &'a Driver, stream: Stream) -> Result<Self> {
        let mut context = Context::NULL;
        // SAFETY: the handle is the driver's, and the pointer is to a local.
        unsafe { driver.cuStreamGetCtx(stream, &mut context) }?;
        Self::to(driver, context)
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        if self.is_pushed {
            // SAFETY: the pointer is to a local.
            let _ = unsafe { self.driver.cuCtxPopCurrent_v2(&mut Context::default()) };
        }
    }
}

/// Until this is dropped, this thread's calls are not held against the client's captures.
pub struct Relaxed<'a>(&'a Driver, CaptureMode);

impl<'a> Relaxed<'a> {
    pub fn new(driver: &'a Driver) -> Self {
        let mut relaxed = Self(driver, CaptureMode::RELAXED);
        relaxed.exchange();
        relaxed
    }

    fn exchange(&mut self) {
        // SAFETY: the pointer is to a field. A driver that lacks the call has no captures.
        let _ = unsafe { self.0.cuThreadExchangeStreamCaptureMode(&mut self.1) };
    }
}

impl Drop for Relaxed<'_> {
    fn drop(&mut self) {
        self.exchange();
    }
}

/// Whether work given to one of the driver's streams would run, and not be captured or refused.
pub fn runs_work(driver: &Driver, stream: Stream) -> bool {
    let mut status = CaptureStatus::NONE;
    // SAFETY: the handle is the driver's, and the pointer is to a local.
    let outcome = unsafe { driver.cuStreamIsCapturing(stream, &mut status) };
    outcome.is_ok() && status == CaptureStatus::NONE
}
