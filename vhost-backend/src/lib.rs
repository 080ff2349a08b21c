//! The vhost-user device that gives one VM's processes their workers.
//!
//! It opens and closes clients, maps their pinned memory into their workers, and passes on
//! doorbells and wake-ups. Commands never come through here. `docs/device.md` has the protocol.
//!
//! One lock guards all state, and its holder never waits for a worker, except to pause it. Each
//! client has a thread of its own for the calls that can take long. Nothing from the guest is
//! trusted.

mod chain;
mod client;
mod complaints;
mod device;
mod errand;
pub mod host;
pub mod limits;
mod local;
mod memory;
mod reactor;
mod request;
mod ring;
mod server;
mod session;
mod vring;

pub use server::{Backend, Error};
