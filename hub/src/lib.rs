//! Gives a client GPUs on several nodes, behind the one control socket that it has.
//!
//! A [`Placement`] says where a tenant's GPUs are. Each client gets a [`Crew`]: a worker on this
//! host, a relay to each other node, or both. With more than a single local worker, a thread passes
//! the client's control requests on to them. Calls never go through it.

mod crew;
mod placement;
mod switchboard;

pub use crew::Crew;
pub use placement::{Placement, PlacementError, RelayCommand, Source, Tenancy};
