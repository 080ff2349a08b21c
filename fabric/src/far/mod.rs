//! Far memory, and bytes that go straight from one node to another.
//!
//! A [`Store`] is memory that a node holds for one client: its far memory, or the rings of its
//! worker there. The client's other nodes, and its steward, make *visits* to read and write it. The
//! visitor does all the work, so over RDMA the store's node runs no code for a chunk of far memory.
//!
//! A node dials only what an [`Introduction`] names, which another node has signed.

pub mod ferry;
mod host;
mod introduction;
mod meetings;
pub mod order;
mod road;
mod store;
#[cfg(test)]
mod tests;
mod visit;

pub use host::Host;
pub use introduction::Introduction;
pub use road::{Road, Roads};
pub use store::Store;

use crate::memory::Span;

/// Which way bytes go, as a visitor sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From the store.
    Read = 0,
    /// To it.
    Write = 1,
}

impl Way {
    /// The way of a move or a call whose flag says that its bytes leave.
    pub fn of(outward: u32) -> Self {
        if outward == 0 {
            Self::Read
        } else {
            Self::Write
        }
    }
}

/// A visitor's own side of a transfer. It must stay mapped until the transfer returns.
#[derive(Clone, Copy, Debug)]
pub struct Near {
    /// The bytes.
    pub span: Span,
    /// A buffer that starts with them and outlives all visits, and so may stay registered.
    pub buffer: Option<Span>,
}

impl From<Span> for Near {
    fn from(span: Span) -> Self {
        Self { span, buffer: None }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "hosts are 64-bit")]
pub fn size(number: u64) -> usize {
    number as usize
}
