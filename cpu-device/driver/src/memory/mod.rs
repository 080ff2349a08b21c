//! Memory that the driver allocates or knows of.
//!
//! Device addresses are addresses in this process. Work holds a reference to the memory that it
//! uses, so freeing memory, in whatever order, never leaves work with a dangling address.

pub mod array;
pub mod heap;
pub mod hints;
pub mod mapping;
pub mod space;

use std::sync::Arc;

/// A reference that keeps some memory mapped.
pub type Hold = Arc<dyn Send + Sync>;
