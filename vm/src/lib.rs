//! A throwaway QEMU guest that sees this machine's files and runs its programs.
//!
//! The guest's root is the host's, over 9p and read-only but for one directory. Its first process
//! ends up as the [`agent`], in the host's own `margay` binary, which takes [`Job`]s from a virtio
//! serial port and relays their standard streams over it.

mod accel;
pub mod agent;
mod attach;
mod error;
mod frame;
mod guest;
mod image;
mod job;
mod qemu;

pub use accel::Accel;
pub use attach::{Attachment, QemuOption, Ram};
pub use error::Error;
pub use guest::{Guest, Streams};
pub use image::Image;
pub use job::Job;
pub use qemu::{KERNEL_ARGUMENTS, Machine};
