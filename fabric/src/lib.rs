//! Carries a client's channel to a worker on another host.
//!
//! ```text
//! client ── queues ──▶ relay ══ link ══▶ gateway ── queues ──▶ worker
//! ```
//!
//! To its client a relay is a worker, and to its worker a gateway is a client.

pub mod link;
pub mod memory;
pub mod regions;
mod spec;
mod tuning;

pub use spec::{BadRemote, DEFAULT_PORT, NodeAddress, RemoteSpec, Transport};
pub use tuning::{BadTuning, Tuning};
