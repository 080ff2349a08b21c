//! Carries a client's channel to a worker on another host.
//!
//! ```text
//! client ── queues ──▶ relay ══ link ══▶ gateway ── queues ──▶ worker
//! ```
//!
//! To its client a relay is a worker, and to its worker a gateway is a client.

mod dial;
mod far;
mod frame;
mod gateway;
mod hold;
pub mod keys;
mod line;
pub mod link;
mod listener;
mod mailbox;
pub mod memory;
mod opening;
mod profile;
mod proxy;
pub mod regions;
mod relay;
mod setup;
mod spec;
mod steward;
#[cfg(test)]
mod tests;
mod tuning;

pub use dial::{Unreachable, survey};
pub use hold::{has_rdma, hold};
pub use keys::Keys;
pub use listener::{ListenAddress, ListenError, listen};
pub use opening::{RemoteDevice, TenantId};
pub use profile::{Profile, ProfileError, TUNING_VARIABLE};
pub use proxy::Proxy;
pub use relay::{RelayOptions, serve as serve_relay};
pub use setup::Setup;
pub use spec::{BadRemote, DEFAULT_PORT, Loan, NodeAddress, RemoteSpec, Transport};
pub use steward::{Directory, Lender, StewardOptions, serve as serve_steward};
pub use tuning::{BadTuning, Tuning};
