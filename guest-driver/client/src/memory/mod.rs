//! The kinds of memory that a program can name, and how the worker reaches each.
//!
//! | Kind | The worker |
//! |---|---|
//! | device | has it, at the same address |
//! | pinned, managed | maps it, at the same address |
//! | registered | maps it at another address where the link can lend it, and otherwise has a mirror |
//! | pageable | gets copies through staging, or a mirror if a graph names it |
//!
//! A worker on another host maps nothing: [`presence`] says what it gets instead.

mod advice;
mod device;
mod graphs;
mod host;
mod mirror;
mod mirrors;
mod presence;
mod reading;
mod replica;
mod settled;
mod space;

pub use advice::Advice;
pub use device::{DeviceRanges, forget_owned_by, note_variable};
pub use graphs::GraphMirrors;
pub use host::{HostRegions, Region, RegionKind};
use margay_abi::Result;
pub use mirror::Mirror;
pub use mirrors::Mirrors;
pub use presence::{host_addresses, name, spread_regions};
pub use settled::Settled;
pub use space::{Block, Space};

use crate::session::session;

/// Lets the work that is about to be queued see what the program has written to mapped memory.
#[inline]
pub fn before_submit() -> Result {
    let session = session()?;
    session.mirrors.before_submit(session)
}
