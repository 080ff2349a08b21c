//! Amounts of memory on the command line.

pub use margay_node::Size;
