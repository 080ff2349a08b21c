//! Finding what a guest is booted from.

use std::env;
use std::path::{Path, PathBuf};

use crate::Error;

const QEMU: &str = "qemu-system-x86_64";

/// A kernel and an initramfs as `vm/image/build` makes them, and the QEMU to boot them with.
#[derive(Clone, Debug)]
pub struct Image {
    pub(crate) qemu: PathBuf,
    pub(crate) kernel: PathBuf,
    pub(crate) initramfs: PathBuf,
}

impl Image {
    /// Finds `name`, a kernel series under `guests` (`lib/margay/guest`) or any other directory.
    pub fn find(guests: &Path, name: &Path) -> Result<Self, Error> {
        let is_series = name.components().count() == 1;
        let directory = if is_series {
            guests.join(name)
        } else {
            name.to_owned()
        };
        let bundled = Some(guests.join("qemu").join(QEMU)).filter(|qemu| qemu.exists());
        let chosen = env::var_os("MARGAY_QEMU").map(PathBuf::from);
        let image = Self {
            qemu: chosen.or(bundled).unwrap_or_else(|| QEMU.into()),
            kernel: directory.join("kernel"),
            initramfs: directory.join("initramfs"),
        };
        if image.kernel.exists() && image.initramfs.exists() {
            Ok(image)
        } else {
            Err(Error::NoImage(directory))
        }
    }

    /// The same, booted by another QEMU.
    pub fn with_qemu(self, qemu: PathBuf) -> Self {
        Self { qemu, ..self }
    }
}
