//! A small safe interface to RDMA verbs and the connection manager: reliable connections, sends,
//! and one-sided reads and writes.
//!
//! rdma-core is loaded on first use, so a program that holds this crate starts without it.
//!
//! An adapter reaches memory only through a [`Region`], whose keys it checks. Work that outlives
//! its region therefore fails, and touches nothing.

mod connection;
mod domain;
mod error;
mod library;
mod manager;
mod port;
mod region;

pub use connection::{Connection, Depths, Operation, Remote, Work};
pub use domain::{Completion, Domain};
pub use error::Error;
pub use manager::{Endpoint, Listener, Token};
pub use port::Port;
pub use region::{Access, Buffer, Region, Span};
