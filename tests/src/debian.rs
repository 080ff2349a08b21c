//! Images of Debian 12 as its users have it, on which the packages are tried.

use std::path::PathBuf;

use crate::cache;

/// What both images have besides their own packages.
const COMMON: &str = "crun dbus kmod libibverbs1 libpam-systemd librdmacm1 linux-image-amd64 \
    podman systemd-sysv udev zstd";

/// A folder in the cache with `disk`, `kernel` and `initrd`, which `tests/debian/image` makes.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    name: &'static str,
    packages: &'static str,
}

/// It can build modules.
pub const GUEST: Image = Image {
    name: "debian-guest",
    packages: "dkms linux-headers-amd64 uidmap",
};

/// It can run guests, and RDMA in software.
pub const HOST: Image = Image {
    name: "debian-host",
    packages: "apparmor ibverbs-providers iproute2 libvirt-clients libvirt-daemon-system \
        qemu-system-x86",
};

impl Image {
    /// Where `cargo xtask setup` puts it.
    pub fn folder(self) -> PathBuf {
        cache::cache_dir().join(self.name)
    }

    /// Debian's packages in it.
    pub fn packages(self) -> Vec<&'static str> {
        let lists = [COMMON, self.packages].into_iter();
        lists.flat_map(str::split_whitespace).collect()
    }
}
