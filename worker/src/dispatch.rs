//! Runs a command in its context, and decides what its failure means.

use margay_abi::{Context, Status};
use margay_wire::calls::{self, Call};
use margay_wire::codec::Malformed;
use margay_wire::command::{Header, ReplyHeader};

use crate::client::Client;
use crate::frame::{Failure, Frame};
use crate::output;
use crate::pause::Pass;

/// The calls that work in a context where a deferred call has failed: those that clean up.
const CLEAN_UP: [Call; 7] = [
    calls::cuCtxDestroy_v2,
    calls::cuDevicePrimaryCtxRelease_v2,
    calls::cuDevicePrimaryCtxReset_v2,
    calls::margaySettle,
    calls::margaySettleShipments,
    calls::margayUnpin,
    calls::margayEndThread,
];

/// The calls in which the driver gives back what its pools and graphs no longer use.
const RELEASING: [Call; 5] = [
    calls::cuCtxSynchronize_v2,
    calls::cuStreamSynchronize,
    calls::cuEventSynchronize,
    calls::cuMemPoolTrimTo,
    calls::cuDeviceGraphMemTrim,
];

/// One thread's way into the driver.
pub struct Executor {
    client: &'static Client,
    pass: Pass,
    /// The id of the context that is current on this thread, if that is known.
    current: Option<Context>,
    /// The fault that a deferred call last met. What that call should have created does not exist.
    fault: Option<Status>,
}

impl Executor {
    pub fn new(client: &'static Client) -> Self {
        Self {
            client,
            pass: client.pause.pass(),
            current: Some(Context::NULL),
            fault: None,
        }
    }

    /// Runs a command, and appends its results to `results`.
    #[inline]
    pub fn execute(
        &mut self,
        header: &Header,
        arguments: &[u8],
        results: &mut Vec<u8>,
    ) -> Result<ReplyHeader, Malformed> {
        // This one blocks for as long as the program makes no callback, and touches no device.
        if header.call != calls::margayNextCallback.number {
            self.pass.enter();
        }
        let outcome = self.call(header, arguments, results);
        self.pass.leave();
        let (status, mut flags) = match outcome {
            Ok(()) => (Status::SUCCESS, 0),
            Err(Failure::Status(status)) => (status, 0),
            Err(Failure::Earlier(status)) => (status, ReplyHeader::STICKY),
            Err(Failure::UnknownCall) => (Status::NOT_SUPPORTED, ReplyHeader::UNKNOWN_CALL),
            Err(Failure::Malformed(malformed)) => return Err(malformed),
        };
        if status != Status::SUCCESS && header.has(Header::DEFERRED) {
            self.keep_failure(header, status);
        }
        if output::is_pending() {
            flags |= ReplyHeader::OUTPUT;
        }
        Ok(ReplyHeader { status, flags })
    }

    #[inline]
    fn call(
        &mut self,
        header: &Header,
        arguments: &[u8],
        results: &mut Vec<u8>,
    ) -> Result<(), Failure> {
        let is_live = self.make_current(header.context);
        let context = if is_live {
            header.context
        } else {
            Context::NULL
        };
        self.earlier_failure(header, context)?;
        let mut frame = Frame::new(self.client, context, arguments, results);
        let outcome = generated::dispatch(header.call, &mut frame);
        if self.client.holdings.has_caches()
            && RELEASING.iter().any(|call| call.number == header.call)
        {
            self.client.holdings.settle(&self.client.driver);
        }
        if frame.changed_context {
            (self.current, self.fault) = (None, None);
        }
        match outcome {
            Err(Failure::Status(Status::INVALID_CONTEXT)) if !is_live => {
                Err(Status::CONTEXT_IS_DESTROYED.into())
            }
            // A wait that was open when the failure came has proved nothing.
            Ok(()) => self.earlier_failure(header, context),
            outcome => outcome,
        }
    }

    #[inline]
    fn earlier_failure(&self, header: &Header, context: Context) -> Result<(), Failure> {
        match self.client.failures.get(context) {
            Some(status)
                if header.sequence != 0
                    && CLEAN_UP.iter().all(|call| call.number != header.call) =>
            {
                Err(Failure::Earlier(status))
            }
            _ => Ok(()),
        }
    }

    /// Makes a context current, or none if it has ended. Returns whether it could.
    #[inline]
    fn make_current(&mut self, id: Context) -> bool {
        if self.current != Some(id) {
            let driver = &self.client.driver;
            // SAFETY: the handle is the driver's, or null.
            let set = |context| unsafe { driver.cuCtxSetCurrent(context) };
            self.current = self
                .client
                .objects
                .handle(id)
                .and_then(set)
                .ok()
                .map(|()| id);
            if self.current.is_none() {
                // This fails only before the driver has started, when no context is current anyway.
                let _ = set(Context::NULL);
            }
        }
        self.current.is_some()
    }

    #[cold]
    fn keep_failure(&mut self, header: &Header, status: Status) {
        let context = self.current.unwrap_or_default();
        if status.is_fault() {
            // The driver itself goes on reporting it.
            self.fault = Some(status);
        } else if let Some(fault) = self.fault.filter(|_| status == Status::INVALID_HANDLE) {
            // The call names what the fault kept from being created, so the fault is the cause.
            self.client.failures.record(context, fault);
        } else if self.client.failures.record(context, status) {
            let name = Call::find(header.call)
                .map_or("a call that this host does not know", |call| call.name);
            output::tell(&format!(
                "{name} failed with {status} after it had returned. Its context keeps that error until it is reset; \
                 MARGAY_WAIT=1 makes every call wait, and so return its own error"
            ));
        }
    }
}

mod generated {
    use margay_abi::*;
    use margay_wire::messages::*;

    use crate::frame::{
        Failure, Frame, Room, expect_len, make_room, raw, raw_list, raw_mut, raw_str,
    };
    use crate::hooks;
    use crate::marshal::{Outcome, Update};

    include!(concat!(env!("OUT_DIR"), "/dispatch.rs"));
}
