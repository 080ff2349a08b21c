//! Admits clients to a host's GPUs and starts their workers.
//!
//! A node never loads a driver: a CUDA fault poisons its whole process.

mod account;
mod admission;
mod amount;
mod authority;
mod booking;
mod chore;
mod claims;
mod config;
mod connection;
mod far;
mod installation;
mod keeper;
mod launcher;
mod metrics;
mod monitor;
mod node;
mod operator;
mod police;
mod protocol;
mod quarters;
mod scheduler;
mod service;
mod shelves;
mod spec;
mod survey;
mod tenant;
mod text;
mod worker;

pub use admission::{Applicant, Choice, Origin, Refusal, Wish};
pub use amount::{BadAmount, ClientCount, Count, Size, Weight};
pub use booking::{Booking, ClaimId};
pub use claims::{Hold, Membership, Occupancy, Petition, Rejection, Reservation, Verdict};
pub use config::{
    Config, ConfigError, Format, Limits, MetricsAddress, Policy, PoolSettings, Settings, Source,
};
pub use connection::hold;
pub use far::{Borrower, FarLoan, FarMemory};
pub use installation::Installation;
pub use launcher::{Gpu, NodeError};
pub use monitor::serve_monitor;
pub use node::Node;
pub use operator::{Operator, OperatorError, Target};
pub use service::{Load, Service, ServiceError};
pub use spec::{BadOption, BadSpec, GpuOption, GpuSpec, Share};
pub use survey::{ClientRow, GpuRow, Survey, TenantRow, UseRow};
pub use tenant::{Tenant, refuse};
pub use text::{Throttle, inert, is_name};
pub use worker::Worker;

/// A new folder in `parent` that only this user can enter, removed on drop.
pub fn private_folder(parent: &std::path::Path) -> std::io::Result<tempfile::TempDir> {
    use std::os::unix::fs::PermissionsExt;
    let owner_only = std::fs::Permissions::from_mode(0o700);
    tempfile::Builder::new()
        .prefix("margay-")
        .permissions(owner_only)
        .tempdir_in(parent)
}
