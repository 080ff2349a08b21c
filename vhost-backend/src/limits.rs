//! What one VM can make the backend hold.

use std::time::Duration;

/// Clients, and so threads and workers.
pub const CLIENTS: usize = 128;
/// Command queues of all clients. Each is two descriptors here and a thread in a worker.
pub const QUEUES: usize = 4096;
/// Exported descriptors.
pub const DESCRIPTORS: usize = 4096;
/// Extents of one client. Each is a mapping in its worker, and Linux allows a process 65,530.
pub const EXTENTS_PER_CLIENT: usize = 49152;
/// How long workers get to come to rest when the VM stops, while its VMM waits for us.
pub const PAUSE: Duration = Duration::from_secs(5);
/// The largest page of guest RAM. Linux allocates no larger block on demand than two of these.
pub const GRANULE: u64 = 2 << 20;
