//! Admits clients to a host's GPUs and starts their workers.
//!
//! A node never loads a driver: a CUDA fault poisons its whole process.

mod installation;
mod node;
mod spec;
mod tenant;
mod worker;

pub use installation::Installation;
pub use node::{Node, NodeError};
pub use spec::{BadSpec, GpuSpec};
pub use tenant::Tenant;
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
