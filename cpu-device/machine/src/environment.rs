//! What a running kernel needs from the driver.

use std::sync::Arc;

use crate::texture::{Image, Texture};

/// A range of this process's memory that kernels may reach, at its own addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    /// The first address.
    pub start: u64,
    /// The length in bytes.
    pub len: u64,
    /// Whether kernels may store to it.
    pub writable: bool,
}

/// The driver's side of a launch. It is called from several threads at once.
///
/// # Safety
///
/// Kernels read and write whatever these methods describe. Every [`Region`], and the memory of
/// every [`Image`], must stay mapped (and writable, for writable regions and for surfaces) until
/// the launch that asked for it returns, since answers are cached for that long.
pub unsafe trait Environment: Sync {
    /// The region that holds `address`. Module variables and the device heap need regions too.
    fn region(&self, address: u64) -> Option<Region>;

    /// The texture object with this handle.
    fn texture(&self, handle: u64) -> Option<Arc<Texture>>;

    /// The surface object with this handle.
    fn surface(&self, handle: u64) -> Option<Image>;

    /// Device `malloc`: `size` bytes aligned to 16, or `None` when the heap is full.
    fn allocate(&self, size: u64) -> Option<u64>;

    /// Device `free`. Returns false if `address` is not an allocation, which faults the kernel.
    fn free(&self, address: u64) -> bool;

    /// The formatted text of one device `printf`, meant for standard output.
    fn print(&self, text: &[u8]);

    /// The line for one failed device `assert`, newline included, meant for standard error.
    fn report_assertion(&self, text: &[u8]);
}
