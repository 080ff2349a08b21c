//! Serving a client on another host, whose memory this process cannot map.
//!
//! What the client shares is blank here. A copy is carried over the network in stream order, through
//! a ring of bounce buffers. Memory that a kernel may touch has a replica, which the client keeps
//! in step. Nothing else is registered with the driver, so a kernel that touches it faults.

mod carrier;
mod ferry;
mod loans;
mod pump;
mod replicas;
mod ring;
mod shelf;

pub use carrier::{Carrier, Way};
pub use ferry::Ferry;
pub use loans::Loans;
pub use replicas::Replicas;
pub use shelf::Shelf;
