//! A CUDA program's end of a channel: the driver API, served by a worker in another process.
//!
//! The client waits only for answers. A call is deferred when the client can tell that it will
//! succeed; in any doubt it waits, and the driver gives its own error.

pub mod api;
mod call;
mod callbacks;
mod channel;
mod copy;
mod couriers;
pub mod far;
mod lane;
mod libraries;
mod link;
mod marshal;
mod memory;
pub mod monitor;
mod registry;
mod report;
mod route;
mod session;
mod thread;

pub use libraries::LIBRARY_INTERFACE;
pub use report::{enter, unsupported};
pub use thread::costs;

/// The forwarded calls, as the call table declares them.
#[allow(missing_docs, reason = "generated")]
pub mod forward {
    use margay_abi::*;
    use margay_wire::calls;
    use margay_wire::messages::*;

    use crate::call::{Pending, Wait, born_at, forget_repeats, mint};
    use crate::marshal::{Argument, Outcome, Update};
    use crate::memory::before_submit;

    include!(concat!(env!("OUT_DIR"), "/stubs.rs"));
}
