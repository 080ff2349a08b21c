//! The two interfaces of the guest's kernel module, as `docs/device.md` describes them.
//!
//! The C headers in `guest-driver/kernel/` say the same, and a test holds the two together.

pub mod ioctl;
pub mod virtio;

/// The unit of the addresses and lengths in both interfaces.
pub const PAGE_SIZE: u64 = 4096;

const _: () = assert!(
    cfg!(target_endian = "little"),
    "the structures are read in place"
);
