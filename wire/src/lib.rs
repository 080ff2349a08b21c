//! What a client and its worker say to each other, and the queues that carry it.
//!
//! Nothing here does I/O. `docs/protocol.md` describes the formats.

pub mod calls;
pub mod changes;
pub mod codec;
pub mod command;
pub mod costs;
pub mod far;
pub mod handles;
pub mod handshake;
pub mod libraries;
pub mod messages;
pub mod patience;
mod plain;
pub mod queue;
pub mod sites;
pub mod window;
