//! The things that a stream can do, each checked when it is made.

mod attributes;
mod copy;
mod fill;
mod kernel;
mod routine;
mod values;

use std::sync::Arc;

use margay_abi::{HostNodeParams, Result};

pub use attributes::Attributes;
pub use copy::Transfer;
pub use fill::Fill;
pub use kernel::{Arguments, KernelLaunch};
pub use routine::Routine;
pub use values::{ValueOperations, poll};

use crate::callbacks;
use crate::caller::{self, HostFunction};
use crate::context::Context;

/// One step of a stream or of a graph.
#[derive(Clone)]
pub enum Work {
    /// A kernel.
    Kernel(Arc<KernelLaunch>),
    /// What a library runs in place of a kernel.
    Routine(Arc<Routine>),
    /// A copy.
    Copy(Arc<Transfer>),
    /// A memset.
    Fill(Arc<Fill>),
    /// Waits for values, and writes of them.
    Values(Arc<ValueOperations>),
    /// A host function.
    Host(HostCall),
}

impl Work {
    /// Does the work, unless a fault has ruined the context.
    pub fn run(&self, context: &Context) {
        if context.health().is_err() {
            return;
        }
        match self {
            Self::Kernel(launch) => context.device.while_busy(|| launch.run()),
            Self::Routine(routine) => context.device.while_busy(|| routine.run(context)),
            Self::Copy(transfer) => transfer.run(),
            Self::Fill(fill) => fill.run(),
            Self::Values(operations) => operations.run(context),
            &Self::Host(call) => callbacks::run(move || call.invoke()),
        }
    }
}

/// A call of one of the program's functions.
#[derive(Clone, Copy)]
pub struct HostCall {
    /// The call as the program described it.
    pub description: HostNodeParams,
    function: HostFunction,
}

impl HostCall {
    /// Checks a description.
    pub fn new(description: HostNodeParams) -> Result<Self> {
        Ok(Self {
            description,
            function: caller::host_function(description.function)?,
        })
    }

    /// Makes the call on this thread.
    pub fn invoke(self) {
        (self.function)(self.description.user_data);
    }
}
