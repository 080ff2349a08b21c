//! A cluster's GPUs and memory as one pool, on etcd.
//!
//! A node is a [`Member`]: it publishes itself under a lease. A tenant makes a [`Claim`]: it chooses
//! from those records, writes its choice in a transaction, and then asks the nodes, which have the
//! last word. Every call blocks, and etcd's client runs only on the thread that calls it.

pub mod bench;
mod census;
mod choice;
mod claim;
mod error;
mod etcd;
mod keeper;
mod member;
mod pool;
mod record;
mod request;
mod route;
mod usage;
mod view;

pub use census::Census;
pub use claim::{Claim, Claimant, Part};
pub use error::PoolError;
pub use member::{Address, Member};
pub use pool::Pool;
pub use record::{ClaimRecord, GpuGroup, NodeRecord, TenantUse, UsageRecord};
pub use request::{BadRequest, Reach, Request, Wait};
pub use route::Route;
