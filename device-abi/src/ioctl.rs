//! Between a client and the module: `margay_ioctl.h`.

/// The first device.
pub const DEVICE_PATH: &str = "/dev/margay0";
/// What [`VERSION`] returns.
pub const INTERFACE_VERSION: i32 = 1;

/// The argument of [`HELLO`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Hello {
    /// The address of the client's greeting.
    pub message: u64,
    /// The address of room for the worker's, or for the host's reason to refuse.
    pub reply: u64,
    /// The size of the greeting.
    pub message_len: u32,
    /// Before the call, the room at `reply`; after it, the bytes written there.
    pub reply_len: u32,
}

/// The argument of [`SHARE`], [`LEND`] and [`RELEASE`].
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Range {
    /// Where the memory is in the worker.
    pub address: u64,
    /// Its size.
    pub len: u64,
    /// For [`LEND`], where it is in the caller; otherwise 0.
    pub source: u64,
}

/// The argument of [`EXPORT`] and [`IMPORT`].
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Transfer {
    /// The worker's name for a descriptor.
    pub ticket: u64,
    /// The caller's.
    pub fd: i32,
    /// Zero.
    pub reserved: u32,
}

const IN: u64 = 1 << 30;
const OUT: u64 = 2 << 30;

const fn code<T>(direction: u64, number: u64) -> u64 {
    direction | (size_of::<T>() as u64) << 16 | 0xCA << 8 | number
}

/// Returns the version of this interface.
pub const VERSION: u64 = code::<()>(0, 0x40);
/// Starts a worker and exchanges greetings with it.
pub const HELLO: u64 = code::<Hello>(IN | OUT, 0x41);
/// Gives the worker zeroed memory, which `mmap` then finds at the offset `address`.
pub const SHARE: u64 = code::<Range>(IN, 0x42);
/// Pins writable pages of the caller and maps them in the worker.
pub const LEND: u64 = code::<Range>(IN, 0x43);
/// Undoes one [`SHARE`] or [`LEND`], and closes the queues in that memory.
pub const RELEASE: u64 = code::<Range>(IN, 0x44);
/// Has the worker serve the command queue at an address. Returns its number.
pub const OPEN_QUEUE: u64 = code::<u64>(IN, 0x45);
/// Wakes the worker's thread for the queue with that number.
pub const RING: u64 = code::<()>(0, 0x46);
/// Sleeps unless the worker sent a wake-up since the last wait on that queue.
pub const WAIT: u64 = code::<()>(0, 0x47);
/// Returns a new descriptor for a ticket.
pub const EXPORT: u64 = code::<Transfer>(IN, 0x48);
/// Gets a ticket for an exported descriptor.
pub const IMPORT: u64 = code::<Transfer>(IN | OUT, 0x49);
/// Returns the size of the host's pages behind guest RAM. Memory that is shared must start and end
/// at multiples of it.
pub const GRANULE: u64 = code::<()>(0, 0x4a);
