//! Decodes, checks and executes one client's calls.
//!
//! A worker is a process of its own, because a CUDA fault poisons a whole process. It trusts
//! nothing that its client sends, and a message that breaks the protocol ends it.

mod account;
mod callbacks;
mod client;
mod control;
mod dispatch;
mod driver;
mod exchange;
mod frame;
mod holds;
mod hooks;
mod lane;
mod libraries;
mod marshal;
mod memory;
mod objects;
mod order;
mod output;
mod pause;
mod quota;
mod remote;
mod share;
mod space;
mod tally;
mod tickets;
mod visit;

use std::fmt::Display;
use std::path::PathBuf;

pub use control::serve;
pub use driver::{DriverError, probe};
pub use libraries::LibraryFolder;
use margay_abi::Uuid;

/// What the node tells a worker.
#[derive(Debug)]
pub struct Config {
    /// The driver to load, or none for NVIDIA's.
    pub driver: Option<PathBuf>,
    /// The devices that the client may use.
    pub devices: Vec<Uuid>,
    /// This worker's folder for IPC handles. Its siblings belong to the tenant's other workers.
    pub exchange: PathBuf,
    /// Where NVIDIA's maths libraries are looked for first.
    pub libraries: Vec<LibraryFolder>,
}

/// Ends the process at once. The driver's exit handlers could wait for an endless kernel.
fn exit(code: i32) -> ! {
    // SAFETY: `_exit` may be called at any time.
    unsafe { libc::_exit(code) }
}

/// Ends the worker, and with it the client's use of CUDA.
fn abandon(reason: impl Display) -> ! {
    log::error!("ending a client: {reason}");
    exit(1)
}
